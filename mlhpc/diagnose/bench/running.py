"""A bench from its request to its bench.json: in this process, as a launch on the nodes at hand, or as a job."""

import contextlib
import dataclasses
import functools
import json
import math
import shutil
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from mlhpc.cluster import rank_env
from mlhpc.core.config.settings import plan_batches
from mlhpc.diagnose.bench import tuning
from mlhpc.diagnose.bench.baseline import Baseline
from mlhpc.diagnose.bench.task import ANSWER_FILE, Answer, Task, planned_work
from mlhpc.errors import InputError, MlhpcError, RunError, with_status
from mlhpc.formats import bench_record, versions
from mlhpc.formats.bench_record import BENCH_FILE
from mlhpc.formats.control import RunFiles
from mlhpc.formats.run_folder import RunFolder, fresh_name
from mlhpc.formats.versions import Document
from mlhpc.launch.backends import Backend, batch
from mlhpc.launch.config.request import Request
from mlhpc.launch.config.settings import Say
from mlhpc.launch.modes import single
from mlhpc.launch.modes.plan import Plan
from mlhpc.launch.supervisor.loop import Stop
from mlhpc.utils import files
from mlhpc.utils.signals import StopAtOnce
from mlhpc.utils.text import counted
from mlhpc.utils.values import count

_KEPT_BASELINE = "baseline.json"
_RANK = "mlhpc.diagnose.bench.rank"


@contextlib.contextmanager
def _scratch_in(out: Path) -> Iterator[Path]:
    """Claim `out`, and give a hidden folder in it."""
    with files.answering(out / BENCH_FILE):
        scratch = Path(tempfile.mkdtemp(prefix=".bench-", dir=out))
        try:
            yield scratch
        finally:
            shutil.rmtree(scratch, ignore_errors=True)


def _notes(request: Request, answers: list[Answer]) -> list[str]:
    notes = []
    if not request.settings.data.given:
        notes.append("Storage was not measured: a few generated samples came from memory. Give data.dir to include it.")
    elif cause := next(filter(None, (answer.cached_because for answer in answers)), None):
        notes.append(f"Storage was not measured: the data may have come from memory ({cause}).")
    if not request.settings.data.given and any(answer.size["epochs"] for answer in answers):
        notes.append("An epoch of generated samples is very short, so its start weighs on the rate. Give data.dir.")
    if len({answer.size["global_batch_size"] for answer in answers}) > 1:
        notes.append("The global batch grows with the ranks (weak scaling). Set global_batch_size to hold it.")
    return notes


