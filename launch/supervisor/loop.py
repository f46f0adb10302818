"""The loop that starts the runs, opens the barriers, holds the deadlines and records every outcome."""

import contextlib
import signal
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from types import FrameType

from mlhpc.core.distributed import barrier
from mlhpc.errors import InputError, MlhpcError, RunError
from mlhpc.formats import launch_record, notes
from mlhpc.formats.control import OPEN_BARRIERS, JobSpec
from mlhpc.formats.launch_record import ABORTED, FAILED, RUNNING, SKIPPED, SUCCESS, Instance
from mlhpc.formats.reasons import StopReason
from mlhpc.formats.run_folder import RunFolder
from mlhpc.formats.run_progress import RunProgress
from mlhpc.launch.backends import Backend
from mlhpc.launch.config.settings import SWEEP, THROUGHPUT, TTS, Say
from mlhpc.launch.supervisor import outcome
from mlhpc.launch.supervisor.barrier import STARTING, Barriers
from mlhpc.launch.supervisor.monitor import Watch
from mlhpc.utils import process
from mlhpc.utils.text import counted

_FALSE_STARTS = 3  # failures in a row on the last slot, after which the launch gives up
_REPORT_SECONDS, _SAVE_SECONDS, _ASK_SECONDS = 30, 2, 2


class Stop:
    """The signals that end a launch. Slurm repeats SIGTERM, so only a second Ctrl-C means "now"."""

    def __init__(self) -> None:
        self.cause: str | None = None
        self.number = 0  # of the first signal
        self.is_warning = False  # of Slurm's time limit
        self.interrupts = 0

    def _handle(self, number: int, frame: FrameType | None) -> None:
        self.is_warning |= self.cause is None and number == signal.SIGUSR1
        self.cause = self.cause or f"the launch was stopped by {signal.Signals(number).name}"
        self.number = self.number or number
        self.interrupts += number == signal.SIGINT

    def patience(self, spec: JobSpec) -> float:
        """Return the seconds that the runs get to end by themselves."""
        return spec.stop_seconds + 2 if self.interrupts < 2 else 0

    def await_warning(self) -> None:
        """Catch Slurm's warning from now on, since it may come while the launch is still being planned."""
        signal.signal(signal.SIGUSR1, self._handle)

    @contextlib.contextmanager
    def listening(self) -> Iterator["Stop"]:
        under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
        numbers = [number for number in process.STOP_SIGNALS if not (number == signal.SIGHUP and under_nohup)]
        previous = {number: signal.signal(number, self._handle) for number in numbers}
        try:
            yield self
        finally:
            for number, handler in previous.items():
                signal.signal(number, signal.SIG_IGN if self.cause and number != signal.SIGINT else handler)


