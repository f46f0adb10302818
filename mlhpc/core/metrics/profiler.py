"""Profiler traces of the steps that `profile.steps` chooses."""

import itertools
from collections.abc import Callable, Iterator
from pathlib import Path

from torch import profiler

from mlhpc.core.config.settings import ProfileSettings
from mlhpc.core.data.loading.ring import Batch
from mlhpc.core.distributed.world import World
from mlhpc.utils import files


class Tracer:
    """Writes a file in Chrome's trace format for each stretch of chosen steps within an epoch."""

    def __init__(self, settings: ProfileSettings, world: World, folder: Path, say: Callable[[str], None]) -> None:
        self._spans = settings.spans if world.rank in settings.ranks else []
        self._world, self._folder, self._say = world, folder, say

    def watching(self, batches: Iterator[Batch], steps: range) -> Iterator[Batch]:
        """Yield the batches of these steps. A step lasts from the request for its batch to that for the next."""
        if self._spans:
            for chosen, group in itertools.groupby(steps, lambda step: any(step in span for span in self._spans)):
                stretch = list(group)
                yield from self._traced(batches, stretch) if chosen else itertools.islice(batches, len(stretch))
        yield from batches

    def _traced(self, batches: Iterator[Batch], steps: list[int]) -> Iterator[Batch]:
        activities = [profiler.ProfilerActivity.CPU]
        if self._world.hardware.on_gpu:
            activities.append(getattr(profiler.ProfilerActivity, self._world.hardware.device.type.upper()))
        with profiler.profile(activities=activities, record_shapes=True) as trace:
            for step in steps:
                with profiler.record_function(f"step {step}"):
                    with profiler.record_function("wait for data"):
                        batch = next(batches)
                    yield batch
        path = self._folder / f"rank{self._world.rank}-steps{steps[0]}-{steps[-1]}.pt.trace.json"
        try:
            self._folder.mkdir(exist_ok=True)
            with self._world.watchdog.computing(), files.replacing(path) as aside:
                trace.export_chrome_trace(str(aside))
            self._say(f"wrote the trace {path}")
        except (OSError, RuntimeError) as error:
            self._say(f"warning: cannot write the trace {path} ({error}); the run goes on")
