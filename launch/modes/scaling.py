"""Strong scaling: a time to solution at each of several sizes, in `ranks-<n>/` under one folder."""

import dataclasses
import functools
import statistics
from collections.abc import Sequence
from pathlib import Path

from mlhpc.cluster import slurm
from mlhpc.errors import InputError
from mlhpc.formats import launch_record, versions
from mlhpc.formats.launch_record import SUCCESS, Document
from mlhpc.formats.reasons import StopReason
from mlhpc.launch.config import resources
from mlhpc.launch.config.layout import Machine
from mlhpc.launch.config.settings import SWEEP
from mlhpc.launch.modes.base import Ending, Mode, undone_if_refused
from mlhpc.launch.modes.scored import ScoredMode, conclude
from mlhpc.launch.modes.stage import Stage
from mlhpc.launch.supervisor import state
from mlhpc.launch.supervisor.campaign import SWEEP_FILE
from mlhpc.launch.supervisor.loop import Stop
from mlhpc.submission import Result
from mlhpc.submission.reading.run import NOT_CONVERGED
from mlhpc.utils.text import counted

GRID = "grid"  # the `kind` of the other sweep's index


def is_grid(out: Path) -> bool:
    return (out / SWEEP_FILE).exists() and versions.SWEEP.read(out / SWEEP_FILE).get("kind") == GRID


def _folder(out: Path, ranks: int) -> Path:
    return out / f"ranks-{ranks}"


def _refuse_other_launches(out: Path) -> None:
    if launch_record.exists(out):
        raise InputError(f"{out} holds a single launch, so a sweep cannot go there; choose another out")
    if is_grid(out):
        raise InputError(f"{out} holds a grid; give its settings as lists again, or choose another out")


def _sizes(out: Path) -> list[int]:
    found = versions.SWEEP.read(out / SWEEP_FILE).get("ranks")
    if not isinstance(found, list) or not all(isinstance(size, int) and size > 0 for size in found):
        raise InputError(f"{out / SWEEP_FILE} is damaged; launch the sweep again")
    return found


def _row(out: Path, ranks: int) -> Document:
    folder = _folder(out, ranks)
    record = launch_record.read(folder) if launch_record.exists(folder) else None
    runs = record.instances if record else []
    converged = [run for run in runs if run.status == SUCCESS]
    minutes, basis = record.score.get("tts_raw_minutes") if record and record.score else None, "score"
    timed = converged or [run for run in runs if run.missed_target]
    if minutes is None and timed:
        minutes = statistics.median(run.seconds or 0 for run in timed) / 60
        basis = "median" if converged else NOT_CONVERGED
    return {
        "ranks": ranks,
        "folder": str(folder),
        "global_batch_size": record and record.global_batch_size,
        "runs": len(runs),
        "converged": len(converged),
        "epochs": statistics.mean(run.epochs or 0 for run in timed) if timed else None,
        "minutes": minutes,
        "basis": minutes and basis,
        "whole_epochs": all(run.stop_reason != StopReason.MAX_STEPS.value for run in timed),
        "speed_up": None,
        "efficiency": None,
        "state": state.of_record(folder, record)["state"] if record else "submitted",
    }


class ScalingMode(Mode):
    command = SWEEP
    sizes: list[ScoredMode]

    def plan(self, machine: Machine) -> None:
        """Plan every size. A rank has the same cores at each: those that it has at the largest."""
        request = self.request
        _refuse_other_launches(request.out)
        site = {"ranks_per_node": resources.lay_out(request, machine).ranks_per_node}
        say_once, self.sizes = functools.cache(self.say), []
        for ranks in sorted(request.launch.ranks):
            sized = request.with_values(out=str(_folder(request.out, ranks)), launch={"ranks": [ranks]}, site=site)
            if request.launch.separate_jobs:  # each job asks only for its own nodes
                sized = sized.with_values(site={"nodes": None})
            self.sizes.append(ScoredMode(sized, say_once))
            try:
                self.sizes[-1].plan(machine)
            except InputError as error:
                raise InputError(f"at {counted(ranks, 'rank')}: {error}") from None
            self.sizes[-1].say = self.say
        self.overall = dataclasses.replace(self.sizes[-1].overall, request=request)

    def stages(self) -> list[Stage]:
        return list(self.sizes)

    def jobs(self) -> list[Mode]:
        return list(self.sizes) if self.request.launch.separate_jobs else [self]

    def _announce(self) -> None:
        out = self.request.out
        out.mkdir(parents=True, exist_ok=True)
        with launch_record.locked(out):
            _refuse_other_launches(out)
            known = _sizes(out) if self.holds(out) else []
            versions.SWEEP.write(out / SWEEP_FILE, {"ranks": sorted({*known, *self.request.launch.ranks})})

    def submit(self, after: Sequence[str]) -> tuple[Path, list[str]]:
        out, (first, *others) = self.request.out, self.jobs()
        with undone_if_refused(out / SWEEP_FILE):
            self._announce()
            jobs = [self._send(out, after)] if first is self else first.submit(after)[1]
        for other in others:
            jobs += other.submit(after)[1]
        for size in self.sizes:
            size.keep_settings()
        return out, jobs

    def run(self, stop: Stop) -> Ending:
        request, results = self.request, list[Result]()
        self._announce()
        for size in self.sizes:
            may_requeue = stop.is_warning and request.launch.requeues > slurm.restarts()
            if stop.cause is None or not results or may_requeue:
                size.supervise(stop)
                if self._requeue(stop):
                    return Ending(request.out, ok=True)
                results.append(conclude(size.request.out))
        ok = stop.cause is None and all(result.has_score for result in results)
        return Ending(request.out, ok, results, wants_report=True)

    @staticmethod
    def holds(out: Path) -> bool:
        return (out / SWEEP_FILE).exists() and not is_grid(out)

    @staticmethod
    def has_result(out: Path) -> bool:
        folders = (_folder(out, ranks) for ranks in _sizes(out))
        return all(ScoredMode.holds(folder) and ScoredMode.has_result(folder) for folder in folders)

    @staticmethod
    def status(out: Path) -> Document:
        """Give each size its speed-up and efficiency against the smallest size that did the same work."""
        rows = [_row(out, ranks) for ranks in _sizes(out)]
        timed = [row for row in rows if row["minutes"] and row["whole_epochs"]]
        # A time to the target cannot be compared with a time for max_epochs, so those count only if no size converged.
        timed = [row for row in timed if row["converged"]] or timed
        for row in timed:
            row["speed_up"] = timed[0]["minutes"] / row["minutes"]
            row["efficiency"] = row["speed_up"] * timed[0]["ranks"] / row["ranks"]
        overall = min((row["state"] for row in rows), key=state.BY_URGENCY.index)
        return {"format": versions.ANSWER.version, "out": str(out), "state": overall, "metric": SWEEP, "sizes": rows}