class Supervisor:
    def __init__(self, backend: Backend, spec: JobSpec, enrol: Callable[[int], list[Instance]], say: Say) -> None:
        """Set up the supervisor. `enrol` adds a given number of new instances to the launch record."""
        self._request, self._layout, self._backend, self._spec = backend.request, backend.layout, backend, spec
        self._enrol, self._say = enrol, say
        self._queue: deque[Instance] = deque()
        self._unenrolled = 0
        self._live: list[Watch] = []
        self._free = set(range(backend.slots))
        self._unsaved: dict[int, Instance] = {}
        self._ended: Counter[str] = Counter()
        self._barriers = Barriers(self._request.launch, set())
        self._notice: notes.Note = {"barriers": {}, "stop": False}
        self._start_facts: dict[str, float] = {}
        self._opened = self._now = self._credit = 0.0
        self._last = dict.fromkeys(("notice", "save", "ask"), -1e9) | {"report": 0.0}
        self._lost: set[str] = set()
        self._false_starts = 0
        self._unstarted: dict[int, set[Path]] = defaultdict(set)  # by slot: the points that have just failed in it
        self._given_up: str | None = None
        self._warned: set[str] = set()

    def run(self, count: int, stop: Stop, entered: Sequence[Instance] = ()) -> None:
        """Make `count` new runs, after those that are `entered` in their launch records already."""
        self._queue.extend(entered)
        if self._request.metric == THROUGHPUT:
            self._queue.extend(self._enrol(count))
            self._barriers.expected = {instance.index for instance in list(self._queue)[: self._layout.slots]}
        else:  # one by one, so that a campaign lists only real attempts
            self._unenrolled, self._notice["barriers"] = count, OPEN_BARRIERS
            self._barriers.closed.clear()
        try:
            self._post()
            while self._live or self._queue or self._unenrolled:
                began = time.monotonic()
                self._tick(stop)
                time.sleep(max(0.0, began + self._spec.poll_seconds - time.monotonic()))
                # While suspended, or stuck on the file system, the supervisor learns nothing of the runs.
                self._now += min(time.monotonic() - began, 3 * self._spec.poll_seconds + 1)
        finally:
            for watch in self._live:  # only after an error of our own
                watch.handle.abandon()
            self._save()
            self._backend.close()

    def _home(self, index: int) -> Path:
        """Return the folder whose launch record has the run. Each point of a grid has its own."""
        return self._spec.files(index).folder.parents[1]

    def _due(self, task: str, period: float) -> bool:
        if self._now - self._last[task] < period:
            return False
        self._last[task] = self._now
        return True

    def _warn(self, text: str) -> None:
        if text not in self._warned:
            self._warned.add(text)
            self._say(f"warning: {text}")

    def _tick(self, stop: Stop) -> None:
        if stop.cause:
            self._halt(stop)
        self._inspect()
        self._collect()
        if not self._live and not self._free:
            self._given_up = self._given_up or "no working node is left"
        if reason := stop.cause or self._given_up:
            self._skip_the_rest(reason)
        self._start_some()
        self._open_barriers()
        if self._due("notice", 1):
            self._post()
        if self._unsaved and self._due("save", 0 if self._request.metric == TTS else _SAVE_SECONDS):
            self._save()
        if self._due("report", _REPORT_SECONDS):
            self._report()

    def _report(self) -> None:
        """Say how many runs are in each phase, and how the oldest one that trains is going."""
        counts = Counter(watch.phase for watch in self._live) + self._ended
        counts["queued"] = len(self._queue) + self._unenrolled
        text = ", ".join(f"{count} {state}" for state, count in counts.items() if count)
        for watch in [watch for watch in self._live if watch.phase == barrier.TRAINING][:1]:
            if now := RunProgress.read(RunFolder(watch.files.folder).progress):
                text += f"; run {watch.instance.index}: {now}"
        self._say(text)

    def _post(self) -> None:
        notes.write(self._spec.notice, {**self._notice, "time": time.time()})

    def _save(self) -> None:
        by_home = defaultdict(list)
        for instance in self._unsaved.values():
            by_home[self._home(instance.index)].append(instance)
        if self._start_facts:
            by_home.setdefault(self._request.out, [])
        try:
            for home, changed in by_home.items():
                with launch_record.editing(home) as record:
                    record.put(changed)
                    record.gate = self._start_facts or record.gate
            self._unsaved.clear()
        except (OSError, MlhpcError) as error:  # the runs may still have room for their logs
            self._warn(f"cannot update launch.json: {getattr(error, 'strerror', error)}")

    def _halt(self, stop: Stop) -> None:
        if not self._notice["stop"]:
            self._notice["stop"] = True
            self._post()
            self._say(f"{stop.cause}; the runs have {self._spec.stop_seconds:g} s to end")
        for watch in self._live:
            watch.end_by(self._now + stop.patience(self._spec), stop.cause)

    def _skip_the_rest(self, reason: str) -> None:
        if self._unenrolled:
            self._say(f"{counted(self._unenrolled, 'run')} will not be started: {reason}")
        for instance in self._queue:
            instance.status, instance.reason = ABORTED if instance.run_start else SKIPPED, reason
            instance.stop_reason = StopReason.SIGNAL.value if instance.run_start else None
            self._unsaved[instance.index] = instance
        self._queue.clear()
        self._unenrolled = 0

    def _inspect(self) -> None:
        now, timeouts, late = self._now, self._request.settings.timeout, self._request.launch.late
        for watch in self._live:
            before = watch.phase
            watch.listen(now)
            if watch.phase == barrier.TRAINING != before and self._request.metric != THROUGHPUT:
                outcome.link_log(self._home(watch.instance.index), watch.instance.index)
            if watch.device == "cpu" and self._layout.on_gpus and self._request.settings.device != "cpu":
                self._warn("the runs were given GPUs, but torch finds none and trains on CPUs; device=cuda forbids it")
        # When most of a large launch falls silent together, it is the file system that has stopped.
        silent = sum(watch.phase != STARTING and now - watch.heard > timeouts.silence for watch in self._live)
        outage = silent >= 8 and silent > len(self._live) / 2
        for watch in self._live:
            if outage:
                watch.heard = max(watch.heard, now - 1.1 * timeouts.silence)
            if verdict := self._node_lost(watch) or watch.overdue(now, timeouts):
                watch.end_by(now, verdict)
            elif watch.late and watch.phase != barrier.TRAINING and now - self._opened >= late:
                watch.end_by(now, f"it missed the barrier, and was still {watch.phase} {late:g} s later (launch.late)")

    def _node_lost(self, watch: Watch) -> str | None:
        lost = self._lost and self._lost.intersection(watch.instance.hosts)
        return f"node {', '.join(sorted(lost))} went down" if lost else None

    def _collect(self) -> None:
        over = [watch for watch in self._live if watch.is_over(self._now)]
        suspect = [watch for watch in over if notes.read(watch.files.done).get("status", 1) or watch.is_ending]
        if suspect and not self._notice["stop"] and not self._look_for_lost_nodes():
            over = [watch for watch in over if watch not in suspect]
        for watch in over:
            self._live.remove(watch)
            self._settle(watch)
        if self._lost:
            self._free = {slot for slot in self._free if self._lost.isdisjoint(self._backend.hosts_of(slot))}

    def _look_for_lost_nodes(self) -> bool:
        """Ask Slurm which nodes are lost. Return False if it was asked too recently to ask again."""
        if due := self._due("ask", _ASK_SECONDS if self._backend.asks_slurm else 0):
            self._lost |= self._backend.lost_hosts()
        return due

    def _usable_slots(self) -> list[int]:
        """Return the free slots, highest first. An agent cannot know which GPUs Slurm gave to an older step."""
        lanes = self._layout.lanes
        held = {watch.slot // lanes for watch in self._live if watch.overlaps != self._backend.overlaps}
        slots = (slot for slot in self._free if self._lost.isdisjoint(self._backend.hosts_of(slot)))
        return sorted((slot for slot in slots if slot // lanes not in held), reverse=True)

    def _settle(self, watch: Watch) -> None:
        instance, node_lost = watch.instance, self._node_lost(watch)
        account = watch.account(self._layout.ranks, self._backend.launcher_output(self._spec, watch.files), node_lost)
        outcome.settle(self._home(instance.index), self._request.metric, instance, account)
        if instance.status == FAILED and instance.reason:
            instance.reason = self._request.without_secrets(instance.reason)
        instance.wall_seconds = round(time.monotonic() - watch.started, 3)
        # A run with neither a heartbeat nor an error never got as far as its settings, so its nodes are at fault.
        own_error = notes.read(watch.files.fault).get("status") in (InputError.exit_status, RunError.exit_status)
        misplaced = bool(node_lost) or (watch.phase == STARTING and not own_error)
        if not instance.ran_its_course:
            instance.interrupted |= self._notice["stop"] or bool(node_lost) or (misplaced and instance.resumes > 0)
        if watch.late and instance.run_start is not None:
            delay = instance.run_start - self._notice["barriers"][barrier.READY]
            instance.reason = (
                f"{instance.reason}; it was still {watch.late} at the barrier, and began {delay:.1f} s late"
            )
        self._release(watch.slot, instance, watch.abandoned, misplaced)

    def _release(self, slot: int, instance: Instance, abandoned: bool, misplaced: bool) -> None:
        """Record a run's outcome, and free its slot. A slot in which runs cannot start is not used again."""
        self._unsaved[instance.index] = instance
        self._ended[instance.status] += 1
        home = self._home(instance.index)
        if instance.status != SUCCESS or self._request.count <= 64:
            took = "" if instance.seconds is None else f" after {instance.seconds:.1f} s"
            point = "" if home == self._request.out else f" of {home.name}"
            self._say(f"run {instance.index}{point}: {instance.status}{took}: {instance.reason}")
        false_start = not outcome.began(home, instance)
        # A time to solution allows only one failure, so it moves to spare nodes after any.
        suspect = false_start or (instance.status == FAILED and self._request.metric == TTS)
        if self._request.metric == SWEEP:  # a point's own settings may be what fails
            self._unstarted[slot] = self._unstarted[slot] | {home} if false_start else set()
            false_start, suspect = misplaced, misplaced or len(self._unstarted[slot]) >= _FALSE_STARTS
        is_last = not self._free and not self._live
        if not abandoned and (is_last or not suspect):
            self._free.add(slot)
        self._false_starts = self._false_starts + 1 if false_start else 0
        if self._false_starts >= _FALSE_STARTS and (is_last or self._request.metric == TTS):
            self._given_up = f"{self._false_starts} runs in a row failed before their clocks started"
        if false_start and self._request.metric == TTS:  # it is no part of the campaign, so another takes its place
            self._unenrolled += 1

    def _start_some(self) -> None:
        if not (self._queue or self._unenrolled) or not self._free or len(self._live) >= self._layout.slots:
            return
        if self._ended:
            self._look_for_lost_nodes()
        slots = self._usable_slots()
        each_tick = self._backend.starts_per_second * self._spec.poll_seconds
        self._credit, until = self._credit % 1 + each_tick, time.monotonic() + self._spec.poll_seconds
        while self._credit >= 1 and slots and len(self._live) < self._layout.slots and time.monotonic() < until:
            if self._unenrolled and not self._queue:
                self._unenrolled -= 1
                self._queue.extend(self._enrol(1))
            if not self._queue or self._given_up:
                return
            self._credit -= 1
            self._start(self._queue.popleft(), slots.pop())

    def _start(self, instance: Instance, slot: int) -> None:
        self._free.remove(slot)
        run = self._spec.files(instance.index)
        instance.resumes += instance.run_start is not None
        instance.status, instance.hosts = RUNNING, self._backend.hosts_of(slot)
        self._unsaved[instance.index] = instance
        try:
            run.create()
            handle = self._backend.start(self._spec, instance.index, instance.seed, slot)
        except OSError as error:
            instance.status, instance.reason = FAILED, f"it could not be started: {error}"
            instance.stop_reason = StopReason.ERROR.value
            self._release(slot, instance, abandoned=False, misplaced=True)
        else:
            self._live.append(Watch(instance, slot, run, handle, self._now, self._now, self._backend.overlaps))

    def _open_barriers(self) -> None:
        if not self._barriers.closed:
            return
        phases = {watch.instance.index: watch.phase for watch in self._live if not watch.is_ending}
        if len(self._live) < self._layout.slots and self._free:
            phases |= {instance.index: STARTING for instance in self._queue}
        if (name := self._barriers.update(self._now, phases)) is None:
            return
        ahead = 2 * self._spec.poll_seconds + 0.5 if name == barrier.READY else 0  # for every instance to read it first
        self._notice["barriers"][name] = time.time() + ahead
        self._post()
        if name == barrier.READY:
            late = [watch for watch in self._live if watch.phase not in (barrier.READY, barrier.TRAINING)]
            for watch in late:
                watch.late = watch.phase
            self._opened, ready = self._now, len(self._live) - len(late)
            self._start_facts = {"time": self._notice["barriers"][name], "ready": ready, "of": self._layout.slots}
            self._say(f"the start barrier opens with {ready} of {self._layout.slots} instances ready")
