"""From a request to a plan that has passed every check, and the folder that it gets."""

import dataclasses
import os
from dataclasses import dataclass, field

from mlhpc.cluster import slurm
from mlhpc.core.config.settings import plan_batches
from mlhpc.formats import launch_record, reasons
from mlhpc.formats.reasons import Reason
from mlhpc.launch import backends
from mlhpc.launch.backends import container, requeue
from mlhpc.launch.config import resources
from mlhpc.launch.config.layout import Layout, Machine
from mlhpc.launch.config.request import Request, Values
from mlhpc.launch.config.settings import THROUGHPUT, Say
from mlhpc.launch.modes import preflight, system
from mlhpc.launch.supervisor import campaign


@dataclass(frozen=True)
class Plan:
    request: Request
    machine: Machine
    layout: Layout
    runs: int
    deviations: list[Reason]  # what makes it a trial
    varied: Values = field(default_factory=dict)  # the settings that tell a point of a grid from the others


def warner(say: Say) -> Say:
    return lambda text: say(f"warning: {text}")


def in_array(request: Request) -> bool:
    return request.launch.separate_jobs and "SLURM_ARRAY_TASK_COUNT" in os.environ


def check_site(request: Request, machine: Machine, layout: Layout, say: Say) -> None:
    """Refuse a site that could not start the runs."""
    container.mounts(request)
    requeue.stop_seconds(request)
    if machine.hosts:
        backends.choose(request, machine, layout)
        if request.site.modules or request.site.setup:
            say("warning: only a batch script applies site.modules and site.setup; here your shell must have run them")


def plan(request: Request, machine: Machine, say: Say) -> Plan:
    """Plan a time to solution or a throughput. No file is changed."""
    layout = resources.lay_out(request, machine)
    before = campaign.earlier(request, layout)
    runs = campaign.runs_to_make(request, before)
    # An array's other jobs, and a requeued job's first attempt, have passed the count already.
    is_counted = request.metric != THROUGHPUT and (in_array(request) or slurm.restarts())
    total = None if is_counted else runs + campaign.logged(before, request.out)
    check_site(request, machine, layout, say)
    deviations = preflight.review(request, machine, layout, total, warner(say))
    if deviations:
        say(f"this is a trial, which gives no official result: {'; '.join(reasons.texts(deviations))}")
    return Plan(request, machine, layout, runs, deviations)


def in_folder(plan: Plan, say: Say, in_job: bool) -> tuple[Plan, bool]:
    """Record the plan in its folder. Return it with that folder as its `out`, and whether the record is new."""
    request = plan.request
    out, is_new = campaign.claim(request, plan.layout, in_job)
    if out != request.out:
        say(f"{request.out} holds an earlier attempt, so this one goes to {out}")
        plan = dataclasses.replace(plan, request=request.with_values(out=str(out)))
    with launch_record.editing(out) as record:
        if record.trial is None or not (in_array(request) or slurm.restarts()):
            record.trial, record.trial_because = bool(plan.deviations), reasons.texts(plan.deviations)
            record.deviations = reasons.documents(plan.deviations)
        batching = plan_batches(request.settings, request.ranks, request.description.batch_size)
        record.global_batch_size = batching.effective
        record.system = record.system or system.planned(request, plan.layout)
    return plan, is_new
