"""A grid of settings and seeds as concurrent runs. Each point is a launch's folder of its own, `point-<k>/`."""

import dataclasses
import functools
import itertools
import json
import math
import secrets
from collections.abc import Sequence
from pathlib import Path

from mlhpc.cluster import slurm
from mlhpc.core.config import overrides
from mlhpc.errors import InputError, MlhpcError
from mlhpc.formats import launch_record, versions
from mlhpc.formats.launch_record import SKIPPED, Document, Instance
from mlhpc.formats.reasons import Deviation, Reason
from mlhpc.formats.run_folder import RunFolder
from mlhpc.launch.backends import container
from mlhpc.launch.config import axes, resources
from mlhpc.launch.config.layout import Machine
from mlhpc.launch.config.request import Request
from mlhpc.launch.config.settings import SWEEP
from mlhpc.launch.modes import preflight, ranking, scaling, winner
from mlhpc.launch.modes.base import Ending, undone_if_refused
from mlhpc.launch.modes.plan import Plan, check_site, in_folder, warner
from mlhpc.launch.modes.stage import Entered, Shorten, Stage
from mlhpc.launch.supervisor import campaign, recovery, state
from mlhpc.launch.supervisor.campaign import SWEEP_FILE
from mlhpc.launch.supervisor.loop import Stop

_TRIAL = Reason(Deviation.SWEEP_POINT, "it is a point of a sweep")


def _earlier(request: Request) -> Document:
    """Return the index of the grid that `out` holds, and refuse anything else there."""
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
    """Choose the seeds. All points get the same ones, so that they differ only in their settings."""
    count, first = request.launch.runs or 1, request.settings.seed
    if axes.SEED in request.axes:
        return request.axes[axes.SEED]
    if first is not None:
        return list(range(first, first + count))
    fresh = (seed for seed in itertools.count(1 + secrets.randbelow(2**30)) if seed not in known)
    return list(itertools.islice(itertools.chain(known, fresh), request.launch.runs or len(known) or 1))


def _owed(out: Path, seeds: list[int]) -> list[int]:
    """Return the seeds that a point has still to run or to resume."""
    if not launch_record.exists(out):
        return seeds
    record = launch_record.read(out)
    orphans = recovery.orphans(out, record)
    taken = {run.seed for run in record.instances if campaign.is_taken(out, run, orphans)}
    return [seed for seed in seeds if seed not in taken]


