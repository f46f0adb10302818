"""Writing the site: an index and a page per entry, in a folder where nothing else is touched."""

import dataclasses
import os
import re
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from mlhpc.errors import InputError
from mlhpc.formats import versions
from mlhpc.report import html
from mlhpc.report.leaderboard import boards, entries
from mlhpc.report.leaderboard.boards import Board
from mlhpc.report.leaderboard.entries import BoardEntry, LeftOut
from mlhpc.submission.reading import folders
from mlhpc.submission.scoring import summary
from mlhpc.submission.scoring.result import UNVERIFIED
from mlhpc.utils import files

INDEX, _ENTRIES = "index.html", "entries"
# It ends every page, and is how a later build knows the files that it may replace or remove.
_MARK = "<!-- Written by `mlhpc leaderboard`, which replaces this file. -->\n"
_PAGE = re.compile(r"[a-z0-9-]+-[0-9a-f]{8}(-[0-9]+)?\.html")


def _is_ours(path: Path) -> bool:
    if path.is_symlink() or not path.is_file():
        return False
    with path.open("rb") as page:
        page.seek(max(0, path.stat().st_size - 2 * len(_MARK)))
        return page.read().rstrip().endswith(_MARK.strip().encode())


def _check_free(out: Path, names: Sequence[str]) -> None:
    files.check_writable(out / _ENTRIES, "the site")
    for path in (out / name for name in names):
        if os.path.lexists(path) and not _is_ours(path):
            raise InputError(f"{path} was not written by mlhpc leaderboard, and stays as it is; give another --out")


def _write(out: Path, texts: Mapping[str, str]) -> None:
    """Write the pages. The index comes last, so that it never leads to a page that is not there."""
    _check_free(out, list(texts))
    (out / _ENTRIES).mkdir(parents=True, exist_ok=True)
    for name in sorted(texts, key=INDEX.__eq__):
        files.write_text(out / name, f"{texts[name]}\n{_MARK}")
    for path in (out / _ENTRIES).iterdir():
        if f"{_ENTRIES}/{path.name}" not in texts and _PAGE.fullmatch(path.name) and _is_ours(path):
            path.unlink()


def _addresses(listed: Sequence[BoardEntry]) -> dict[int, str]:
    """Map each entry's `id` to the address of its page."""
    addresses: dict[int, str] = {}
    taken: dict[str, int] = {}
    for entry in listed:
        name = entries.page_name(entry)
        taken[name] = taken.get(name, 0) + 1
        addresses[id(entry)] = f"{_ENTRIES}/{name}{f'-{taken[name]}' if taken[name] > 1 else ''}.html"
    return addresses


def _pages(
    title: str, listed: Sequence[BoardEntry], ranked: Sequence[Board], left_out: Sequence[LeftOut]
) -> dict[str, str]:
    addresses, style, texts = _addresses(listed), "leaderboard/leaderboard.css", {}
    shared: dict[str, Any] = {"site": title, "measures": boards.MEASURES, "power_logs": summary.POWER_LOGS}
    rows = {id(row.member): (board, row) for board in ranked for row in board.rows}
    for entry in listed:
        own: dict[str, Any] = {"entry": entry, "placings": [rows[id(member)] for member in entry.members]}
        texts[addresses[id(entry)]] = html.render("leaderboard/entry.html.j2", ["charts.css", style], **own, **shared)
    shared |= {"entries": listed, "boards": ranked, "left_out": left_out, "address": lambda entry: addresses[id(entry)]}
    texts[INDEX] = html.render("leaderboard/index.html.j2", [style], ["leaderboard/filters.js"], **shared)
    return texts


def _document(listed: Sequence[BoardEntry], ranked: Sequence[Board]) -> dict[str, Any]:
    addresses = _addresses(listed)

    def named(entry: BoardEntry) -> dict[str, Any]:
        return {"title": entry.title, "organisation": entry.organisation, "source": entry.source}

    def rows(board: Board) -> list[dict[str, Any]]:
        return [
            {
                "rank": board.rank(row),
                "rank_by_quality": row.by_quality,
                "rank_by_time": row.by_time,
                **named(row.entry),
                "result": row.member.name,
                "page": addresses[id(row.entry)],
                **{field.name: getattr(row.outcome, field.name) for field in figures},
                "errors": row.errors,
            }
            for row in board.rows
        ]

    apart = (*boards.Conditions._fields, "quality_key", "data_origin", "runs")
    figures = [field for field in dataclasses.fields(summary.ResultSummary) if field.name not in apart]
    return {
        "entries": [{**named(entry), "kind": entry.kind_name, "page": addresses[id(entry)]} for entry in listed],
        "boards": [
            {**board.conditions._asdict(), "ranked_by": board.ranked_by, "rows": rows(board)} for board in ranked
        ],
    }


def build(
    paths: Sequence[Path], out: Path, title: str, metric: str | None = None, rule_set: str | None = None
) -> dict[str, Any]:
    """Write the site, and return what it shows."""
    _check_free(out, [INDEX])
    with tempfile.TemporaryDirectory(prefix="mlhpc-") as scratch:
        listed, left_out = entries.collect(paths, metric, rule_set and folders.rule_set_named(rule_set), Path(scratch))
        if not listed:
            causes = [f"{source}: {reason}" for source, reason in left_out] or ["give runs, launches, bundles or trees"]
            raise InputError("\n  ".join([f"there is nothing to list in {', '.join(map(str, paths))}", *causes]))
        ranked = boards.boards(listed)
        _write(out, _pages(title, listed, ranked, left_out))
    header = {"format": versions.ANSWER.version, "notice": UNVERIFIED, "index": str(out / INDEX)}
    return {**header, **_document(listed, ranked), "left_out": [fault._asdict() for fault in left_out]}
