"""Comparing a bench with an earlier one: whether the work is alike, what has changed, and whether it is slower."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from mlhpc.core.config import overrides
from mlhpc.errors import InputError
from mlhpc.formats import bench_record
from mlhpc.formats.versions import Document
from mlhpc.utils.text import counted

_SECTIONS = ("versions", "hardware", "settings", "variables")


def difference_noise(first: Document, second: Document) -> float:
    """Return how far two sizes' times per sample may differ by chance, as a share of the longer."""
    slowest = min(first["samples_per_second"], second["samples_per_second"])
    return math.hypot(*((size["noise"] or 0) * slowest / size["samples_per_second"] for size in (first, second)))


def _differing(before: Mapping[str, object], now: Mapping[str, object]) -> list[str]:
    return [key for key in {**before, **now} if before.get(key) != now.get(key)]


def _told(keys: list[str], before: Document, now: Document, prefix: str = "") -> str:
    return ", ".join(
        f"{prefix}{key} was {overrides.shown(before.get(key))} and is {overrides.shown(now.get(key))}" for key in keys
    )


def _changes(before: Document, now: Document) -> Iterator[Document]:
    for section in _SECTIONS:
        for key in _differing(before[section], now[section]):
            yield {"kind": section, "key": key, "before": before[section].get(key), "now": now[section].get(key)}
    key = "epochs" if before.get("epochs") or now.get("epochs") else "steps"
    if before.get(key) != now.get(key):
        yield {"kind": "settings", "key": f"bench.{key}", "before": before.get(key), "now": now.get(key)}
    gone, new = (sorted(set(one["hosts"]) - set(other["hosts"])) for one, other in ((before, now), (now, before)))
    if gone or new:
        yield {"kind": "nodes", "key": "nodes", "before": gone, "now": new}


@dataclass(frozen=True)
class Baseline:
    file: Path
    document: Document
    tolerance: float

    @classmethod
    def read(cls, path: Path, tolerance: float) -> "Baseline":
        """Read a bench.json, or the one in a folder."""
        file = path / bench_record.BENCH_FILE if path.is_dir() else path
        return cls(file, bench_record.read(file), tolerance)

    def size(self, ranks: int) -> Document | None:
        return next((size for size in self.document["sizes"] if size["ranks"] == ranks), None)

    def _refusal(self, cause: str) -> InputError:
        return InputError(f"the baseline {self.file} did other work, so the rates cannot be compared: {cause}")

    def check_benchmark(self, name: str) -> None:
        if self.document["benchmark"] != name:
            raise self._refusal(f"it is of {self.document['benchmark']}, and this is {name}")

    def check_batches(self, global_batches: Mapping[int, int]) -> None:
        """Refuse these global batches, by number of ranks, unless the baseline has some of them and no other."""
        shared = {ranks: size["global_batch_size"] for ranks in global_batches if (size := self.size(ranks))}
        if not shared:
            sizes = ", ".join(
                f"{counted(size['ranks'], 'rank')} with a global batch of {size['global_batch_size']}"
                for size in self.document["sizes"]
            )
            raise self._refusal(f"it has {sizes}, and none of this bench's sizes; set launch.ranks")
        for ranks, before in shared.items():
            if before != global_batches[ranks]:
                at = f"on {counted(ranks, 'rank')}"
                raise self._refusal(f"the global batch {at} was {before} and is {global_batches[ranks]}")

    def check_work(self, now: Document, is_opened: bool) -> None:
        """Refuse another model or sample size. Until the data `is_opened`, only the settings can tell."""
        before = self.document["work"]
        if keys := [key for key in _differing(before["model"], now["model"]) if key in before["model"]]:
            raise self._refusal(f"the model differs: {_told(keys, before['model'], now['model'])}")
        for part, prefix in (("generated", "data.generate."), ("shapes", "the shape of ")):
            if before[part] is not None and now[part] is not None:
                if keys := [key for key in _differing(before[part], now[part]) if key in before[part]]:
                    raise self._refusal(f"the sample size differs: {_told(keys, before[part], now[part], prefix)}")
                return
        if is_opened and (before["generated"] is None) != (now["generated"] is None):
            raise self._refusal("the sample size may differ, since only one of the two is on generated data")

    def _verdict(self, before: Document, now: Document) -> Document:
        change, noise = now["samples_per_second"] / before["samples_per_second"] - 1, difference_noise(before, now)
        return {
            "ranks": now["ranks"],
            "samples_per_second": before["samples_per_second"],
            "change": change,
            "noise": noise,
            "slower": -change > max(self.tolerance, noise),
        }

    def compare(self, sizes: list[Document], work: Document) -> Document:
        """Return the `baseline` of a bench.json. A change that several sizes share is listed once."""
        found: Document = {"file": str(self.file), "tolerance": self.tolerance, "refused": None}
        try:
            self.check_work(work, is_opened=True)
        except InputError as error:
            return found | {"passed": False, "refused": str(error), "sizes": [], "changes": []}
        pairs = [(before, now) for now in sizes if (before := self.size(now["ranks"]))]
        verdicts, changes = [self._verdict(*pair) for pair in pairs], dict[str, Document]()
        for before, now in pairs:
            for change in _changes(before, now):
                changes.setdefault(repr(change), {**change, "ranks": []})["ranks"].append(now["ranks"])
        passed = bool(verdicts) and not any(verdict["slower"] for verdict in verdicts)
        return found | {"passed": passed, "sizes": verdicts, "changes": list(changes.values())}
