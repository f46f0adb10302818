"""Lists of hosts, as schedulers and MPI write them."""

import itertools
import math
import os
import re
from pathlib import Path

from mlhpc.errors import InputError
from mlhpc.utils.programs import lines_of
from mlhpc.utils.text import byte_size

_MOST = 1_000_000
_MAX_FILE_BYTES = 100_000_000  # PBS names a host once for each core
_PATTERN = re.compile(r"\w?(?:[\w.-]|\[\d+(?:-\d+)?(?:,\d+(?:-\d+)?)*\])+", re.ASCII)


def _items(text: str) -> list[str]:
    """Split a list at the commas that stand outside brackets."""
    return re.findall(r"(?:[^,\[\s]|\[[^\]]*\]?)+", text)


def _check_count(count: int) -> None:
    if count > _MOST:
        raise InputError(f"the list names more than {_MOST:,} hosts")


def _numbers(ranges: str) -> list[str]:
    numbers = []
    for piece in ranges.split(","):
        first, _, last = piece.partition("-")
        if not 0 <= int(last or first) - int(first) < _MOST:
            raise InputError(f"the hosts' range [{piece}] runs backwards or is too long")
        numbers += [str(number).zfill(len(first)) for number in range(int(first), int(last or first) + 1)]
    return numbers


def expand(text: str) -> list[str]:
    """Return the names in a list: `a,n[01-03,7]` gives a, n01, n02, n03 and n7."""
    hosts: list[str] = []
    for item in _items(text):
        if item.startswith("-") or not _PATTERN.fullmatch(item):
            raise InputError(f"{item!r} is not a host's name, nor a range such as n[01-16]")
        pieces = re.split(r"\[(.*?)\]", item)
        choices = [_numbers(piece) if place % 2 else [piece] for place, piece in enumerate(pieces)]
        _check_count(len(hosts) + math.prod(map(len, choices)))
        hosts += map("".join, itertools.product(*choices))
    return hosts


def with_cores(text: str) -> dict[str, int | None]:
    """Return each host once, with its cores where they are given as `:4`."""
    hosts: dict[str, int | None] = {}
    for item in _items(text):
        name, colon, cores = item.partition(":")
        if not name or (colon and not re.fullmatch(r"0*[1-9][0-9]{0,5}", cores)):
            raise InputError(f"cannot read the host {item!r}; write NAME or NAME:CORES")
        hosts |= dict.fromkeys(expand(name), int(cores) if colon else None)
        _check_count(len(hosts))
    return hosts


def read_file(path: Path, origin: str = "site.hostfile") -> dict[str, int | None]:
    """Read a host file of MPICH (`name:4`), Open MPI (`name slots=4`) or PBS (the name once per core)."""
    try:
        with path.open("rb") as stream:
            content = stream.read(_MAX_FILE_BYTES + 1)
        if len(content) > _MAX_FILE_BYTES:
            raise InputError(f"{origin} {path} is too large; the limit is {byte_size(_MAX_FILE_BYTES)}")
        lines = content.decode("utf-8-sig").splitlines()
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read {origin} {path}: {getattr(error, 'strerror', 'not UTF-8')}") from None
    hosts: dict[str, int | None] = {}
    seen = set()
    for number, line in enumerate(lines, 1):
        if line in seen:
            continue
        seen.add(line)
        entry = re.sub(r"\s+\w[\w-]*=\S+", "", re.sub(r"\s+slots\s*=\s*", ":", line.partition("#")[0]))
        try:
            hosts |= with_cores(entry)
            _check_count(len(hosts))
        except InputError as error:
            raise InputError(f"{path}, line {number}: {error}") from None
    if not hosts:
        raise InputError(f"{origin} {path} names no host")
    return hosts


def allocation() -> tuple[list[str], str] | None:
    """Return the hosts of the Flux, PBS or LSF allocation that this process is in, and a name for it."""
    if os.environ.get("FLUX_URI"):  # first, since Flux may run inside a job of the others
        if not (hosts := expand(",".join(lines_of("flux", "getattr", "hostlist")))):
            raise InputError("FLUX_URI is set, but `flux getattr hostlist` gives no answer; set site.hosts")
        return list(dict.fromkeys(hosts)), "the Flux allocation"
    for variable, scheduler in (("PBS_NODEFILE", "PBS"), ("LSB_DJOB_HOSTFILE", "LSF")):
        if path := os.environ.get(variable):
            return list(read_file(Path(path), variable)), f"the {scheduler} allocation"
    return None
