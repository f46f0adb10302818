"""Where the doctor runs: here, as the rank that it is, or on a site's nodes, where it starts itself."""

import contextlib
import dataclasses
import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from typing import IO

from mlhpc.cluster import rank_env, slurm
from mlhpc.core.config import loader, registry, schema
from mlhpc.core.config.settings import Settings, Timeouts
from mlhpc.diagnose.doctor import plan as plans
from mlhpc.diagnose.doctor.links import Message
from mlhpc.diagnose.doctor.plan import Plan
from mlhpc.diagnose.doctor.rank import Announce, take_part
from mlhpc.errors import InputError, RunError
from mlhpc.launch.backends import commands
from mlhpc.launch.config import request, resources
from mlhpc.launch.config.layout import Layout
from mlhpc.launch.config.request import Request
from mlhpc.launch.config.settings import TTS
from mlhpc.utils import files, process
from mlhpc.utils.programs import lines_of

_LONGEST = 15  # times that of a probe: more than all probes could take, on a node where each hung
_PARTING_SECONDS = 5


def _is_site(pair: str) -> bool:
    return bool(re.match(r"site[.=]", pair))


def _request(pairs: Sequence[str]) -> Request:
    """A site file is read as a launch reads it, so it may hold the settings of any one benchmark."""
    refusals = []
    for name in registry.names():
        try:
            asked = request.load(registry.find(name), TTS, None, pairs)
        except InputError as error:
            refusals.append(error)
            continue
        timeout = Timeouts(**plans.DEFAULTS["timeout"] | asked.values.get("timeout", {}))
        return dataclasses.replace(asked, settings=dataclasses.replace(asked.settings, timeout=timeout))
    raise refusals[0]


def _salloc(asked: Request) -> list[str]:
    """Asks for nodes of the kind that a launch would get."""
    site, machine = asked.site, resources.find(asked, for_script=True)
    options = {
        "nodes": site.nodes or min(machine.nodes or 2, 2),
        **{name: getattr(site, name) for name in ("account", "partition", "reservation", "qos", "constraint")},
        "exclude": ",".join(site.exclude),
        "gres": machine.gpus and f"gpu:{machine.gpus}",
        "time": 15,
    }
    return ["salloc", "--exclusive", *(f"--{name}={value}" for name, value in options.items() if value)]


def _command(asked: Request, plan: Plan) -> tuple[list[str], Plan]:
    """As many ranks on each node as a launch would fill it with, bound in the same way."""
    site = asked.site
    machine = resources.find(asked, for_script=False)
    names, each = list(machine.hosts)[: machine.nodes], site.ranks_per_node or machine.gpus or 1
    if not names:
        raise InputError("site.exclude leaves no node of this job to check")
    cpus = machine.cpus and max(1, machine.cpus // machine.threads_per_core // each * machine.threads_per_core)
    layout = Layout(len(names) * each, len(names), 1, 1, each, cpus, machine.gpus > 0)
    if site.kind == "slurm":
        program, *words = commands.srun(asked, layout, names, each, "doctor")
        words += ["--kill-on-bad-exit=0", "--no-kill", f"--immediate={round(plan.patience)}"]
    else:
        program, words = site.mpiexec, []
    found = shutil.which(program, path=os.pathsep.join([os.environ.get("PATH", ""), os.path.dirname(sys.executable)]))
    if found is None:
        raise InputError(f"site={site.kind} needs {program}, which is not on the PATH; site=local checks this node")
    if site.kind == "mpi":
        words = commands.mpiexec(" ".join(lines_of(found, "--version")), site, layout, names)
        if "--map-by" in words:  # Open MPI passes on no variable unasked
            words += [word for name in site.env for word in ("-x", name)]
    *container, python, _, _ = commands.keeper(asked)
    plan = dataclasses.replace(plan, nodes=names)
    return [found, *words, *container, *site.wrapper, python, "-m", "mlhpc", "doctor", "--json", *plan.words()], plan


def _text(stream: IO[bytes]) -> str:
    return os.pread(stream.fileno(), os.fstat(stream.fileno()).st_size, 0).decode(errors="replace")


def report_in(text: str) -> Message | None:
    """Launchers and containers print lines of their own around it."""
    for start in re.finditer(r"(?m)^\{$", text):
        with contextlib.suppress(ValueError):
            if "checks" in (document := json.JSONDecoder().raw_decode(text, start.start())[0]):
                return document
    return None


def _across(asked: Request, plan: Plan) -> Message:
    words, plan = _command(asked, plan)
    files.check_writable(plan.folder, "the ranks' meeting place (out)")
    name, limit = os.path.basename(words[0]), _LONGEST * plan.probe_seconds
    print(f"checking {len(plan.nodes)} node(s) through {name}", file=sys.stderr, flush=True)
    with tempfile.TemporaryFile() as answer, tempfile.TemporaryFile() as remarks:
        child = subprocess.Popen(
            words,
            env=commands.environment(asked.site),
            stdin=subprocess.DEVNULL,
            stdout=answer,
            stderr=remarks,
            start_new_session=True,
            preexec_fn=process.on_parent_death(signal.SIGTERM),
        )
        try:
            if process.comes_true(lambda: child.poll() is not None or bool(report_in(_text(answer))), limit):
                process.ended_within(child, _PARTING_SECONDS)
            status = child.poll()
        finally:
            for end in (child.terminate, child.kill):
                end()
                process.ended_within(child, _PARTING_SECONDS)
        if report := report_in(_text(answer)):
            return report
        said = "\n".join(list(dict.fromkeys((_text(answer) + _text(remarks)).strip().splitlines()))[:20])
    ending = f"gave no report within {limit:g} s" if status is None else f"{process.ending(status)} with no report"
    raise RunError(f"{name} {ending}{f':{os.linesep}{said}' if said else ''}")


def examine(
    pairs: Sequence[str], quick: bool, nodes: Sequence[str], announce: Announce, complain: Callable[[str], None]
) -> int:
    """Returns the exit status. Of all the processes involved, one announces the report."""
    place = rank_env.discover()
    own = loader.read_pairs(Settings, [pair for pair in pairs if not _is_site(pair)])
    if idle := [pair for pair in pairs if not _is_site(pair) and pair.partition("=")[0] not in plans.KEYS]:
        key = idle[0].partition("=")[0]
        raise InputError(f"the doctor has no use for {key}; it takes site, site.*, {', '.join(plans.KEYS)}")
    in_job = place.launcher == "none" and slurm.job_id() and plans.listed("SLURM_JOB_NODELIST")
    if not (in_job or any(map(_is_site, pairs))):
        settings = schema.built(Settings, schema.merged(Settings, plans.DEFAULTS, own))
        return take_part(Plan(settings, quick, nodes), place, announce, complain)
    asked = _request([*["site=slurm"] * bool(in_job), *pairs])
    plan = Plan(asked.settings, quick, nodes)
    if asked.site.kind == "local" or place.size > 1 or nodes:
        return take_part(plan, place, announce, complain)
    if asked.site.kind == "slurm" and not slurm.job_id():
        line = shlex.join([*_salloc(asked), "mlhpc", "doctor", *["--quick"] * quick, *pairs])
        raise InputError(f"the doctor checks the nodes of a job; start it in a batch script, or as: {line}")
    settings = dataclasses.replace(asked.settings, out=plan.folder)  # a container can mount only what exists
    report = _across(dataclasses.replace(asked, settings=settings), Plan(settings, quick))
    announce(report)
    return 0 if report["ok"] else 1
