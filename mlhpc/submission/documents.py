"""Reading the JSON files that lie beside logs."""

import json
from pathlib import Path
from typing import Any

from mlhpc.errors import InputError
from mlhpc.submission.logs import count

FORMAT = 1  # of score's and check's JSON, launch.json, pruning.json and mlhpc_package.json


def read_object(path: Path) -> dict[str, Any]:
    """A JSON file that a person may have edited."""
    try:
        if not path.is_file():
            raise InputError(f"{path}: there is no such file")
        document = json.loads(path.read_bytes(), parse_constant=str)
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}: this is not JSON in UTF-8 ({error}); mend the file") from None
    if not isinstance(document, dict):
        raise InputError(f"{path}: this is not a JSON object; mend the file")
    return document


def read_versioned(path: Path) -> dict[str, Any]:
    """One of this suite's own files."""
    document = read_object(path)
    if count(version := document.get("format", FORMAT)) != FORMAT:
        raise InputError(f"{path}: it has format {version}, and this mlhpc reads format {FORMAT}; upgrade mlhpc")
    return document
