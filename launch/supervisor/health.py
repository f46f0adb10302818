"""Choosing the nodes of a launch that has spares, by a short `mlhpc doctor` with one task on each."""

import contextlib
import itertools
import json
import math
import re
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mlhpc.core.config import schema
from mlhpc.launch.backends import commands
from mlhpc.launch.backends.starters import Processes, Starter
from mlhpc.launch.config.request import Request
from mlhpc.utils import process

Group = Sequence[str]
_MOST_SUSPECTS = 32  # to try without a node that is known to work: beyond that the fault is not a few nodes'
_LEAVE_SECONDS = 5
_USUAL_WAIT = 120.0  # of a doctor, for a node or for a probe, unless timeout.start is set
_WAITS = 3  # that it may take in all, so that it can name a hung node itself
_CHECKED = ("device", "backend", "data.dir", "data.stage_dir")


@dataclass(frozen=True)
class Visit:
    """One doctor's word on a group of nodes."""

    answer: dict[str, Any] | None
    failure: str = ""  # why there is no answer


Examine = Callable[[Sequence[Group]], list[Visit]]  # all the groups at once


@dataclass
class Screening:
    good: list[str]
    excluded: dict[str, str] = field(default_factory=dict)  # node: why
    last: Visit = Visit(None)  # to the good nodes together

    def exclude(self, reasons: dict[str, str]) -> None:
        self.excluded |= reasons
        self.good = [host for host in self.good if host not in reasons]

    @property
    def failed_checks(self) -> list[str]:
        return _failed_checks(self.last.answer or {})

    def document(self) -> dict[str, Any]:
        answer = self.last.answer or {}
        return {
            "time": time.time(),
            "ok": bool(answer.get("ok")),
            "clock_skew_seconds": answer.get("clock_skew_seconds"),
            "excluded": self.excluded,
            "good": self.good,
            "checks": answer.get("checks", []),
        }


def _failed_checks(answer: dict[str, Any]) -> list[str]:
    failed = (check for check in answer.get("checks", []) if str(check["status"]).startswith("fail"))
    return [f"{check['name']}: {check['detail']}" for check in failed]


def _named(answer: dict[str, Any], group: Group) -> dict[str, str]:
    """The nodes that a doctor would leave out. A node's own name may have a domain that Slurm's lacks."""
    known = {host.partition(".")[0]: host for host in group} | {host: host for host in group}
    failed, reasons = _failed_checks(answer), {}
    for name in answer["exclude"]:
        if host := known.get(name) or known.get(name.partition(".")[0]):
            own = [text for text in failed if re.search(rf"(?<![\w-]){re.escape(name)}(?![\w-])", text)]
            reasons[host] = "; ".join(own or failed) or "the doctor excludes it"
    return reasons


def _culprits(hosts: list[str], examine: Examine) -> dict[str, str]:
    """The nodes that keep a doctor from answering, in a few rounds and some 2 sqrt(n) steps.

    A suspect is tried beside a node that works, as one whose network is down would pass alone.
    """

    def passing(groups: Sequence[Group]) -> set[str]:
        return {host for group, visit in zip(groups, examine(groups), strict=True) if visit.answer for host in group}

    size, sound = max(2, math.isqrt(len(hosts))), set[str]()
    if len(hosts) > 3:
        sound = passing([hosts[start : start + size] for start in range(0, len(hosts) - 1, size)])
    if len(hosts) > 2 and not sound:
        few = hosts[:_MOST_SUSPECTS]
        sound = passing(list(itertools.pairwise([*few, few[0]])))
    suspects = [host for host in hosts if host not in sound]
    if not sound and len(suspects) > _MOST_SUSPECTS:
        return {}
    partners = itertools.cycle([[host] for host in hosts if host in sound] or [[]])
    visits = examine([[*partner, host] for host, partner in zip(suspects, partners, strict=False)])
    return {host: visit.failure for host, visit in zip(suspects, visits, strict=True) if not visit.answer}


