"""A run's folder: claiming it, and the files in it."""

import contextlib
import errno
import fcntl
import itertools
import json
import os
import secrets
import shutil
import socket
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TextIO

from mlhpc.errors import InputError
from mlhpc.formats import logs, versions
from mlhpc.formats.run_progress import RunProgress
from mlhpc.formats.run_result import RunResult
from mlhpc.utils import files

CONFIG_FILE = "config.yaml"
LAUNCH_FILE = "launch.json"


def fresh_name(benchmark: str) -> str:
    return f"{benchmark}-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"


class RunFolder:
    """The files of one run. Only rank 0 writes them, except for the profiler's traces."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.config, self.log = path / CONFIG_FILE, path / "mllog.txt"
        self.metrics, self.result = path / "metrics.jsonl", path / "result.json"
        self.checkpoint, self.generated_data = path / "checkpoint.pt", path / "generated-data"
        self.best, self.tensorboard, self.traces = path / "best.pt", path / "tensorboard", path / "profile"
        self.progress = path / ".progress"  # a `RunProgress`, while the run is going
        self._claim_file = path / ".claim"  # names the host of the run that is writing here
        self._claim: TextIO | None = None
        self._made_folder = False

    @property
    def weights(self) -> Path:
        """Return the file that `weights=FOLDER` means: the last checkpoint, or the best weights if it has none."""
        return self.best if self.best.exists() and not self.checkpoint.exists() else self.checkpoint

    def check_weights(self) -> None:
        """Refuse a folder without weights, such as a sweep that kept none, and say what to give in its place."""
        if self.weights.is_file():
            return
        name = self.checkpoint.name
        runs = sorted(self.path.glob(f"*/{name}")) or sorted(self.path.glob(f"*/*/{name}"))
        if runs:
            raise InputError(f"{self.path} holds no checkpoint; name one run, such as {runs[0].parent}")
        raise InputError(
            f"{self.path} holds no checkpoint; give a run's folder or a checkpoint. "
            "Runs keep their weights only with checkpoint.every or checkpoint.best"
        )

    def claim(self, resume: bool) -> None:
        """Take the folder for one run, until `release`. Nothing else may be written to it before."""
        files.check_writable(self.path, "out")
        if any(os.path.lexists(self.path / name) for name in (LAUNCH_FILE, versions.SWEEP.name)) and not resume:
            raise InputError(f"{self.path} holds a launch, whose runs have folders of their own; choose another out")
        self._made_folder = not self.path.exists()
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self._claim = self._lock(resume)
        except OSError as error:
            raise InputError(f"cannot write to {self.path}: {error.strerror}; choose another out") from None
        if not resume and (kept := self._earlier_run()):
            raise InputError(f"{self.path} already holds a run ({kept.name}); choose another out, or add resume=true")

    def _lock(self, resume: bool) -> TextIO:
        host = socket.gethostname()
        still_going = f"the run in {self.path} is still going; stop it first, or choose another out"
        try:
            stream, is_new = self._claim_file.open("x"), True
        except FileExistsError:
            # A free lock shows that the holder was killed, but Lustre's locks, for one, may be local to each node.
            holder = self._claim_file.read_text()
            if holder != host and not resume:
                hint = f"if it was killed on {holder or 'its node'}, delete {self._claim_file}"
                raise InputError(f"{still_going}; {hint}") from None
            stream, is_new = self._claim_file.open("r+"), False
        try:
            fcntl.lockf(stream, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            has_locks = error.errno in (errno.EACCES, errno.EAGAIN)
            if has_locks or not (is_new or resume):
                stream.close()
                hint = "" if has_locks else f"; if it was killed, delete {self._claim_file}"
                raise InputError(still_going + hint) from None
        stream.write(host)
        stream.truncate()
        stream.flush()
        return stream

    def _earlier_run(self) -> Path | None:
        """Return a file that a new run must not overwrite. An attempt whose clock never started leaves none."""
        kept = [self.log, self.result, self.checkpoint, self.best, self.metrics, self.config]
        with contextlib.suppress(OSError):
            if all(line.startswith(logs.MARKER) and b'"run_start"' not in line for line in logs.lines_of(self.log)):
                kept = [self.checkpoint, self.best]
        return next(filter(os.path.lexists, kept), None)

    @property
    def is_claimed(self) -> bool:
        return os.path.exists(self._claim_file)

    def silent_seconds(self) -> float | None:
        """Return the time since the run that claimed the folder last gave a sign of life."""
        if (now := RunProgress.read(self.progress)) is not None:
            return max(0.0, time.time() - now.time)
        try:
            return max(0.0, time.time() - self._claim_file.stat().st_mtime)
        except OSError:
            return None

    def was_killed(self) -> bool:
        """Tell whether the run that claimed the folder is known to be dead. Only its own host can know."""
        try:
            with self._claim_file.open() as stream:
                os.lockf(stream.fileno(), os.F_TEST, 0)  # raises if another process holds the lock
                return stream.read() == socket.gethostname()
        except OSError:
            return False

    def release(self) -> None:
        """Give up the claim, and remove the folder if it was made for a run that wrote nothing."""
        claim, self._claim = self._claim, None
        if claim is None:
            return
        with contextlib.suppress(OSError), claim:
            self._claim_file.unlink()
            self.progress.unlink()
        if self._made_folder:
            with contextlib.suppress(OSError):
                self.path.rmdir()

    def open_log(self, resume: bool) -> TextIO:
        """Begin an attempt. A resumed one appends to the log, and keeps the earlier settings and result."""
        if not resume:
            self.result.unlink(missing_ok=True)
            return self.log.open("w", encoding="utf-8")
        files.remove_leftovers(self.path)
        number = next(number for number in itertools.count(1) if not self._has_attempt(number))
        shutil.copyfile(self.config, self.earlier_config(number))
        if self.result.exists():
            self.result.rename(self.path / f"result.{number}.json")
        log = self.log.open("a+", encoding="utf-8")
        size = os.fstat(log.fileno()).st_size
        if size and os.pread(log.fileno(), 1, size - 1) != b"\n":
            log.write("\n")
        return log

    def earlier_config(self, attempt: int) -> Path:
        return self.path / f"config.{attempt}.yaml"

    def _has_attempt(self, number: int) -> bool:
        return self.earlier_config(number).exists() or (self.path / f"result.{number}.json").exists()

    def read_result(self) -> RunResult | None:
        """Return the run's result, or None if it has no whole one."""
        try:
            stored = files.read_json(self.result)
        except InputError:
            return None
        try:
            return RunResult.read(versions.RESULT.upgraded(stored, self.result))
        except (TypeError, ValueError):
            return None

    def read_metrics(self) -> list[dict[str, Any]]:
        """Return a line for each epoch so far, or none if the file is absent or damaged."""
        try:
            lines = files.read_json_bytes(self.metrics).splitlines()
            return [versions.METRICS.upgraded(json.loads(line), self.metrics) for line in lines]
        except (OSError, ValueError, TypeError, RecursionError):
            return []

    def write_result(self, result: RunResult) -> None:
        files.write_json(self.result, result.document())

    def write_metrics(self, epochs: Sequence[Mapping[str, Any]]) -> None:
        files.write_text(self.metrics, "".join(json.dumps(versions.METRICS.stamped(epoch)) + "\n" for epoch in epochs))
