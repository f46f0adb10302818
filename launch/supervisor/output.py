"""Finding the lines worth quoting in the output of a run that failed. Nothing is concluded from them."""

import itertools
import os
import re
from pathlib import Path
from typing import NamedTuple

_OURS = "mlhpc: error: "
_TAIL_BYTES, _LONGEST = 16_384, 400
_RULE = re.compile(r"-{74}|={83}")  # how Open MPI and MPICH frame their messages
_LAUNCHER = re.compile(
    r"(srun|slurmstepd|mpiexec|mpirun)\S*: (?i:error|fatal|unrecognized|invalid)|\[(mpiexec|proxy\S*)@"
)
_ERROR = re.compile(r"(?i)error\b|fatal|failed|can ?not|could not|invalid|unable|unrecognized|denied|no (such|module)")


class Quotes(NamedTuple):
    ours: str | None  # the first error message of mlhpc
    last: str | None  # the last line before the launcher began to complain
    complaint: str | None  # what the launcher said first, where later lines only tell of the consequences


def _has_words(line: str) -> bool:
    return any(map(str.isalpha, line))


def _complaint(lines: list[str]) -> str:
    """Return the first paragraph of a framed message, or else the first line."""
    if not _RULE.fullmatch(lines[0]):
        return lines[0]
    return " ".join(line.lstrip("= ") for line in itertools.takewhile(_has_words, lines[1:]))


def quotes(output: Path) -> Quotes:
    try:
        with output.open("rb") as stream:
            stream.seek(max(0, os.fstat(stream.fileno()).st_size - _TAIL_BYTES))
            lines = [line.strip() for line in stream.read().decode(errors="replace").splitlines()]
    except OSError:
        lines = []
    ours = next((line.partition(_OURS)[2] for line in lines if _OURS in line), None)
    start = next((place for place, line in enumerate(lines) if _RULE.fullmatch(line) or _LAUNCHER.match(line)), None)
    last = next(filter(_has_words, reversed(lines[:start])), "")
    if _ERROR.search(last) and start is not None:  # from Python, ssh or a container, before the launcher adds its own
        complaint = last
    elif start is not None:
        complaint = _complaint(lines[start:])
    else:  # a launcher whose manner is not known
        complaint = next(filter(_ERROR.search, lines), last)
    return Quotes(ours, last[:_LONGEST] or None, complaint[:_LONGEST] or None)
