"""`mlhpc feed` as one rank, from its settings to `feed.json`."""

import contextlib
import dataclasses
import math
import os
import resource
import secrets
import shutil
import statistics
import time
from pathlib import Path
from typing import Any

import psutil
import torch

from mlhpc.cluster.memory import spare_bytes
from mlhpc.core.config.registry import Description
from mlhpc.core.config.settings import Batching, DataSettings, Settings
from mlhpc.core.data import datasets
from mlhpc.core.data.cache import flushing
from mlhpc.core.data.loading.assembly import expected_bytes
from mlhpc.core.data.source import Data, refuse
from mlhpc.core.distributed.collectives import Group
from mlhpc.core.distributed.device import Hardware
from mlhpc.core.distributed.world import RUNS, World, join
from mlhpc.core.training.setup import find_data
from mlhpc.diagnose.feed import search
from mlhpc.diagnose.feed.emulation import Accelerators, CountedWindow, run_pass, wave
from mlhpc.diagnose.feed.settings import Accelerator, Feed
from mlhpc.errors import InputError
from mlhpc.formats import versions
from mlhpc.formats.reasons import GENERATED, texts
from mlhpc.formats.run_folder import fresh_name
from mlhpc.utils import files
from mlhpc.utils.progress import Progress
from mlhpc.utils.text import byte_size

Document = dict[str, Any]
FILE = "feed.json"
_FEWEST_ROUNDS = 3  # of its loaders, in an accelerator's share of the data
_PASSES = 3  # over data that is too small to last a trial
_FILES_TO_WEIGH = 512
_PROCESS_BYTES = 40 * 10**6  # of a forked loader, beside its batches
_BUSY = 0.9  # of the cores
# MLPerf Storage's rules on the size of the data.
_TIMES_MEMORY, _STEPS_EACH = 5, 500


def _stored_bytes(description: Description, settings: DataSettings) -> float:
    """Return the mean stored size of a training sample, from a few files, since each is a round trip."""
    source = datasets.format_of(description, settings.dir).split(settings, "train", refuse)
    source.release()
    paths = list(source.files())
    weighed = paths[:: math.ceil(len(paths) / _FILES_TO_WEIGH)]
    return statistics.fmean(map(os.path.getsize, weighed)) * len(paths) / source.count


