"""Where the doctor runs: here, as the rank that it is, or on a site's nodes, where it starts itself."""

import dataclasses
import re
import shlex
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

from mlhpc.cluster import rank_env, slurm
from mlhpc.core.config import loader, merging, registry, schema
from mlhpc.core.config.settings import Settings, Timeouts
from mlhpc.diagnose.doctor.links import Message
from mlhpc.diagnose.doctor.options import DEFAULTS, KEYS, DoctorOptions, listed
from mlhpc.diagnose.doctor.rank import Announce, take_part
from mlhpc.errors import InputError, RunError
from mlhpc.launch import backends
from mlhpc.launch.backends.slurm import gpu_options
from mlhpc.launch.config import request, resources
from mlhpc.launch.config.layout import Layout
from mlhpc.launch.config.request import Request
from mlhpc.launch.config.settings import TTS
from mlhpc.launch.supervisor import health
from mlhpc.utils import files
from mlhpc.utils.text import counted

_LONGEST = 15  # times that of a probe: more than all probes could take, on a node where each hung


def _is_site(pair: str) -> bool:
    return bool(re.match(r"site[.=]", pair))


def _request(pairs: Sequence[str]) -> Request:
    """Read the settings as a launch does. A site file may hold the settings of any one benchmark."""
    refusals = []
    for name in registry.names():
        try:
            asked = request.load(registry.find(name), TTS, None, pairs)
        except InputError as error:
            refusals.append(error)
            continue
        timeout = Timeouts(**DEFAULTS["timeout"] | asked.values.get("timeout", {}))
        return dataclasses.replace(asked, settings=dataclasses.replace(asked.settings, timeout=timeout))
    raise refusals[0]


def _salloc(asked: Request) -> list[str]:
    """Return the command that asks for nodes of the kind that a launch would get."""
    site, machine = asked.site, resources.find(asked, for_script=True)
    options = {
        "nodes": site.nodes or min(machine.nodes or 2, 2),
        **{name: getattr(site, name) for name in ("account", "partition", "reservation", "qos", "constraint")},
        "exclude": ",".join(site.exclude),
        **(gpu_options(site, machine.gpus, shared=True) if machine.gpus else {}),
        "time": 15,
    }
    return ["salloc", "--exclusive", *(f"--{name}={value}" for name, value in options.items() if value)]


def _across(asked: Request, options: DoctorOptions) -> Message:
    """Start as many ranks on each node as a launch would fill it with, bound in the same way, and return the report."""
    machine = resources.find(asked, for_script=False)
    names, each = list(machine.hosts)[: machine.nodes], asked.site.ranks_per_node or machine.gpus or 1
    layout = Layout(len(names) * each, len(names), 1, 1, each, machine.cpus_per_rank(each), machine.gpus > 0)
    backend = backends.choose(asked, machine, layout)
    files.check_writable(options.folder, "the ranks' rendezvous (out)")
    print(f"checking {counted(len(names), 'node')} of site={asked.site.kind}", file=sys.stderr, flush=True)
    with tempfile.TemporaryDirectory() as folder:
        doctors = health.Doctors(backend, options.words(), Path(folder), _LONGEST * options.probe_seconds, bound=True)
        (visit,) = doctors([names])
    if visit.answer is None:
        raise RunError(f"there is no report: {visit.failure}")
    return visit.answer


def examine(
    pairs: Sequence[str], quick: bool, nodes: Sequence[str], announce: Announce, complain: Callable[[str], None]
) -> int:
    """Run the doctor, and return its exit status. Exactly one of the processes involved prints the report."""
    place = rank_env.discover()
    own = loader.read_pairs(Settings, [pair for pair in pairs if not _is_site(pair)])
    if idle := [pair for pair in pairs if not _is_site(pair) and pair.partition("=")[0] not in KEYS]:
        key = idle[0].partition("=")[0]
        raise InputError(f"the doctor has no use for {key}; it takes site, site.*, {', '.join(KEYS)}")
    in_job = place.launcher == "none" and slurm.job_id() and listed("SLURM_JOB_NODELIST")
    if not (in_job or any(map(_is_site, pairs))):
        settings = schema.built(Settings, merging.merged(Settings, DEFAULTS, own))
        return take_part(DoctorOptions(settings, quick, nodes), place, announce, complain)
    asked = _request(["site=slurm", *pairs] if in_job else pairs)
    options = DoctorOptions(asked.settings, quick, nodes)
    if asked.site.kind == "local" or place.size > 1 or nodes:
        return take_part(options, place, announce, complain)
    if asked.site.kind == "slurm" and not slurm.job_id():
        line = shlex.join([*_salloc(asked), "mlhpc", "doctor", *(["--quick"] if quick else []), *pairs])
        raise InputError(f"the doctor checks the nodes of a job; start it in a batch script, or as: {line}")
    settings = dataclasses.replace(asked.settings, out=options.folder)  # a container can mount only what exists
    report = _across(dataclasses.replace(asked, settings=settings), DoctorOptions(settings, quick))
    announce(report)
    return 0 if report["ok"] else 1
