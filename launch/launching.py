"""A launch from its request to its score: plan it, then print it, submit it or run it."""

import contextlib
import dataclasses
import functools
import os
import shlex
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from mlhpc.core import config, files
from mlhpc.core.settings import plan_batches
from mlhpc.errors import InputError, MlhpcError
from mlhpc.launch import campaign, commands, ledger, machines, preflight, script, slurm, starters, system
from mlhpc.launch.layout import Layout, Machine
from mlhpc.launch.orders import Orders, control_folder
from mlhpc.launch.request import Request
from mlhpc.launch.settings import THROUGHPUT
from mlhpc.launch.supervisor import Stop, Supervisor
from mlhpc.submission import Result, check

Say = Callable[[str], None]
_UNTIMED_MINUTES = {"closed": 28, "open": 238}  # a little less than the rules allow
_LEASE = 10  # times timeout.silence


@dataclass(frozen=True)
class Plan:
    request: Request
    machine: Machine
    layout: Layout
    runs: int
    trial_because: list[str]
    is_sweep: bool = False  # one job for all sizes, laid out for the largest

    def __str__(self) -> str:
        layout, kind = self.layout, "instance" if self.request.metric == THROUGHPUT else "run"
        ranks = ", then ".join(map(str, sorted(self.request.launch.ranks)))
        return (
            f"{self.runs} {kind}(s) of {self.request.description.name} with {ranks} rank(s) each, "
            f"{layout.slots} at a time on {layout.nodes} node(s)"
        )

    def script(self) -> str:
        array = self.runs if self.request.launch.separate_jobs else None
        command = "sweep" if self.is_sweep else self.request.metric
        return script.render(self.request, self.machine, self.layout, command, str(self), array)

    def first_command(self) -> str:
        starter = starters.choose(self.request, self.machine, self.layout)
        return shlex.join(starter.command(Path("ORDERS"), 0, self.request.settings.seed or 1, 0))


def in_array(request: Request) -> bool:
    return request.launch.separate_jobs and "SLURM_ARRAY_TASK_COUNT" in os.environ


def plan(request: Request, machine: Machine, say: Say) -> Plan:
    """Changes no file."""
    layout = machines.lay_out(request, machine)
    before = campaign.earlier(request, layout)
    runs = campaign.runs_to_make(request, before)
    # An array's other jobs, and a requeued job's first attempt, have passed the count already.
    counted = request.metric != THROUGHPUT and (in_array(request) or slurm.restarts())
    total = None if counted else runs + campaign.logged(before, request.out)
    if request.site.container.runtime:
        commands.mounts(request)
    if machine.hosts:
        starters.choose(request, machine, layout)
        if request.site.modules or request.site.setup:
            say("warning: only a batch script applies site.modules and site.setup; here the shell must have done so")
    reasons = preflight.review(request, machine, layout, total, lambda text: say(f"warning: {text}"))
    if reasons:
        say(f"this is a trial, which cannot be submitted: {'; '.join(reasons)}")
    return Plan(request, machine, layout, runs, reasons)


def _in_folder(plan: Plan, say: Say, in_job: bool) -> tuple[Plan, bool]:
    request = plan.request
    out, is_new = campaign.claim(request, plan.layout, in_job)
    if out != request.out:
        say(f"{request.out} holds an earlier attempt, so this one goes to {out}")
        plan = dataclasses.replace(plan, request=request.with_values(out=str(out)))
    with ledger.editing(out) as document:
        if "trial" not in document or not (in_array(request) or slurm.restarts()):
            document |= {"trial": bool(plan.trial_because), "trial_because": plan.trial_because}
        batching = plan_batches(request.settings, request.ranks, request.description.batch_size)
        document |= {"global_batch_size": batching.effective}
        document.setdefault("system", system.planned(request, plan.layout))
    return plan, is_new


