"""Searching, one setting after another, for the fastest settings that leave the mathematics alone."""

import contextlib
import dataclasses
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from mlhpc.core.config import loader, schema, yaml_text
from mlhpc.core.config.settings import plan_batches, plan_eval_batch_size
from mlhpc.diagnose.bench import candidates, parity, text
from mlhpc.diagnose.bench.baseline import difference_noise
from mlhpc.diagnose.bench.candidates import Changes
from mlhpc.diagnose.bench.task import Answer, Task
from mlhpc.errors import InputError, MlhpcError, RunError, suggest
from mlhpc.formats.bench_record import BENCH_FILE
from mlhpc.formats.versions import Document
from mlhpc.launch.config.request import Request
from mlhpc.launch.config.settings import Say
from mlhpc.launch.modes.plan import Plan
from mlhpc.launch.supervisor.loop import Stop
from mlhpc.utils import files
from mlhpc.utils.text import percent

Start = Callable[..., Answer]  # of a plan, a task, a label, and the `seconds` after which to give up
_HEADER = "# Written by `mlhpc bench --tune`"
_LEAST_GAIN = 0.03  # below that, a setting stays as it was
_LEAST_VALIDATION_GAIN = 0.1  # its rate comes from one pass, whose noise is not known
_VALIDATION_RATE = "validation_samples_per_second"
_PATIENCE, _GRACE_SECONDS = 3, 15  # a trial gets this many times the fastest trial's time, and this on top


@dataclass(frozen=True)
class Winner:
    changes: Changes  # from the given settings
    answer: Answer
    wall_seconds: float  # of its trial, from the start of its processes


def check_request(request: Request, file: Path) -> None:
    if len(request.launch.ranks) > 1:
        raise InputError(f"--tune searches at one size; give launch.ranks one of {request.launch.ranks}")
    if request.bench.epochs is not None:
        raise InputError("--tune times a few steps of each trial; give bench.steps in place of bench.epochs")
    for key in request.bench.keep:
        if key not in candidates.KEYS:
            raise InputError(f"bench.keep has {key}, which --tune does not search; {suggest(key, candidates.KEYS)}")
    if file.is_dir():
        raise InputError(f"--tune needs a file, and {file} is a folder; name one, such as {file / 'tuned.yaml'}")
    out = request.out.resolve()
    if file.resolve() in (out / BENCH_FILE, out, *out.parents):
        raise InputError(f"--tune cannot write {file}, since {request.out / BENCH_FILE} needs that path; name another")
    if file.exists() and not (file.is_file() and file.read_bytes()[: len(_HEADER)] in (b"", _HEADER.encode())):
        raise InputError(f"--tune would replace {file}, which it did not write; name another file")
    files.check_writable(file.absolute().parent, "the tuned settings")


def write_config(file: Path, request: Request, winner: Winner) -> None:
    """Write the searched settings that were given or changed, and no others, so that the file goes with any preset."""
    given = schema.flattened(request.description.settings, request.run_values)
    values = {key: value for key, value in given.items() if key in candidates.KEYS and key not in candidates.SPLIT}
    values |= winner.changes
    if "precision" not in request.bench.keep:
        values["precision"] = winner.answer.size["settings"]["precision"]
    size, hardware = winner.answer.size, winner.answer.size["hardware"]
    found = f"{size['samples_per_second']:.4g} samples/s with launch.ranks={size['ranks']}"
    found += f" and a global batch of {size['global_batch_size']}"
    body = yaml_text.dump(loader.document(request.description.name, schema.nested(values)))
    file.parent.mkdir(parents=True, exist_ok=True)
    files.write_text(file, f"{_HEADER} on {hardware['accelerator'] or hardware['processor']}:\n# {found}.\n{body}")


def _gain(answer: Answer, over: Answer) -> float | None:
    """Return how much faster a trial trains than another, if that is more than chance."""
    gain = answer.size["samples_per_second"] / over.size["samples_per_second"] - 1
    return gain if gain > max(_LEAST_GAIN, difference_noise(answer.size, over.size)) else None


def _validation_gain(answer: Answer, over: Answer) -> float | None:
    gain = answer.size[_VALIDATION_RATE] / over.size[_VALIDATION_RATE] - 1
    return gain if gain > _LEAST_VALIDATION_GAIN else None


