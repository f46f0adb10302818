"""Carrying out a plan on the nodes at hand, from the doctor to the score."""

import contextlib
import dataclasses
import functools
import time
from collections.abc import Callable
from pathlib import Path

from mlhpc.core.config import loader
from mlhpc.errors import InputError
from mlhpc.formats import launch_record, notes
from mlhpc.formats.control import Orders, control_folder, notice_file
from mlhpc.formats.launch_record import Instance
from mlhpc.formats.run_folder import CONFIG_FILE
from mlhpc.launch.backends import commands, requeue, script, starters
from mlhpc.launch.config.layout import Machine
from mlhpc.launch.config.request import Request
from mlhpc.launch.config.settings import THROUGHPUT
from mlhpc.launch.modes import system
from mlhpc.launch.modes.plan import Plan, Say, in_folder
from mlhpc.launch.supervisor import campaign, health
from mlhpc.launch.supervisor.loop import Stop, Supervisor
from mlhpc.rules import INIT_MINUTES
from mlhpc.submission import Result, check
from mlhpc.utils import files

Entered = list[tuple[Instance, Request]]  # runs that are in a ledger already, each with what it is to run
_SPARE_MINUTES = 2  # an instance leaves the start barrier this long before its initialisation would break the rules
_LEASE = 10  # times timeout.silence


class _Stopped(Exception):
    """Before the first run."""


def _orders(plan: Plan, name: str, starter: starters.Starter, entered: Entered) -> Orders:
    request, site, settings = plan.request, plan.request.site, plan.request.settings
    configs = {}
    for part in plan.points or (plan,):
        prefix = f"{part.request.out.name}-" * bool(plan.points)
        file = control_folder(request.out, name) / f"{prefix}{CONFIG_FILE}"
        files.write_text(file, loader.dump(request.description.name, part.request.settings))
        configs[part.request.out] = ["--config", str(file)]
    words = {
        str(run.index): configs[own.out] * bool(plan.points) + ["resume=true"] * (run.run_start is not None)
        for run, own in entered
    }
    return Orders(
        out=str(request.out),
        supervisor=name,
        command=[*commands.train(request), *configs.get(request.out, [])],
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
        untimed_seconds=60 * (INIT_MINUTES[settings.submission.division] - _SPARE_MINUTES),
        stop_seconds=requeue.stop_seconds(request),
        words=words,
        homes={str(run.index): str(own.out) for run, own in entered},
    )


def _screened(plan: Plan, name: str, stop: Stop, say: Say) -> Machine:
    """The machine without the nodes that the doctor fails."""
    request, machine, needed = plan.request, plan.machine, plan.layout.nodes

    def tick() -> None:
        notes.write(notice_file(request.out, name), {"time": time.time()})
        if stop.cause:
            raise _Stopped

    hosts, folder = machine.hosts[: (machine.nodes or 0) + request.launch.spare_nodes], request.out / "doctor" / name
    say(f"a doctor is checking {len(hosts)} nodes, of which the runs need {needed}")
    doctors = health.Doctors(request, starters.choose(request, machine, plan.layout), folder, tick)
    found = health.screen(hosts, needed, doctors, say)
    for home in plan.homes:
        with launch_record.editing(home) as document:
            document["doctor"] = found.document()
    if len(found.good) < needed:
        raise InputError(
            f"only {len(found.good)} of {len(hosts)} nodes are good, and the runs need {needed}; keep "
            f"{','.join(found.excluded)} out (site.exclude), or raise launch.spare_nodes. "
            + "; ".join(f"{host}: {why}" for host, why in list(found.excluded.items())[:8])
        )
    if found.last.answer is None:
        raise InputError(
            f"{found.last.failure}, and no single one of {','.join(found.good)} is to blame; see {folder}, or do "
            "without the doctor with launch.spare_nodes=0"
        )
    for text in found.failed_checks:
        say(f"warning: the doctor blames no node for this: {text}")
    # A throughput's system is the nodes that it has used. Elsewhere an idle spare may yet replace one.
    good = found.good[:needed] if request.metric == THROUGHPUT else found.good
    return dataclasses.replace(machine, nodes=len(good), hosts=tuple(good))


def supervise(plan: Plan, enlist: Callable[[str], tuple[Entered, int]], stop: Stop, say: Say) -> None:
    """`enlist` enters runs for the supervisor of that name, and says how many more it is to enrol as it goes."""
    request, machine, refusal = plan.request, plan.machine, None
    say(f"{plan}; writing to {request.out}")
    for part in plan.points or (plan,):
        campaign.recover(part.request.out)
        if not (file := part.request.out / "launch.yaml").exists():
            values = {key: value for key, value in part.request.values.items() if key != "out"}
            files.write_text(file, script.settings_text(request.description.name, values))
    name = campaign.sign_in(request.out, plan.homes, plan.runs, _LEASE * request.settings.timeout.silence)
    try:
        if request.launch.spare_nodes and plan.runs:
            machine = _screened(plan, name, stop, say)
        starter = starters.choose(request, machine, plan.layout)
        entered, count = enlist(name)
        orders = _orders(plan, name, starter, entered)
        orders.write()
        enrol = functools.partial(campaign.enrol, request, name)
        Supervisor(request, plan.layout, starter, orders, enrol, say).run(count, stop, [run for run, _ in entered])
    except _Stopped:
        say(f"{stop.cause} before its first run")
    except InputError as error:
        refusal = str(error)
        raise
    finally:
        for home in plan.homes:
            campaign.sign_out(home, name, stop.cause, refusal)
    own = system.of_this_node(machine)
    for home in plan.homes:
        campaign.recover(home)
        with launch_record.editing(home) as document:
            document["system"] = system.as_run(document, home, own)


def is_unfinished(plan: Plan) -> bool:
    out = plan.request.out
    return not launch_record.exists(out) or campaign.runs_to_make(plan.request, launch_record.read(out)) > 0


def run(plan: Plan, stop: Stop, say: Say) -> Path:
    """Supervise the runs to their end. Returns the launch's folder."""
    plan, _ = in_folder(plan, say, in_job=plan.request.site.kind == "slurm")
    request = plan.request

    def enlist(name: str) -> tuple[Entered, int]:
        if not request.launch.requeues:
            return [], plan.runs
        owed = campaign.runs_to_make(request, launch_record.read(request.out))
        resumed = campaign.take_over(request.out, name, owed)
        return [(run, request) for run in resumed], owed - len(resumed)

    supervise(plan, enlist, stop, say)
    return request.out


def conclude(out: Path) -> Result:
    """Score and check the folder, and leave the figures for `mlhpc status`."""
    (result,) = check(out)
    figures = {key: value for key, value in result.document().items() if not isinstance(value, list | dict)}
    with contextlib.suppress(OSError), launch_record.editing(out) as document:
        document["score"] = {**figures, "has_score": result.has_score, "errors": result.document()["errors"]}
    return result
