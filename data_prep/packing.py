"""Converting any benchmark's official files to the packed format."""

import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

from mlhpc.cluster.mounts import file_system
from mlhpc.core.data import packed
from mlhpc.core.data.datasets import MANIFEST
from mlhpc.core.data.jobs import Job, Stages
from mlhpc.core.data.source import SPLITS, Data, Source
from mlhpc.formats import reasons, versions
from mlhpc.utils.files import write_json


def _pack(output: Path, source: Source, indices: range, label: str) -> None:
    packed.write(output, map(source.read, indices), label)
    source.release()


def plan(benchmark: str, data: Data, identity: str, root: Path, file_bytes: int) -> tuple[Stages, int]:
    """Return the packing jobs, and roughly how many bytes they will write."""
    jobs, size = [], 0
    splits: dict[str, list[dict[str, Any]]] = {split: [] for split in SPLITS}
    for split, source in zip(SPLITS, data.sources, strict=True):
        record = packed.record_bytes(source)
        length, size = max(1, file_bytes // record), size + record * source.count
        for start in range(0, source.count, length):
            name, indices = f"{split}/{start // length:05}{packed.SUFFIX}", range(source.count)[start : start + length]
            label = packed.digest([identity, name, start, len(indices)])
            splits[split].append({"file": name, "samples": len(indices), "label": label})
            jobs.append(Job(root / name, _pack, (source, indices, label)))
    manifest = versions.PACKED_MANIFEST.stamped({"benchmark": benchmark, "facts": data.facts})
    manifest |= {"deviations": reasons.documents(data.deviations), "splits": splits}
    return [jobs, [Job(root / MANIFEST, write_json, ({**manifest, "checksum": packed.digest(manifest)},))]], size


def stripe(root: Path, stripes: int) -> None:
    """On Lustre, stripe the root over this many storage targets. Its files and folders inherit that layout."""
    if not stripes or file_system(root) != "lustre":
        return
    problem = "lfs is not on the PATH"
    if program := shutil.which("lfs"):
        command = [program, "setstripe", "--stripe-count", str(stripes), "--stripe-size", "16M", str(root)]
        try:
            done = subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL, timeout=60)
            problem = f"lfs setstripe said: {done.stderr.strip()}" if done.returncode else ""
        except subprocess.TimeoutExpired:
            problem = "lfs setstripe did not answer"
    if problem:
        print(f"warning: the files keep the folder's own striping; {problem}", file=sys.stderr)
