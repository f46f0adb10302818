"""What `mlhpc launch tts`, `throughput` and `sweep` share."""

import argparse
import contextlib
import sys
from collections.abc import Sequence
from typing import Any

from mlhpc.cli import options, submissions
from mlhpc.cli.output import Output
from mlhpc.cli.status import as_text
from mlhpc.core import registry, schema
from mlhpc.errors import InputError, MlhpcError
from mlhpc.launch import campaign, launching, ledger, machines, slurm, status, sweep
from mlhpc.launch import request as requests
from mlhpc.launch.launching import Plan
from mlhpc.launch.request import Request
from mlhpc.launch.settings import THROUGHPUT, Launch, Site
from mlhpc.launch.supervisor import Stop
from mlhpc.submission import Result


def arguments(parser: argparse.ArgumentParser) -> None:
    options.add_settings(parser)
    parser.add_argument("--dry-run", action="store_true", help="check all, and print the batch script or the command")
    keys = [("site", "local (the default), mpi, slurm, a shipped example, or a file")]
    for name, section in (("launch", Launch), ("site", Site)):
        keys += [(key, field.metadata["text"]) for key, _, field in schema.walk(section, f"{name}.") if field.metadata]
    listing = "\n".join(f"  {key:<24}{text}" for key, text in keys)
    parser.epilog = f"settings, beside those of `mlhpc list BENCH`:\n{listing}\n\n{parser.epilog}"


def _say(text: str) -> None:
    with contextlib.suppress(OSError):  # a closed terminal is no reason to end the runs
        print(submissions.printable(text), file=sys.stderr, flush=True)


def _dry_run(jobs: Sequence[Plan], output: Output) -> int:
    request = jobs[0].request
    if request.site.kind == "slurm":
        texts = [plan.script().rstrip("\n") for plan in jobs]
    else:
        texts = [f"# {plan}. The first is started by:\n{plan.first_command()}" for plan in jobs]
    out = campaign.next_folder(request) if request.metric == THROUGHPUT else request.out
    plans = [
        {"runs": plan.runs, "nodes": plan.layout.nodes, **vars(plan.layout), "trial_because": plan.trial_because}
        for plan in jobs
    ]
    text = "\n\n".join(texts)
    if not output.wants_json and text.encode(sys.stdout.encoding, "replace").decode(sys.stdout.encoding) != text:
        raise InputError(f"the script has characters that {sys.stdout.encoding} lacks; set PYTHONIOENCODING=utf-8")
    output.answer({"format": ledger.FORMAT, "out": str(out), "plans": plans, "script": f"{text}\n"}, text)
    return 0


def _submit(request: Request, jobs: Sequence[Plan], is_sweep: bool, output: Output) -> int:
    out, ids = request.out, []
    for plan in jobs:
        if plan.is_sweep:
            out.mkdir(parents=True, exist_ok=True)
            ids.append(launching.send(plan.script(), out, request, _say))
        else:
            folder, job = launching.submit(plan, _say)
            out = out if is_sweep else folder
            ids.append(job)
        if is_sweep:
            sweep.announce(request)
        _say(f"job {ids[-1]}: {plan}")
    document = {"format": ledger.FORMAT, "out": str(out), "state": "submitted", "jobs": ids}
    output.answer(document, f"submitted job {', '.join(ids)}; `mlhpc status` follows it in {out}")
    return 0


def _run(request: Request, plans: Sequence[Plan], is_sweep: bool, output: Output) -> int:
    results, out = list[Result](), request.out
    if is_sweep:
        sweep.announce(request)
    with Stop().listening() as stop:
        for plan in plans:
            if stop.cause is None or not results:
                folder = launching.run(plan, stop, _say)
                results.append(launching.conclude(folder))
                out = out if is_sweep else folder
    state: dict[str, Any] = status.read(out)
    findings = submissions.findings_text((found for result in results for found in result.findings), remedies=False)
    check = "no errors" if all(result.passed for result in results) else "errors; `mlhpc check` says how to mend them"
    parts = [as_text(state, with_score=False), "\n".join(findings), submissions.scores_text(results)]
    text = "\n\n".join(filter(None, [*parts, f"The check found {check}."]))
    output.answer({**state, **submissions.document(results)}, text)
    if launching.in_array(request):  # the score comes with the array's last job
        mine = {entry["name"] for entry in ledger.read(out)["supervisors"] if entry["job"] == slurm.job_id()}
        return 0 if any(run["status"] == "success" and run["supervisor"] in mine for run in state["instances"]) else 1
    return 0 if len(results) == len(plans) and all(result.has_score for result in results) else 1


def run(args: argparse.Namespace, output: Output, metric: str, is_sweep: bool = False) -> int:
    request = requests.load(registry.find(args.benchmark), metric, args.config, args.pairs)
    is_sweep = is_sweep or len(request.launch.ranks) > 1
    for_script = request.site.kind == "slurm" and (args.dry_run or slurm.job_id() is None)
    try:
        machine = machines.find(request, for_script)
        plans = sweep.plans(request, machine, _say) if is_sweep else [launching.plan(request, machine, _say)]
    except MlhpcError as error:
        launching.record_refusal(request.out, error)
        raise
    if for_script and is_sweep and not request.launch.separate_jobs:
        plans = [sweep.as_one_job(request, plans)]
    if args.dry_run:
        return _dry_run(plans, output)
    return (_submit if for_script else _run)(request, plans, is_sweep, output)
