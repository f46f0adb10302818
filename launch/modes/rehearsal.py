"""A few steps of a launch at its full shape, in a folder beside the real one, of which only the findings are kept."""

import contextlib
import dataclasses
import secrets
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mlhpc.cluster import slurm
from mlhpc.core.config.settings import plan_batches, plan_eval_batch_size
from mlhpc.errors import InputError, MlhpcError
from mlhpc.formats import launch_record, versions
from mlhpc.formats.control import run_files
from mlhpc.formats.launch_record import Document
from mlhpc.launch.config.layout import Machine
from mlhpc.launch.config.settings import THROUGHPUT
from mlhpc.launch.modes import estimate, preflight
from mlhpc.launch.modes.base import Ending, Mode, undone_if_refused
from mlhpc.launch.modes.plan import Plan
from mlhpc.launch.modes.stage import Stage
from mlhpc.launch.supervisor import recovery
from mlhpc.launch.supervisor.loop import Stop
from mlhpc.utils import files

FILE = "rehearsal.json"
_SCRATCH = ".runs-"
_NCCL_TALKS = {"NCCL_DEBUG": "INFO", "NCCL_DEBUG_SUBSYS": "INIT,NET"}  # of the network that it has chosen


def _was_killed(scratch: Path) -> bool:
    with contextlib.suppress(InputError):  # it may be tidying up at this moment
        for folders in ("*", "*/point-*"):
            for file in scratch.glob(f"{folders}/{launch_record.LAUNCH_FILE}"):
                for entry in launch_record.read(file.parent).supervisors:
                    if entry.ended is None:
                        return not recovery.is_alive(file.parent, entry)
    return False


def _shortened(plan: Plan, out: Path, survey: preflight.Survey) -> Plan:
    """Cut a plan down to a few whole updates and as many batches of validation, with a target that cannot be met."""
    request, settings = plan.request, plan.request.settings
    batching = plan_batches(settings, request.ranks, request.description.batch_size, plan.layout.on_gpus)
    steps = -(-request.launch.rehearsal_steps // batching.accumulation) * batching.accumulation
    samples = steps * request.ranks * plan_eval_batch_size(settings, batching, plan.layout.on_gpus)
    # A staged copy of fewer samples could not serve the real launch, and would take its room.
    is_cut = survey.validation is not None and samples < survey.validation and settings.data.stage_dir is None
    runs = plan.layout.slots if request.metric == THROUGHPUT else 1
    short = request.with_values(
        out=str(out),
        max_steps=steps,
        max_epochs=1,
        target=2 if request.description.rules.target.higher_is_better else 0,
        checkpoint={"every": "never"},
        data={"eval_samples": samples} if is_cut else {},
        launch={"requeues": 0, "separate_jobs": False},
        site={"env": _NCCL_TALKS} if plan.layout.on_gpus else {},
    )
    return dataclasses.replace(plan, request=short, runs=runs)


def _keep_output(part: Document, home: Path, folder: Path) -> None:
    for failure in part["failures"]:
        kept = folder / f"output-{home.name}-{failure['index']}.txt"
        with contextlib.suppress(OSError):
            shutil.copyfile(run_files(home, failure["index"]).output, kept)
            failure["output"] = kept.name


class RehearsalMode(Mode):
    def __init__(self, real: Mode) -> None:
        super().__init__(real.request, real.say)
        self._real = real

    def plan(self, machine: Machine) -> None:
        self._real.plan(machine)
        self.overall = self._real.overall

    def stages(self) -> list[Stage]:
        return self._real.stages()

    def summary(self) -> str:
        return f"a rehearsal of {self._real.summary()}"

    def arguments(self) -> list[str]:
        return [*self._real.arguments(), "--rehearse"]

    def _folder(self) -> Path:
        folder = self.request.out.with_name(f"{self.request.out.name}-rehearsal")
        if not self.holds(folder) and folder.is_dir() and any(folder.glob("[!.]*")):
            raise InputError(f"the rehearsal would go to {folder}, which holds something else; choose another out")
        files.check_writable(folder, "the rehearsal")
        return folder

    def _write(self, folder: Path, state: str, **findings: Any) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        head = {"benchmark": self.request.description.name, "metric": "rehearsal", "state": state}
        versions.REHEARSAL.write(folder / FILE, {**head, "parts": [], **findings})

    def submit(self, after: Sequence[str]) -> tuple[Path, list[str]]:
        folder = self._folder()
        with undone_if_refused(folder / FILE):
            self._write(folder, "submitted")
            return folder, [self._send(folder, after)]

    def record_refusal(self, error: MlhpcError) -> None:
        if slurm.job_id() and self.holds(folder := self._folder()):
            self._write(folder, "refused", reason=str(error))

    def _rehearse(self, stage: Stage, out: Path, stop: Stop) -> tuple[list[Document], Document | None]:
        """Return the findings for each part of a stage, and the result of its health check."""
        surveys, findings = preflight.Surveys(), []
        short = stage.shortened(out, lambda plan, home: _shortened(plan, home, surveys.of(plan.request)))
        short.train_flags = ("--time-steps",)
        short.supervise(stop)
        for part, home in zip(stage.parts(), short.homes(), strict=True):
            findings.append(estimate.of_part(part, home, surveys.of(part.request)))
            _keep_output(findings[-1], home, self._folder())
        return findings, launch_record.read(short.homes()[0]).doctor

    def run(self, stop: Stop) -> Ending:
        """Rehearse in a hidden folder, where `score` would not look even if this process were killed."""
        folder = self._folder()
        for old in filter(_was_killed, folder.glob(f"{_SCRATCH}*")):
            shutil.rmtree(old, ignore_errors=True)
        self._write(folder, "running")
        for old in folder.glob("output-*.txt"):
            old.unlink()
        self.say(f"rehearsing in {folder}")
        scratch, stages, doctor = folder / f"{_SCRATCH}{secrets.token_hex(3)}", [], None
        try:
            for stage in self.stages():
                if stop.cause is None:
                    parts, doctor = self._rehearse(stage, scratch / f"ranks-{stage.request.ranks}", stop)
                    stages.append((stage.overall, parts))
        except Exception as error:
            self._write(folder, "refused", reason=str(error))
            raise
        finally:
            shutil.rmtree(scratch, ignore_errors=True)
        findings = estimate.of_launch(stages, is_whole=stop.cause is None)
        self._write(folder, "stopped" if stop.cause else "finished", **findings, doctor=doctor)
        return Ending(folder, findings["ok"])

    @staticmethod
    def holds(out: Path) -> bool:
        return (out / FILE).exists()

    @staticmethod
    def has_result(out: Path) -> bool:
        return bool(versions.REHEARSAL.read(out / FILE).get("ok"))

    @staticmethod
    def status(out: Path) -> Document:
        document = versions.REHEARSAL.read(out / FILE)
        if not (isinstance(document.get("state"), str) and isinstance(document.get("parts"), list)):
            raise InputError(f"{out / FILE} is damaged; rehearse again")
        if document["state"] == "running" and any(map(_was_killed, out.glob(f"{_SCRATCH}*"))):
            document["state"] = "killed"
        return {**document, "out": str(out)}
