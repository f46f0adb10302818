"""The part of a package that repeats its runs: benchmarks/<benchmark>/implementations/."""

import contextlib
import json
import re
import shlex
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from mlhpc import __version__
from mlhpc.errors import InputError
from mlhpc.formats import launch_record
from mlhpc.formats.redaction import SCRIPT_SUFFIXES, SETTINGS_FILES, Redactor
from mlhpc.formats.versions import IMPLEMENTATION
from mlhpc.submission.findings import Finding, warning
from mlhpc.submission.packaging import source
from mlhpc.submission.packaging.systems import file_name
from mlhpc.submission.reading.folders import PLACES
from mlhpc.submission.reading.records import CONFIG, RESULT, StoredRun, record_of
from mlhpc.submission.reading.run import Run
from mlhpc.submission.scoring.result import Result
from mlhpc.utils import files
from mlhpc.utils.text import counted, printable
from mlhpc.utils.values import count

_RECORDED = ("torch", "numpy", "mlperf-logging")
_LAUNCHERS = {
    "torchrun": "torchrun --nnodes {nodes} --nproc-per-node {per_node} --no-python",
    "srun": "srun --nodes {nodes} --ntasks {ranks}",
}
_PREAMBLE = '#!/bin/bash\n# {purpose}\nset -euo pipefail\nhere=$(cd "$(dirname "$0")" && pwd)\n'
_SETUP = """python3 -m venv --system-site-packages "${{1:-venv}}"
copy=$(mktemp -d)  # pip builds in place, and the submission must stay as it is
trap 'rm -rf "$copy"' EXIT
cp -RL "$here"/../{code}/. "$copy"
"${{1:-venv}}/bin/pip" install --constraint "$here/requirements.txt" "$copy"{optional}
"""
_DATA = """if [ $# -eq 0 ] && ! grep -rhE --include=config.yaml '^  dir: ' "$here/runs" | grep -v ': null$'; then
    echo "The runs generate their own data."
    exit
fi
data=${{1:?give the folder that holds the {benchmark} data set here}}
test -d "$data" || {{ echo "$data is not a folder" >&2; exit 2; }}
echo "Add data.dir=$data to run_and_time.sh."
"""
_RUN = """run=${{1:?name a run, such as {example}}}
shift
case $run in
{cases}
    *) echo "no settings were kept for $run" >&2; exit 2 ;;
esac
config=$here/runs/$run/config.yaml
{commands}if [ -n "$shape" ] && [ -z "${{LAUNCHER+set}}" ]; then
    # launch.yaml has the site: its launcher, binding, container, variables and wrapper.
    read -ra words <<<"$shape"
    site=$here/runs/${{run%/*}}/launch.yaml
    exec mlhpc launch run {benchmark} --config "$site" --config "$config" "${{words[@]}}" "$@"
fi
exec ${{LAUNCHER-$launcher}} mlhpc train {benchmark} --config "$config" "$@"
"""
_README = """# {benchmark} on {system}

The code is in `../{code}`. {origin}

```bash
./setup.sh ~/venv && . ~/venv/bin/activate   # the code, with the versions in requirements.txt
./init_datasets.sh DATA
./run_and_time.sh {example} out=again   # and data.dir=DATA or weights=FILE, if those have moved
```

`run_and_time.sh` repeats one run, with its settings and seed, on as many ranks as it had. A run of `mlhpc launch`
starts with the site's binding, container and variables from `launch.yaml`, and from a Slurm login node as a job of its
own. Add words such as `site.account=NAME` to change those, or set `LAUNCHER` to start plain ranks with that command.
For a throughput result, start every run under `runs/weak` at once, each on its own nodes.
A value that reads `WITHHELD` may have been a credential; put your own site's in its place.

| Path | Content |
|---|---|
| `runs/<strong or weak>/result_<i>/` | its `config.yaml`, metrics and `result.json` (command, versions, hardware) |
| `runs/<strong or weak>/` | the plan and scripts of the launch, where there was one |
"""


class PlacedResult(NamedTuple):
    """A result, and the name in the package of each of its logs."""

    result: Result
    logs: Sequence[tuple[Run, str]]


