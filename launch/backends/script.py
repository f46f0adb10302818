"""The batch script: a request and its layout as text, in which nothing of the user's becomes code."""

import re
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path

import jinja2
import yaml

from mlhpc import __version__
from mlhpc.formats import versions
from mlhpc.launch.backends import requeue
from mlhpc.launch.config.layout import Layout, Machine
from mlhpc.launch.config.request import Request, Values
from mlhpc.launch.config.settings import SCRIPT_ONLY


def _for_sbatch(word: str) -> str:
    """sbatch reads its lines itself: a backslash protects the next character, even in quotes, and nothing expands."""
    if re.fullmatch(r"[\w@%+=:,./\[\]-]+", word, re.ASCII):
        return word
    name, equals, value = word.partition("=") if re.match(r"--[\w-]+=", word) else ("", "", word)
    return name + equals + '"' + re.sub(r'(["\\])', r"\\\1", value) + '"'


def _for_shell(word: str) -> str:
    """Double quotes, since shellcheck takes a `$` in single ones for a mistake."""
    return word if shlex.quote(word) == word else '"' + re.sub(r'(["\\$`])', r"\\\1", word) + '"'


def _directives(request: Request, machine: Machine, layout: Layout, array: int | None) -> list[str]:
    site = request.site
    gpus = machine.gpus if site.exclusive else layout.lanes * layout.depth
    options = {
        "job-name": site.job_name or f"{request.description.name}-{request.metric}",
        **{name: getattr(site, name) for name in ("account", "partition", "reservation", "qos", "constraint", "time")},
        "exclude": ",".join(site.exclude),
        "array": array and f"1-{array}",
        "nodes": (site.nodes or layout.nodes) + request.launch.spare_nodes,
        "ntasks-per-node": layout.lanes * layout.depth,
        # Whole nodes come with all their CPUs, less those that the site keeps for itself.
        "cpus-per-task": not site.exclusive and layout.cpus_per_rank,
        "gres": layout.on_gpus and f"gpu:{gpus}",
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
    """For `mlhpc WORDS`, which gets the request as its `--config`. With `array`, so many jobs of one run each."""
    site = {key: value for key, value in request.values["site"].items() if key not in (*SCRIPT_ONLY, "nodes")}
    # What is left open here is settled in the job, from the nodes that it got.
    if machine.cpus is not None or machine.gpus or not request.site.exclusive:
        site |= {"ranks_per_node": layout.ranks_per_node}
    if machine.cpus is not None or machine.gpus:
        site |= {"gpus_per_node": machine.gpus}
    if not request.site.exclusive:  # the job has only what its ranks use
        site |= {"ranks_per_node": layout.lanes * layout.depth, "cpus_per_node": None}
        site |= {"gpus_per_node": layout.lanes * layout.depth * layout.on_gpus}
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
