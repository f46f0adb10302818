"""A time to solution or a throughput: one folder of runs, which is scored at the end."""

import contextlib
import os
from collections.abc import Sequence
from pathlib import Path

from mlhpc.cluster import slurm
from mlhpc.errors import InputError, MlhpcError
from mlhpc.formats import launch_record
from mlhpc.formats.launch_record import SUCCESS, Document
from mlhpc.launch.config.layout import Machine
from mlhpc.launch.modes.base import Ending, withdraw
from mlhpc.launch.modes.plan import Plan, in_array, in_folder, plan
from mlhpc.launch.modes.stage import Entered, Shorten, Stage
from mlhpc.launch.supervisor import campaign, recovery, state
from mlhpc.launch.supervisor.loop import Stop
from mlhpc.submission import Result, check


def conclude(out: Path) -> Result:
    """Score and check the folder, and record the figures for `mlhpc status`."""
    (result,) = check(out)
    figures = {key: value for key, value in result.document().items() if not isinstance(value, list | dict)}
    with contextlib.suppress(OSError), launch_record.editing(out) as record:
        record.score = {**figures, "has_score": result.has_score, "errors": result.document()["errors"]}
    return result


class ScoredMode(Stage):
    def plan(self, machine: Machine) -> None:
        self.overall = plan(self.request, machine, self.say)

    def parts(self) -> list[Plan]:
        return [self.overall]

    def first_seed(self, index: int) -> int | None:
        return None if self.request.settings.seed is None else self.request.settings.seed + index

    def is_unfinished(self) -> bool:
        out = self.request.out
        return not launch_record.exists(out) or campaign.runs_to_make(self.request, launch_record.read(out)) > 0

    def shortened(self, out: Path, shorten: Shorten) -> "ScoredMode":
        overall = shorten(self.overall, out)
        short = ScoredMode(overall.request, self.say)
        short.overall = overall
        return short

    def script(self, array: int | None = None) -> str:
        return super().script(self.overall.runs if self.request.launch.separate_jobs else None)

    def _move_in(self, in_job: bool) -> bool:
        """Claim the launch's folder, and return whether its record is new."""
        self.overall, is_new = in_folder(self.overall, self.say, in_job)
        self.request = self.overall.request
        return is_new

    def submit(self, after: Sequence[str]) -> tuple[Path, list[str]]:
        is_new = self._move_in(in_job=False)
        out = self.request.out
        try:
            job = self._send(out, after)
        except InputError:
            if is_new:
                withdraw(out / launch_record.LAUNCH_FILE)
            raise
        with launch_record.editing(out) as record:
            record.jobs.append(job)
        self.keep_settings()
        return out, [job]

    def record_refusal(self, error: MlhpcError) -> None:
        out, job = self.request.out, os.environ.get("SLURM_ARRAY_JOB_ID") or slurm.job_id()
        if job and self.holds(out) and job in launch_record.read(out).jobs:
            with launch_record.editing(out) as record:
                record.refusal = {"job": job, "reason": str(error)}

    def _claim(self) -> None:
        self._move_in(in_job=self.request.site.kind == "slurm")

    def _enlist(self, supervisor: str) -> tuple[Entered, int]:
        request = self.request
        if not request.launch.requeues:
            return [], self.overall.runs
        owed = campaign.runs_to_make(request, launch_record.read(request.out))
        resumed = campaign.take_over(request.out, supervisor, owed)
        return [(run, request) for run in resumed], owed - len(resumed)

    def run(self, stop: Stop) -> Ending:
        self.supervise(stop)
        out = self.request.out
        if self._requeue(stop):
            return Ending(out, ok=True)
        result = conclude(out)
        ok = result.has_score
        if in_array(self.request):  # the score comes with the array's last job
            record = launch_record.read(out)
            mine = {entry.name for entry in record.supervisors if entry.job == slurm.job_id()}
            ok = any(run.status == SUCCESS and run.supervisor in mine for run in record.instances)
        return Ending(out, ok and stop.cause is None, [result], wants_report=True)  # a stopped run may count as invalid

    @staticmethod
    def holds(out: Path) -> bool:
        return launch_record.exists(out)

    @staticmethod
    def has_result(out: Path) -> bool:
        record = launch_record.read(out)
        if any(entry.works_from for entry in record.supervisors[-1:]):  # a grid does not score its points
            return any(run.status == SUCCESS for run in record.instances)
        return bool(record.score and record.score["has_score"])

    @staticmethod
    def status(out: Path) -> Document:
        record = recovery.as_it_stands(out)
        kept = ("benchmark", "metric", "trial", "trial_because", "deviations", "gate", "doctor", "score")
        return {
            **state.of_record(out, record),
            **{key: getattr(record, key) for key in kept},
            "instances": [state.of_run(out, instance) for instance in record.instances],
        }