@dataclass
class BenchRun:
    request: Request
    baseline: Baseline | None
    tuned_file: Path | None
    say: Say

    def __post_init__(self) -> None:
        self._name, self._began = self.request.description.name, time.monotonic()
        if self.tuned_file is not None:
            tuning.check_request(self.request, self.tuned_file)
        if self.baseline is not None:
            self.baseline.check_benchmark(self._name)
            self.baseline.check_work(planned_work(self.request.settings), is_opened=False)

    def _choose_folder(self) -> None:
        if self.request.settings.out is None:
            self.request = self.request.with_values(out=str(Path("runs", fresh_name(f"{self._name}-bench")).absolute()))
        self.request = single.in_free_folder(self.request, BENCH_FILE, "bench", self.say)
        files.check_writable(self.request.out, "out")

    def _check_batches(self, sizes: list[int]) -> None:
        settings, usual = self.request.settings, self.request.description.batch_size
        if self.baseline is not None:
            self.baseline.check_batches({ranks: plan_batches(settings, ranks, usual).effective for ranks in sizes})

    def _task(self, scratch: Path, ranks: int) -> Task:
        """Return what to time. Against a baseline that is, by default, as many steps or epochs as it had."""
        bench, before = self.request.bench, self.baseline and self.baseline.size(ranks)
        steps, epochs = bench.steps, bench.epochs
        if before and not (steps or epochs):
            epochs = count(before.get("epochs")) or None
            steps = None if epochs else before["steps"]
        return Task(str(scratch / "data"), steps, epochs, bench.warmup_steps)

    def _write(self, answers: list[Answer], failures: list[Document], tuned: Document) -> Document:
        request, smallest = self.request, answers[0].size["samples_per_second_per_device"]
        sizes = [{**one.size, "efficiency": one.size["samples_per_second_per_device"] / smallest} for one in answers]
        document = {
            "benchmark": self._name,
            "out": str(request.out),
            "work": answers[0].work,
            "storage_measured": request.settings.data.given and not any(one.cached_because for one in answers),
            "sizes": sizes,
            "failures": failures,
            "baseline": self.baseline and self.baseline.compare(sizes, answers[0].work),
            "trials": tuned.get("trials", []),
            "tuned": tuned.get("tuned"),
            "notes": _notes(request, answers),
        }
        versions.BENCH.write(request.out / BENCH_FILE, document)
        return versions.BENCH.stamped(document)

    def _is_launch(self) -> bool:
        """Tell whether to start ranks. If not, this process is a rank, alone or of the user's own launcher."""
        request, place = self.request, rank_env.discover()
        starts_ranks = self.tuned_file or request.values.get("launch") or request.values["site"] != {"kind": "local"}
        if starts_ranks and place.size > 1:
            what = "--tune starts" if self.tuned_file else "with site or launch settings, a bench starts"
            raise InputError(
                f"{what} ranks of its own, and this is one of {place.size} that {place.launcher} has started; "
                "run it without the launcher, and give site and launch.ranks"
            )
        return bool(starts_ranks)

    def _as_rank(self) -> Document | None:
        from mlhpc.core.distributed.world import join
        from mlhpc.diagnose.bench import rank

        request = self.request
        self._check_batches([rank_env.discover().size])
        with StopAtOnce().listening(), contextlib.ExitStack() as cleanup, join(request.settings) as world:

            def move_in() -> Path:
                self._choose_folder()
                scratch = cleanup.enter_context(_scratch_in(self.request.out))
                world.watchdog.on_failure = lambda error: cleanup.close()  # several ranks then leave at once
                return scratch

            scratch = world.from_root(move_in)
            task = self._task(scratch, world.size)
            answer = rank.measure(request.description, request.settings, task, world, RunFolder(scratch))
            if not world.is_root:
                return None
            # As a baseline has been through JSON, which turns a table's keys into text.
            return self._write([Answer(**json.loads(json.dumps(vars(answer))))], [], {})

    def _plans(self) -> list[Plan]:
        """Plan every size, the smallest first. A rank has the same cores at each: those that it has at the largest."""
        request, say_once = self.request, functools.cache(self.say)
        given = request.values.get("launch", {})
        if "ranks" not in given and request.site.kind != "local":
            return [single.plan(request, say_once)]
        plans: list[Plan] = []
        for ranks in sorted(request.launch.ranks, reverse=True):
            site = {"ranks_per_node": plans[-1].layout.ranks_per_node} if plans else {}
            try:
                plans.insert(0, single.plan(request.with_values(launch={"ranks": [ranks]}, site=site), say_once))
            except InputError as error:
                if len(request.launch.ranks) == 1:
                    raise
                raise InputError(f"at {counted(ranks, 'rank')}: {error}") from None
        return plans

    def _job(self, plans: list[Plan]) -> tuple[Plan, list[str], str]:
        """Return the job's plan, its arguments and its summary."""
        largest, sizes, arguments = plans[-1], [plan.layout.ranks for plan in plans], ["bench", self._name]
        if self.baseline is not None:  # the nodes may not see the user's file
            arguments += [f"--baseline={self.request.out / _KEPT_BASELINE}", f"--tolerance={self.baseline.tolerance}"]
        if self.tuned_file is not None:
            arguments.append(f"--tune={self.tuned_file.absolute()}")
        summary = f"a bench of {single.describe(largest)}"
        if len(sizes) > 1:
            summary += f", and of the smaller sizes {', '.join(map(str, sizes[:-1]))}"
        whole = dataclasses.replace(largest, request=largest.request.with_values(launch={"ranks": sizes}))
        return whole, arguments, summary

    def _submit(self, plans: list[Plan]) -> Document:
        out = self.request.out
        if self.baseline is not None:
            out.mkdir(parents=True, exist_ok=True)
            files.write_json(out / _KEPT_BASELINE, self.baseline.document)
        single.submit_and_wait(*self._job(plans), out / BENCH_FILE, self.say)
        return bench_record.read(out / BENCH_FILE)

    def _launched(self, plan: Plan, task: Task, label: str, stop: Stop, seconds: float = math.inf) -> Answer:
        """Start the ranks of one measurement. If it fails, their output is kept."""
        folder = Path(task.scratch).with_name(label)

        def command(backend: Backend, config: Path) -> list[str]:
            return backend.rank_command(_RANK, self._name, json.dumps(vars(task)), str(config))

        try:
            single.run(plan, command, folder / ANSWER_FILE, stop, seconds)
        except MlhpcError:
            with contextlib.suppress(OSError):
                if (output := RunFiles(folder).output).stat().st_size and not stop.cause:
                    output.replace(self.request.out / f"output-{label}.txt")
            raise
        else:
            return Answer(**files.read_json(folder / ANSWER_FILE))
        finally:  # or a later measurement that fails might pass for this one
            shutil.rmtree(folder, ignore_errors=True)

    def _each_size(self, plans: list[Plan], scratch: Path, stop: Stop) -> Document:
        """Measure one size after another. One that fails costs only itself."""
        answers, failures, errors = [], [], []
        for plan in plans:
            ranks = plan.layout.ranks
            try:
                if stop.cause:
                    raise RunError(stop.cause)
                self.say(f"timing {single.describe(plan)}")
                answers.append(self._launched(plan, self._task(scratch, ranks), f"ranks-{ranks}", stop))
            except MlhpcError as error:
                failures.append({"ranks": ranks, "reason": str(error)})
                errors.append(error)
        if not answers:
            raise errors[0]
        return self._write(answers, failures, {})

    def _tune(self, plan: Plan, file: Path, scratch: Path, stop: Stop) -> Document:
        start = functools.partial(self._launched, stop=stop)
        search = tuning.Search(plan, str(scratch / "data"), self._began, start, stop, self.say)
        winner = search.run()
        tuning.write_config(file, self.request, winner)
        return self._write([winner.answer], [], search.document(file))

    def script(self) -> str:
        """Make every check, and return the batch script or else what would be timed. No file is changed."""
        self._choose_folder()
        plans = self._plans()
        self._check_batches([plan.layout.ranks for plan in plans])
        if self.request.site.kind != "slurm":
            return "\n".join(f"# This would time {single.describe(plan)}." for plan in plans)
        plan, arguments, summary = self._job(plans)
        return batch.render(plan.request, plan.machine, plan.layout, arguments, summary).rstrip("\n")

    def run(self) -> Document | None:
        """Return the content of bench.json, or None on any rank but the first."""
        if not self._is_launch():
            return self._as_rank()
        self._choose_folder()
        plans = self._plans()
        self._check_batches([plan.layout.ranks for plan in plans])
        if self.request.site.needs_job:
            return self._submit(plans)
        with _scratch_in(self.request.out) as scratch, Stop().listening() as stop:
            try:
                if self.tuned_file is not None:
                    document = self._tune(plans[0], self.tuned_file, scratch, stop)
                else:
                    document = self._each_size(plans, scratch, stop)
            except MlhpcError:
                if not stop.cause:
                    raise
                raise with_status(128 + stop.number, stop.cause) from None
        if stop.cause:
            written = " and ".join(map(str, filter(None, [self.request.out / BENCH_FILE, self.tuned_file])))
            raise with_status(128 + stop.number, f"{stop.cause}; what it had found is in {written}")
        return document
