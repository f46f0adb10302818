"""A grid of settings and seeds as concurrent runs. Each point is a launch's folder of its own, `point-<k>/`."""

import dataclasses
import itertools
import json
import math
import secrets
from pathlib import Path

from mlhpc.cluster import slurm
from mlhpc.errors import InputError, MlhpcError
from mlhpc.formats import launch_record, versions
from mlhpc.formats.launch_record import SKIPPED, Document, Instance
from mlhpc.formats.reasons import Deviation, Reason
from mlhpc.launch.config import axes, resources
from mlhpc.launch.config.layout import Machine
from mlhpc.launch.config.request import Request
from mlhpc.launch.modes import plan as planning
from mlhpc.launch.modes import preflight, ranking, scaling, scored, submitting
from mlhpc.launch.modes.plan import Plan, Say
from mlhpc.launch.supervisor import campaign
from mlhpc.launch.supervisor.campaign import SWEEP_FILE
from mlhpc.launch.supervisor.loop import Stop
from mlhpc.utils import files

_TRIAL = Reason(Deviation.SWEEP_POINT, "it is a point of a sweep")


def _earlier(request: Request) -> Document:
    """The index of the grid that `out` holds. Anything else there is refused."""
    out = request.out
    if not (out / SWEEP_FILE).exists():
        if launch_record.exists(out):
            raise InputError(f"{out} holds a single launch, so a sweep cannot go there; choose another out")
        campaign.refuse_other_results(out)
        return {"points": [], "seeds": [], "jobs": []}
    if not scaling.is_grid(out):
        raise InputError(f"{out} holds a sweep over sizes, so a grid cannot go there; choose another out")
    index = ranking.read_index(out)
    then, now = sorted(index["points"][0]["settings"]), sorted(request.axes.keys() - {axes.SEED})
    if (index["benchmark"], then) != (request.description.name, now):
        raise InputError(
            f"the sweep in {out} varies {', '.join(then) or 'the seed'} of {index['benchmark']}; give lists for just "
            "those settings to add to it, or choose another out"
        )
    return index


def _seeds(request: Request, known: list[int]) -> list[int]:
    """Every point gets the same, so that its settings alone tell it from the others."""
    count, first = request.launch.runs or 1, request.settings.seed
    if axes.SEED in request.axes:
        return request.axes[axes.SEED]
    if first is not None:
        return list(range(first, first + count))
    fresh = (seed for seed in itertools.count(1 + secrets.randbelow(2**30)) if seed not in known)
    return list(itertools.islice(itertools.chain(known, fresh), request.launch.runs or len(known) or 1))


def _owed(out: Path, seeds: tuple[int, ...], live: bool = False) -> list[int]:
    """The seeds that a point has still to run, or to run on. With `live`, its dead supervisors' runs are settled."""
    if not launch_record.exists(out):
        return list(seeds)
    document = launch_record.read(out)
    orphans = set() if live else {run.index for run in campaign.orphans(out, document)}
    taken = {run.seed for run in launch_record.instances(document) if campaign.is_taken(out, run, orphans)}
    return [seed for seed in seeds if seed not in taken]


def is_unfinished(plan: Plan) -> bool:
    return any(_owed(point.request.out, plan.seeds) for point in plan.points)


def plan(request: Request, machine: Machine, say: Say) -> Plan:
    """Changes no file. One point that is known to fail refuses the whole grid."""
    index = _earlier(request)
    seeds = tuple(_seeds(request, index["seeds"]))
    if axes.SEED not in request.axes:
        request = request.with_values(launch={"runs": len(seeds)})
    layout = resources.lay_out(request, machine)
    warn = planning.once(lambda text: say(f"warning: {text}"))
    planning.check_site(request, machine, layout, say)
    preflight.warn_of_idle_nodes(request, machine, layout, warn)

    def key(settings: Document) -> str:
        return json.dumps(settings, sort_keys=True)

    folders = {key(entry["settings"]): entry["folder"] for entry in index["points"]}
    names = (name for number in itertools.count() if (name := f"point-{number}") not in folders.values())
    for entry in index["points"][:1]:  # new points must be like the old in all that the grid does not vary
        campaign.earlier(request.at(entry["settings"], request.out / entry["folder"]), layout)
    if index.get("cpus_per_rank") not in (None, layout.cpus_per_rank):
        warn(
            f"a rank had {index['cpus_per_rank']} CPU(s) in the earlier runs and has {layout.cpus_per_rank} now, so "
            "their times do not compare; site.ranks_per_node sets its share"
        )
    points, surveys = [], preflight.Surveys()
    for values in axes.points(request.axes):
        try:
            own = request.at(values, request.out / (folders.get(key(values)) or next(names)))
            campaign.earlier(own, layout)
            reasons = preflight.runnable(own, machine, layout, warn, surveys)
            planning.check_mounts(own)
        except InputError as error:
            raise InputError(f"at {' '.join(axes.words(values))}: {error}" if values else str(error)) from None
        runs = len(_owed(own.out, seeds))
        points.append(
            Plan(own, machine, dataclasses.replace(layout, lanes=1, slots=1), runs, [_TRIAL, *reasons], varied=values)
        )
    runs = sum(point.runs for point in points)
    layout = dataclasses.replace(layout, slots=min(layout.slots, max(1, runs)))  # a rank keeps its share of a node
    return Plan(request, machine, layout, runs, [_TRIAL], is_sweep=True, points=tuple(points), seeds=seeds)