class Search:
    """Each trial changes the fastest settings so far in one respect, and runs in processes of its own."""

    def __init__(self, plan: Plan, data_folder: str, began: float, start: Start, stop: Stop, say: Say) -> None:
        self._plan, self._start, self._stop, self._say = plan, start, stop, say
        self._bench = bench = plan.request.bench
        seconds = min(max(bench.minutes, 1), 10)  # a sixtieth of the whole
        self._task = Task(data_folder, bench.steps, None, bench.warmup_steps, seconds, fewest_steps=3, is_trial=True)
        ending_seconds = 1 if plan.request.site.kind == "local" else 5  # for a launcher to end its ranks
        self._deadline = began + 60 * bench.minutes - min(ending_seconds + 1, 6 * bench.minutes)
        self._trials: list[Document] = []
        self._untried: list[Changes] = []
        self._given_rate: float | None = None
        self._plain: Answer
        # Set if plain float32 needed smaller batches, and batch norm makes those another computation.
        self._check_split: Changes = {}
        self._best: Winner

    def _measure(self, changes: Changes, seconds: float, label: str = "", task: Task | None = None) -> Winner:
        request = self._plan.request.with_values(**schema.nested(changes))
        began, label = time.monotonic(), label or f"trial-{len(self._trials) + 1}"
        plan = dataclasses.replace(self._plan, request=request)
        answer = self._start(plan, task or self._task, label, seconds=min(seconds, self._seconds_left()))
        return Winner(changes, answer, time.monotonic() - began)

    def _record(self, changes: Changes, answer: Answer | None, accepted: bool, reason: str) -> None:
        rate = answer and answer.size["samples_per_second"]
        self._trials.append({"settings": changes, "samples_per_second": rate, "accepted": accepted, "reason": reason})
        outcome = f"{rate:.4g} samples/s; {reason}" if rate else reason
        self._say(f"trial {len(self._trials)}, {text.changes_text(changes)}: {outcome}")

    def _seconds_left(self) -> float:
        return self._deadline - time.monotonic()

    def _has_time(self) -> bool:
        return self._seconds_left() > 0 and not self._stop.cause

    def _measure_plain(self, changes: Changes) -> tuple[Winner | None, list[tuple[Changes, MlhpcError]]]:
        """Measure plain float32, and return it with the attempts that failed.

        After a failure it gets smaller batches, whatever the error says, since a lack of memory shows in many ways.
        """
        request, layout = self._plan.request, self._plan.layout
        batching = plan_batches(request.settings, layout.ranks, request.description.batch_size, layout.on_gpus)
        splits = candidates.with_less_memory(batching, plan_eval_batch_size(request.settings, batching, layout.on_gpus))
        failed: list[tuple[Changes, MlhpcError]] = []
        for split in [Changes(), *splits] if changes else splits:  # with no changes, it has just failed as it is
            try:
                plain = self._measure(changes | split, self._seconds_left(), f"plain-{len(failed) + 1}")
            except MlhpcError as error:
                failed.append((changes | split, error))
                if isinstance(error, InputError) or not self._has_time():
                    break
            else:
                if split and plain.answer.has_batch_norm and split["batch_size"] != batching.size:
                    self._check_split = split
                return plain, failed
        return None, failed

    def _disagreement(self, trial: Winner, seconds: float) -> str | None:
        """Say why a trial does not count, if it does not."""
        answer = trial.answer
        if self._check_split:
            short = dataclasses.replace(self._task, steps=1, warmup_steps=0)  # just the compared updates
            try:
                check = self._measure(
                    trial.changes | self._check_split, seconds, f"check-{len(self._trials) + 1}", short
                )
            except MlhpcError as error:
                return f"its losses could not be checked with {text.changes_text(self._check_split)}: {error}"
            # Validation uses the running statistics, so its loss does not depend on the batch.
            answer = dataclasses.replace(answer, losses=answer.losses and check.answer.losses)
        return parity.disagreement(answer, self._plain)

    def _begin(self) -> None:
        """Measure the given settings, and plain float32 for the losses that every trial must agree with."""
        plain_changes = candidates.to_plain(schema.flat(self._plan.request.settings))
        # On a CPU, precision=auto is mostly float32.
        is_plain = plain_changes.keys() <= (set() if self._plan.layout.on_gpus else {"precision"})
        given, failure = None, None
        try:
            given = self._measure({}, self._seconds_left() * (1 if is_plain else 0.5))
        except MlhpcError as error:
            if not self._has_time() or (isinstance(error, InputError) and not plain_changes):
                raise self._without_a_start(error) from None
            failure = error
            self._record({}, None, False, str(error))
        if given:
            self._given_rate = given.answer.size["samples_per_second"]
            plain_changes = candidates.to_plain(given.answer.size["settings"])
        if given and not plain_changes:
            self._plain, self._best = given.answer, given
            self._record({}, given.answer, True, "the given settings, which are plain float32")
            return

        plain, failed = self._measure_plain(plain_changes)
        if plain is None:
            context = "every trial is checked against plain float32, and that did not run"
            raise self._without_a_start(failure or RunError(f"{context}: {failed[-1][1]}"))
        self._plain, self._best = plain.answer, plain
        fault = self._disagreement(given, self._seconds_left()) if given else str(failure)
        if given:
            self._record({}, given.answer, fault is None, fault or "the given settings")
            is_beaten = _gain(plain.answer, given.answer) and plain.changes.keys().isdisjoint(self._bench.keep)
            if fault is None and (self._check_split or not is_beaten):
                self._best = given
        for changes, cause in failed:
            self._record(changes, None, False, str(cause))
        if not self._check_split:
            self._record(plain.changes, plain.answer, True, "plain float32, with whose losses all trials must agree")
        elif fault is None:
            reason = "plain float32 in smaller batches, which change batch norm; every trial is checked in such batches"
            self._record(plain.changes, plain.answer, False, reason)
        else:
            problem = "plain float32 ran only in smaller batches, which change batch norm, and the given settings"
            remedy = "give a smaller batch_size, or another precision"
            raise self._without_a_start(RunError(f"{problem} do not count: {fault}; {remedy}"))

    def _without_a_start(self, error: MlhpcError) -> MlhpcError:
        if self._seconds_left() > 0:
            return error
        return RunError(f"bench.minutes={self._bench.minutes:g} was too short for the first trials; raise it")

    def _time_best_again(self) -> None:
        """Give the best settings their better rates of two trials, since a busy machine may have slowed the first."""
        best = self._best
        if self._seconds_left() < 2.5 * best.wall_seconds:
            return
        with contextlib.suppress(MlhpcError):
            again = self._measure(best.changes, 2 * best.wall_seconds, f"repeat-{len(self._trials) + 1}").answer.size
            size = max(again, best.answer.size, key=lambda size: size["samples_per_second"])
            size = size | {_VALIDATION_RATE: max(again[_VALIDATION_RATE], best.answer.size[_VALIDATION_RATE])}
            self._best = dataclasses.replace(best, answer=dataclasses.replace(best.answer, size=size))
            if not best.changes:
                self._given_rate = size["samples_per_second"]

    def _judge(self, step: Changes, trial: Winner, seconds: float) -> tuple[bool, str]:
        """Return whether a trial counts, and why. It becomes the best if it is the fastest by more than chance."""
        answer, best = trial.answer, self._best.answer
        if step.get("data.on_device"):
            change = answer.size["samples_per_second"] / best.size["samples_per_second"] - 1
            return False, f"it changes the rate by {change:+.0%}, but is not written, since it narrows the shuffle"
        if fault := self._disagreement(trial, seconds):
            return False, fault
        gain_of, what = (_validation_gain, "validates") if "eval_batch_size" in step else (_gain, "trains")
        if gain_of(answer, best):
            self._time_best_again()
            best = self._best.answer
        if (gain := gain_of(answer, best)) is None:
            return True, f"its losses agree, but it {what} no faster, beyond the noise"
        if "eval_batch_size" in step:  # its training is the same as before, so the rate that won stays
            kept = {key: answer.size[key] for key in ("settings", _VALIDATION_RATE)}
            trial = dataclasses.replace(trial, answer=dataclasses.replace(best, size=best.size | kept))
        self._best = trial
        return True, f"its losses agree, and it {what} {percent(gain)} faster"

    def _try(self, step: Changes) -> None:
        changes, usual, left = self._best.changes | step, self._best.wall_seconds, self._seconds_left()
        if left < 1.2 * usual * (2 if self._check_split else 1) or self._stop.cause:
            self._untried.append(step)
            return
        # A trial that hangs must leave time for the others. Compiling takes as long as it takes.
        seconds = left / 2 if step.get("compile") else min(left / 2, _PATIENCE * usual + _GRACE_SECONDS)
        seconds = max(seconds, 2 * usual)
        try:
            trial = self._measure(changes, seconds)
        except MlhpcError as error:
            self._record(changes, None, False, str(error))
        else:
            self._record(changes, trial.answer, *self._judge(step, trial, seconds))

    def run(self) -> Winner:
        self._begin()
        tried = [self._plain.size["settings"], self._best.answer.size["settings"]]
        for propose in candidates.in_order(self._best.answer):
            for step in propose(self._best.answer):
                settings = self._best.answer.size["settings"] | step
                if settings not in tried and step.keys().isdisjoint(self._bench.keep):
                    tried.append(settings)
                    self._try(step)
        return self._best

    def document(self, file: Path) -> Document:
        rate = self._best.answer.size["samples_per_second"]
        tuned = {"file": str(file), "settings": self._best.changes, "samples_per_second": rate}
        tuned |= {"speed_up": self._given_rate and rate / self._given_rate, "untried": self._untried}
        return {"trials": self._trials, "tuned": tuned}
