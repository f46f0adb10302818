"""Writing and submitting batch scripts. Only `site.setup` becomes shell code; all other values stay text."""

import os
import re
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path

import jinja2
import yaml

from mlhpc import __version__
from mlhpc.cluster import slurm
from mlhpc.formats import versions
from mlhpc.launch.backends import requeue
from mlhpc.launch.backends.slurm import gpu_options
from mlhpc.launch.config.layout import Layout, Machine
from mlhpc.launch.config.request import Request, Values
from mlhpc.launch.config.settings import SCRIPT_ONLY, Say
from mlhpc.utils import files


def _for_sbatch(word: str) -> str:
    """Quote a word of an #SBATCH line, where a backslash protects the next character and nothing expands."""
    if re.fullmatch(r"[\w@%+=:,./\[\]-]+", word, re.ASCII):
        return word
    name, equals, value = word.partition("=") if re.match(r"--[\w-]+=", word) else ("", "", word)
    return name + equals + '"' + re.sub(r'(["\\])', r"\\\1", value) + '"'


def _for_shell(word: str) -> str:
    """Put a word in double quotes, since shellcheck takes a `$` in single ones for a mistake."""
    return word if shlex.quote(word) == word else '"' + re.sub(r'(["\\$`])', r"\\\1", word) + '"'


def _directives(request: Request, machine: Machine, layout: Layout, array: int | None) -> list[str]:
    site = request.site
    gpus = machine.gpus if site.exclusive else layout.tasks_per_node
    nodes = (site.nodes or layout.nodes) + request.launch.spare_nodes
    options = {
        "job-name": site.job_name or f"{request.description.name}-{request.metric}",
        **{name: getattr(site, name) for name in ("account", "partition", "reservation", "qos", "constraint", "time")},
        "exclude": ",".join(site.exclude),
        "array": array and f"1-{array}",
        "nodes": nodes,
        "ntasks": site.gpu_request == "gpus-per-task" and nodes * layout.tasks_per_node,  # which that option needs
        "ntasks-per-node": layout.tasks_per_node,
        # Whole nodes come with all their CPUs, less those that the site keeps for itself.
        "cpus-per-task": not site.exclusive and layout.cpus_per_rank,
        **(gpu_options(site, gpus) if layout.on_gpus else {}),
        "exclusive": site.exclusive,
        "no-kill": True,  # a lost node ends only the instances on it
        "requeue": request.launch.requeues > 0,
        "signal": request.launch.requeues and f"B:USR1@{requeue.warning_seconds(request)}",
        "output": "mlhpc-%j.out",
        "open-mode": "append",  # a requeued job keeps its id
    }
    lines = [
        f"--{name}" if value is True else _for_sbatch(f"--{name}={value}") for name, value in options.items() if value
    ]
    for word in site.sbatch_args:
        lines.append(_for_sbatch(word) if word.startswith("-") else f"{lines.pop()} {_for_sbatch(word)}")
    return lines


def settings_text(benchmark: str, values: Values) -> str:
    document = versions.CONFIG.stamped({"benchmark": benchmark, **values})
    return yaml.safe_dump(document, sort_keys=False, allow_unicode=True, width=sys.maxsize)


def render(
    request: Request, machine: Machine, layout: Layout, words: Sequence[str], summary: str, array: int | None = None
) -> str:
    """Return a script that runs `mlhpc WORDS` with the request as its `--config`, or an `array` of one-run jobs."""
    site = {key: value for key, value in request.values["site"].items() if key not in (*SCRIPT_ONLY, "nodes")}
    # What is left open here is settled in the job, from the nodes that it got.
    if machine.cpus is not None or machine.gpus or not request.site.exclusive:
        site |= {"ranks_per_node": layout.ranks_per_node}
    if machine.cpus is not None or machine.gpus:
        site |= {"gpus_per_node": machine.gpus}
    if not request.site.exclusive:  # the job has only what its ranks use
        site |= {"ranks_per_node": layout.tasks_per_node, "cpus_per_node": None}
        site |= {"gpus_per_node": layout.tasks_per_node if layout.on_gpus else 0}
    launch = {**request.values.get("launch", {}), **({"runs": 1} if array else {})}
    if request.launch.requeues:
        launch["save_seconds"] = requeue.warning_seconds(request)
    values = {**request.values, "launch": launch, "site": site, **request.axes}
    command = [sys.executable, "-m", "mlhpc", *words]
    template = jinja2.Template(
        Path(__file__).with_name("job.sbatch.j2").read_text(), trim_blocks=True, keep_trailing_newline=True
    )
    return template.render(
        version=__version__,
        summary=summary,
        directives=_directives(request, machine, layout, array),
        modules=list(map(_for_shell, request.site.modules)),
        setup=request.site.setup,
        command=" ".join(map(_for_shell, command)),
        settings=settings_text(request.description.name, values),
    )


def submit(text: str, out: Path, request: Request, say: Say, after: Sequence[str] = ()) -> str:
    """Submit a script to run `after` those jobs, keep a copy of it in `out`, and return the job's id."""
    arguments = []
    if after and not any(word.startswith(("-d", "--dependency")) for word in request.site.sbatch_args):
        arguments.append(f"--dependency=afterany:{':'.join(after)}")
    # A backslash in a file's name switches Slurm's patterns off.
    if "\\" not in str(out) and not any(word.startswith(("-o", "--output")) for word in request.site.sbatch_args):
        arguments.append(f"--output={str(out).replace('%', '%%')}/slurm-%j.out")
    job, warnings = slurm.submit(text, arguments)
    if warnings:
        say(warnings)
    files.write_text(out / f"job-{job}.sbatch", text)
    if not any(word.startswith(("-M", "--clusters")) for word in request.site.sbatch_args):
        files.write_text(out / f".job-{job}.queue", _queue())
    return job


def _queue() -> str:
    """Name the queue that this user sees from here. Several clusters may share one file system."""
    cluster = slurm.cluster_name()
    return cluster and f"{os.getuid()} on {cluster}"


def have_left_the_queue(out: Path) -> bool:
    """Tell whether Slurm is known to have none of the jobs that were submitted for `out` or a folder just below."""
    scripts = [*out.glob("job-*.sbatch"), *out.glob("*/job-*.sbatch")]
    try:
        queues = {script.with_name(f".{script.stem}.queue").read_text() for script in scripts}
    except OSError:
        return False
    if len(queues) != 1 or "" in queues or _queue() not in queues:
        return False
    active = slurm.active_jobs()
    return active is not None and not any(script.stem.removeprefix("job-") in active for script in scripts)