def _copy_records(placed: PlacedResult, home: Path, notes: list[Finding]) -> dict[str, StoredRun]:
    folder, records, lacking = placed.result.folder, {}, []
    place = PLACES[str(folder.metric)]
    for run, name in placed.logs:
        if (record := record_of(run, folder.path)) is None:
            lacking.append(run)
            continue
        records[key := f"{place}/{file_name(Path(name).stem)}"] = record
        (home / "runs" / key).mkdir(parents=True, exist_ok=True)
        for file in (CONFIG, RESULT, "metrics.jsonl"):
            if (record.folder / file).is_file():
                shutil.copyfile(record.folder / file, home / "runs" / key / file)
    # The sizes of a strong-scaling sweep share one batch script, which lies in the folder above them.
    shared = folder.location.parent.glob("job-*.sbatch") if (folder.location.parent / "sweep.json").is_file() else ()
    for path in (*shared, *folder.path.iterdir()):
        if path.is_file() and (path.name in SETTINGS_FILES or path.suffix in SCRIPT_SUFFIXES):
            (home / "runs" / place).mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, home / "runs" / place / file_name(path.name))
    if lacking:
        message = f"the settings of {counted(len(lacking), 'log')}, such as this, are missing: no run folder was found"
        notes.append(warning("code-missing", message, lacking[0].path))
    return records


def _our_code(versions: Mapping[str, Any], root: Path, where: Path, notes: list[Finding]) -> tuple[str, str]:
    """Write mlhpc's code as it ran. Return the name of its folder, and where it came from."""
    revision, version = str(versions.get("revision") or ""), versions.get("mlhpc")
    name = file_name(f"mlhpc-{revision[:12]}")
    if (
        revision
        and not revision.endswith("-dirty")
        and ((root / name).is_dir() or source.export(revision, root / name))
    ):
        return name, f"It is revision {revision}."
    if not (root / "mlhpc" / "pyproject.toml").exists():
        source.copy_installation(root / "mlhpc")
    if version != __version__ or (re.fullmatch("[0-9a-f]+", revision) and revision != source.installed_revision()):
        message = f"the runs used mlhpc {version} at revision {revision or 'unknown'}, which is not at hand"
        notes.append(Finding("code-differs", message, where))
    elif revision.endswith("-dirty"):
        message = f"the runs used uncommitted changes ({revision}); the code is packaged as it is now"
        notes.append(warning("code-differs", message, where))
    return (
        "mlhpc",
        f"It is mlhpc {__version__} as installed at packaging; the runs' revision is {revision or 'unknown'}.",
    )


