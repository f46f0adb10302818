"""Getting a published data set into a folder."""

import contextlib
import fcntl
import os
import shlex
import shutil
from pathlib import Path
from typing import Any

from mlhpc.core.config.published import Archive, Download
from mlhpc.core.config.registry import Description
from mlhpc.core.data import jobs
from mlhpc.data_prep import fetch, unpack
from mlhpc.errors import InputError, suggest
from mlhpc.utils import files
from mlhpc.utils.progress import Progress

_WORK, _LOCK = ".download", "mlhpc.lock"


def find_set(description: Description, name: str) -> Download:
    known = {data_set.name: data_set for data_set in description.downloads}
    if not known:
        raise InputError(f"{description.name} has no published data set; `mlhpc data generate` makes one")
    if name not in known:
        raise InputError(f"{description.name} has no data set {name!r}; {suggest(name, known)}")
    return known[name]


def globus_command(data_set: Download, root: Path, endpoint: str | None) -> str:
    """Return the Globus command for a data set. Without an endpoint, it uses this machine's own."""
    destination = (
        shlex.quote(f"{endpoint}:{root}/") if endpoint else f'"$(globus endpoint local-id)":{shlex.quote(f"{root}/")}'
    )
    if data_set.archives:
        name = data_set.archives[0].name
        return f"globus transfer --sync-level checksum {data_set.globus}:/{name} {destination}{name}"
    return f"globus transfer --recursive --sync-level checksum {data_set.globus}:/ {destination}"


def _settle(unpacked: Path, target: Path) -> None:
    target.mkdir(exist_ok=True)
    for entry in unpacked.iterdir():
        if not entry.name.startswith(".") and entry.name != jobs.MAKING:
            entry.rename(target / entry.name)


def _get(archive: Archive, url: str, root: Path, checksum: bool, progress: Progress) -> None:
    """Fetch and unpack one archive. Each step leaves a file that tells a later attempt where to continue."""
    partial, whole, unpacking, unpacked, done = (
        root / _WORK / f"{archive.name}{ending}" for ending in (".partial", "", ".unpacking", ".unpacked", ".done")
    )
    if not unpacked.exists():
        brought = root / archive.name  # by Globus, say; it stays where it is
        if not (brought.exists() or whole.exists()):
            fetch.fetch(url, partial, progress)
            if archive.md5 and checksum:
                fetch.check_md5(partial, archive.md5, url)
            partial.rename(whole)
        unpacking.mkdir(exist_ok=True)
        unpack.unpack(brought if brought.exists() else whole, unpacking, archive.name, progress)
        inner = unpack.without_wrappers(unpacking)
        os.sync()  # the archive is about to go
        inner.rename(unpacked)
    _settle(unpacked, root / archive.into)
    done.touch()
    whole.unlink(missing_ok=True)


def _room_needed(archives: dict[str, Archive], root: Path) -> float:
    """Return the disk space for all the content, plus the largest archive."""
    content, largest = 0.0, 0.0
    for url, archive in archives.items():
        work = root / _WORK / archive.name
        found = [path for path in (root / archive.name, work) if path.exists()]
        size = found[0].stat().st_size if found else fetch.stated_size(url) or archive.size
        partial = work.with_name(f"{archive.name}.partial")
        largest = max(largest, 0 if found else size - (partial.stat().st_size if partial.exists() else 0))
        if not any(work.parent.glob(f"{archive.name}.unpack*")):
            content += size * archive.growth
    return content + largest


def _tidy(work: Path, data_set: Download) -> None:
    """Remove what a download keeps while it is under way. The folder may also hold files of the user's."""
    with contextlib.suppress(OSError):
        for archive in data_set.archives:
            for ending in (".unpacking", ".unpacked"):
                shutil.rmtree(work / f"{archive.name}{ending}", ignore_errors=True)
            for ending in (".partial.version", ".done"):
                (work / f"{archive.name}{ending}").unlink(missing_ok=True)
        (work / _LOCK).unlink()
        work.rmdir()


def download(benchmark: str, data_set: Download, root: Path, base_url: str | None, checksum: bool) -> dict[str, Any]:
    work = root / _WORK
    base_url = base_url or data_set.base_url
    assert base_url is not None
    if not base_url.startswith(("http://", "https://")):
        raise InputError(f"--base-url must start with https:// or http://, not {base_url!r}")
    files.check_writable(root, "the data")
    recipe = {"command": "download", "benchmark": benchmark, "set": data_set.name}
    was_complete = jobs.find_making(root, recipe, [archive.name for archive in data_set.archives])
    if not was_complete:
        left = [archive for archive in data_set.archives if not (work / f"{archive.name}.done").exists()]
        archives = {f"{base_url.rstrip('/')}/{archive.name}": archive for archive in left}
        files.check_room(root, _room_needed(archives, root), "the data set, with its archive while it is unpacked,")
        work.mkdir(parents=True, exist_ok=True)
        with (work / _LOCK).open("ab") as lock:
            if not files.try_lock(lock, fcntl.LOCK_EX):
                raise InputError(f"another download into {root} is under way; wait for it, or stop it")
            jobs.mark_making(root, recipe, complete=False)
            for url, archive in archives.items():
                _get(archive, url, root, checksum, Progress(True))
            jobs.mark_making(root, recipe, complete=True)
    _tidy(work, data_set)
    return {**recipe, "dir": str(root), "downloaded": not was_complete, "raw": data_set.raw}
