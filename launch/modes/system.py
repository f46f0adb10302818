"""The system description of a launch: the part of the machine that it used."""

import socket
from pathlib import Path
from typing import Any

from mlhpc.cluster import node
from mlhpc.core.config.settings import UNSPECIFIED
from mlhpc.formats.control import run_files
from mlhpc.formats.launch_record import LaunchRecord
from mlhpc.formats.run_folder import RunFolder
from mlhpc.launch.config.layout import Layout, Machine
from mlhpc.launch.config.request import Request


def planned(request: Request, layout: Layout) -> dict[str, Any]:
    entry = request.settings.submission
    names = {"submitter": entry.org, "division": entry.division, "status": entry.status, "system_name": entry.platform}
    return {
        **{field: value for field, value in names.items() if value != UNSPECIFIED},
        "number_of_nodes": str(layout.nodes),
        "accelerators_per_node": str(layout.tasks_per_node if layout.on_gpus else 0),
    }


def of_this_node(machine: Machine) -> dict[str, Any]:
    """Return what this node says of itself, if it is one of the launch's."""
    here = {"localhost", socket.gethostname().partition(".")[0]}
    is_member = any(host.partition(".")[0] in here for host in machine.hosts)
    return {**node.hardware(), **node.software()} if is_member else {}


def as_run(record: LaunchRecord, out: Path, found: dict[str, Any]) -> dict[str, Any]:
    """Complete the planned description with what was `found` on a node, overridden by what the ranks report."""
    system = {field: value for field, value in {**found, **(record.system or {})}.items() if value}
    results = (RunFolder(run_files(out, run.index).folder).read_result() for run in record.instances)
    if result := next((result for result in results if result and result.hardware), None):
        system["framework"] = f"PyTorch {result.versions['torch']}"
        system.setdefault("host_processor_model_name", result.hardware["processor"])
        if result.hardware["accelerator"]:
            system["accelerator_model_name"] = result.hardware["accelerator"]
        else:
            system = {field: value for field, value in system.items() if not field.startswith("accelerator")}
            system["accelerators_per_node"] = "0"
    return system
