"""Tells which kind of file system a path is on."""

import os
from collections.abc import Iterable
from pathlib import Path

import psutil

IN_MEMORY = ("tmpfs", "ramfs", "devtmpfs")


def file_systems(paths: Iterable[str | Path]) -> dict[str, str]:
    """Return where each path really leads, with the type of the file system there, such as `lustre`."""
    kinds = {mount.mountpoint: mount.fstype for mount in psutil.disk_partitions(all=True)}  # the latest mount wins
    found = {}
    for real in map(os.path.realpath, paths):
        levels = map(str, (real, *Path(real).parents))
        found[real] = next((kinds[level] for level in levels if level in kinds), "")
    return found


def file_system(path: str | Path) -> str:
    return file_systems([path]).popitem()[1]
