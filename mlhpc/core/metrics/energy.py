"""Adds up joules from counters that wrap, fail, and are read by several runs at once."""

import collections
import contextlib
import fcntl
import os
import secrets
import tempfile
import time
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from mlhpc.core.metrics.counters import CRAY, NVML, Counter
from mlhpc.utils import files

SHARED_MEMORY = Path("/dev/shm")
_WRAP_SECONDS = 60  # the shortest range of a RAPL counter, 65 kJ, lasts that long at 1.1 kW


class _Readers:
    """The runs on this node that are on the clock. Each holds a lock on a file that lists the counters it reads."""

    def __init__(self, parts: Iterable[str]) -> None:
        home = SHARED_MEMORY if os.access(SHARED_MEMORY, os.W_OK) else Path(tempfile.gettempdir())
        self._folder = home / f"mlhpc-meters-{os.getuid()}"
        self._folder.mkdir(mode=0o700, exist_ok=True)
        self._path = self._folder / secrets.token_hex(8)
        aside = self._path.with_name(f".{self._path.name}")  # seen unlocked, it would be taken for a dead run's
        self._entry = aside.open("x", encoding="utf-8")
        print(*parts, file=self._entry, flush=True)
        files.try_lock(self._entry, fcntl.LOCK_EX)
        aside.rename(self._path)

    def others(self) -> collections.Counter[str]:
        """Return how many other runs read each counter."""
        readers: collections.Counter[str] = collections.Counter()
        for path in self._folder.glob("[!.]*"):
            with contextlib.suppress(OSError), path.open(encoding="utf-8", errors="replace") as entry:
                if path == self._path:
                    continue
                if files.try_lock(entry, fcntl.LOCK_SH):
                    path.unlink()
                else:
                    readers.update(entry.read().split())
        return readers

    def leave(self) -> None:
        with contextlib.suppress(OSError), self._entry:
            self._path.unlink()


class _Total:
    """One counter's joules since its first reading, which become None once they cannot be known."""

    def __init__(self, counter: Counter) -> None:
        self.counter = counter
        self._ticks, self._read_at = self._read(), time.monotonic()
        self.joules: float | None = None if self._ticks is None else 0.0

    def _read(self) -> int | None:
        """Read the counter, trying again since Cray's files refuse a read that meets an update."""
        return next((ticks for _ in range(3) if (ticks := self.counter.read()) is not None), None)

    def advance(self, share: float, last: bool) -> None:
        if self.joules is None or self._ticks is None:
            return
        ticks, now, limit = self._read(), time.monotonic(), self.counter.wraps_at
        if ticks is None:  # the next reading makes up for it, if there is one
            self.joules = None if last else self.joules
            return
        step = ticks - self._ticks
        if step < 0 and limit:
            step += limit
        was_reset, may_have_lapped = step < 0, limit and now - self._read_at > _WRAP_SECONDS
        self.joules = (
            None if was_reset or may_have_lapped else self.joules + share * step * self.counter.joules_per_tick
        )
        self._ticks, self._read_at = ticks, now


class EnergyMeter:
    """Counts from when it is made. What a counter gains between two samples is split evenly among all who read it."""

    def __init__(self, counters: Sequence[Counter]) -> None:
        self._totals = [_Total(counter) for counter in counters]
        self._readers: _Readers | None = None
        if parts := [each.counter.part for each in self._totals if each.joules is not None]:
            with contextlib.suppress(OSError):  # without the list of readers the share is unknown, and so is the energy
                self._readers = _Readers(parts)

    def sample(self, last: bool = False) -> None:
        if self._readers is not None:
            others = self._readers.others()
            for each in self._totals:
                each.advance(1 / (1 + others[each.counter.part]), last)

    def stop(self) -> dict[str, float]:
        """Return the joules of each source whose counters all worked. One that stands still, as in VMs, did not."""
        if self._readers is None:
            return {}
        self.sample(last=True)
        self._readers.leave()
        self._readers = None
        failed = {each.counter.source for each in self._totals if not each.joules}
        joules: dict[str, float] = collections.defaultdict(float)
        for each in self._totals:
            if each.joules and each.counter.source not in failed:
                joules[each.counter.source] += each.joules
        return dict(joules)


def total(by_source: Mapping[str, tuple[float, int]], ranks: int, nodes: int) -> tuple[float | None, list[str]]:
    """Return a run's joules and their sources, given each source's joules and the number of ranks that read it.

    A source counts if every node gave it, or for GPUs every rank, and if no other contains it.
    """
    sources = [source for source, (_, readers) in by_source.items() if readers == (ranks if source == NVML else nodes)]
    if CRAY in sources:
        sources = [CRAY]
    return (sum(by_source[source][0] for source in sources) if sources else None), sources
