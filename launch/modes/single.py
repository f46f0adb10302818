"""One run of any command on a site's nodes, outside any campaign. `launch run`, `assess` and `bench` use it."""

import contextlib
import itertools
import math
import secrets
import shutil
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from mlhpc.cluster import slurm
from mlhpc.core.config import loader
from mlhpc.errors import InputError, RunError
from mlhpc.formats import notes
from mlhpc.formats.control import OPEN_BARRIERS, JobSpec, RunFiles, control_folder
from mlhpc.formats.launch_record import Instance
from mlhpc.formats.reasons import StopReason
from mlhpc.formats.run_folder import CONFIG_FILE, RunFolder
from mlhpc.formats.run_result import RunResult
from mlhpc.launch import backends
from mlhpc.launch.backends import Backend, batch
from mlhpc.launch.config import resources
from mlhpc.launch.config.request import Request
from mlhpc.launch.config.settings import Say
from mlhpc.launch.modes import preflight
from mlhpc.launch.modes.plan import Plan, check_site, warner
from mlhpc.launch.supervisor import campaign, outcome
from mlhpc.launch.supervisor.loop import Stop
from mlhpc.launch.supervisor.monitor import Watch
from mlhpc.launch.supervisor.output import quotes
from mlhpc.utils import files, process
from mlhpc.utils.text import counted

Command = Callable[[Backend, Path], Sequence[str]]  # gives a rank's command, for a file that has the settings
_FILE_SECONDS = 60  # for a file that another node has written to show


def in_free_folder(request: Request, answer: str, kind: str, say: Say) -> Request:
    """Move the request to a folder without the file `answer`, so that an earlier one of this kind stays as it is."""
    marks = [answer, "job-*.sbatch"] if request.site.needs_job else [answer]
    folders = itertools.chain([request.out], (Path(f"{request.out}-{n}") for n in itertools.count(2)))
    out = next(folder for folder in folders if not any(any(folder.glob(mark)) for mark in marks))
    if out != request.out:
        say(f"{request.out} holds an earlier {kind}, so this one goes to {out}")
    return request.with_values(out=str(out))


def plan(request: Request, say: Say) -> Plan:
    """Lay out the run, and refuse what is known to fail. Without `launch.ranks`, the run fills the nodes at hand."""
    if len(request.launch.ranks) > 1:
        raise InputError(f"this is a run of one size; give launch.ranks one of {request.launch.ranks}")
    request = request.with_values(launch={"spare_nodes": 0, "requeues": 0})  # a launch's settings may hold them
    machine = resources.find(request, request.site.needs_job)
    if "ranks" not in request.values.get("launch", {}):
        nodes = request.launch.nodes_per_run or machine.nodes or 2
        if request.site.needs_job and not (request.site.nodes or request.launch.nodes_per_run):
            nodes = min(nodes, 2)
        ranks = nodes * (request.site.ranks_per_node or machine.gpus or 1)
        request = request.with_values(launch={"ranks": [ranks], "nodes_per_run": nodes})
    layout = resources.lay_out(request, machine)
    check_site(request, machine, layout, say)
    return Plan(
        request, machine, layout, 1, preflight.runnable(request, machine, layout, warner(say), preflight.Surveys())
    )


def _supervise(backend: Backend, spec: JobSpec, stop: Stop, seconds: float) -> Watch:
    settings, now, began = backend.request.settings, 0.0, time.monotonic()
    instance = Instance(0, 1 if settings.seed is None else settings.seed, spec.supervisor, hosts=backend.hosts_of(0))
    with contextlib.closing(backend):
        watch = Watch(instance, 0, spec.files(0), backend.start(spec, 0, instance.seed, 0), now, now, overlaps=False)
        try:
            while not watch.is_over(now):
                notes.write(spec.notice, {"barriers": OPEN_BARRIERS, "stop": bool(stop.cause), "time": time.time()})
                watch.listen(now)
                if stop.cause:
                    watch.end_by(now + stop.patience(spec), stop.cause)
                elif verdict := watch.overdue(now, settings.timeout):
                    watch.end_by(now, verdict)
                elif time.monotonic() - began > seconds:
                    watch.end_by(now, f"they hung or were too slow, and timed out after {seconds:.0f} s")
                time.sleep(spec.poll_seconds)
                now += spec.poll_seconds  # so that time spent suspended does not count
        finally:
            watch.handle.abandon()
    return watch


def _exists(file: Path) -> bool:
    return file in file.parent.iterdir()  # a listing makes NFS forget that the file was absent


