"""Carrying out a pruning plan, and taking it back. No log is deleted or overwritten."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath

from mlhpc.errors import InputError
from mlhpc.formats import versions
from mlhpc.submission.reading.folders import FAILED, PRUNED
from mlhpc.submission.scoring.prune import Move

JOURNAL = "pruning.json"


def _is_a_logs_place(name: str) -> bool:
    path = PurePosixPath(name)
    return path.parent.as_posix() in (".", PRUNED, FAILED) and path.name not in ("", "..")


def _read_journal(folder: Path) -> list[list[Move]]:
    path = folder / JOURNAL
    if not path.exists():
        return []
    with contextlib.suppress(KeyError, TypeError):
        applied = versions.PRUNING.read(path)["applied"]
        rounds = [[Move._make(move[name] for name in Move._fields) for move in moves] for moves in applied]
        if all(_is_a_logs_place(name) for moves in rounds for move in moves for name in move[:2]):
            return rounds
    raise InputError(f"{path}: this is not a record of moves within the folder; restore or remove the file")


def _write_journal(folder: Path, rounds: Sequence[Sequence[Move]]) -> None:
    if rounds:
        applied = [[move._asdict() for move in moves] for moves in rounds]
        versions.PRUNING.write(folder / JOURNAL, {"applied": applied})
    else:
        (folder / JOURNAL).unlink()


def _move(source: Path, target: Path) -> None:
    target.parent.mkdir(exist_ok=True)
    if source.is_symlink() and not source.readlink().is_absolute():  # it would dangle one level down
        target.symlink_to(os.path.relpath(source.parent.resolve() / source.readlink(), target.parent.resolve()))
        source.unlink()
    else:
        source.rename(target)


@contextlib.contextmanager
def _changing(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(
            f"{error.filename or folder}: {error.strerror}; fix that, then `mlhpc prune --undo` takes back any moves"
        ) from None
    for name in (PRUNED, FAILED):
        with contextlib.suppress(OSError):
            (folder / name).rmdir()  # only if it is empty


def apply(folder: Path, moves: Sequence[Move]) -> None:
    if not moves:
        return
    if inside := [move.source for move in moves if not _is_a_logs_place(move.source)]:
        raise InputError(f"{folder / inside[0]} belongs to a run's folder; copy the logs to result_<i>.txt first")
    with _changing(folder):
        _write_journal(folder, [*_read_journal(folder), moves])  # first, so that an interruption can be undone
        for move in moves:
            _move(folder / move.source, folder / move.target)


def undo(folder: Path) -> list[Move]:
    """Take back the latest `apply`, as far as it got."""
    rounds = _read_journal(folder)
    if not rounds:
        raise InputError(f"{folder}: there is no pruning to undo, as it has no {JOURNAL}")
    back = [Move(move.target, move.source, "undone") for move in rounds[-1] if os.path.lexists(folder / move.target)]
    for move in back:
        if os.path.lexists(folder / move.target):
            raise InputError(f"{folder / move.target} is in the way of {move.source}; move it, then undo again")
    with _changing(folder):
        for move in back:
            _move(folder / move.source, folder / move.target)
        _write_journal(folder, rounds[:-1])
    return back
