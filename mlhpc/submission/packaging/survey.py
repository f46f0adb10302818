"""Putting a system description together from the machine, Slurm, an earlier file and the user's words."""

from collections.abc import Mapping, Sequence
from typing import Any

from mlhpc.cluster import node, slurm_system
from mlhpc.errors import InputError, suggest
from mlhpc.submission import system


def _given(pairs: Sequence[str]) -> dict[str, str]:
    values = {}
    for pair in pairs:
        name, equals, value = pair.partition("=")
        if not equals:
            raise InputError(f"{pair!r} is not a field; write FIELD=VALUE, and name the file with --out")
        if name not in system.FIELDS:
            raise InputError(f"a system description has no field {name!r}; {suggest(name, system.FIELDS)}")
        if value and (cause := system.unusable(name, value)):
            raise InputError(cause)
        values[name] = value
    return values


def survey(earlier: Mapping[str, Any], pairs: Sequence[str], partition: str | None) -> tuple[dict[str, Any], str]:
    """The description and a note on its sources. What a person wrote is kept; the machine fills only blanks."""
    given, slurm = _given(pairs), slurm_system.describe(partition)
    layers: list[Mapping[str, Any]] = [{"number_of_nodes": "1"}, node.hardware()]
    if slurm is not None:
        # A job may see only the accelerators that it asked for, so the node's own count yields to Slurm's.
        counted = slurm.fields.get("accelerators_per_node", "0") != "0"
        sizes = {name: slurm.fields[name] for name in system.SIZE_FIELDS if counted}
        layers = [slurm.fields, node.hardware() if slurm.on_compute_node else {}, sizes]
    answers = system.overlaid(*layers, node.software(), earlier)
    return system.completed(
        {**answers, **given}
    ), slurm.note if slurm else "No Slurm answers, so the system is this one node"
