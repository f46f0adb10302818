"""The system description: its fields, what is wrong with it, and how to collect it from the machine and Slurm."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from mlhpc.cluster import node, slurm_system
from mlhpc.errors import InputError, suggest
from mlhpc.rules import DIVISIONS
from mlhpc.submission.findings import Finding, warning
from mlhpc.utils import files
from mlhpc.utils.values import count

# The rules want a real answer where there is a star.
_LISTING = """
    submitter* division* status* system_name* number_of_nodes*
    host_processors_per_node* host_processor_model_name* host_processor_core_count* host_processor_vcpu_count
    host_processor_frequency host_processor_caches host_processor_interconnect
    host_memory_capacity* host_memory_configuration* host_storage_type* host_storage_capacity*
    host_networking* host_networking_topology*
    accelerators_per_node* accelerator_model_name* accelerator_host_interconnect* accelerator_frequency
    accelerator_on-chip_memories accelerator_memory_configuration* accelerator_memory_capacity*
    accelerator_interconnect* accelerator_interconnect_topology
    cooling* hw_notes framework* other_software_stack* operating_system* sw_notes
"""
FIELDS = {name.rstrip("*"): name.endswith("*") for name in _LISTING.split()}
SIZE_FIELDS = ("number_of_nodes", "accelerators_per_node")
_COUNTS = (*SIZE_FIELDS, "host_processors_per_node")  # MLCommons' summariser multiplies them
# MLCommons' checker or summariser stops where one of these is not a string.
_TEXTS = re.compile(r"submitter|framework|accelerators_per_node|.*_(name|core_count|notes)")
_PLACEHOLDER = re.compile(r"PLACEHOLDER|^\s*(?i:placeholder|unspecified|todo|tbd|fixme)\s*$")


def is_placeholder(value: Any) -> bool:
    return isinstance(value, str) and _PLACEHOLDER.search(value) is not None


def is_blank(value: Any) -> bool:
    return value is None or value == {} or (isinstance(value, str) and not value.strip())


def units(description: Mapping[str, Any]) -> int | None:
    """Count the system's accelerators, or its nodes where there are none."""
    nodes, accelerators = (count(description.get(name)) for name in SIZE_FIELDS)
    return nodes * max(1, accelerators) if nodes and accelerators is not None else None


def overlaid(*layers: Mapping[str, Any]) -> dict[str, Any]:
    """Merge descriptions, taking for each field the last answer that is not blank."""
    return {name: value for layer in layers for name, value in layer.items() if not is_blank(value)}


def completed(description: Mapping[str, Any]) -> dict[str, Any]:
    """Add every absent field, and turn numbers into the strings that MLCommons' checker needs."""
    whole = {**dict.fromkeys(FIELDS, ""), **{name: value for name, value in description.items() if value is not None}}
    return {name: str(value) if isinstance(value, int | float) else value for name, value in whole.items()}


def unanswered(description: Mapping[str, Any]) -> list[str]:
    """List the fields that still need an answer."""
    excused = set()
    if count(description.get("accelerators_per_node")) == 0:
        excused = {name for name in FIELDS if name.startswith("accelerator_")}
    if not is_blank(description.get("host_processor_vcpu_count")):
        excused.add("host_processor_core_count")
    return [
        name for name, wanted in FIELDS.items() if wanted and name not in excused and is_blank(description.get(name))
    ]


def unusable(name: str, value: Any) -> str | None:
    """Say why a field cannot have this value, or return None if it can."""
    if name in _COUNTS and not (re.fullmatch(r"\s*[0-9]+\s*", str(value)) and (count(value) or "accelerator" in name)):
        return f"{name} is {value!r}, which is not a count"
    if _TEXTS.fullmatch(name) and not isinstance(value, str):
        return f"{name} is {'absent or null' if value is None else repr(value)}; write it as text, in quotes"
    if name == "division" and value not in DIVISIONS:
        return f"division is {value!r}; write closed or open, in lower case"
    return None


def faults(description: Mapping[str, Any], path: Path) -> list[Finding]:
    found = [
        Finding("system-invalid", cause, path) for name in FIELDS if (cause := unusable(name, description.get(name)))
    ]
    if blank := unanswered(description):
        found.append(warning("system-incomplete", f"no answer for {', '.join(blank)}", path))
    return found


def read(path: Path) -> dict[str, Any]:
    document = files.read_json(path, "fix the file")
    if not document.keys() & FIELDS.keys():
        raise InputError(f"{path}: this is no system description; write one with `mlhpc system --out FILE`")
    return document


def _given(pairs: Sequence[str]) -> dict[str, str]:
    values = {}
    for pair in pairs:
        name, equals, value = pair.partition("=")
        if not equals:
            raise InputError(f"{pair!r} is not a field; write FIELD=VALUE, and name the file with --out")
        if name not in FIELDS:
            raise InputError(f"a system description has no field {name!r}; {suggest(name, FIELDS)}")
        if value and (cause := unusable(name, value)):
            raise InputError(cause)
        values[name] = value
    return values


def survey(earlier: Mapping[str, Any], pairs: Sequence[str], partition: str | None) -> tuple[dict[str, Any], str]:
    """Return the description and a note on its sources. What a person wrote is kept; the machine fills only blanks."""
    given, slurm = _given(pairs), slurm_system.describe(partition)
    layers: list[Mapping[str, Any]] = [{"number_of_nodes": "1"}, node.hardware()]
    if slurm is not None:
        # A job may see only the accelerators that it asked for, so the node's own count yields to Slurm's.
        counted = slurm.fields.get("accelerators_per_node", "0") != "0"
        sizes = {name: slurm.fields[name] for name in SIZE_FIELDS if counted}
        layers = [slurm.fields, node.hardware() if slurm.on_compute_node else {}, sizes]
    answers = overlaid(*layers, node.software(), earlier)
    note = slurm.note if slurm else "No Slurm answers, so the system is this one node"
    return completed({**answers, **given}), note


def update(file: Path, pairs: Sequence[str], partition: str | None) -> tuple[dict[str, Any], str]:
    """Survey the system and write it to `file`, keeping the answers that the file already has."""
    if file.is_dir():
        raise InputError(f"{file} is a folder; give --out a file, such as {file / 'system.json'}")
    description, note = survey(read(file) if file.exists() and file.stat().st_size else {}, pairs, partition)
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        files.write_json(file, description)
    except OSError as error:
        raise InputError(f"cannot write {file}: {error.strerror}; give another --out") from None
    return description, note
