"""The software and hardware of a run, for its result."""

import contextlib
import json
import platform
import subprocess
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

import mlhpc
from mlhpc.cluster import node
from mlhpc.core.distributed.world import World


def _revision() -> str | None:
    """Return the commit of a checkout, or of an install from a git URL."""
    checkout = Path(mlhpc.__file__).resolve().parents[1]
    with contextlib.suppress(OSError, KeyError, subprocess.SubprocessError, metadata.PackageNotFoundError):
        if (checkout / ".git").exists():
            command = ["git", "-C", str(checkout), "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
            return subprocess.run(command, capture_output=True, text=True, check=True, timeout=10).stdout.strip()
        return json.loads(metadata.distribution("mlhpc").read_text("direct_url.json") or "{}")["vcs_info"]["commit_id"]
    return None


def versions() -> dict[str, Any]:
    return {
        **node.versions("numpy", "mlperf-logging"),
        "revision": _revision(),
        "torch": str(torch.__version__),
        "cuda": torch.version.cuda or torch.version.hip,
    }


def hardware(world: World) -> dict[str, Any]:
    chosen = world.hardware
    return {
        "host": platform.node(),
        "processor": node.processor_name(),
        "accelerator": chosen.gpu_name,
        "nodes": world.node_count,
        "launcher": world.launcher,
        "device": chosen.device.type,
        "precision": chosen.precision,
        "backend": chosen.backend,
        "threads": chosen.threads,
        "workers": chosen.workers,
    }
