"""A run's folder: claiming it, and the files in it."""

import errno
import fcntl
import json
import os
import secrets
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TextIO

from mlhpc.errors import InputError
from mlhpc.formats import versions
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
        self.traces = path / "profile"

    def _taken(self, name: str) -> InputError:
        return InputError(f"{self.path} already holds a run ({name}); choose another out, or add resume=true")

    def check_free(self) -> None:
        for path in (self.log, self.result, self.checkpoint, self.metrics, self.config):
            if os.path.lexists(path):
                raise self._taken(path.name)
        files.check_writable(self.path, "out")

    def open_log(self, resume: bool) -> TextIO:
        """Claim the folder, and hold it for as long as the log is open."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            stream = self.log.open("a+" if resume else "x", encoding="utf-8")
        except FileExistsError:
            raise self._taken(self.log.name) from None
        except OSError as error:
            raise InputError(f"cannot write to {self.path}: {error.strerror}; choose another out") from None
        try:
            fcntl.lockf(stream, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno in (errno.EACCES, errno.EAGAIN):  # any other means a file system without locks
                stream.close()
                raise InputError(f"the run in {self.path} is still going; stop it before resuming") from None
        return stream

    def reopen(self, log: TextIO) -> None:
        """Tidy up after the attempt that is being resumed, and keep its result under a number."""
        size = os.fstat(log.fileno()).st_size
        if size and os.pread(log.fileno(), 1, size - 1) != b"\n":
            log.write("\n")
        files.remove_leftovers(self.path)
        if self.result.exists():
            self.result.rename(self.path / f"result.{len(list(self.path.glob('result.*.json'))) + 1}.json")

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
            lines = self.metrics.read_bytes().splitlines()
            return [versions.METRICS.upgraded(json.loads(line), self.metrics) for line in lines]
        except (OSError, ValueError, TypeError):
            return []

    def write_result(self, result: RunResult) -> None:
        files.write_json(self.result, result.document())

    def write_metrics(self, epochs: Sequence[Mapping[str, Any]]) -> None:
        files.write_text(self.metrics, "".join(json.dumps(versions.METRICS.stamped(epoch)) + "\n" for epoch in epochs))