def run(plan: Plan, command: Command, answer: Path, stop: Stop | None = None, seconds: float = math.inf) -> None:
    """Run the ranks until they have written the file `answer`, or raise an error that names why they have not.

    The agents add `out=` and `seed=` to the command. That `out` is the folder of `answer`, and gets the ranks' output.
    The ranks are ended after `seconds`. A caller that listens for signals itself gives its `stop`.
    """
    request, folder, name = plan.request, answer.parent, secrets.token_hex(3)
    backend, control = backends.choose(request, plan.machine, plan.layout), control_folder(folder, name)
    backend.slots = 1  # no spares
    control.mkdir(parents=True)
    spec = backend.job_spec(folder, name, command(backend, control / CONFIG_FILE))
    spec.folders["0"] = str(folder)
    ranks = spec.files(0)
    try:
        files.write_text(control / CONFIG_FILE, loader.dump(request.description.name, request.settings))
        spec.write()
        ranks.create()
        with contextlib.nullcontext(stop) if stop else Stop().listening() as heard:
            watch = _supervise(backend, spec, heard, seconds)
    finally:
        shutil.rmtree(control, ignore_errors=True)
        with contextlib.suppress(OSError):
            control.parent.rmdir()
    if heard.interrupts and stop is None:
        raise KeyboardInterrupt
    if process.comes_true(lambda: _exists(answer), _FILE_SECONDS if notes.read(ranks.done).get("status") == 0 else 0):
        return
    account = watch.account(plan.layout.ranks, backend.launcher_output(spec, ranks))
    cause = request.without_secrets(outcome.cause(ranks, None, account.otherwise, account.launcher_output))
    if notes.read(ranks.fault).get("status") == InputError.exit_status:
        raise InputError(cause)
    raise RunError(f"the ranks failed: {account.verdict or cause}")


def submit_and_wait(plan: Plan, arguments: Sequence[str], summary: str, answer: Path, say: Say) -> None:
    """Submit `mlhpc ARGUMENTS` as a job, and wait until it has written `answer`. Slurm is asked ever more seldom."""
    request = plan.request
    request.out.mkdir(parents=True, exist_ok=True)
    job = batch.submit(batch.render(request, plan.machine, plan.layout, arguments, summary), request.out, request, say)
    say(f"job {job}: {summary}. It goes on if you stop waiting, and writes {answer}")

    def answered() -> bool:
        time.sleep(0.5)
        return _exists(answer)

    pause, patience, last_seen = 5.0, request.settings.timeout.stall, time.monotonic()
    while not process.comes_true(answered, min(pause, patience)):
        active, pause = slurm.active_jobs(), min(1.5 * pause, 60)
        if active is not None and job not in active:
            if process.comes_true(answered, 3):
                return
            said = quotes(request.out / f"slurm-{job}.out")
            raise RunError(
                f"job {job} ended without {answer.name}: {said.ours or said.complaint or 'it printed nothing'}"
            )
        if active and active[job] == "RUNNING":  # then it holds deadlines of its own
            last_seen = time.monotonic()
        elif time.monotonic() - last_seen > patience:
            raise RunError(
                f"job {job} has not run for {patience:g} s (timeout.stall); it stays queued, and will write {answer}"
            )


def describe(plan: Plan) -> str:
    layout = plan.layout
    return f"{plan.request.description.name} with {counted(layout.ranks, 'rank')} on {counted(layout.width, 'node')}"


def _clear_false_start(folder: RunFolder) -> None:
    """Refuse a folder that holds a run, and remove what an attempt that failed before its clock started has left."""
    with contextlib.ExitStack() as claimed:
        claimed.callback(folder.release)
        folder.claim(resume=False)
        folder.result.unlink(missing_ok=True)
        if (ranks := RunFiles(folder.path)).done.exists():  # otherwise that output is the user's own
            ranks.output.unlink(missing_ok=True)


def train(request: Request, say: Say) -> RunResult:
    """Train one model as `mlhpc train` does, with the site's launcher, binding, container and variables."""
    name, folder = request.description.name, RunFolder(request.out)
    if request.settings.seed is None:
        request = request.with_values(seed=1 + secrets.randbelow(2**31 - 1))
    planned = plan(request, say)
    still_going = f"the run in {folder.path} is still going; stop it first, or choose another out"
    with files.working_in(folder.path, still_going):
        _clear_false_start(folder)
        if not request.site.needs_job:
            say(f"a run of {describe(planned)}; its output goes to {RunFiles(folder.path).output}")
            run(
                planned,
                lambda backend, file: backend.rank_command("mlhpc", "train", name, "--config", str(file)),
                folder.result,
            )
    if request.site.needs_job:
        if jobs := campaign.active_jobs(request):
            raise InputError(f"job {jobs[0]} will write to {folder.path}; cancel it first, or choose another out")
        submit_and_wait(planned, ["launch", "run", name], f"a run of {describe(planned)}", folder.result, say)
    result = folder.read_result()
    if result is None or result.stop_reason is StopReason.ERROR:
        raise RunError(result.reason if result else f"{folder.result} is damaged")
    return result
