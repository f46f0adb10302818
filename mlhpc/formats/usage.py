"""What a run used, under the names that its result, its log and its score all give it."""

import dataclasses
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any


def _positive(value: Any) -> Any:
    return value if type(value) in (int, float) and 0 < value < 2**63 else None


def largest(values: Iterable[int | None]) -> int | None:
    return max(filter(None, values), default=None)


@dataclass(frozen=True)
class Usage:
    """Energy and peak memory, in which None means unknown."""

    energy_joules: float | None = None  # a software estimate, for the parts that the sources name
    energy_sources: list[str] = field(default_factory=list)
    peak_host_memory_bytes: int | None = None  # of the largest rank
    peak_device_memory_bytes: int | None = None

    @classmethod
    def read(cls, document: Any) -> "Usage":
        """Read a log's record or a result, which may be older than these fields, or edited."""
        if not isinstance(document, Mapping):
            return cls()
        joules, sources = _positive(document.get("energy_joules")), document.get("energy_sources")
        peaks = (_positive(document.get(f"peak_{place}_memory_bytes")) for place in ("host", "device"))
        host, device = (peak and math.ceil(peak) for peak in peaks)
        return cls(joules, list(map(str, sources)) if joules and isinstance(sources, list) else [], host, device)

    @classmethod
    def of_all(cls, parts: "list[Usage]", weight: float = 1.0) -> "Usage":
        """Return the highest peaks, and `weight` times the summed energy if all parts have it from the same sources."""
        host = largest(part.peak_host_memory_bytes for part in parts)
        device = largest(part.peak_device_memory_bytes for part in parts)
        if parts and all(part.energy_joules and part.energy_sources == parts[0].energy_sources for part in parts):
            joules = weight * math.fsum(part.energy_joules or 0 for part in parts)
            return cls(joules, parts[0].energy_sources, host, device)
        return cls(None, [], host, device)

    def document(self) -> dict[str, Any]:
        return dataclasses.asdict(self)