def announce(plan: Plan) -> None:
    """Enter the plan's points and seeds in the index."""
    request, out, target = plan.request, plan.request.out, plan.request.description.rules.target
    out.mkdir(parents=True, exist_ok=True)
    with launch_record.locked(out):
        before = _earlier(request)
        points = {entry["folder"]: entry["settings"] for entry in before["points"]}
        for point in plan.points:
            if points.setdefault(point.request.out.name, point.varied) != point.varied:
                raise InputError(f"another sweep has just added points to {out}; launch this one again")
        index = {
            "kind": scaling.GRID,
            "benchmark": request.description.name,
            "quality": {"name": target.metric, "higher_is_better": target.higher_is_better},
            "cpus_per_rank": before.get("cpus_per_rank") or plan.layout.cpus_per_rank,
            "seeds": list(dict.fromkeys([*before["seeds"], *plan.seeds])),
            "jobs": before["jobs"],
            "points": [{"folder": folder, "settings": settings} for folder, settings in points.items()],
        }
        versions.SWEEP.write(out / SWEEP_FILE, index)


def submit(plan: Plan, say: Say) -> str:
    """The index comes first, as the job takes its seeds from it. Returns the job's id."""
    out = plan.request.out
    path = out / SWEEP_FILE
    before = path.read_text(encoding="utf-8") if path.exists() else None
    announce(plan)
    try:
        job = submitting.send(plan.script(), out, plan.request, say)
    except InputError:
        if before is None:
            submitting.withdraw(path)
        else:
            files.write_text(path, before)
        raise
    with ranking.editing_index(out) as index:
        index["jobs"].append(job)
    return job


def record_refusal(out: Path, error: MlhpcError) -> None:
    if (job := slurm.job_id()) and scaling.is_grid(out):
        with ranking.editing_index(out) as index:
            index["refusal"] = {"job": job, "reason": str(error)}


def _enlist(plan: Plan, supervisor: str) -> list[tuple[Instance, Request]]:
    """Seed by seed, so that every point has a figure early. A run's number is unique in the whole sweep."""
    out, entered = plan.request.out, []
    with launch_record.locked(out):
        folders = filter(launch_record.exists, (out / entry["folder"] for entry in ranking.read_index(out)["points"]))
        used = [entry["index"] for folder in folders for entry in launch_record.read(folder)["instances"]]
        numbers = itertools.count(max(used, default=-1) + 1)
        owed = [_owed(point.request.out, plan.seeds, live=True) for point in plan.points]
        fresh = {
            (place, seed): next(numbers) for seed in plan.seeds for place, seeds in enumerate(owed) if seed in seeds
        }
        for place, point in enumerate(plan.points):
            with launch_record.editing(point.request.out) as document:
                earlier = {
                    run.seed: run
                    for run in launch_record.instances(document)
                    if run.status == SKIPPED or campaign.can_resume(point.request.out, run)
                }
                runs = [earlier.get(seed) or Instance(fresh[place, seed], seed, supervisor) for seed in owed[place]]
                for run in runs:
                    run.queue_for(supervisor)
                launch_record.put(document, runs)
            entered += [(run, point.request) for run in runs]
    return sorted(entered, key=lambda pair: (pair[0].run_start or math.inf, pair[0].index))


def run(plan: Plan, stop: Stop, say: Say) -> None:
    announce(plan)
    for point in plan.points:
        planning.in_folder(point, say, in_job=False)
    scored.supervise(plan, lambda name: (_enlist(plan, name), 0), stop, say)
    with ranking.editing_index(plan.request.out) as index:
        index["ranking"] = ranking.rows(plan.request.out, index)