def send(text: str, out: Path, request: Request, say: Say) -> str:
    """Submit a script, and keep a copy in the launch's folder."""
    arguments = []
    # A backslash in a file's name switches Slurm's patterns off.
    if "\\" not in str(out) and not any(word.startswith(("-o", "--output")) for word in request.site.sbatch_args):
        arguments.append(f"--output={str(out).replace('%', '%%')}/slurm-%j.out")
    job, warnings = slurm.submit(text, arguments)
    if warnings:
        say(warnings)
    files.write_text(out / f"job-{job}.sbatch", text)
    return job


def submit(plan: Plan, say: Say) -> tuple[Path, str]:
    """The launch's folder and the job's id."""
    plan, is_new = _in_folder(plan, say, in_job=False)
    out = plan.request.out
    try:
        job = send(plan.script(), out, plan.request, say)
    except InputError:
        if is_new:  # so that the same out serves the corrected command
            (out / ledger.LAUNCH_FILE).unlink()
            with contextlib.suppress(OSError):
                out.rmdir()
        raise
    with ledger.editing(out) as document:
        document["jobs"].append(job)
    return out, job


def record_refusal(out: Path, error: MlhpcError) -> None:
    """Leave word for `mlhpc status` that a submitted job has ended before its first run."""
    job = os.environ.get("SLURM_ARRAY_JOB_ID") or slurm.job_id()
    with contextlib.suppress(OSError, MlhpcError):
        if job and ledger.exists(out) and job in ledger.read(out)["jobs"]:
            with ledger.editing(out) as document:
                document["refusal"] = {"job": job, "reason": str(error)}


def _orders(plan: Plan, name: str, starter: starters.Starter) -> Orders:
    request, site, settings = plan.request, plan.request.site, plan.request.settings
    file = control_folder(request.out, name) / config.CONFIG_FILE
    files.write_text(file, config.dump(request.description.name, settings))
    train = [commands.python(site), "-m", "mlhpc", "train", request.description.name, "--config", str(file)]
    return Orders(
        out=str(request.out),
        supervisor=name,
        command=[*site.wrapper, *train],
        env=site.env,
        layout=vars(plan.layout),
        hosts=list(plan.machine.hosts),
        names_ranks=starter.names_ranks,
        shares_gpus=starter.shares_gpus,
        pins=starter.pins,
        # Keeps the file system at some thousand small reads a second.
        poll_seconds=min(max(0.2, plan.layout.slots / 500), 5),
        pulse_seconds=min(settings.timeout.silence / 4, 5),
        lease_seconds=_LEASE * settings.timeout.silence,
        untimed_seconds=60 * _UNTIMED_MINUTES[settings.submission.division],
    )


def run(plan: Plan, stop: Stop, say: Say) -> Path:
    """Supervise the runs to their end. Returns the launch's folder."""
    plan, _ = _in_folder(plan, say, in_job=plan.request.site.kind == "slurm")
    request, out = plan.request, plan.request.out
    say(f"{plan}; writing to {out}")
    campaign.recover(out)
    name = campaign.sign_in(out, plan.runs, _LEASE * request.settings.timeout.silence)
    try:
        if not (out / "launch.yaml").exists():
            values = {key: value for key, value in request.values.items() if key != "out"}
            files.write_text(out / "launch.yaml", script.settings_text(request.description.name, values))
        starter = starters.choose(request, plan.machine, plan.layout)
        orders = _orders(plan, name, starter)
        orders.write()
        enrol = functools.partial(campaign.enrol, request, name)
        Supervisor(request, plan.layout, starter, orders, enrol, say).run(plan.runs, stop)
    finally:
        campaign.sign_out(out, name, stop.cause)
    campaign.recover(out)
    with ledger.editing(out) as document:
        document["system"] = system.as_run(document, out, plan.machine)
    return out


def conclude(out: Path) -> Result:
    """Score and check the folder, and leave the figures for `mlhpc status`."""
    (result,) = check(out)
    figures = {key: value for key, value in result.document().items() if not isinstance(value, list | dict)}
    with contextlib.suppress(OSError), ledger.editing(out) as document:
        document["score"] = {**figures, "has_score": result.has_score, "errors": result.document()["errors"]}
    return result
