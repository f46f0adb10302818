"""Experiments on computing alone: one batch held in memory, and a model that makes no all-reduce."""

import contextlib
import dataclasses
import functools
import math
import statistics
import time
from collections.abc import Callable, Iterator, Sequence

import torch
from torch.autograd import DeviceType
from torch.nn import functional

from mlhpc.core.benchmark.base import Batch, Benchmark
from mlhpc.core.benchmark.network import new_model
from mlhpc.core.data.source import Sample
from mlhpc.core.distributed.collectives import Group
from mlhpc.core.step.train_step import TrainStep
from mlhpc.core.step.warmup import warmed_up_step
from mlhpc.core.training.setup import Setup
from mlhpc.diagnose.assess.measurements import CpuShare, Lone
from mlhpc.diagnose.assess.network import now
from mlhpc.diagnose.assess.operations import by_itself

_ROUNDS, _ROUND_SECONDS = 3, 0.35
_PATIENCE = 30  # seconds, after which no further round begins
_TYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_LANES = {"AVX512": 16, "AVX2": 8, "SVE256": 8}  # elsewhere, registers of 128 bits


def fresh_batch(benchmark: Benchmark, samples: Sequence[Sample]) -> Batch:
    """Collate a new batch on the device, since a step may overwrite its batch."""
    batch = benchmark.collate(samples)
    return {name: tensor.to(benchmark.hardware.device, copy=True) for name, tensor in batch.items()}


def ready_step(benchmark: Benchmark, model: torch.nn.Module, samples: Sequence[Sample]) -> TrainStep:
    """Return a train step after its first update, which compiles kernels and allocates the optimiser's state."""
    if benchmark.hardware.on_gpu:
        train_step = warmed_up_step(benchmark, model, [len(samples)], [])
    else:
        train_step = TrainStep(benchmark, model)
    model.train()
    train_step.accumulate(fresh_batch(benchmark, samples))
    train_step.update(0.0)
    train_step.reports(all_of_them=True)
    return train_step


def _rate(work: Callable[[], object], operations: int, device: torch.device) -> float:
    work()
    times, began = list[float](), time.perf_counter()
    while not times or time.perf_counter() - began < 0.15:
        start = now(device)
        work()
        times.append(now(device) - start)
    return operations / min(times)


def _peak(device: torch.device, precision: str) -> float:
    """Return the higher FLOP/s of a matrix product and a convolution. Which one wins depends on the processor."""
    size, side = (384, 20) if device.type == "cpu" else (8192, 512)  # on a core, short enough for one time slice
    random = functools.partial(torch.rand, device=device, dtype=_TYPES[precision])
    matrix = random(size, size)
    image, kernel = (
        random(shape).contiguous(memory_format=torch.channels_last)
        for shape in ((4, 128, side, side), (128, 128, 3, 3))
    )
    return max(
        _rate(lambda: matrix @ matrix, 2 * size**3, device),
        _rate(lambda: functional.conv2d(image, kernel, padding=1), 2 * 4 * side**2 * kernel.numel(), device),
    )


def idle_share(kernels: Sequence[tuple[float, float]], seconds: float) -> float | None:
    """Return the share of `seconds` in which no kernel ran, given their starts and ends. Streams may overlap."""
    busy, reached = 0.0, -math.inf
    for start, end in sorted(kernels):
        busy += max(0.0, end - max(start, reached))
        reached = max(reached, end)
    return max(0.0, 1 - busy / seconds) if kernels else None


