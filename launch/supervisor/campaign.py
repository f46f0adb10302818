"""A launch's folder over time: choosing it, adding to it, and tidying up after a supervisor that died."""

import itertools
import json
import os
import secrets
import socket
import time
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

import psutil

from mlhpc.cluster import slurm
from mlhpc.errors import InputError
from mlhpc.formats import launch_record, notes
from mlhpc.formats.control import STOP_SECONDS, RunFiles, notice_file
from mlhpc.formats.launch_record import QUEUED, SKIPPED, Document, Instance
from mlhpc.launch.config.layout import Layout
from mlhpc.launch.config.request import Request
from mlhpc.launch.config.settings import THROUGHPUT, TTS
from mlhpc.launch.supervisor import outcome
from mlhpc.submission.reading.folders import LOG_PATTERN

SWEEP_FILE = "sweep.json"
_GONE = "its supervisor was killed"


def _shape(layout: Layout) -> dict[str, int | bool]:
    return {"ranks": layout.ranks, "nodes": layout.width, "on_gpus": layout.on_gpus}


def refuse_other_results(out: Path) -> None:
    taken = [*out.glob(LOG_PATTERN), *(out / name for name in ("runs", "mllog.txt", SWEEP_FILE))]
    if (found := next(filter(os.path.lexists, taken), None)) and not launch_record.exists(out):
        raise InputError(f"{out} already holds other results ({found.name}); choose another out")


def earlier(request: Request, layout: Layout) -> Document | None:
    """The launch that `out` holds already. A folder that this one can neither join nor follow is refused."""
    out = request.out
    if not launch_record.exists(out):
        refuse_other_results(out)
        return None
    document = launch_record.read(out)
    if document["metric"] != request.metric:
        raise InputError(f"{out} holds a {document['metric']} launch; choose another out")
    if request.metric == TTS:
        then = document["settings"] | document["shape"]
        for key, after in json.loads(json.dumps(request.identity() | _shape(layout))).items():
            if (before := then.get(key, after)) != after:
                raise InputError(
                    f"the runs in {out} have {key}={before}, and runs with {after} cannot join them; choose another out"
                )
    return document


def logged(document: Document | None, out: Path) -> int:
    """The runs that a campaign has so far."""
    return len(list(out.glob(LOG_PATTERN))) if document and document["metric"] == TTS else 0


def can_resume(out: Path, run: Instance) -> bool:
    return run.interrupted and not run.is_open and outcome.began(out, run)


def is_taken(out: Path, run: Instance, orphans: Collection[int]) -> bool:
    """Whether a run is over for good, or in a living supervisor's hands."""
    return run.index not in orphans if run.is_open else outcome.began(out, run) and not run.interrupted


def runs_to_make(request: Request, document: Document | None) -> int:
    if request.metric == THROUGHPUT or document is None:
        return request.count
    if request.launch.requeues:  # however often it is started, it finishes the same runs
        lost = {run.index for run in orphans(request.out, document)}
        return max(
            0, request.count - sum(is_taken(request.out, run, lost) for run in launch_record.instances(document))
        )
    ours = [entry for entry in document["supervisors"] if entry["job"] == slurm.job_id()]
    if ours and slurm.restarts():  # a requeued job finishes what it set out to do
        names = {entry["name"] for entry in ours}
        done = sum(run.ran_its_course and run.supervisor in names for run in launch_record.instances(document))
        return max(0, ours[0]["runs"] - done)
    lacking = request.description.rules.runs - logged(document, request.out)
    return request.launch.runs or (lacking if lacking > 0 else request.count)


def _siblings(request: Request) -> Iterator[Path]:
    out = request.out
    return itertools.chain([out], (out.with_name(f"{out.name}-{number}") for number in itertools.count(2)))


def next_folder(request: Request) -> Path:
    """Where a throughput attempt would go."""
    return next(
        out for out in _siblings(request) if not (launch_record.exists(out) if out == request.out else out.exists())
    )


def claim(request: Request, layout: Layout, in_job: bool) -> tuple[Path, bool]:
    """The launch's folder, with its ledger, and whether that is new. A job takes the one that was made for it."""
    plan = {"benchmark": request.description.name, "metric": request.metric, "rules": request.settings.rules}
    document = launch_record.new(**plan, shape=_shape(layout), settings=request.identity())
    for out in _siblings(request):
        if out != request.out and out.exists():
            continue
        out.mkdir(parents=True, exist_ok=True)
        with launch_record.locked(out):
            if not launch_record.exists(out):
                launch_record.write(out, document)
                return out, True
            before = launch_record.read(out)
            if request.metric == TTS:
                return out, False
            if in_job and not before["supervisors"] and not before.get("taken"):
                launch_record.write(out, {**before, **document, "jobs": before["jobs"], "taken": True})
                return out, False
        recover(out)
    raise AssertionError


