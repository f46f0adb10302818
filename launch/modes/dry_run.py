"""What `--dry-run` shows where there is no batch script: the runs' places, and their commands."""

import shlex
from collections.abc import Iterator, Mapping
from typing import Any

from mlhpc.formats import launch_record
from mlhpc.formats.control import RunFiles, control_folder
from mlhpc.launch.backends import commands, starters
from mlhpc.launch.config import axes
from mlhpc.launch.config.settings import THROUGHPUT
from mlhpc.launch.modes.plan import Plan
from mlhpc.launch.supervisor import campaign

_SHOWN = 16


def _flat(values: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in values.items():
        if isinstance(value, Mapping) and value:
            yield from _flat(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value


def _train(plan: Plan, index: int, seed: int | None) -> str:
    """The launch itself hands the settings over in a file."""
    request = plan.request
    given = {key: value for key, value in request.values.items() if key not in ("site", "launch", "out", "seed")}
    values = dict(_flat(given)) | {"out": str(RunFiles(request.out, index).folder)}
    return shlex.join([*commands.train(request), *axes.words(values if seed is None else {**values, "seed": seed})])


def text(plan: Plan) -> str:
    request, layout = plan.request, plan.layout
    if request.metric == THROUGHPUT:
        request = request.with_values(out=str(campaign.next_folder(request)))
        plan = Plan(request, plan.machine, layout, plan.runs, plan.deviations)
    starter = starters.choose(request, plan.machine, layout)
    lines = [f"# {plan}."]
    for slot in range(min(layout.slots, _SHOWN)):
        first = slot % layout.lanes * layout.depth
        gpus = f", on visible GPUs {first} to {first + layout.depth - 1}" * layout.on_gpus
        ranks = f"{layout.depth} rank(s) per node with {layout.cpus_per_rank} core(s) each"
        lines.append(f"# slot {slot}: {','.join(starter.hosts_of(slot))}; {ranks}{gpus}")
    if layout.slots > _SHOWN:
        lines.append(f"# ... and {layout.slots - _SHOWN} more")
    parts = plan.points or (plan,)
    before = [
        run["index"]
        for part in parts
        if launch_record.exists(out := part.request.out)
        for run in launch_record.read(out)["instances"]
    ]
    index, seed = max(before, default=-1) + 1, request.settings.seed
    seed = plan.seeds[0] if plan.points else None if seed is None else seed + index
    if request.site.kind != "local" or request.site.container.runtime:
        orders = control_folder(request.out, "NAME") / "orders.json"
        lines.append(f"# The first run is started by: {shlex.join(starter.command(orders, index, seed or 1, 0))}")
    which = "each point's first run" if plan.points else "the first run"
    lines.append(f"# The command of every rank in {which}{', with a fresh seed' * (seed is None)}:")
    return "\n".join([*lines, *(_train(part, index + place, seed) for place, part in enumerate(parts))])
