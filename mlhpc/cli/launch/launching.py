"""What `mlhpc launch tts`, `throughput` and `sweep` share."""

import argparse
import contextlib
import dataclasses
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mlhpc.cli import options
from mlhpc.cli.launch.status import as_text
from mlhpc.cli.output import Output
from mlhpc.cli.results import submissions
from mlhpc.cluster import slurm
from mlhpc.core.config import registry, schema
from mlhpc.errors import InputError, MlhpcError
from mlhpc.formats import launch_record, reasons, versions
from mlhpc.launch import status
from mlhpc.launch.backends import requeue
from mlhpc.launch.config import request as requests
from mlhpc.launch.config import resources
from mlhpc.launch.config.request import Request
from mlhpc.launch.config.settings import SWEEP, THROUGHPUT, Launch, Site
from mlhpc.launch.modes import dry_run, grid, rehearsal, scaling, scored, submitting
from mlhpc.launch.modes import plan as planning
from mlhpc.launch.modes.plan import Plan
from mlhpc.launch.supervisor import campaign
from mlhpc.launch.supervisor.loop import Stop
from mlhpc.submission import Result
from mlhpc.utils.text import printable

REPORT_FILE = "report.html"


def arguments(parser: argparse.ArgumentParser) -> None:
    options.add_settings(parser)
    parser.add_argument("--dry-run", action="store_true", help="check all, and print the batch script or the command")
    parser.add_argument(
        "--rehearse", action="store_true", help="run a few unscored steps, and give the memory, transport and wall time"
    )
    keys = [("site", "local (the default), mpi, slurm, a shipped example, or a file")]
    for name, section in (("launch", Launch), ("site", Site)):
        keys += [(key, field.metadata["text"]) for key, _, field in schema.walk(section, f"{name}.") if field.metadata]
    listing = "\n".join(f"  {key:<24}{text}" for key, text in keys)
    parser.epilog = f"settings, beside those of `mlhpc list BENCH`:\n{listing}\n\n{parser.epilog}"


def _say(text: str) -> None:
    with contextlib.suppress(OSError):  # a closed terminal is no reason to end the runs
        print(printable(text), file=sys.stderr, flush=True)


def _dry_run(jobs: Sequence[Plan], output: Output) -> int:
    request = jobs[0].request
    if request.site.kind == "slurm":
        texts = [plan.script().rstrip("\n") for plan in jobs]
        for objection in dict.fromkeys(filter(None, (slurm.objection(f"{text}\n") for text in texts))):
            _say(f"warning: the Slurm here would refuse this job: {objection}")
    else:
        texts = list(map(dry_run.text, jobs))
    out = campaign.next_folder(request) if request.metric == THROUGHPUT else request.out
    plans = [
        {
            "runs": plan.runs,
            "nodes": plan.layout.nodes,
            **vars(plan.layout),
            "trial_because": reasons.texts(plan.deviations),
        }
        for plan in jobs
    ]
    text = "\n\n".join(texts)
    if not output.wants_json and text.encode(sys.stdout.encoding, "replace").decode(sys.stdout.encoding) != text:
        raise InputError(f"the script has characters that {sys.stdout.encoding} lacks; set PYTHONIOENCODING=utf-8")
    output.answer({"format": versions.ANSWER.version, "out": str(out), "plans": plans, "script": f"{text}\n"}, text)
    return 0


def _submit(request: Request, jobs: Sequence[Plan], is_sweep: bool, output: Output) -> int:
    out, ids = request.out, []
    before = {} if jobs[0].is_rehearsal else status.unfinished(out)
    for plan in jobs:
        if plan.is_rehearsal:
            out, job = rehearsal.submit(plan, _say)
            ids.append(job)
        elif plan.points:
            ids.append(grid.submit(plan, _say))
        elif plan.is_sweep:
            out.mkdir(parents=True, exist_ok=True)
            ids.append(submitting.send(plan.script(), out, request, _say))
        else:
            folder, job = submitting.submit(plan, _say)
            out = out if is_sweep else folder
            ids.append(job)
        if is_sweep and not (plan.points or plan.is_rehearsal):
            scaling.announce(request)
        _say(f"job {ids[-1]}: {plan}")
    for folder, state in before.items():
        _say(
            f"warning: the launch in {folder} was {state} already, and these runs come on top of its own; "
            f"`scancel {' '.join(ids)}` takes them back"
        )
    document = {"format": versions.ANSWER.version, "out": str(out), "state": "submitted", "jobs": ids}
    output.answer(document, f"submitted job {', '.join(ids)}; `mlhpc status` follows it in {out}")
    return 0


def _report(out: Path) -> None:
    """The results are safe by now, so whatever goes wrong with their page is only a warning."""
    try:
        from mlhpc.report.results import write

        write([out], out / REPORT_FILE)
    except Exception as error:
        _say(f"warning: there is no {REPORT_FILE} ({type(error).__name__}: {error}); `mlhpc report` tries again")
    else:
        _say(f"the report is {out / REPORT_FILE}")