def screen(hosts: Sequence[str], needed: int, examine: Examine, say: Callable[[str], None]) -> Screening:
    """Leave nodes out until a doctor has passed all the rest together, or too few remain."""
    found, unexplained = Screening(list(hosts)), 0
    while len(found.good) >= needed and unexplained < 2:
        (found.last,) = examine([found.good])
        if found.last.answer:
            if not (bad := _named(found.last.answer, found.good)):
                break
        else:
            say(f"{found.last.failure}; looking for the cause among {len(found.good)} node(s)")
            bad = _culprits(found.good, examine)
            unexplained += not bad
        found.exclude(bad)
        for host, why in bad.items():
            say(f"leaving out {host}: {why}")
    return found


def _answer(output: Path) -> dict[str, Any] | None:
    """Modules and containers may print before it."""
    text = output.read_text(errors="replace")
    for start in re.finditer(r"(?m)^\{", text):
        with contextlib.suppress(ValueError):
            document = json.JSONDecoder().raw_decode(text, start.start())[0]
            if isinstance(document.get("exclude"), list):
                return document
    return None


class Doctors:
    """Runs them. `tick` is called while they work, and may raise to end them."""

    def __init__(self, request: Request, starter: Starter, folder: Path, tick: Callable[[], None]) -> None:
        self._request, self._starter, self._folder, self._tick = request, starter, folder, tick
        self._numbers = itertools.count()
        values, timeouts = schema.flat(request.settings), {"start": _USUAL_WAIT} | request.values.get("timeout", {})
        self._patience = _WAITS * timeouts["start"]
        self._settings = [f"out={folder}", *(f"{key}={values[key]}" for key in _CHECKED if values[key] is not None)]
        self._settings += [f"timeout.{name}={timeouts[name]}" for name in ("start", "silence") if name in timeouts]

    def _visit(self, handle: Processes, output: Path, began: float) -> Visit | None:
        """None while it may still answer. A launcher may never return although rank 0 has spoken."""
        status, patience = handle.status(), self._patience
        if answer := _answer(output):
            return Visit(answer)
        if status is None and time.monotonic() - began < patience:
            return None
        lines = output.with_suffix(".txt").read_text(errors="replace").strip().splitlines()
        # The first error is the cause. The launcher's later ones are of the tasks that it then ended.
        said = next((line for line in lines if "error" in line.lower()), "".join(lines[-1:]) if status else "")[:300]
        ended = f"gave no answer in {patience:g} s" if status is None else process.ending(status)
        return Visit(None, f"the doctor {ended}" + (f" ({said})" if said else ""))

    def __call__(self, groups: Sequence[Group]) -> list[Visit]:
        self._folder.mkdir(parents=True, exist_ok=True)
        environment = commands.environment(self._request.site)
        started: list[tuple[Processes, Path, float]] = []
        visits: dict[int, Visit] = {}
        try:
            for group in groups:
                output = self._folder / f"{next(self._numbers)}.json"
                doctor = commands.doctor(self._request, [f"--nodes={','.join(group)}", *self._settings])
                words = [*self._starter.one_task_each(group), *doctor]
                handle = Processes([(words, environment)], output, gently=True, errors=output.with_suffix(".txt"))
                started.append((handle, output, time.monotonic()))
                time.sleep(0.05)  # each is a request to Slurm's controller
                self._tick()
            while len(visits) < len(started):
                time.sleep(0.2)
                self._tick()
                for place, entry in enumerate(started):
                    if place not in visits and (visit := self._visit(*entry)):
                        visits[place] = visit
            answered = [started[place][0] for place, visit in visits.items() if visit.answer]
            process.comes_true(lambda: all(handle.status() is not None for handle in answered), _LEAVE_SECONDS)
        finally:
            handles = [handle for handle, _, _ in started]
            for handle in handles:
                handle.end()
            process.comes_true(lambda: all(handle.status() is not None for handle in handles), _LEAVE_SECONDS)
            for handle in handles:
                handle.abandon()
        return [visits[place] for place in range(len(started))]
