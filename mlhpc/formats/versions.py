"""Every stored format, with its version and the upgrades that lead up to it.

To change a format, write a function in `upgrades.py`, append it to the format's list here, and keep a sample of the
outgoing version in the tests. Readers ignore keys that they do not know, so a key that older files can do without needs
no new version.
"""

import dataclasses
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from mlhpc.errors import InputError
from mlhpc.formats import upgrades
from mlhpc.utils import files

T = TypeVar("T")
Document = dict[str, Any]


@dataclass(frozen=True)
class Format:
    name: str
    upgrades: list[Callable[[Document], Document]] = field(default_factory=list)  # from version 1 to 2, and so on

    @property
    def version(self) -> int:
        return len(self.upgrades) + 1

    def check(self, stated: object, origin: Path) -> int:
        """Return a stated version that this release can read. An editor may have spelt 1 as "1" or 1.0."""
        match = re.fullmatch(r"([1-9][0-9]{0,8})(\.0)?", str(stated))
        if not match or int(match[1]) > self.version:
            raise InputError(
                f"{origin}: it has format {stated}, and this mlhpc reads formats up to {self.version}; upgrade mlhpc"
            )
        return int(match[1])

    def upgraded(self, stored: Mapping[str, Any], origin: Path) -> Document:
        """Return a stored document in the current version. One that states no version is of the first."""
        document = dict(stored)
        for upgrade in self.upgrades[self.check(stored.get("format", 1), origin) - 1 :]:
            document |= upgrade(document)
        return self.stamped(document)

    def stamped(self, document: Mapping[str, Any]) -> Document:
        """Return the document with the current version as its first key."""
        return {"format": self.version, **{key: value for key, value in document.items() if key != "format"}}

    def read(self, path: Path) -> Document:
        return self.upgraded(files.read_json(path), path)

    def write(self, path: Path, document: Mapping[str, Any]) -> None:
        files.write_json(path, self.stamped(document))


def from_fields(kind: type[T], stored: Mapping[str, Any]) -> T:
    """Build a dataclass from a stored object, ignoring the keys that it has no field for."""
    names = (entry.name for entry in dataclasses.fields(kind))  # type: ignore[arg-type]
    return kind(**{name: stored[name] for name in names if name in stored})


CONFIG = Format("config.yaml", [upgrades.upgrade_settings])
CHECKPOINT = Format("checkpoint.pt")
RESULT = Format("result.json", [upgrades.add_codes_to_result])
METRICS = Format("a line of metrics.jsonl")
RUN_RECORD = Format("the log's mlhpc_run record", [upgrades.add_codes_to_run_record])
USAGE_RECORD = Format("the log's mlhpc_usage record")
GENERATED = Format("generated.json")
MAKING = Format("making.json")
PACKED_MANIFEST = Format("packed.json", [upgrades.add_codes_to_manifest])
PACKED_FILE = Format("a .pack file")
LAUNCH = Format("launch.json", [upgrades.upgrade_launch])
SWEEP = Format("sweep.json")
REHEARSAL = Format("rehearsal.json")
PRUNING = Format("pruning.json")
PACKAGE = Format("mlhpc_package.json")
IMPLEMENTATION = Format("a package's <system>_<implementation>.json")
BUNDLE = Format("bundle.json")
ASSESSMENT = Format("assessment.json")
MEASUREMENTS = Format("measurements.json")
FEED = Format("feed.json")
BENCH = Format("bench.json")
TIMING = Format("a rehearsed run's timing.json")
ANSWER = Format("what a command prints under --json")
