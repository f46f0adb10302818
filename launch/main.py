"""`mlhpc launch` from its request to its ending: choose the mode, plan it, and then preview, submit or run it."""

import contextlib

from mlhpc.errors import MlhpcError
from mlhpc.formats.launch_record import Document
from mlhpc.launch import status
from mlhpc.launch.config import resources
from mlhpc.launch.config.request import Request
from mlhpc.launch.config.settings import SWEEP, Say
from mlhpc.launch.modes import dry_run, preflight
from mlhpc.launch.modes.base import Ending, Mode
from mlhpc.launch.modes.grid import GridMode
from mlhpc.launch.modes.plan import warner
from mlhpc.launch.modes.rehearsal import RehearsalMode
from mlhpc.launch.modes.scaling import ScalingMode
from mlhpc.launch.modes.scored import ScoredMode
from mlhpc.launch.supervisor import campaign
from mlhpc.launch.supervisor.loop import Stop


def choose(request: Request, command: str, rehearse: bool, say: Say) -> Mode:
    """Return the mode for `mlhpc launch COMMAND`."""
    if rehearse:
        trial = request.with_values(launch={"trial": True, "requeues": 0})
        return RehearsalMode(choose(trial, command, False, say))
    request = campaign.with_earlier_defaults(request)
    if request.axes:
        return GridMode(request, say)
    if command == SWEEP or len(request.launch.ranks) > 1:
        return ScalingMode(request, say)
    return ScoredMode(request, say)


def _plan(mode: Mode, for_script: bool) -> None:
    mode.plan(resources.find(mode.request, for_script))
    preflight.warn_of_idle_nodes(mode.request, mode.overall.machine, mode.overall.layout, warner(mode.say))


def preview(mode: Mode) -> Document:
    """Make every check of a launch, and describe it. No file is changed."""
    _plan(mode, for_script=mode.request.site.kind == "slurm")
    return dry_run.preview(mode)


def _submit(mode: Mode) -> Ending:
    if not any(stage.overall.runs for stage in mode.stages()):
        mode.say("no run is left to make, so no job is submitted")
        return Ending(mode.request.out, ok=True)
    before = {} if isinstance(mode, RehearsalMode) else status.unfinished(mode.request.out)
    after = campaign.active_jobs(mode.request)
    out, jobs = mode.submit(after)
    if after:
        mode.say(f"it starts once job {', '.join(after)} has ended, so that their runs are not timed side by side")
    for folder, state in before.items():
        mode.say(
            f"warning: the launch in {folder} was {state} already, and these runs are added to its own; "
            f"`scancel {' '.join(jobs)}` cancels them"
        )
    return Ending(out, ok=True, jobs=jobs)


def launch(mode: Mode) -> Ending:
    """Make the runs on the nodes at hand or, from a Slurm login node, submit the job that will."""
    request, stop = mode.request, Stop()
    if request.launch.requeues and not request.site.needs_job:
        stop.await_warning()
    try:
        status.recover(request.out)
        _plan(mode, request.site.needs_job)
        if not request.site.needs_job:
            campaign.refuse_rivals(request)
    except MlhpcError as error:
        with contextlib.suppress(OSError, MlhpcError):
            mode.record_refusal(error)
        raise
    if request.site.needs_job:
        return _submit(mode)
    with stop.listening():
        return mode.run(stop)
