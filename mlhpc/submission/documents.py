"""Reading the JSON files that lie beside logs."""

from pathlib import Path
from typing import Any

from mlhpc.core import files

FORMAT = 1  # of score's and check's JSON, launch.json, pruning.json and mlhpc_package.json


def read_object(path: Path) -> dict[str, Any]:
    """A file that a person may have edited, and so can mend."""
    return files.read_json(path, "mend the file")


def read_versioned(path: Path) -> dict[str, Any]:
    """One of this suite's own files."""
    document = read_object(path)
    files.check_format(path, document.get("format", FORMAT), FORMAT)
    return document
