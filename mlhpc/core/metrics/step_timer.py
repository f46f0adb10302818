"""Timing the steps of the real training loop. A GPU is timed by events, for which the host need not wait."""

import contextlib
import math
import socket
import time
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from mlhpc.core.config.settings import Batching
from mlhpc.core.data.loading.ring import Batch
from mlhpc.core.distributed.device import Moment, Span, moment, seconds_in
from mlhpc.core.distributed.world import World
from mlhpc.core.metrics import step_figures
from mlhpc.formats.timing import Timing, Updates

_UNREAD = 4  # updates whose events are left alone, since a GPU may still be at work on them


@dataclass(frozen=True)
class Window:
    """The steps to time. They end after `most`, or once both `fewest` steps and `seconds` have passed."""

    warmup: int  # steps that come first, and are not timed
    most: int
    fewest: int = 1
    seconds: float = math.inf
    stride: int = 1  # if the time ends it, the steps are a multiple of this
    period: int = 1  # updates that differ in their work by design, which is no noise
    overrun: int = 0  # steps that still follow a request to stop, since a GPU's ranks learn of it late


class Untimed:
    """What the training loop tells a timer. An ordinary run has this one, which does nothing."""

    def fetching(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        """Yield an epoch's batches."""
        return batches

    def updating(self) -> contextlib.AbstractContextManager[object]:
        """Enclose the all-reduce and the optimiser's step."""
        return contextlib.nullcontext()

    def has_enough(self) -> bool:
        """Tell whether the step under way should be the last."""
        return False

    def end_step(self, step_in_epoch: int, load: int) -> None:
        """Close a step, which counts from 1 and had this many elements in its batch."""

    def add_loss(self, loss: float, skipped: bool) -> None:
        """Note the loss of an update, and whether float16 overflowed in it."""


@dataclass
class _OpenUpdate:
    """An update whose times have not been read."""

    steps: list[Span] = field(default_factory=list)
    waits: list[Span] = field(default_factory=list)
    collectives: list[Span] = field(default_factory=list)  # outside `update`
    update: list[Span] = field(default_factory=list)
    collectives_in_update: list[Span] = field(default_factory=list)
    samples: int = 0
    load: int = 0


class StepTimer(Untimed):
    def __init__(self, world: World, batching: Batching, epoch_length: int, window: Window) -> None:
        self.losses: list[float] = []  # from the very first update, up to the first that was skipped
        self.on_warm: Callable[[], object] = lambda: None  # called as the first timed step begins
        self.on_step: Callable[[int], object] = lambda timed: None
        self._world, self._batching, self._epoch_length, self._window = world, batching, epoch_length, window
        self._device, self._stopwatch = world.hardware.device, world.group.stopwatch
        self._updates, self._step_counts = Updates(), list[int]()
        self._open, self._unread = _OpenUpdate(), deque[_OpenUpdate]()
        self._steps, self._has_skipped = 0, False
        self._warm_since: float | None = None
        self._began: Moment = 0.0  # the step under way

    def fetching(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        self._began = moment(self._device)
        for batch in batches:
            if self._warm_since is None and self._steps == self._window.warmup:
                self._warm_since, self._open = time.perf_counter(), _OpenUpdate()
                self.on_warm()
            self._open.waits.append((self._began, moment(self._device)))
            self._stopwatch.spans = self._open.collectives
            yield batch

    @contextlib.contextmanager
    def updating(self) -> Iterator[None]:
        began, self._stopwatch.spans = moment(self._device), self._open.collectives_in_update
        yield
        self._open.update.append((began, moment(self._device)))
        self._stopwatch.spans = self._open.collectives

    def has_enough(self) -> bool:
        window, timed = self._window, self._steps + 1 - self._window.warmup
        if self._warm_since is None or timed < window.fewest or (timed + window.overrun) % window.stride:
            return False
        return time.perf_counter() - self._warm_since >= window.seconds

    def end_step(self, step_in_epoch: int, load: int) -> None:
        ended, per_step = moment(self._device), self._batching.per_step
        drawn = min(per_step, self._epoch_length - (step_in_epoch - 1) * per_step)  # an epoch's last step may be short
        self._open.samples += len(range(self._world.rank, drawn, self._world.size))
        self._open.load += load
        self._open.steps.append((self._began, ended))
        self._began, self._stopwatch.spans = ended, None
        self._steps += 1
        if self._open.update:
            self._close_update(leave_unread=_UNREAD)
        self.on_step(self._steps - self._window.warmup)

    def add_loss(self, loss: float, skipped: bool) -> None:
        if not self._has_skipped and math.isfinite(loss):
            self.losses.append(loss)
        self._has_skipped |= skipped

    def _close_update(self, leave_unread: int) -> None:
        if self._warm_since is not None and self._open.steps:
            self._unread.append(self._open)
        self._open = _OpenUpdate()
        while len(self._unread) > leave_unread:
            self._read(self._unread.popleft())

    def _read(self, closed: _OpenUpdate) -> None:
        with self._world.group.waiting():
            whole = seconds_in(closed.steps)
        wait, update = seconds_in(closed.waits), seconds_in(closed.update)
        outside, inside = seconds_in(closed.collectives), seconds_in(closed.collectives_in_update)
        seconds = {"wait": wait, "passes": whole - wait - update - outside}
        seconds |= {"optimizer": update - inside, "exchange": outside + inside}
        for name, value in seconds.items():
            getattr(self._updates, name).append(round(max(value, 0.0), 7))
        self._updates.samples.append(closed.samples)
        self._updates.load.append(closed.load)
        self._step_counts.append(len(closed.steps))

    def updates(self) -> Updates:
        """Return this rank's timed updates, once the loop has ended."""
        self._close_update(leave_unread=0)
        return self._updates

    def timing(self) -> Timing:
        """Return the figures of all ranks, once the loop has ended. Collective: all ranks must call it."""
        everyone = self._world.group.all_gather_object((socket.gethostname(), step_figures.as_table(self.updates())))
        hosts, tables = zip(*everyone, strict=True)
        return step_figures.summarise(hosts, tables, self._step_counts, self._epoch_length, self._window.period)
