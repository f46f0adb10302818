"""What this suite kept of a run beside its log: settings, versions and the way it was started."""

import contextlib
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mlhpc.core.config import yaml_text
from mlhpc.errors import InputError
from mlhpc.formats import versions
from mlhpc.submission.reading.run import Run

CONFIG, RESULT = "config.yaml", "result.json"


@dataclass(frozen=True)
class StoredRun:
    folder: Path
    result: dict[str, Any]

    def section(self, name: str) -> dict[str, Any]:
        value = self.result.get(name)
        return value if isinstance(value, dict) else {}

    def settings(self) -> dict[str, Any]:
        """Return the run's config.yaml, unchecked and with every value as text."""
        return versions.CONFIG.upgraded(yaml_text.read_mapping(self.folder / CONFIG), self.folder / CONFIG)


def record_of(run: Run, results_folder: Path) -> StoredRun | None:
    """Find the run's own folder: the one that holds the log, or a launch's runs/<i>/. The seeds must agree."""
    homes = [run.path.resolve().parent]
    if index := re.match(r"result_([0-9]+)", run.path.name):
        homes += [results_folder / "runs" / name for name in (index[1], str(int(index[1])))]
    for home in homes:
        with contextlib.suppress(InputError):
            result = versions.RESULT.read(home / RESULT)
            if result.get("seed") == run.seed and (home / CONFIG).is_file():
                return StoredRun(home, result)
    return None
