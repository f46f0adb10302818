# The decision tree. A question holds one of the figures of figures.py against a limit, and leads through `then` or
# `else` to another, to a cause, or to nothing. Every branch is walked, for the first of its topics that was measured.
# After a change, put the output of `python -m mlhpc.diagnose.assess.tree` into docs/guides/diagnosis.md.
branches:
  - name: I/O
    topics: [io]
    ask: Does waiting for batches take 20% of the time?
    test: wait_share >= 0.2
    then:
      ask: Do only some ranks wait?
      test: starved_count >= 1
      then: starved_ranks
      else:
        ask: Is half of a read spent off the processor?
        test: reading_off_cpu >= 0.5
        then: slow_storage
        else: slow_loader
    else:
      ask: Does staging take 10% of the time?
      test: staging_share >= 0.1
      then: slow_staging

  - name: Cores
    topics: [intra_node]
    ask: Are there more threads than processors?
    test: crowding >= 1.1
    then: too_many_threads
    else:
      ask: Does other work take 15% of the processors?
      test: taken >= 0.15
      then: busy_cores
      else:
        ask: Do fewer threads save 15% of a step?
        test: fewer_threads_gain >= 0.15
        then: threads_in_the_way
        else:
          ask: Do more threads save 15% of a step?
          test: more_threads_gain >= 0.15
          then: idle_cores
          else:
            ask: Does a rank lose 20% beside the others?
            test: computation_scaling < 0.8
            then: shared_memory_system
            else:
              ask: Does poor thread scaling take 20% of the time?
              test: thread_efficiency_cost >= 0.2
              then: little_work_per_thread

  - name: Load balance
    topics: [inter_node, intra_node]
    ask: Does a rank take 1.2 times as long for the same batch?
    test: slowness >= 1.2
    then: slow_rank
    else:
      ask: Does a changing straggler take 10% of the time?
      test: unsteady_cost >= 0.1
      then:
        ask: Do the ranks' batches differ by 5% in size?
        test: size_evenness < 0.95
        then: uneven_samples
        else: jitter

  - name: Communication between nodes
    topics: [inter_node]
    ask: Does it take 10% of the time?
    test: between_nodes_share >= 0.1
    then:
      ask: Is the network slower than a cluster's should be?
      test: link_shortfall >= 1
      then: slow_link
      else:
        ask: Does it take 20% of the time?
        test: between_nodes_share >= 0.2
        then: little_work_per_exchange

  - name: Communication within a node
    topics: [intra_node]
    ask: Does it take 20% of the time?
    test: within_node_share >= 0.2
    then: costly_exchange_in_node

  - name: Core
    topics: [core]
    ask: Are products in this precision under 0.7 of float32's speed?
    test: precision_speed < 0.7
    then: emulated_precision
    else:
      ask: Is the core below 80% of its scalar peak?
      test: of_peak < 0.8
      then:
        ask: Does the optimiser take 30% of a step?
        test: optimizer_part >= 0.3
        then: optimizer_dominates
        else: slow_kernels

  - name: GPU
    topics: [gpu]
    ask: Is the GPU below 80% of its peak?
    test: of_peak < 0.8
    then:
      ask: Is the GPU idle for 20% of a step?
      test: gpu_idle >= 0.2
      then: host_bound
      else:
        ask: Is the run in float32?
        test: bits >= 32
        then: full_precision
        else: slow_kernels

