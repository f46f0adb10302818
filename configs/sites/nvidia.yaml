# An example to copy and edit: Slurm, 4 NVIDIA GPUs a node, and the ranks in a container under Pyxis.
kind: slurm
account: my-project
partition: gpu
# reservation: benchmark-night
# qos: high
# constraint: a100
# exclude: gpu[0017,0230-0233]
time: 2:00:00
sbatch_args: [--mem=0]        # all of each node's memory

gpus_per_node: 4              # one rank each; the CPUs are divided among them
cpus_per_node: 64
cpu_bind: cores
env:
  NCCL_DEBUG: WARN
  NVIDIA_VISIBLE_DEVICES: all # or Pyxis shows no GPU to an image that does not set it; Slurm still picks among them
  NVIDIA_DRIVER_CAPABILITIES: compute,utility
container:
  runtime: pyxis
  image: /shared/images/mlhpc.sqsh
  mounts: [/scratch]          # out and the data's folders are mounted anyway

# Any other setting may follow.
device: cuda                  # fail at once on a node whose GPUs are gone
# data:
#   stage_dir: $TMPDIR/mlhpc
