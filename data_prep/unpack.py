"""Unpacking an untrusted tar archive."""

import lzma
import os
import shutil
import tarfile
import zlib
from pathlib import Path, PurePosixPath

from mlhpc.core.data.source import SPLITS
from mlhpc.errors import InputError
from mlhpc.utils.files import check_room
from mlhpc.utils.progress import Progress

_CHECKED_FROM = 2**26  # bytes of a member at which its room is checked first
_MOST_GROWTH, _GRACE_BYTES = 200, 2**26  # an archive may unpack to this multiple of its size, plus this many bytes
_MEMBER_BYTES = 4096  # what a member counts beside its content, so that millions of empty ones are refused too
_MOST_HEADER_BYTES = 2**20
_EXTENDED = (
    tarfile.GNUTYPE_LONGNAME,
    tarfile.GNUTYPE_LONGLINK,
    tarfile.XHDTYPE,
    tarfile.XGLTYPE,
    tarfile.SOLARIS_XHDTYPE,
)


class _BoundedHeader(tarfile.TarInfo):
    """Limits the size of an extended header, which tarfile would read into memory whatever its length."""

    def _proc_member(self, archive: tarfile.TarFile) -> tarfile.TarInfo:  # the hook that tarfile has for subclasses
        if self.type in _EXTENDED and self.size > _MOST_HEADER_BYTES:
            raise tarfile.TarError(f"a header has {self.size:,} bytes, above the limit of {_MOST_HEADER_BYTES:,}")
        return super()._proc_member(archive)  # type: ignore[misc]


def unpack(archive: Path, folder: Path, name: str, progress: Progress) -> None:
    """Extract only plain files and folders, all inside `folder`. Keep the files that an earlier attempt completed."""
    size, unpacked = archive.stat().st_size, 0
    remedy = f"delete {archive} and download it again"
    try:
        with archive.open("rb") as stream, tarfile.open(fileobj=stream, tarinfo=_BoundedHeader) as tar:
            while (member := tar.next()) is not None:
                tar.members.clear()  # type: ignore[attr-defined]  # it would keep half a million
                inner = PurePosixPath(member.name)
                if inner.is_absolute() or ".." in inner.parts:
                    raise InputError(f"{name} is unsafe: {member.name!r} points outside it; {remedy}")
                if not (member.isfile() or member.isdir()):
                    raise InputError(f"{name} is unsafe: {member.name!r} is a link or a device; {remedy}")
                unpacked += _MEMBER_BYTES + member.size
                if unpacked > _MOST_GROWTH * size + _GRACE_BYTES:
                    raise InputError(f"{name} unpacks to over {_MOST_GROWTH} times its size, the limit; {remedy}")
                path = folder / inner
                if member.isfile() and not (path.is_file() and path.stat().st_size == member.size):
                    if member.size >= _CHECKED_FROM:
                        check_room(folder, member.size, f"{member.name} of {name}")
                    path.parent.mkdir(parents=True, exist_ok=True)
                    with path.open("wb") as written:
                        shutil.copyfileobj(tar.extractfile(member), written, 2**20)  # type: ignore[arg-type]
                progress.count(f"unpacking {name}", stream.tell() // 10**6, size // 10**6, "MB")
            # tarfile takes a damaged or missing header for the end, and leaves a gzip stream's checksum unread.
            tar.fileobj.seek(tar.offset)
            ending = tar.fileobj.read(2**24)
            if len(ending) < tarfile.BLOCKSIZE or any(ending):
                raise tarfile.ReadError("it breaks off")
    except (tarfile.TarError, EOFError, zlib.error, lzma.LZMAError, RecursionError, OSError) as error:
        if getattr(error, "errno", None):
            raise
        cause = "it is something else, such as a web page" if "\n" in str(error) else error
        raise InputError(f"{name} is not a whole tar archive ({cause}); {remedy}") from None
    finally:
        progress.close()


def without_wrappers(folder: Path) -> Path:
    """Descend through the one or two folders that often wrap an archive's content."""
    while True:
        names = [name for name in os.listdir(folder) if not name.startswith(".")]
        if len(names) != 1 or names[0] in SPLITS or not (folder / names[0]).is_dir():
            return folder
        folder /= names[0]
