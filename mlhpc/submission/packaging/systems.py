"""Under which system, with which description, each result of a package is listed."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from mlhpc.submission import system as description
from mlhpc.submission.scoring.result import Result
from mlhpc.submission.scoring.score import commonest
from mlhpc.utils.values import count

_LOGGED = {
    "submitter": "submission_org",
    "division": "submission_division",
    "status": "submission_status",
    "system_name": "submission_platform",
}


def file_name(text: str) -> str:
    """Turn any text into one plain file name, with no space, slash or leading dot."""
    return re.sub(r"[^\w.+-]+", "_", text, flags=re.ASCII).strip("._-")[:100] or "unnamed"


def described(result: Result, given: Mapping[str, Any]) -> dict[str, Any]:
    """Describe a result's system by the logs' header, then by the folder's own description, then by the user's."""
    own = result.folder.system or {}
    logged = {field: commonest(run.text(key) for run in result.runs) for field, key in _LOGGED.items()}
    # A launch knows what it ran on; a file may describe the whole machine.
    sizes = {name: own[name] for name in description.SIZE_FIELDS if description.units(own)}
    system = description.overlaid(logged, own, given, sizes)
    run = next((run for run in result.counted if run.valid and run.units), None)
    whole = description.units(system)
    if result.folder.metric == "tts" and not result.folder.organisation and run and whole and (run.units or 0) < whole:
        system |= {name: count(run.value(name)) for name in description.SIZE_FIELDS}
    return description.completed(system)


def system_names(results: Sequence[Result]) -> list[str]:
    """Name each result's system. Descriptions that differ under one name get suffixes that say how."""
    systems = [result.folder.system or {} for result in results]
    stems = [
        file_name(result.folder.location.parents[1].name if result.folder.organisation else str(system["system_name"]))
        for result, system in zip(results, systems, strict=True)
    ]
    variants: dict[str, list[Mapping[str, Any]]] = defaultdict(list)
    for stem, system in zip(stems, systems, strict=True):
        if system not in variants[stem]:
            variants[stem].append(system)

    def name(stem: str, system: Mapping[str, Any]) -> str:
        marks = {"number_of_nodes": "n", "accelerators_per_node": "a", "division": ""}
        telling = [key for key in marks if any(other[key] != system[key] for other in variants[stem])]
        twins = [other for other in variants[stem] if all(other[key] == system[key] for key in telling)]
        number = [str(twins.index(system) + 1)] if len(twins) > 1 else []
        return file_name("_".join([stem, *(f"{marks[key]}{system[key]}" for key in telling), *number]))

    return [name(stem, system) for stem, system in zip(stems, systems, strict=True)]
