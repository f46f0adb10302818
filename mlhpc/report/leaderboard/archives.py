"""Bundles as a class hands them in: each in a zip file."""

import tempfile
import zipfile
import zlib
from pathlib import Path

from mlhpc.errors import InputError
from mlhpc.submission.reading import discover
from mlhpc.submission.reading.discover import BUNDLE_FILE, Place
from mlhpc.utils.text import byte_size

LARGEST, MOST_FILES = 500 * 10**6, 20_000


def bundles(archive: Place, scratch: Path) -> list[Place]:
    """Unpack a zip file below `scratch`. Python's reader makes no links, and writes nothing outside the folder."""
    if archive.path.suffix.lower() != ".zip":
        raise InputError("of archives, only .zip files are read; unpack this one")
    folder = Path(tempfile.mkdtemp(dir=scratch))
    try:
        with zipfile.ZipFile(archive.path) as packed:
            members = packed.infolist()
            for member in members:
                member.filename = member.filename.replace("\\", "/")  # as Windows PowerShell writes them
            if not any(Path(member.filename).name == BUNDLE_FILE for member in members):
                raise InputError(f"it holds no {BUNDLE_FILE}; zip the folder that `mlhpc package` wrote")
            if len(members) > MOST_FILES or sum(member.file_size for member in members) > LARGEST:
                raise InputError(f"it holds over {byte_size(LARGEST)} or {MOST_FILES:,} files; zip only the bundle")
            packed.extractall(folder, members)
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
        reason = str(error) if isinstance(error, zipfile.BadZipFile) else "damaged, encrypted or oddly compressed"
        raise InputError(f"it cannot be unpacked ({reason}); zip the bundle again") from None
    found = [place for place in discover.places([folder]) if place.is_bundle]
    if not found:
        raise InputError("its bundle lies in a hidden folder or among runs; zip only the bundle")
    return [Place(place.path, archive.name + place.name.removeprefix(folder.name)) for place in found]
