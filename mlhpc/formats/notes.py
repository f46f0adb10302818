"""One-line files through which a launch's supervisor and its ranks talk.

A note is overwritten in place. NFS checks a known file anew at every open, but may hide a new or renamed one for a
minute, and on Lustre renames by the thousand would load the metadata server. A checksum exposes a half-written note.
"""

import json
import os
import zlib
from pathlib import Path
from typing import Any

Note = dict[str, Any]


def write(path: Path, note: Note) -> bool:
    """Write a note, and return False if that fails. Notes are repeated, so a failure need not end a run."""
    text = json.dumps(note).encode()
    try:
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT, 0o666)
        try:
            os.write(descriptor, b"%08x %s\n" % (zlib.crc32(text), text))
        finally:
            os.close(descriptor)
    except OSError:
        return False
    return True


def read(path: Path) -> Note:
    """Return the note, or an empty one if the file holds no whole note."""
    try:
        with open(path, "rb") as stream:
            checksum, _, text = stream.readline().rstrip(b"\n").partition(b" ")
        return json.loads(text) if int(checksum, 16) == zlib.crc32(text) else {}
    except (OSError, ValueError):
        return {}
