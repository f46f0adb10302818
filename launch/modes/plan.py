"""From a request to a plan that has passed every check, and the folder that it gets."""

import dataclasses
import functools
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from mlhpc.cluster import slurm
from mlhpc.core.config.settings import plan_batches
from mlhpc.formats import launch_record, reasons
from mlhpc.formats.reasons import Reason
from mlhpc.launch.backends import commands, requeue, script, starters
from mlhpc.launch.config import resources
from mlhpc.launch.config.layout import Layout, Machine
from mlhpc.launch.config.request import Request, Values
from mlhpc.launch.config.settings import THROUGHPUT
from mlhpc.launch.modes import preflight, system
from mlhpc.launch.supervisor import campaign

Say = Callable[[str], None]


@dataclass(frozen=True)
class Plan:
    request: Request
    machine: Machine
    layout: Layout
    runs: int
    deviations: list[Reason]  # what makes it a trial
    is_sweep: bool = False  # one job for all points, or for all sizes and laid out for the largest
    points: tuple["Plan", ...] = ()  # of a grid
    seeds: tuple[int, ...] = ()  # of each of those
    varied: Values = field(default_factory=dict)  # of a point: what tells it from the others
    is_rehearsal: bool = False

    def __str__(self) -> str:
        layout, kind = self.layout, "instance" if self.request.metric == THROUGHPUT else "run"
        ranks = ", then ".join(map(str, sorted(self.request.launch.ranks)))
        grid = f" at {len(self.points)} point(s)" * bool(self.points)
        spares = f" and {self.request.launch.spare_nodes} spare(s)" * bool(self.request.launch.spare_nodes)
        return (
            f"{'a rehearsal of ' * self.is_rehearsal}{self.runs} {kind}(s) of {self.request.description.name}{grid} "
            f"with {ranks} rank(s) each, {layout.slots} at a time on {layout.nodes} node(s){spares}"
        )

    @property
    def homes(self) -> list[Path]:
        """The folders whose ledgers hold its runs."""
        return [part.request.out for part in self.points or (self,)]

    def script(self) -> str:
        array = self.runs if self.request.launch.separate_jobs and not self.is_rehearsal else None
        words = ["launch", "sweep" if self.is_sweep else self.request.metric, self.request.description.name]
        words += ["--rehearse"] * self.is_rehearsal
        return script.render(self.request, self.machine, self.layout, words, str(self), array)


def once(say: Say) -> Say:
    """For the parts of a sweep, which mostly have the same to say."""
    return functools.cache(say)


def in_array(request: Request) -> bool:
    return request.launch.separate_jobs and "SLURM_ARRAY_TASK_COUNT" in os.environ


def check_mounts(request: Request) -> None:
    if request.site.container.runtime:
        commands.mounts(request)


def check_site(request: Request, machine: Machine, layout: Layout, say: Say) -> None:
    check_mounts(request)
    requeue.stop_seconds(request)
    if machine.hosts:
        starters.choose(request, machine, layout)
        if request.site.modules or request.site.setup:
            say("warning: only a batch script applies site.modules and site.setup; here the shell must have done so")


def plan(request: Request, machine: Machine, say: Say, is_smaller_size: bool = False) -> Plan:
    """Changes no file. The smaller sizes of a sweep are bound to leave nodes idle."""
    layout = resources.lay_out(request, machine)
    before = campaign.earlier(request, layout)
    runs = campaign.runs_to_make(request, before)
    # An array's other jobs, and a requeued job's first attempt, have passed the count already.
    counted = request.metric != THROUGHPUT and (in_array(request) or slurm.restarts())
    total = None if counted else runs + campaign.logged(before, request.out)
    check_site(request, machine, layout, say)

    def warn(text: str) -> None:
        say(f"warning: {text}")

    if not is_smaller_size:
        preflight.warn_of_idle_nodes(request, machine, layout, warn)
    deviations = preflight.review(request, machine, layout, total, warn)
    if deviations:
        say(f"this is a trial, which gives no official result: {'; '.join(reasons.texts(deviations))}")
    return Plan(request, machine, layout, runs, deviations)


def in_folder(plan: Plan, say: Say, in_job: bool) -> tuple[Plan, bool]:
    request = plan.request
    out, is_new = campaign.claim(request, plan.layout, in_job)
    if out != request.out:
        say(f"{request.out} holds an earlier attempt, so this one goes to {out}")
        plan = dataclasses.replace(plan, request=request.with_values(out=str(out)))
    with launch_record.editing(out) as document:
        if "trial" not in document or not (in_array(request) or slurm.restarts()):
            document |= {"trial": bool(plan.deviations), "trial_because": reasons.texts(plan.deviations)}
            document["deviations"] = reasons.documents(plan.deviations)
        batching = plan_batches(request.settings, request.ranks, request.description.batch_size)
        document |= {"global_batch_size": batching.effective}
        document.setdefault("system", system.planned(request, plan.layout))
    return plan, is_new
