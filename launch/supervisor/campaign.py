"""A launch's folder over time: choosing it, and entering supervisors and runs in its record."""

import contextlib
import itertools
import json
import os
import secrets
import shlex
import socket
import time
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from mlhpc.cluster import slurm
from mlhpc.core.config import schema, yaml_text
from mlhpc.errors import InputError
from mlhpc.formats import launch_record, notes
from mlhpc.formats.control import notice_file, run_files
from mlhpc.formats.launch_record import SETTINGS_FILE, Instance, LaunchRecord, SupervisorEntry
from mlhpc.formats.run_folder import RunFolder
from mlhpc.launch.config.layout import Layout
from mlhpc.launch.config.request import Request
from mlhpc.launch.config.settings import THROUGHPUT, TTS
from mlhpc.launch.supervisor import outcome, recovery
from mlhpc.submission.reading.folders import LOG_PATTERN

SWEEP_FILE = "sweep.json"


def _shape(layout: Layout) -> dict[str, int | bool]:
    return {"ranks": layout.ranks, "nodes": layout.width, "on_gpus": layout.on_gpus}


def refuse_other_results(out: Path) -> None:
    taken = [*out.glob(LOG_PATTERN), *(out / name for name in ("runs", "mllog.txt", SWEEP_FILE))]
    if (found := next(filter(os.path.lexists, taken), None)) and not launch_record.exists(out):
        raise InputError(f"{out} already holds other results ({found.name}); choose another out")
    if RunFolder(out).is_claimed and not RunFolder(out).was_killed():
        raise InputError(f"a run of `mlhpc train` has claimed {out}; choose another out")


def earlier(request: Request, layout: Layout) -> LaunchRecord | None:
    """Return the launch that is already in `out`. Refuse a folder with a launch that does not match this one."""
    out = request.out
    if not launch_record.exists(out):
        refuse_other_results(out)
        return None
    record = launch_record.read(out)
    if record.metric != request.metric:
        raise InputError(f"{out} holds a {record.metric} launch; choose another out")
    if request.metric == TTS:
        then = record.settings | record.shape
        for key, after in json.loads(json.dumps(request.identity() | _shape(layout))).items():
            if (before := then.get(key, after)) != after:
                raise InputError(
                    f"the runs in {out} have {key}={before}, and runs with {after} cannot join them; choose another out"
                )
    return record


def logged(record: LaunchRecord | None, out: Path) -> int:
    """Count the runs that a campaign has so far."""
    return len(list(out.glob(LOG_PATTERN))) if record and record.metric == TTS else 0


def can_resume(out: Path, run: Instance) -> bool:
    return run.interrupted and not run.is_open and outcome.began(out, run)


def is_taken(out: Path, run: Instance, orphans: Collection[Instance]) -> bool:
    """Tell whether a run has ended and will not resume, or belongs to a living supervisor."""
    return run not in orphans if run.is_open else outcome.began(out, run) and not run.interrupted


def runs_to_make(request: Request, record: LaunchRecord | None) -> int:
    if request.metric == THROUGHPUT or record is None:
        return request.count
    if request.launch.requeues:  # however often it is started, it finishes the same runs
        orphans = recovery.orphans(request.out, record)
        return max(0, request.count - sum(is_taken(request.out, run, orphans) for run in record.instances))
    ours = [entry for entry in record.supervisors if entry.job == slurm.job_id()]
    if ours and slurm.restarts():  # a requeued job finishes what it set out to do
        names = {entry.name for entry in ours}
        return max(0, ours[0].runs - sum(run.ran_its_course and run.supervisor in names for run in record.instances))
    lacking = request.description.rules.runs - logged(record, request.out)
    return request.launch.runs or (lacking if lacking > 0 else request.count)


def _siblings(request: Request) -> Iterator[Path]:
    out = request.out
    return itertools.chain([out], (out.with_name(f"{out.name}-{number}") for number in itertools.count(2)))


def next_folder(request: Request) -> Path:
    """Return the folder that the launch would get. Each attempt at a throughput has its own."""
    if request.metric == THROUGHPUT and launch_record.exists(request.out):
        return next(out for out in _siblings(request) if not out.exists())
    return request.out


def _root(request: Request) -> Path:
    """Return the `out` that the user gave, which for one size of a scaling sweep is the folder above."""
    above = request.out.parent
    return above if request.out.name.startswith("ranks-") and (above / SWEEP_FILE).exists() else request.out


def _folders(request: Request) -> list[Path]:
    """Return the folders that earlier launches with this `out` may have used."""
    if request.metric == THROUGHPUT:
        return list(itertools.takewhile(Path.exists, _siblings(request)))
    root = _root(request)
    return [root, *root.glob("ranks-*"), *root.glob("point-*")]