class Trials:
    def __init__(self, setup: Setup, seat: CpuShare, samples: Sequence[Sample]) -> None:
        self._world, self._seat, self._samples = setup.world, seat, samples
        self._hardware, self._accumulation = setup.world.hardware, setup.benchmark.batching.accumulation
        self._benchmark = by_itself(setup.benchmark, self._hardware)
        model = new_model(self._benchmark).to(self._hardware.device)
        if setup.settings.compile:
            self._benchmark.compile(model)
        self._train_step = ready_step(self._benchmark, model, samples)

    @contextlib.contextmanager
    def _using(self, threads: int) -> Iterator[None]:
        self._benchmark.hardware = dataclasses.replace(self._hardware, threads=threads)
        torch.set_num_threads(threads)
        yield
        torch.set_num_threads(self._hardware.threads)

    def _round(self, threads: int) -> float:
        """Return the mean time of a step, with its part of an update."""
        device, times, began = self._hardware.device, list[float](), time.perf_counter()
        with self._using(threads):
            while not times or time.perf_counter() - began < _ROUND_SECONDS:
                batch = fresh_batch(self._benchmark, self._samples)
                start = now(device)
                self._train_step.accumulate(batch)
                passed = now(device)
                self._train_step.update(0.0)
                times.append(passed - start + (now(device) - passed) / self._accumulation)
                self._train_step.reports(all_of_them=True)
                self._world.watchdog.progress()
        return statistics.fmean(times)

    def _compare(self, counts: Sequence[int], group: Group) -> list[float]:
        """Time a step with each number of threads. They take turns, and the best round counts, to outlast noise."""
        rounds, began = list[list[float]](), time.perf_counter()
        while len(rounds) < _ROUNDS and not group.count(time.perf_counter() - began > _PATIENCE):
            rounds.append([])
            for threads in counts:
                group.barrier()
                rounds[-1].append(self._round(threads))
        return list(map(min, zip(*rounds, strict=True)))

    def _gpu_idle(self) -> float | None:
        """Return the share of a few passes in which the GPU has no work, or None if the profiler cannot see it.

        The host's own times cannot tell, since it also blocks while the launch queue of a busy GPU is full. The passes
        are timed without the profiler, which would slow the host.
        """
        device = self._hardware.device

        def passes(batches: list[Batch]) -> float:
            start = now(device)
            for batch in batches:
                self._train_step.accumulate(batch)
            return now(device) - start

        timed, traced = ([fresh_batch(self._benchmark, self._samples) for _ in range(_ROUNDS)] for _ in range(2))
        seconds = passes(timed)
        with torch.profiler.profile() as profile:
            passes(traced)
        self._train_step.update(0.0)
        self._train_step.reports(all_of_them=True)
        kernels = [event.time_range for event in profile.events() if event.device_type != DeviceType.CPU]
        return idle_share([(kernel.start / 1e6, kernel.end / 1e6) for kernel in kernels], seconds)

    def _alone(self) -> Lone:
        seat, hardware = self._seat, self._hardware
        halvings = [] if hardware.on_gpu else [seat.cores >> shift for shift in range(seat.cores.bit_length())]
        counts = sorted({seat.threads, *halvings})
        steps = self._compare(counts, Group())
        with self._using(1):
            peaks = {precision: _peak(hardware.device, precision) for precision in {"fp32", hardware.precision}}
        lanes = _LANES.get(torch.backends.cpu.get_cpu_capability(), 4)
        idle = self._gpu_idle() if hardware.on_gpu else None
        return Lone(counts, steps, peaks[hardware.precision], peaks["fp32"], lanes, idle)

    def run(self) -> tuple[float, float, Lone]:
        """Time a step beside the other ranks, with own threads and with one per core, and the fastest rank alone."""
        group, seat = self._world.group, self._seat
        fitted = seat.threads if self._hardware.on_gpu else seat.cores
        if group.size == 1:
            lone = self._alone()
            return lone.steps[lone.threads.index(seat.threads)], lone.steps[lone.threads.index(fitted)], lone
        times = self._compare([seat.threads, fitted] if group.count(fitted != seat.threads) else [fitted], group)
        everyone = group.all_gather_object(times[0])
        fastest = everyone.index(min(everyone))
        found = group.all_gather_object(vars(self._alone()) if group.rank == fastest else None)
        return times[0], times[-1], Lone(**found[fastest])
