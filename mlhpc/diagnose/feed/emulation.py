"""Emulated accelerators: processes that take batches from the real loader, and wait where they would compute."""

import contextlib
import multiprocessing
import os
import time
from collections.abc import Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

import psutil
import torch

from mlhpc.cluster import memory
from mlhpc.core.benchmark.base import Benchmark
from mlhpc.core.data.loading.loader import Loader, Pass
from mlhpc.core.data.sampler import Shard
from mlhpc.core.data.source import Source
from mlhpc.core.distributed.world import World
from mlhpc.diagnose.feed.settings import Accelerator
from mlhpc.errors import MlhpcError, RunError
from mlhpc.utils.parallel import die_with

_PARTING_SECONDS = 30


@dataclass(frozen=True)
class CountedWindow:
    """The part of a pass that counts."""

    steps: int
    seconds: float
    processor_load: float  # of this rank's cores, whoever caused it


def _accelerate(pipe: Connection, parent: int, source: Source, benchmark: Benchmark[Any]) -> None:
    """Report readiness, receive the samples to read, and then fetch a batch for each request."""
    die_with(parent)
    torch.set_num_threads(1)
    try:
        size = benchmark.batching.size
        with contextlib.closing(Loader(benchmark, {source: size}, memory.spare_bytes())) as loader:
            pipe.send(None)
            for _ in loader.batches(Pass(source, Shard.of(pipe.recv(), size))):
                pipe.send(None)
                if not pipe.recv():
                    break
    except Exception as error:
        summary = str(error).strip().splitlines() or [type(error).__name__]
        pipe.send(error if isinstance(error, MlhpcError) else RunError(f"a loader failed: {summary[-1]}"))


class Accelerators:
    """This rank's emulated accelerators for one pass. They are new processes, so no file is held open."""

    def __init__(self, count: int, source: Source, benchmark: Benchmark[Any]) -> None:
        self._pipes: list[Connection] = []
        self._processes: list[multiprocessing.process.BaseProcess] = []
        context = multiprocessing.get_context("fork")
        try:
            for _ in range(count):
                near, far = context.Pipe()
                process = context.Process(target=_accelerate, args=(far, os.getpid(), source, benchmark))
                process.start()
                far.close()
                self._pipes.append(near)
                self._processes.append(process)
            self.wait()
        except BaseException:
            self.close()
            raise

    def tell(self, messages: Sequence[object]) -> None:
        for pipe, message in zip(self._pipes, messages, strict=True):
            with contextlib.suppress(OSError):  # `wait` finds out why
                pipe.send(message)

    def wait(self) -> None:
        """Wait for the accelerators' replies. There is no timeout here, since the watchdog enforces one."""
        for pipe in self._pipes:
            try:
                error = pipe.recv()
            except (EOFError, OSError):
                error = RunError("an emulated accelerator was killed, perhaps for want of memory; lower feed.most")
            if error is not None:
                raise error

    def close(self) -> None:
        self.tell([[]] * len(self._pipes))
        deadline = time.monotonic() + _PARTING_SECONDS
        for process, pipe in zip(self._processes, self._pipes, strict=True):
            process.join(max(0, deadline - time.monotonic()))
            process.kill()
            pipe.close()


def _processor_times() -> tuple[float, float]:
    """Return the busy seconds and the total seconds of the cores that this rank may use."""
    times = psutil.cpu_times(percpu=True)
    allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(len(times))
    mine = [times[cpu] for cpu in allowed if cpu < len(times)] or times
    total = sum(map(sum, mine))
    return total - sum(cpu.idle + getattr(cpu, "iowait", 0) for cpu in mine), total


def wave(accelerator: Accelerator) -> int:
    """Return the steps in a round of the loaders. They finish together, so only whole rounds give a true rate."""
    return max(1, accelerator.workers)


def run_pass(
    own: Accelerators, samples: Sequence[list[int]], accelerator: Accelerator, seconds: float, world: World
) -> CountedWindow:
    """Step all ranks' accelerators together, for `seconds` or until the batches run out.

    A step starts when the one before has ended and every accelerator has its batch. The next batch is fetched during
    the step, as a host does that runs ahead of its GPU. That also hides this loop's own delays.
    """
    steps, round_ = len(samples[0]) // accelerator.batch_size, wave(accelerator)
    skipped = min(2, steps // round_ // 4) * round_  # what was read ahead while the first batch was awaited
    last = skipped + (steps - 1 - skipped) // round_ * round_
    world.group.barrier()
    own.tell(samples)
    start = began = 0.0
    before = _processor_times()
    for step in range(last + 1):
        own.wait()
        counted = step - skipped
        enough = counted >= 2 * round_ and counted % round_ == 0 and start - began >= seconds
        enough = world.group.count(enough) > 0
        world.watchdog.progress()
        now = time.perf_counter()
        start = max(start + accelerator.step_seconds, now) if step else now
        if not counted:
            began, before = start, _processor_times()
        if enough or step == last:
            break
        time.sleep(start - now)
        own.tell([True] * len(samples))
    busy, total = (after - earlier for after, earlier in zip(_processor_times(), before, strict=True))
    return CountedWindow(counted, start - began, busy / total if total > 0 else 0.0)