class GridMode(Stage):
    command = SWEEP
    points: list[Plan]
    seeds: list[int]

    def plan(self, machine: Machine) -> None:
        """Plan every point. One that is known to fail refuses the whole grid."""
        request, index, warn = self.request, _earlier(self.request), functools.cache(warner(self.say))
        self.seeds = _seeds(request, index["seeds"])
        if axes.SEED not in request.axes:
            request = request.with_values(launch={"runs": len(self.seeds)})
        layout = resources.lay_out(request, machine)
        check_site(request, machine, layout, self.say)
        for entry in index["points"][:1]:  # new points must be like the old in all that the grid does not vary
            campaign.earlier(request.at(entry["settings"], request.out / entry["folder"]), layout)
        if index.get("cpus_per_rank") not in (None, layout.cpus_per_rank):
            warn(
                f"the CPUs of a rank were {index['cpus_per_rank']} in the earlier runs and are {layout.cpus_per_rank} "
                "now, so their times do not compare; site.ranks_per_node sets its share"
            )
        key = functools.partial(json.dumps, sort_keys=True)
        folders = {key(entry["settings"]): entry["folder"] for entry in index["points"]}
        names = (name for number in itertools.count() if (name := f"point-{number}") not in folders.values())
        self.points, surveys, alone = [], preflight.Surveys(), dataclasses.replace(layout, lanes=1, slots=1)
        for values in axes.points(request.axes):
            try:
                own = request.at(values, request.out / (folders.get(key(values)) or next(names)))
                campaign.earlier(own, layout)
                reasons = preflight.runnable(own, machine, layout, warn, surveys)
                container.mounts(own)
            except InputError as error:
                raise InputError(f"at {' '.join(overrides.words(values))}: {error}" if values else str(error)) from None
            self.points.append(Plan(own, machine, alone, len(_owed(own.out, self.seeds)), [_TRIAL, *reasons], values))
        runs = sum(point.runs for point in self.points)
        layout = dataclasses.replace(layout, slots=min(layout.slots, max(1, runs)))  # a rank keeps its share of a node
        self.overall = Plan(request, machine, layout, runs, [_TRIAL])

    def parts(self) -> list[Plan]:
        return self.points

    def first_seed(self, index: int) -> int | None:
        return self.seeds[0]

    def is_unfinished(self) -> bool:
        return any(_owed(point.request.out, self.seeds) for point in self.points)

    def shortened(self, out: Path, shorten: Shorten) -> "GridMode":
        points = [shorten(point, out / point.request.out.name) for point in self.points]
        site = points[0].request.values["site"]
        short = GridMode(self.overall.request.with_values(out=str(out), launch={"requeues": 0}, site=site), self.say)
        short.points = points
        short.seeds = self.seeds[: math.ceil(self.overall.layout.slots / len(points))]  # enough to fill the slots
        short.overall = dataclasses.replace(self.overall, request=short.request, runs=len(short.seeds) * len(points))
        return short

    def _announce(self) -> None:
        """Add the points and the seeds to the sweep's index."""
        request, out, target = self.request, self.request.out, self.request.description.rules.target
        out.mkdir(parents=True, exist_ok=True)
        with launch_record.locked(out):
            before = _earlier(request)
            points = {entry["folder"]: entry["settings"] for entry in before["points"]}
            for point in self.points:
                if points.setdefault(point.request.out.name, point.varied) != point.varied:
                    raise InputError(f"another sweep has just added points to {out}; launch this one again")
            index = {
                "kind": scaling.GRID,
                "benchmark": request.description.name,
                "quality": {"name": target.metric, "higher_is_better": target.higher_is_better},
                "cpus_per_rank": before.get("cpus_per_rank") or self.overall.layout.cpus_per_rank,
                "seeds": list(dict.fromkeys([*before["seeds"], *self.seeds])),
                "jobs": before["jobs"],
                "points": [{"folder": folder, "settings": settings} for folder, settings in points.items()],
            }
            versions.SWEEP.write(out / SWEEP_FILE, index)

    def submit(self, after: Sequence[str]) -> tuple[Path, list[str]]:
        out = self.request.out
        with undone_if_refused(out / SWEEP_FILE):
            self._announce()  # first, as the job takes its seeds from the index
            job = self._send(out, after)
        with ranking.editing_index(out) as index:
            index["jobs"].append(job)
        return out, [job]

    def record_refusal(self, error: MlhpcError) -> None:
        if (job := slurm.job_id()) and self.holds(self.request.out):
            with ranking.editing_index(self.request.out) as index:
                index["refusal"] = {"job": job, "reason": str(error)}

    def _claim(self) -> None:
        self._announce()
        for point in self.points:
            in_folder(point, self.say, in_job=False)

    def _enlist(self, supervisor: str) -> tuple[Entered, int]:
        """Queue the runs seed by seed, so that every point has a result early. Run numbers are unique in the grid."""
        out, entered = self.request.out, []
        with launch_record.locked(out):
            folders = (out / entry["folder"] for entry in ranking.read_index(out)["points"])
            records = map(launch_record.read, filter(launch_record.exists, folders))
            numbers = itertools.count(max((run.index for one in records for run in one.instances), default=-1) + 1)
            owed = [_owed(point.request.out, self.seeds) for point in self.points]
            fresh = {
                (place, seed): next(numbers) for seed in self.seeds for place, seeds in enumerate(owed) if seed in seeds
            }
            for place, point in enumerate(self.points):
                with launch_record.editing(point.request.out) as record:
                    earlier = {
                        run.seed: run
                        for run in record.instances
                        if run.status == SKIPPED or campaign.can_resume(point.request.out, run)
                    }
                    runs = [earlier.get(seed) or Instance(fresh[place, seed], seed, supervisor) for seed in owed[place]]
                    for run in runs:
                        run.queue_for(supervisor)
                    record.put(runs)
                entered += [(run, point.request) for run in runs]
        return sorted(entered, key=lambda pair: (pair[0].run_start or math.inf, pair[0].index)), 0

    def run(self, stop: Stop) -> Ending:
        out = self.request.out
        self.supervise(stop)
        with ranking.editing_index(out) as index:
            index["ranking"] = ranking.rows(out, index)
        try:
            winner.link(out, index)
            if self.request.launch.keep_only_winner and not self.is_unfinished():
                winner.remove_the_others(out, index)
        except OSError as error:
            self.say(f"warning: the winner's weights stay in its own folder: {error}")
        if self._requeue(stop):
            return Ending(out, ok=True)
        was_cut_short = stop.cause is not None and self.is_unfinished()
        return Ending(out, self.has_result(out) and not was_cut_short, wants_report=True)

    @staticmethod
    def holds(out: Path) -> bool:
        return scaling.is_grid(out)

    @staticmethod
    def has_result(out: Path) -> bool:
        return any(row["converged"] for row in ranking.rows(out, ranking.read_index(out)))

    @staticmethod
    def status(out: Path) -> Document:
        index = ranking.read_index(out)
        folders = filter(launch_record.exists, (out / entry["folder"] for entry in index["points"]))
        records = {folder: recovery.as_it_stands(folder) for folder in folders}
        by_name = {
            entry.name: dataclasses.replace(entry, works_from=None)
            for record in records.values()
            for entry in record.supervisors
            if entry.works_from
        }
        supervisors = sorted(by_name.values(), key=lambda entry: entry.began)
        runs = [
            {**state.of_run(folder, run), "point": folder.name}
            for folder, record in records.items()
            for run in record.instances
        ]
        checks = [record.doctor for record in records.values() if record.doctor]
        survivors = sum(len(recovery.survivors(folder, record)) for folder, record in records.items())
        return {
            **state.of_launch(out, supervisors, index["jobs"], index.get("refusal"), survivors),
            "metric": SWEEP,
            **{key: index[key] for key in ("kind", "benchmark", "quality", "seeds")},
            "doctor": max(checks, key=lambda check: check["time"], default=None),
            "points": ranking.rows(out, index),
            "best_weights": str(best) if (best := RunFolder(out).best).exists() else None,
            "instances": sorted(runs, key=lambda run: run["index"]),
        }