# A fault is something to mend, and comes before what is only a matter of tuning. `cost` names a figure.
causes:
  starved_ranks:
    title: Some ranks get their data slowly
    fault: true
    cost: wait_share
    evidence: >-
      Waiting for batches takes {wait_share:.0%} of the time, and falls on {starved}: up to {wait_ms:,.0f} ms an update,
      with {read_ms:,.1f} ms to load a sample.
    remedy: Check those nodes' mounts and disks with `mlhpc doctor`, or leave them out with site.exclude.
  slow_storage:
    title: The storage delivers too slowly
    fault: true
    cost: wait_share
    evidence: >-
      Waiting for batches takes {wait_share:.0%} of the time. A sample takes {read_ms:,.1f} ms to load,
      {reading_off_cpu:.0%} of it off the processor, with {workers} loader process(es) per rank.
    remedy: >-
      Set data.workers={more_workers} to overlap more reads, or data.stage_dir to a local disk. `mlhpc feed {benchmark}`
      finds what the storage can supply.
  slow_loader:
    title: The loader decodes too slowly
    fault: true
    cost: wait_share
    evidence: >-
      Waiting for batches takes {wait_share:.0%} of the time. A sample takes {read_ms:,.1f} ms to load, mostly on the
      processor, with {workers} loader process(es) per rank.
    remedy: >-
      Pack the data with `mlhpc data convert {benchmark} SRC DST`, or set data.workers={more_workers} if there are cores
      for them.
  slow_staging:
    title: Staging takes long
    cost: staging_share
    evidence: Staging would take {staging_share:.0%} of a run of {max_epochs} epochs, and more of a shorter one.
    remedy: Raise data.stage_workers, or stage from packed data (`mlhpc data convert {benchmark} SRC DST`).

  too_many_threads:
    title: Too many threads for the processors
    fault: true
    cost: crowding_cost
    evidence: >-
      A rank runs {crowded_threads} thread(s) on {crowded_cpus:.3g} processor(s). A step takes {step_ms:,.0f} ms, against
      {step_on_cores_ms:,.0f} ms with a thread per core and {serial_ms:,.0f} ms with one thread alone.
    remedy: >-
      Set threads={crowded_cores}, or leave threads and OMP_NUM_THREADS out. If that is still too many, run fewer ranks
      on a node, or fix their binding (site.cpu_bind).
  threads_in_the_way:
    title: The threads get in each other's way
    cost: fewer_threads_cost
    evidence: >-
      A step takes {step_alone_ms:,.0f} ms with {threads} threads, and {fewer_threads_ms:,.0f} ms with {fewer_threads}.
    remedy: Set threads={fewer_threads}, and use the other cores for more ranks (launch.ranks).
  busy_cores:
    title: Other work is using the processors
    cost: taken_cost
    evidence: Other processes took {taken:.0%} of the processor time that the ranks need. This blurs every figure.
    remedy: Find it with `top`, or take whole nodes (site.exclusive=true), and assess again.
  idle_cores:
    title: Cores are left idle
    cost: more_threads_cost
    evidence: >-
      A step takes {step_ms:,.0f} ms with {threads} thread(s), and {step_on_cores_ms:,.0f} ms on all {cores} cores of a
      rank.
    remedy: Set threads={cores}, or leave threads and OMP_NUM_THREADS out.
  shared_memory_system:
    title: The ranks slow each other's computing
    cost: computation_cost
    evidence: >-
      With no all-reduce, a step takes {step_ms:,.0f} ms beside the other ranks and {step_alone_ms:,.0f} ms alone.
    remedy: >-
      They share memory bandwidth, caches or a power limit. Bind each to a memory domain (site.cpu_bind), or lower
      site.ranks_per_node.
  little_work_per_thread:
    title: A step has too little work for its threads
    cost: thread_efficiency_cost
    evidence: A step takes {serial_ms:,.0f} ms with one thread, and still {step_alone_ms:,.0f} ms with {threads}.
    remedy: Raise batch_size, or run more ranks with fewer threads each (launch.ranks).

  slow_rank:
    title: A slow rank holds up the others
    fault: true
    cost: slow_cost
    evidence: >-
      The same work takes up to {slowness:.2f} times as long on {slow_ranks}; the load balance is
      {load_balance:.2f}.{slow_because}
    remedy: >-
      Run `mlhpc doctor` there, and look at the clock rate, the binding and other processes. On Slurm,
      site.exclude={slow_hosts} leaves it out.
  uneven_samples:
    title: The ranks' batches differ in size
    cost: unsteady_cost
    evidence: The mean batch has {size_evenness:.0%} of the largest's size; the load balance is {load_balance:.2f}.
    remedy: Set data.balance=true, or raise batch_size.
  jitter:
    title: Each update waits for a different rank
    cost: unsteady_cost
    evidence: The ranks are equally fast and their batches equally large, yet the load balance is {load_balance:.2f}.
    remedy: Bind the ranks (site.cpu_bind=cores), and leave a core to the system and the loaders (threads).

  slow_link:
    title: The network between the nodes is slow
    fault: true
    cost: between_nodes_share
    evidence: >-
      Communication between nodes takes {between_nodes_share:.0%} of the time. Over {backend}, a large sum moves
      {bandwidth_mb:,.0f} MB/s (expected: {least_bandwidth_mb:,.0f} or more) and a small one takes {latency_ms:.2f} ms
      (expected: {most_latency_ms:.0f} or less).
    remedy: >-
      Run `mlhpc doctor` in the allocation. See that the fast interface is used: GLOO_SOCKET_IFNAME or
      NCCL_SOCKET_IFNAME in site.env, NCCL_DEBUG=INFO, or backend=mpi on CPUs.
  little_work_per_exchange:
    title: There is too little computing between all-reduces
    cost: between_nodes_share
    evidence: >-
      Communication between nodes takes {between_nodes_share:.0%} of the time: {gradient_mb:,.1f} MB of gradients an
      update, on a network that moves {bandwidth_mb:,.0f} MB/s.
    remedy: Raise batch_size or hparams.gradient_accumulation_frequency, use fewer nodes, or try another backend.
  costly_exchange_in_node:
    title: Summing gradients within a node takes long
    cost: within_node_share
    evidence: >-
      Communication within a node takes {within_node_share:.0%} of the time: {gradient_mb:,.1f} MB of gradients an
      update, over {backend}.
    remedy: Raise batch_size, or try another backend. On CPUs, run fewer ranks with more threads each.

  emulated_precision:
    title: The processor emulates this precision
    fault: true
    cost: precision_cost
    evidence: Dense products in {precision} run at {precision_speed:.2f} of their speed in float32.
    remedy: Set precision=fp32, or leave precision out.
  optimizer_dominates:
    title: The optimiser takes much of each step
    cost: optimizer_cost
    evidence: It takes {optimizer_part:.0%} of the computing, and the core reaches {gflops:,.1f} GFLOP/s.
    remedy: Raise batch_size or hparams.gradient_accumulation_frequency.
  slow_kernels:
    title: The kernels are far from the peak
    cost: arithmetic_cost
    evidence: A step reaches {gflops:,.1f} GFLOP/s, where dense products reach {dense_gflops:,.0f}.
    remedy: >-
      Trace a few steps with `mlhpc train {benchmark} profile.steps=3-5` to see which. Try compile=true and a larger
      batch_size.
  host_bound:
    title: The GPU waits for the host
    cost: gpu_idle_cost
    evidence: >-
      The GPU has no work for {gpu_idle:.0%} of a step, and reaches {of_peak:.0%} of its peak.
    remedy: Set gpu.graphs=true or compile=true, or raise batch_size. profile.steps shows the gaps.
  full_precision:
    title: The tensor cores are unused
    cost: arithmetic_cost
    evidence: The run is in float32, and reaches {gflops:,.0f} GFLOP/s.
    remedy: Leave precision out, or set gpu.tf32=true.
