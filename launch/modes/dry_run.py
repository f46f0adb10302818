"""What `--dry-run` shows: the batch scripts or, where there are none, the runs' places and commands."""

import shlex

from mlhpc.cluster import slurm
from mlhpc.core.config import overrides, schema
from mlhpc.formats import launch_record, reasons, versions
from mlhpc.formats.control import SPEC_FILE, control_folder, run_files
from mlhpc.formats.launch_record import Document
from mlhpc.launch import backends
from mlhpc.launch.config.request import Request
from mlhpc.launch.modes.base import Mode
from mlhpc.launch.modes.stage import Stage
from mlhpc.launch.supervisor import campaign
from mlhpc.utils.text import counted

_SHOWN = 16


def _settings(request: Request, index: int, seed: int | None) -> list[str]:
    """Return a run's settings as words. The launch itself hands them over in a file."""
    given = {key: value for key, value in request.values.items() if key not in ("site", "launch", "out", "seed")}
    values = schema.flattened(request.description.settings, given) | {
        "out": str(run_files(campaign.next_folder(request), index).folder)
    }
    return overrides.words(values if seed is None else {**values, "seed": seed})


def _commands(stage: Stage) -> str:
    request, layout, parts = stage.request, stage.overall.layout, stage.parts()
    backend = backends.choose(request, stage.overall.machine, layout)
    lines = [f"# {stage.summary()}."]
    for slot in range(min(layout.slots, _SHOWN)):
        first = slot % layout.lanes * layout.depth
        gpus = f", on visible GPUs {first} to {first + layout.depth - 1}" if layout.on_gpus else ""
        ranks = f"{counted(layout.depth, 'rank')} per node with {counted(layout.cpus_per_rank, 'core')} each"
        lines.append(f"# slot {slot}: {','.join(backend.hosts_of(slot))}; {ranks}{gpus}")
    if layout.slots > _SHOWN:
        lines.append(f"# ... and {layout.slots - _SHOWN} more")
    homes = filter(launch_record.exists, (campaign.next_folder(part.request) for part in parts))
    index = max((run.index for home in homes for run in launch_record.read(home).instances), default=-1) + 1
    seed = stage.first_seed(index)
    if request.site.kind != "local" or request.site.container.runtime:
        spec_file = control_folder(campaign.next_folder(request), "NAME") / SPEC_FILE
        lines.append(f"# The first run is started by: {shlex.join(backend.command(spec_file, index, seed or 1, 0))}")
    which = "each point's first run" if len(parts) > 1 else "the first run"
    lines.append(f"# The command of every rank in {which}{', with a fresh seed' if seed is None else ''}:")
    train = backend.rank_command("mlhpc", "train", request.description.name)
    lines += [shlex.join([*train, *_settings(part.request, number, seed)]) for number, part in enumerate(parts, index)]
    return "\n".join(lines)


def preview(mode: Mode) -> Document:
    """Describe a planned launch, and warn if Slurm would refuse it."""
    if mode.request.site.kind == "slurm":
        plans, texts = [job.overall for job in mode.jobs()], [job.script() for job in mode.jobs()]
        for objection in dict.fromkeys(filter(None, map(slurm.objection, texts))):
            mode.say(f"warning: the Slurm here would refuse this job: {objection}")
    else:
        plans, texts = [stage.overall for stage in mode.stages()], [f"{_commands(stage)}\n" for stage in mode.stages()]
    shapes = [
        {
            "runs": plan.runs,
            "nodes": plan.layout.nodes,
            **vars(plan.layout),
            "trial_because": reasons.texts(plan.deviations),
        }
        for plan in plans
    ]
    out = str(campaign.next_folder(mode.request))
    return {"format": versions.ANSWER.version, "out": out, "plans": shapes, "script": "\n".join(texts)}
