"""A few steps of a launch at its full shape, in a folder beside the real one, of which only the findings are kept."""

import contextlib
import dataclasses
import secrets
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from mlhpc.cluster import slurm
from mlhpc.core.config.settings import plan_batches
from mlhpc.errors import InputError, MlhpcError
from mlhpc.formats import launch_record, versions
from mlhpc.formats.control import RunFiles
from mlhpc.formats.launch_record import Document
from mlhpc.launch.config.request import Request
from mlhpc.launch.config.settings import THROUGHPUT
from mlhpc.launch.modes import estimate, grid, preflight, scored, submitting
from mlhpc.launch.modes.plan import Plan, Say
from mlhpc.launch.supervisor import campaign
from mlhpc.launch.supervisor.loop import Stop
from mlhpc.utils import files

FILE = "rehearsal.json"
_SCRATCH = ".runs-"
_NCCL_TALKS = {"NCCL_DEBUG": "INFO", "NCCL_DEBUG_SUBSYS": "INIT,NET"}  # of the network that it has chosen


def folder_of(request: Request) -> Path:
    folder = request.out.with_name(f"{request.out.name}-rehearsal")
    if not (folder / FILE).exists() and folder.is_dir() and any(folder.glob("[!.]*")):
        raise InputError(f"the rehearsal would go to {folder}, which holds something else; choose another out")
    files.check_writable(folder, "the rehearsal")
    return folder


def _was_killed(scratch: Path) -> bool:
    with contextlib.suppress(InputError):  # it may be tidying up at this moment
        for file in (
            *scratch.glob(f"*/{launch_record.LAUNCH_FILE}"),
            *scratch.glob(f"*/point-*/{launch_record.LAUNCH_FILE}"),
        ):
            for entry in launch_record.read(file.parent)["supervisors"]:
                if entry["ended"] is None:
                    return not campaign.is_alive(file.parent, entry)
    return False


def read(folder: Path) -> Document:
    document = versions.REHEARSAL.read(folder / FILE)
    if not (isinstance(document.get("state"), str) and isinstance(document.get("parts"), list)):
        raise InputError(f"{folder / FILE} is damaged; rehearse again")
    if document["state"] == "running" and any(map(_was_killed, folder.glob(f"{_SCRATCH}*"))):
        document["state"] = "killed"
    return {**document, "out": str(folder)}


def _write(request: Request, folder: Path, state: str, **findings: Any) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    head = {"benchmark": request.description.name, "metric": "rehearsal", "state": state}
    versions.REHEARSAL.write(folder / FILE, {**head, "parts": [], **findings})


def record_refusal(request: Request, error: MlhpcError) -> None:
    if slurm.job_id() and ((folder := folder_of(request)) / FILE).exists():
        _write(request, folder, "refused", reason=str(error))


def submit(plan: Plan, say: Say) -> tuple[Path, str]:
    folder = folder_of(plan.request)
    before = (folder / FILE).read_text(encoding="utf-8") if (folder / FILE).exists() else None
    _write(plan.request, folder, "submitted")
    try:
        return folder, submitting.send(plan.script(), folder, plan.request, say)
    except InputError:
        if before is None:
            submitting.withdraw(folder / FILE)
        else:
            files.write_text(folder / FILE, before)
        raise


def _shortened(plan: Plan, out: Path, survey: preflight.Survey) -> Plan:
    """Whole updates, as many batches of validation, and a target that cannot be met."""
    request, settings = plan.request, plan.request.settings
    batching = plan_batches(settings, request.ranks, request.description.batch_size)
    steps = -(-request.launch.rehearsal_steps // batching.accumulation) * batching.accumulation
    samples = steps * request.ranks * (settings.eval_batch_size or batching.size)
    # A staged copy of fewer samples could not serve the real launch, and would take its room.
    is_cut = survey.validation is not None and samples < survey.validation and settings.data.stage_dir is None
    runs = plan.layout.slots if request.metric == THROUGHPUT else 1
    short = request.with_values(
        out=str(out),
        max_steps=steps,
        max_epochs=1,
        target=2 * request.description.rules.target.higher_is_better,
        checkpoint={"every": "never"},
        data={"eval_samples": samples} if is_cut else {},
        launch={"requeues": 0, "separate_jobs": False},
        site={"env": _NCCL_TALKS} if plan.layout.on_gpus else {},
    )
    return dataclasses.replace(plan, request=short, runs=runs, is_rehearsal=True)


def _rehearse(plan: Plan, out: Path, stop: Stop, say: Say) -> Iterator[tuple[Document, Path]]:
    """The findings for a launch, or for each point of a grid, with the folder of its runs."""
    surveys, real = preflight.Surveys(), plan.points or (plan,)
    homes = [out / point.request.out.name for point in plan.points] or [out]
    short = [_shortened(part, home, surveys.of(part.request)) for part, home in zip(real, homes, strict=True)]
    if plan.points:
        seeds = plan.seeds[: -(-plan.layout.slots // len(short))]  # enough to fill the slots
        request = plan.request.with_values(out=str(out), launch={"requeues": 0}, site=short[0].request.values["site"])
        whole = dataclasses.replace(plan, request=request, runs=len(seeds) * len(short), is_rehearsal=True)
        grid.run(dataclasses.replace(whole, points=tuple(short), seeds=seeds), stop, say)
    else:
        scored.run(short[0], stop, say)
    for part, home in zip(real, homes, strict=True):
        yield estimate.of_part(part, home, surveys.of(part.request)), home


def _keep_output(part: Document, home: Path, folder: Path) -> None:
    for failure in part["failures"]:
        kept = folder / f"output-{home.name}-{failure['index']}.txt"
        with contextlib.suppress(OSError):
            shutil.copyfile(RunFiles(home, failure["index"]).output, kept)
            failure["output"] = kept.name


def run(request: Request, plans: Sequence[Plan], stop: Stop, say: Say) -> Path:
    """The runs work in a hidden folder, where `score` would not look even if this process were killed."""
    folder = folder_of(request)
    for old in filter(_was_killed, folder.glob(f"{_SCRATCH}*")):
        shutil.rmtree(old, ignore_errors=True)
    _write(request, folder, "running")
    for old in folder.glob("output-*.txt"):
        old.unlink()
    scratch, stages, doctor = folder / f"{_SCRATCH}{secrets.token_hex(3)}", [], None
    try:
        for plan in plans:
            if stop.cause is None:
                stages.append((plan, list[Document]()))
                for part, home in _rehearse(plan, scratch / f"ranks-{plan.request.ranks}", stop, say):
                    _keep_output(part, home, folder)
                    stages[-1][1].append(part)
                    doctor = launch_record.read(home).get("doctor")
    except Exception as error:
        _write(request, folder, "refused", reason=str(error))
        raise
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
    findings = estimate.of_launch(stages, is_whole=stop.cause is None)
    _write(request, folder, "stopped" if stop.cause else "finished", **findings, doctor=doctor)
    return folder