def with_earlier_defaults(request: Request) -> Request:
    """Keep the campaign's values for the settings that neither launch gave, where a release has changed a default."""
    folder = next(filter(launch_record.exists, _folders(request)), None)
    if request.metric == THROUGHPUT or folder is None:
        return request
    record, given = launch_record.read(folder), {"benchmark", "launch.ranks", *request.axes}
    if record.benchmark != request.description.name:
        return request
    try:
        for values in (request.values, yaml_text.read_mapping(folder / SETTINGS_FILE)):
            own = {key: value for key, value in values.items() if key not in ("format", "benchmark", "site", "launch")}
            given |= schema.flattened(request.description.settings, own).keys()
    except (InputError, AttributeError):  # the file has been edited, so it no longer shows what was given
        return request
    kept = {
        key: record.settings[key]
        for key, value in json.loads(json.dumps(request.identity())).items()
        if record.settings.get(key, value) != value and not any(f"{key}.".startswith(f"{name}.") for name in given)
    }
    return request.with_values(**schema.nested(kept)) if kept else request


def active_jobs(request: Request) -> list[str]:
    """Return the jobs that were submitted for this `out`, and that Slurm still has queued or running."""
    jobs = {file.stem.removeprefix("job-") for folder in _folders(request) for file in folder.glob("job-*.sbatch")}
    return sorted(jobs.intersection(slurm.active_jobs() or ())) if jobs else []


def refuse_rivals(request: Request) -> None:
    """Refuse to time runs beside those of another launch. The jobs of an array each have nodes of their own."""
    for folder in filter(launch_record.exists, _folders(request)):
        record = launch_record.read(folder)
        busy = {run.supervisor for run in recovery.survivors(folder, record)}
        for entry in record.supervisors:
            is_apart = slurm.job_id() and entry.job not in (None, slurm.job_id())
            if not is_apart and (entry.name in busy or recovery.is_alive(folder, entry)):
                raise InputError(
                    f"another launch is running in {folder} (process {entry.pid} on {entry.host}), and running beside "
                    f"it would spoil the times of both; `mlhpc status {shlex.quote(str(folder))} --watch` waits for it"
                )


@contextlib.contextmanager
def exclusively(request: Request) -> Iterator[None]:
    """Lock `out` against other launches until this one has registered its supervisor."""
    _root(request).mkdir(parents=True, exist_ok=True)
    with launch_record.locked(_root(request), ".joining"):
        refuse_rivals(request)
        yield


def claim(request: Request, layout: Layout, in_job: bool) -> tuple[Path, bool]:
    """Return the launch's folder, and whether its record is new. A job takes the folder that was made for it."""
    name, rules = request.description.name, request.settings.rules
    record = LaunchRecord(name, request.metric, _shape(layout), request.identity(), [], [], [], rules)
    for out in _siblings(request):
        try:
            out.mkdir(parents=True, exist_ok=out == request.out)
        except FileExistsError:
            continue
        with launch_record.locked(out):
            # Another launch may have come since this one was planned.
            if (before := earlier(request, layout) if out == request.out else None) is None:
                launch_record.write(out, record)
                return out, True
            if request.metric == TTS:
                return out, False
            if in_job and not before.supervisors:
                before.shape, before.settings, before.rules = record.shape, record.settings, rules
                launch_record.write(out, before)
                return out, False
        recovery.recover(out)
    raise AssertionError


def sign_in(out: Path, homes: Sequence[Path], runs: int, lease_seconds: float) -> str:
    """Register this process, which works from `out`, as a supervisor of the launches in `homes`. Return its name."""
    name = f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(3)}"
    notice_file(out, name).parent.mkdir(parents=True)
    host, pid = socket.gethostname(), os.getpid()
    entry = SupervisorEntry(name, slurm.job_id(), slurm.restarts(), runs, host, pid, time.time(), lease_seconds)
    entry.array, entry.of = os.environ.get("SLURM_ARRAY_JOB_ID"), int(os.environ.get("SLURM_ARRAY_TASK_COUNT", 1))
    for home in homes:
        notes.write(notice_file(out, name), {"time": time.time()})
        entry.works_from = None if home == out else os.path.relpath(out, home)
        with launch_record.editing(home) as record:
            record.supervisors.append(entry)
            record.score = None
    return name


def sign_out(out: Path, name: str, stopped: str | None, refused: str | None = None) -> None:
    with launch_record.editing(out) as record:
        for entry in record.supervisors:
            if entry.name == name:
                entry.ended, entry.stopped, entry.refused = time.time(), stopped, refused


def take_over(out: Path, supervisor: str, most: int) -> list[Instance]:
    """Assign the interrupted runs to this supervisor, and return them."""
    with launch_record.editing(out) as record:
        found = [run for run in record.instances if can_resume(out, run)][:most]
        for run in found:
            run.queue_for(supervisor)
    return found


def enrol(request: Request, supervisor: str, count: int) -> list[Instance]:
    """Add new instances to the record, with numbers and seeds that are unique in the folder."""
    with launch_record.editing(request.out) as record:
        seeds = {run.seed for run in record.instances}
        free = (
            index
            for index in itertools.count(max((run.index for run in record.instances), default=-1) + 1)
            if not any(
                map(os.path.lexists, (run_files(request.out, index).folder, request.out / f"result_{index}.txt"))
            )
        )
        added, first = [], request.settings.seed
        for index in itertools.islice(free, count):
            seed = 1 + secrets.randbelow(2**31 - 1) if first is None else first + index
            while seed in seeds:
                seed += 1
            seeds.add(seed)
            added.append(Instance(index, seed, supervisor))
        record.put(added)
    return added