def _launcher(record: StoredRun) -> str:
    hardware = record.section("hardware")
    ranks, nodes = count(record.result.get("ranks")) or 1, count(hardware.get("nodes")) or 1
    launcher = _LAUNCHERS.get(str(hardware.get("launcher")), "mpiexec -n {ranks}")
    return launcher.format(ranks=ranks, nodes=nodes, per_node=-(-ranks // nodes)) if ranks > 1 else ""


def _start(folder: Path) -> dict[str, Any] | None:
    """Return how the launch in a folder started its runs, if it has recorded that and kept its settings."""
    with contextlib.suppress(InputError):
        if (folder / launch_record.SETTINGS_FILE).is_file():
            start = launch_record.read(folder).start
            return start and Redactor().start(start)
    return None


def _shape(record: StoredRun, start: dict[str, Any] | None) -> str:
    """Return the settings that give one run the nodes that it had, and its share of each."""
    if start is None:
        return ""
    nodes, room = count(record.section("hardware").get("nodes")) or 1, count(start["ranks_per_node"]) or 1
    return f"site.nodes=null launch.nodes_per_run={nodes} site.ranks_per_node={room}"


def _requirements(recorded: Mapping[str, Any], optional: Sequence[str]) -> str:
    """Pin the dependencies. A build's label such as +cpu is dropped, since no package index takes it."""
    ours = {name: str(recorded[name]) for name in _RECORDED if recorded.get(name)}
    others = {name: version for name, version in source.installed_dependencies(optional).items() if name not in ours}
    lines = []
    for origin, versions in (("As the runs recorded them", ours), ("As installed at packaging", others)):
        releases = {name: re.match(r"[\w.!]+", version) for name, version in versions.items()}
        lines += [f"# {origin}", *(f"{name}=={release[0]}" for name, release in releases.items() if release)]
    return "\n".join(lines) + "\n"


def _write_scripts(home: Path, benchmark: str, code: str, origin: str, records: Mapping[str, StoredRun]) -> None:
    starts = {place: _start(home / "runs" / place) for place in PLACES.values()}
    cases, commands = [], ""
    for key, record in records.items():
        shape = _shape(record, starts[key.partition("/")[0]])
        cases.append(f"    {key}) launcher={shlex.quote(_launcher(record))} shape={shlex.quote(shape)} ;;")
    for place, start in starts.items():
        if start:
            launcher, rank = (printable(shlex.join(map(str, start[key]))) for key in ("launcher", "rank"))
            commands += f"# The first {place} run was started by: {launcher}\n# and each of its ranks by: {rank}\n"
    # A benchmark, or a backend, that needs more than mlhpc's own dependencies has an extra of its name.
    backends = {str(record.section("hardware").get("backend")) for record in records.values()}
    optional = source.optional_needs({benchmark, *backends})
    words = {"benchmark": benchmark, "code": code, "example": next(iter(records))}
    words |= {"cases": "\n".join(cases), "commands": commands}
    words["optional"] = "".join(f" {shlex.quote(need)}" for need in optional)
    for name, purpose, body in (
        ("setup.sh", "Install the code in a new environment: setup.sh [FOLDER]", _SETUP),
        (
            "init_datasets.sh",
            "Show the data that the runs read, and confirm its place here: init_datasets.sh DATA",
            _DATA,
        ),
        ("run_and_time.sh", "Repeat one run: run_and_time.sh RUN [KEY=VALUE...]", _RUN),
    ):
        files.write_text(home / name, _PREAMBLE.format(purpose=purpose) + body.format(**words))
        (home / name).chmod(0o755)
    versions = next(iter(records.values())).section("versions")
    files.write_text(home / "requirements.txt", _requirements(versions, optional))
    files.write_text(home / "README.md", _README.format(system=home.name, origin=origin, **words))


def write(root: Path, system: str, results: Sequence[PlacedResult], code: Path | None) -> list[Finding]:
    """Fill `root`/benchmarks for one benchmark on one system."""
    first = results[0].result
    benchmark, where = str(first.benchmark), first.folder.path
    implementations = root / "benchmarks" / benchmark / "implementations"
    published = first.folder.organisation and first.folder.organisation / "benchmarks" / benchmark
    if code is None and published and published.is_dir():
        source.copy_folder(published, implementations.parent)
        return []
    home = implementations / system
    home.mkdir(parents=True, exist_ok=True)
    notes: list[Finding] = []
    records = {key: record for placed in results for key, record in _copy_records(placed, home, notes).items()}
    environments = [record.section("versions") for record in records.values()]
    environments = environments or [{"mlhpc": run.eligibility.get("version")} for run in first.runs if run.eligibility]
    if len({(str(own.get("mlhpc")), str(own.get("revision"))) for own in environments}) > 1:
        kind = Finding if code is None else warning  # whoever supplies the code vouches for it
        notes.append(kind("code-differs", "the runs did not all use one revision of the code", where))

    if code is not None:
        name, origin = file_name(code.resolve().name), "It was supplied at packaging."
        source.copy_folder(code, implementations / name)
    elif environments:
        name, origin = _our_code(environments[0], implementations, where, notes)
    else:
        files.write_text(home / "README.md", f"# {benchmark} on {system}\n\nThe code was not supplied.\n")
        return [warning("code-missing", "these logs are not this suite's, and no code was given", where)]
    reasons = dict.fromkeys(reason for placed in results for reason in placed.result.unofficial_because)
    provenance = f"{origin}\n\n**These runs are unofficial:** {json.dumps('; '.join(reasons))}." if reasons else origin
    if records:
        _write_scripts(home, benchmark, name, provenance, records)
    else:
        files.write_text(home / "README.md", f"# {benchmark} on {system}\n\nThe code is in `../{name}`. {provenance}\n")
    distinct = [own for index, own in enumerate(environments) if own not in environments[:index]]
    summary = {"implementation": name, "origin": origin, "versions": distinct}
    IMPLEMENTATION.write(home / f"{system}_{name}.json", summary)
    return notes
