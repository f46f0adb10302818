"""Bundles as a class hands them in: each in a zip file."""

import tempfile
import zipfile
import zlib
from pathlib import Path

from mlhpc.errors import InputError
from mlhpc.submission.packaging import research
from mlhpc.submission.reading import discover
from mlhpc.submission.reading.discover import BUNDLE_FILE, Place

_TOO_LARGE = f"it holds more than a bundle may, which is {research.LIMITS}; zip only the bundle"


def _check_size(path: Path) -> None:
    """Count the entries by their signature, since Python's reader would build an object for each of millions."""
    if path.stat().st_size > research.LARGEST:
        raise InputError(_TOO_LARGE)
    with path.open("rb") as stream:
        if sum(chunk.count(b"PK\1\2") for chunk in iter(lambda: stream.read(2**24), b"")) > research.MOST_FILES:
            raise InputError(_TOO_LARGE)


def bundles(archive: Place, scratch: Path) -> list[Place]:
    """Unpack a zip file below `scratch`. Python's reader makes no links, and writes nothing outside the folder."""
    if archive.path.suffix.lower() != ".zip":
        raise InputError("of archives, only .zip files are read; unpack this one")
    _check_size(archive.path)
    folder = Path(tempfile.mkdtemp(dir=scratch))
    try:
        with zipfile.ZipFile(archive.path) as packed:
            members = packed.infolist()
            for member in members:
                member.filename = member.filename.replace("\\", "/")  # as Windows PowerShell writes them
            if not any(Path(member.filename).name == BUNDLE_FILE for member in members):
                raise InputError(f"it holds no {BUNDLE_FILE}; zip the folder that `mlhpc package` wrote")
            if sum(member.file_size for member in members) > research.LARGEST:
                raise InputError(_TOO_LARGE)
            # Python unpacks a block of any other method whole, however much more it holds than it declares.
            if any(member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for member in members):
                raise InputError("it is not compressed in the usual way (deflate); zip the bundle again")
            packed.extractall(folder, members)
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
        reason = str(error) if isinstance(error, zipfile.BadZipFile) else "damaged or encrypted"
        raise InputError(f"it cannot be unpacked ({reason}); zip the bundle again") from None
    found = [place for place in discover.places([folder]) if place.is_bundle]
    if not found:
        raise InputError("its bundle lies in a hidden folder or among runs; zip only the bundle")
    return [Place(place.path, archive.name + place.name.removeprefix(folder.name)) for place in found]