def sign_in(out: Path, homes: Sequence[Path], runs: int, lease_seconds: float) -> str:
    """Enter this process as a supervisor, working from `out`, of the launches in `homes`. Returns its name."""
    name = f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(3)}"
    notice_file(out, name).parent.mkdir(parents=True)
    entry: Document = {"name": name, "job": slurm.job_id(), "restart": slurm.restarts(), "runs": runs}
    entry |= {"array": os.environ.get("SLURM_ARRAY_JOB_ID"), "of": int(os.environ.get("SLURM_ARRAY_TASK_COUNT", 1))}
    entry |= {"host": socket.gethostname(), "pid": os.getpid(), "began": time.time(), "lease": lease_seconds}
    for home in homes:
        notes.write(notice_file(out, name), {"time": time.time()})
        with launch_record.editing(home) as document:
            place = {} if home == out else {"works_from": os.path.relpath(out, home)}
            document["supervisors"].append({**entry, **place, "ended": None, "stopped": None})
            document.pop("score", None)
            document.pop("taken", None)
    return name


def sign_out(out: Path, name: str, stopped: str | None, refused: str | None = None) -> None:
    with launch_record.editing(out) as document:
        for entry in document["supervisors"]:
            if entry["name"] == name:
                entry |= {"ended": time.time(), "stopped": stopped} | ({"refused": refused} if refused else {})


def take_over(out: Path, supervisor: str, most: int) -> list[Instance]:
    """The interrupted runs, entered as this supervisor's to resume."""
    with launch_record.editing(out) as document:
        found = [run for run in launch_record.instances(document) if can_resume(out, run)][:most]
        for run in found:
            run.queue_for(supervisor)
        launch_record.put(document, found)
    return found


def enrol(request: Request, supervisor: str, count: int) -> list[Instance]:
    """New instances, with numbers and seeds that no other in the folder has."""
    with launch_record.editing(request.out) as document:
        numbers, seeds = ({entry[key] for entry in document["instances"]} for key in ("index", "seed"))
        free = (
            index
            for index in itertools.count(max(numbers, default=-1) + 1)
            if not any(map(os.path.lexists, (RunFiles(request.out, index).folder, request.out / f"result_{index}.txt")))
        )
        added, first = [], request.settings.seed
        for index in itertools.islice(free, count):
            seed = 1 + secrets.randbelow(2**31 - 1) if first is None else first + index
            while seed in seeds:
                seed += 1
            seeds.add(seed)
            added.append(Instance(index, seed, supervisor))
        launch_record.put(document, added)
    return added


def _notice(out: Path, supervisor: Document) -> notes.Note:
    return notes.read(notice_file(out / supervisor.get("works_from", "."), supervisor["name"]))


def silence(out: Path, supervisor: Document) -> float:
    """The seconds since a supervisor last wrote its notice."""
    return time.time() - (_notice(out, supervisor).get("time") or supervisor["began"])


def is_alive(out: Path, supervisor: Document) -> bool:
    if supervisor["ended"] is not None:
        return False
    if slurm.job_id() and supervisor["job"] == slurm.job_id() and supervisor["restart"] != slurm.restarts():
        return False
    if supervisor["host"] == socket.gethostname():
        try:
            process = psutil.Process(supervisor["pid"])
            if process.status() == psutil.STATUS_ZOMBIE:
                return False
        except psutil.NoSuchProcess:
            return False
        except psutil.Error:
            pass
    # One that was stopping has most likely been killed by Slurm, and its ranks with it.
    stopping = _notice(out, supervisor).get("stop")
    return silence(out, supervisor) < (min(STOP_SECONDS, supervisor["lease"]) if stopping else supervisor["lease"])


def orphans(out: Path, document: Document) -> list[Instance]:
    """The instances that are entered as queued or running, but have no supervisor."""
    alive = {entry["name"] for entry in document["supervisors"] if is_alive(out, entry)}
    return [run for run in launch_record.instances(document) if run.is_open and run.supervisor not in alive]


def judge_orphan(out: Path, instance: Instance, metric: str | None) -> None:
    """With `metric`, its log is also put where it belongs."""
    if instance.status == QUEUED and not RunFiles(out, instance.index).folder.exists():
        instance.status, instance.reason = SKIPPED, _GONE
    elif metric is None:
        outcome.judge(out, instance, _GONE, _GONE)
    else:
        outcome.settle(out, metric, instance, _GONE, _GONE)
    instance.interrupted = not instance.ran_its_course


def as_it_stands(out: Path) -> Document:
    """The ledger, with the runs of dead supervisors judged. No file is changed."""
    document = launch_record.read(out)
    found = orphans(out, document)
    for instance in found:
        judge_orphan(out, instance, None)
    launch_record.put(document, found)
    return document


def recover(out: Path) -> None:
    if orphans(out, launch_record.read(out)):
        with launch_record.editing(out) as document:
            found = orphans(out, document)
            for instance in found:
                judge_orphan(out, instance, document["metric"])
            launch_record.put(document, found)
