"""Running `mlhpc doctor` on a site's nodes, and the health check that chooses the nodes of a launch with spares."""

import contextlib
import itertools
import json
import math
import re
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mlhpc.core.config import overrides, schema
from mlhpc.launch.backends.base import Backend, Handle
from mlhpc.launch.config.settings import Say
from mlhpc.launch.supervisor.output import quotes
from mlhpc.utils import process
from mlhpc.utils.text import counted

Hosts = Sequence[str]
_MOST_SUSPECTS = 32  # to try without a node that is known to work: beyond that the fault is not a few nodes'
_LEAVE_SECONDS = 5
_USUAL_WAIT = 120.0  # of a doctor, for a node or for a probe, unless timeout.start is set
_WAITS = 3  # that it may take in all, so that it can name a hung node itself
_CHECKED = ("device", "backend", "data.dir", "data.stage_dir")


@dataclass(frozen=True)
class Visit:
    """What one doctor reported on a group of nodes."""

    answer: dict[str, Any] | None
    failure: str = ""  # why there is no answer


Examine = Callable[[Sequence[Hosts]], list[Visit]]  # all the groups at once


@dataclass
class HealthCheck:
    good: list[str]
    excluded: dict[str, str] = field(default_factory=dict)  # node: why
    last: Visit = Visit(None)  # to the good nodes together

    def exclude(self, reasons: dict[str, str]) -> None:
        self.excluded |= reasons
        self.good = [host for host in self.good if host not in reasons]

    @property
    def failed_checks(self) -> list[str]:
        return [text for text, _ in _failed_checks(self.last.answer or {})]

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


def _failed_checks(answer: dict[str, Any]) -> list[tuple[str, list[str]]]:
    """Return the text of each failed check, with the nodes that it blames."""
    failed = (check for check in answer.get("checks", []) if check["status"] == "fail")
    return [(f"{check['name']}: {check['detail']}", check.get("exclude", [])) for check in failed]


def _named(answer: dict[str, Any], group: Hosts) -> dict[str, str]:
    """Return the nodes that a doctor excludes, with the reasons. Unlike Slurm's, its names may have a domain."""
    known = {host.partition(".")[0]: host for host in group} | {host: host for host in group}
    reasons = {}
    for name in answer["exclude"]:
        if host := known.get(name) or known.get(name.partition(".")[0]):
            own = [text for text, blamed in _failed_checks(answer) if name in blamed]
            reasons[host] = "; ".join(own) or "the doctor excludes it"
    return reasons


def _culprits(hosts: list[str], examine: Examine) -> dict[str, str]:
    """Find the nodes that keep a doctor from answering, in a few rounds and some 2 sqrt(n) steps.

    A suspect is tried beside a node that works, as one whose network is down would pass alone.
    """

    def passing(groups: Sequence[Hosts]) -> set[str]:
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


def check(hosts: Sequence[str], needed: int, examine: Examine, say: Say) -> HealthCheck:
    """Leave nodes out until a doctor has passed all the rest together, or too few remain."""
    found, unexplained = HealthCheck(list(hosts)), 0
    while len(found.good) >= needed and unexplained < 2:
        (found.last,) = examine([found.good])
        if found.last.answer:
            if not (bad := _named(found.last.answer, found.good)):
                break
        else:
            say(f"{found.last.failure}; looking for the cause among {counted(len(found.good), 'node')}")
            bad = _culprits(found.good, examine)
            unexplained += not bad
        found.exclude(bad)
        for host, why in bad.items():
            say(f"leaving out {host}: {why}")
    return found


def report_in(text: str) -> dict[str, Any] | None:
    """Find a doctor's report among the lines that modules, containers and launchers print around it."""
    for start in re.finditer(r"(?m)^\{", text):
        with contextlib.suppress(ValueError):
            document = json.JSONDecoder().raw_decode(text, start.start())[0]
            if isinstance(document.get("exclude"), list):
                return document
    return None


@dataclass
class Doctors:
    """Runs a doctor on each of several groups of nodes at once."""

    backend: Backend
    arguments: Sequence[str]
    folder: Path  # for their output
    patience: float
    bound: bool = False  # see Backend.start_tasks
    tick: Callable[[], None] = lambda: None  # is called while they work, and may raise to end them
    _numbers: Iterator[int] = field(default_factory=itertools.count)

    @classmethod
    def for_health_check(cls, backend: Backend, folder: Path, tick: Callable[[], None]) -> "Doctors":
        values = schema.flat(backend.request.settings)
        timeouts = {"start": _USUAL_WAIT} | backend.request.values.get("timeout", {})
        given = {"out": str(folder)} | {key: values[key] for key in _CHECKED if values[key] is not None}
        given |= {f"timeout.{name}": timeouts[name] for name in ("start", "silence") if name in timeouts}
        return cls(backend, ["--quick", *overrides.words(given)], folder, _WAITS * timeouts["start"], tick=tick)

    def _visit(self, handle: Handle, output: Path, began: float) -> Visit | None:
        """Return the doctor's outcome, or None while it may still answer. A report counts even if srun hangs."""
        status = handle.status()
        if answer := report_in(output.read_text(errors="replace")):
            return Visit(answer)
        if status is None and time.monotonic() - began < self.patience:
            return None
        quoted = quotes(output.with_suffix(".txt"))
        said = quoted.ours or quoted.complaint
        ended = f"gave no answer in {self.patience:g} s" if status is None else process.ending(status)
        return Visit(None, f"the doctor {ended} ({said})" if said else f"the doctor {ended}")

    def __call__(self, groups: Sequence[Hosts]) -> list[Visit]:
        self.folder.mkdir(parents=True, exist_ok=True)
        started: list[tuple[Handle, Path, float]] = []
        visits: dict[int, Visit] = {}
        try:
            for group in groups:
                output, nodes = self.folder / f"{next(self._numbers)}.json", f"--nodes={','.join(group)}"
                command = self.backend.rank_command("mlhpc", "doctor", "--json", nodes, *self.arguments)
                started.append((self.backend.start_tasks(command, group, self.bound, output), output, time.monotonic()))
                time.sleep(0.05)  # each is a request to Slurm's controller
                self.tick()
            while len(visits) < len(started):
                time.sleep(0.2)
                self.tick()
                for place, entry in enumerate(started):
                    if place not in visits and (visit := self._visit(*entry)):
                        visits[place] = visit
            _wait_for([started[place][0] for place, visit in visits.items() if visit.answer])
        finally:
            handles = [handle for handle, _, _ in started]
            for handle in handles:
                handle.end()
            _wait_for(handles)
            for handle in handles:
                handle.abandon()
        return [visits[place] for place in range(len(started))]


def _wait_for(handles: Sequence[Handle]) -> None:
    process.comes_true(lambda: all(handle.status() is not None for handle in handles), _LEAVE_SECONDS)