class _Measurement:
    def __init__(
        self, description: Description, settings: Settings, feed: Feed, emulated: Accelerator, data: Data, world: World
    ) -> None:
        assert data.train is not None
        self._settings, self._feed, self._emulated, self._world = settings, feed, emulated, world
        self._name, self._data, self._source = description.name, data, data.train
        # An accelerator takes its batch whole, so it is not to be cut up for a processor's cache.
        hardware = Hardware(torch.device("cpu"), threads=2**20, workers=emulated.workers)
        self._benchmark = description.benchmark()(
            settings, data.facts, Batching(1, emulated.batch_size, 1), hardware, Group()
        )
        self._sample_bytes = world.from_root(lambda: _stored_bytes(description, settings.data))
        self._seed = world.from_root(lambda: secrets.randbelow(2**31) if settings.seed is None else settings.seed)
        self._passes = 0
        self._obstacle: str | None = None  # why the cache could not be emptied
        self._trials: list[Document] = []

    def _bounds(self) -> dict[str, int]:
        """Return the most accelerators that a rank can have, for each limiting reason."""
        world, emulated, feed = self._world, self._emulated, self._feed
        needed = (_FEWEST_ROUNDS * wave(emulated) + 1) * emulated.batch_size
        batch_bytes = expected_bytes(self._source, emulated.batch_size, self._benchmark)
        batches = 3 * emulated.workers + 4  # in the ring, and one that each worker is reading
        room = 0.8 * spare_bytes() / (batches * batch_bytes + (emulated.workers + 1) * _PROCESS_BYTES)
        bounds = {
            "data": self._source.count // (needed * world.size),
            "memory": max(1, int(min(self._world.group.all_gather_object(room / len(world.node))))),
        }
        asked, key = feed.accelerators or feed.most, "feed.accelerators" if feed.accelerators else "feed.most"
        least, problem = feed.accelerators or world.size, None
        if asked and (asked < world.size or least % world.size):
            problem = f"{key} is {asked}, but each of the {world.size} ranks has equally many; give a multiple"
        elif bounds["data"] * world.size < least:
            key = " (data.generate.train)" if GENERATED in self._data.deviations else ""
            problem = (
                f"{self._source.count} training samples are too few for {least} accelerator(s), which need {needed} "
                f"each; use more data{key}, or lower batch_size or data.workers"
            )
        elif bounds["memory"] * world.size < least:
            problem = f"the memory holds the loaders of only {bounds['memory'] * world.size} accelerators; lower {key}"
        if problem:
            raise world.agreed(InputError(problem))
        return {"search": asked // world.size, **bounds} if asked else bounds

    def _pass(self, each: int, seconds: float) -> CountedWindow:
        """Run one pass, in which no sample is read twice and none is cached at the start."""
        world, emulated, source, cache = self._world, self._emulated, self._source, self._settings.cache
        count, size = each * world.size, emulated.batch_size
        steps = min(source.count // (count * size), math.ceil(seconds / emulated.step_seconds) + 8 * wave(emulated))
        order = self._benchmark.sampler.permutation(source.count, self._passes, self._seed)
        mine = order[: count * steps * size].reshape(count, steps * size)[world.rank * each : (world.rank + 1) * each]
        self._passes += 1
        world.group.barrier()  # every loader of the pass before has ended
        if not cache.command or world.local_rank == 0:
            paths = sorted({str(source.path(index)) for index in mine.ravel().tolist()})
            obstacle = flushing.flush(self._settings, [flushing.FileGroup(paths)], world.watchdog.progress)
            self._obstacle = obstacle or self._obstacle
        with contextlib.closing(Accelerators(each, source, self._benchmark)) as own:
            return run_pass(own, mine.tolist(), emulated, seconds, world)

    def _trial(self, each: int) -> float:
        world, emulated, wanted = self._world, self._emulated, self._feed.seconds
        steps, seconds, busy = 0, 0.0, 0.0
        for _ in range(_PASSES):
            window = self._pass(each, wanted - seconds)
            longest = max(self._world.group.all_gather_object(window.seconds))
            steps, seconds = steps + window.steps, seconds + longest
            busy += longest * max(self._world.group.all_gather_object(window.processor_load))
            if seconds >= 0.8 * wanted:
                break
        count, utilisation = each * world.size, min(1.0, steps * emulated.step_seconds / seconds)
        rate = count * emulated.batch_size * steps / seconds
        self._trials.append(
            {
                "accelerators": count,
                "utilisation": utilisation,
                "holds": utilisation >= emulated.utilisation,
                "samples_per_second": rate,
                "bytes_per_second": rate * self._sample_bytes,
                "seconds": seconds,
                "processor_load": busy / seconds,
            }
        )
        Progress(world.is_root).say(
            f"{count:5} accelerator(s): {utilisation:6.1%} busy, {rate:,.0f} samples/s, "
            f"{byte_size(rate * self._sample_bytes)}/s"
        )
        return utilisation

    def _barrier_seconds(self) -> float:
        times = []
        for _ in range(9):
            began = time.perf_counter()
            self._world.group.barrier()
            times.append(time.perf_counter() - began)
        return statistics.median(times)

    def run(self) -> Document:
        world, emulated, source, bounds = self._world, self._emulated, self._source, self._bounds()
        limit = min(bounds, key=bounds.__getitem__)
        if self._feed.accelerators:
            self._trial(bounds["search"])
        else:
            search.largest(self._trial, emulated.utilisation, bounds[limit])
        ordered = sorted(self._trials, key=lambda trial: trial["accelerators"])
        held = [trial for trial in ordered if trial["holds"]]
        if failed := [trial for trial in ordered if not trial["holds"]]:
            limit = "processor" if failed[0]["processor_load"] > _BUSY else "storage"
        best, size = held[-1] if held else failed[0], round(self._sample_bytes * source.count)
        node_memory = psutil.virtual_memory().total if world.local_rank == 0 else 0
        memory = sum(world.group.all_gather_object(node_memory))
        dropped = not world.group.count(self._obstacle is not None)
        generated = GENERATED in self._data.deviations
        warnings = {
            f"the data ({byte_size(size)}) would fit in memory ({byte_size(memory)}), so caches of the storage or of a "
            "hypervisor may have served it": size <= memory,
            f"MLPerf Storage wants data of {_TIMES_MEMORY} times the memory, which is "
            f"{byte_size(_TIMES_MEMORY * memory)}": memory < size < _TIMES_MEMORY * memory,
            f"MLPerf Storage wants {_STEPS_EACH} batches an accelerator, and the data has fewer": (
                source.count < _STEPS_EACH * emulated.batch_size * best["accelerators"]
            ),
            f"the page cache was not emptied: {self._obstacle or 'not on every node'}": not dropped,
            f"a published rate is for the official samples, but {' and '.join(texts(self._data.deviations))}": (
                emulated.name is not None and bool(self._data.deviations)
            ),
            "the ranks need over half a step just to keep in step, which lowers the result; raise batch_size": (
                self._barrier_seconds() > emulated.step_seconds / 2
            ),
            "data.stage_dir is not used; to measure that disk, put the data there and name it in data.dir": (
                self._settings.data.stage_dir is not None
            ),
        }
        return {
            "format": versions.FEED.version,
            "benchmark": self._name,
            "accelerators": best["accelerators"] if held else 0,
            "limited_by": limit,
            **{key: best[key] for key in ("utilisation", "samples_per_second", "bytes_per_second")},
            "required_utilisation": emulated.utilisation,
            "accelerator": emulated.name,
            **{key: getattr(emulated, key) for key in ("step_seconds", "batch_size", "workers")},
            "nodes": world.node_count,
            "data": {
                "dir": str(self._settings.data.dir or source.path(0).parent),
                "generated": generated,
                "packed": datasets.is_packed(self._settings.data.dir),
                "samples": source.count,
                "bytes": size,
            },
            "memory_bytes": memory,
            "fits_in_memory": size <= memory,
            "caches_dropped": dropped,
            "trials": self._trials,
            "warnings": [text for text, applies in warnings.items() if applies],
            "out": str(self._settings.out),
        }


def _claim(out: Path, held: contextlib.ExitStack) -> None:
    files.check_writable(out, "out")
    held.enter_context(files.answering(out / FILE))


def measure(description: Description, asked: Settings, feed: Feed, emulated: Accelerator) -> Document | None:
    """Run one rank of the measurement. Rank 0 writes the result to `out`, and returns it."""
    with contextlib.suppress(ValueError, OSError):  # three descriptors an accelerator
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    backend = "mpi" if asked.backend == "mpi" else "gloo"
    settings = dataclasses.replace(asked, device="cpu", backend=backend, threads=1)
    with join(settings) as world, contextlib.ExitStack() as stack:
        out = settings.out or world.from_root(lambda: RUNS.absolute() / fresh_name(f"{description.name}-feed"))
        world.from_root(lambda: _claim(out, stack))
        settings.out, scratch = out, out / f"feed-data-{world.from_root(lambda: secrets.token_hex(4))}"
        if world.is_root:
            stack.callback(shutil.rmtree, scratch, ignore_errors=True)
        data = world.from_root(lambda: find_data(description, settings, Batching(1, 1, 1), scratch, world))
        if not settings.data.given:
            settings.data = dataclasses.replace(settings.data, dir=scratch)
        document = _Measurement(description, settings, feed, emulated, data, world).run()
        if not world.is_root:
            return None
        files.write_json(out / FILE, document)
        return document