def _requeued(request: Request, plans: Sequence[Plan], stop: Stop, output: Output) -> bool:
    """Little time is left after Slurm's warning, so the score and the report wait for the last job."""
    if not (request.launch.requeues and stop.is_warning):
        return False
    if not any((grid if plan.points else scored).is_unfinished(plan) for plan in plans):
        return False
    if requeued := requeue.again(request, [home for plan in plans for home in plan.homes], _say):
        state = status.read(request.out)
        output.answer(state, as_text(state))
    return requeued


def _rehearse(request: Request, plans: Sequence[Plan], stop: Stop, output: Output) -> int:
    with stop.listening():
        state = status.read(rehearsal.run(request, plans, stop, _say))
    output.answer(state, as_text(state))
    return 0 if state["ok"] else 1


def _run_grid(plan: Plan, stop: Stop, output: Output) -> int:
    with stop.listening():
        grid.run(plan, stop, _say)
        if _requeued(plan.request, [plan], stop, output):
            return 0
    state = status.read(plan.request.out)
    output.answer(state, as_text(state))
    _report(plan.request.out)
    return 0 if any(point["converged"] for point in state["points"]) else 1


def _run(request: Request, plans: Sequence[Plan], is_sweep: bool, stop: Stop, output: Output) -> int:
    results, out = list[Result](), request.out
    if is_sweep:
        scaling.announce(request)
    with stop.listening():
        for plan in plans:
            if stop.cause is None or not results or (stop.is_warning and request.launch.requeues > slurm.restarts()):
                folder = scored.run(plan, stop, _say)
                if _requeued(request, plans, stop, output):
                    return 0
                results.append(scored.conclude(folder))
                out = out if is_sweep else folder
    state: dict[str, Any] = status.read(out)
    findings = submissions.findings_text((found for result in results for found in result.findings), remedies=False)
    check = "no errors" if all(result.passed for result in results) else "errors; `mlhpc check` says how to mend them"
    parts = [as_text(state, with_score=False), "\n".join(findings), submissions.scores_text(results)]
    text = "\n\n".join(filter(None, [*parts, f"The check found {check}."]))
    output.answer({**state, **submissions.document(results)}, text)
    _report(out)
    if planning.in_array(request):  # the score comes with the array's last job
        mine = {entry["name"] for entry in launch_record.read(out)["supervisors"] if entry["job"] == slurm.job_id()}
        return 0 if any(run["status"] == "success" and run["supervisor"] in mine for run in state["instances"]) else 1
    return 0 if len(results) == len(plans) and all(result.has_score for result in results) else 1


def _plans(request: Request, is_sweep: bool, for_script: bool) -> list[Plan]:
    machine = resources.find(request, for_script)
    if request.axes:
        return [grid.plan(request, machine, _say)]
    return scaling.plans(request, machine, _say) if is_sweep else [planning.plan(request, machine, _say)]


def _record_refusal(request: Request, error: MlhpcError, rehearses: bool) -> None:
    with contextlib.suppress(OSError, MlhpcError):
        if rehearses:
            rehearsal.record_refusal(request, error)
        else:
            (grid if request.axes else submitting).record_refusal(request.out, error)


def run(args: argparse.Namespace, output: Output, metric: str) -> int:
    request, stop = requests.load(registry.find(args.benchmark), metric, args.config, args.pairs), Stop()
    if args.rehearse:
        request = request.with_values(launch={"trial": True, "requeues": 0})
    is_sweep = metric == SWEEP or len(request.launch.ranks) > 1
    for_script = request.site.kind == "slurm" and (args.dry_run or slurm.job_id() is None)
    if request.launch.requeues and not for_script:
        stop.await_warning()
    try:
        plans = _plans(request, is_sweep, for_script)
    except MlhpcError as error:
        if not args.dry_run:
            _record_refusal(request, error, args.rehearse)
        raise
    if for_script and not (args.dry_run or any(plan.runs for plan in plans)):
        _say("no run is left to make, so no job is submitted")
        state = status.read(request.out)
        output.answer(state, as_text(state))
        return 0
    if for_script and is_sweep and not request.axes and (args.rehearse or not request.launch.separate_jobs):
        plans = [scaling.as_one_job(request, plans)]
    if for_script or args.dry_run:
        jobs = [dataclasses.replace(plan, is_rehearsal=args.rehearse) for plan in plans]
        return _dry_run(jobs, output) if args.dry_run else _submit(request, jobs, is_sweep, output)
    if args.rehearse:
        return _rehearse(request, plans, stop, output)
    return _run_grid(plans[0], stop, output) if request.axes else _run(request, plans, is_sweep, stop, output)
