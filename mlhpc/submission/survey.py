"""Putting a system description together from the machine, Slurm, an earlier file and the user's words."""

from collections.abc import Mapping, Sequence
from typing import Any

from mlhpc.errors import InputError, suggest
from mlhpc.submission import cluster, description, machine


def _given(pairs: Sequence[str]) -> dict[str, str]:
    values = {}
    for pair in pairs:
        name, equals, value = pair.partition("=")
        if not equals:
            raise InputError(f"{pair!r} is not a field; write FIELD=VALUE, and name the file with --out")
        if name not in description.FIELDS:
            raise InputError(f"a system description has no field {name!r}; {suggest(name, description.FIELDS)}")
        if value and (cause := description.unusable(name, value)):
            raise InputError(cause)
        values[name] = value
    return values


def survey(earlier: Mapping[str, Any], pairs: Sequence[str], partition: str | None) -> tuple[dict[str, Any], str]:
    """The description and a note on its sources. What a person wrote is kept; the machine fills only blanks."""
    given, slurm = _given(pairs), cluster.describe(partition)
    layers: list[Mapping[str, Any]] = [{"number_of_nodes": "1"}, machine.hardware()]
    if slurm is not None:
        # A job may see only the accelerators that it asked for, so the node's own count yields to Slurm's.
        counted = slurm.fields.get("accelerators_per_node", "0") != "0"
        sizes = {name: slurm.fields[name] for name in description.SIZE_FIELDS if counted}
        layers = [slurm.fields, machine.hardware() if slurm.on_compute_node else {}, sizes]
    answers = description.overlaid(*layers, machine.software(), earlier)
    return description.completed(
        {**answers, **given}
    ), slurm.note if slurm else "No Slurm answers, so the system is this one node"
