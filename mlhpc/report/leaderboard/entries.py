"""The entries of a leaderboard: research bundles and bare results, each read by itself."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from markupsafe import Markup

from mlhpc.errors import InputError
from mlhpc.report.leaderboard import archives, prose
from mlhpc.submission import system as description
from mlhpc.submission.checking.rules import review
from mlhpc.submission.packaging import research
from mlhpc.submission.packaging.metadata import KINDS, Metadata
from mlhpc.submission.packaging.research import NamedResult
from mlhpc.submission.reading import discover
from mlhpc.submission.reading.discover import Place
from mlhpc.submission.scoring import lineage, summary
from mlhpc.submission.scoring.result import Result
from mlhpc.submission.scoring.score import commonest, score_folder


@dataclass
class BoardEntry:
    """A bundle or a bare result, which gets a page of its own."""

    source: str
    title: str
    organisation: str | None
    kind: str  # of a research entry, or else the division
    members: list[NamedResult]
    metadata: Metadata | None = None
    write_up: Markup | None = None

    @property
    def kind_name(self) -> str:
        return KINDS[self.kind] if self.metadata else f"{self.kind.capitalize()} division"

    @property
    def identity(self) -> tuple[object, ...]:
        """Return a value that is equal for copies of one entry."""
        runs = [[run.fingerprint for run in member.result.runs] for member in self.members]
        return self.metadata, self.write_up, runs

    def hardware(self, member: NamedResult) -> str | None:
        return self.metadata.hardware if self.metadata else research.hardware_of(member.result)


class LeftOut(NamedTuple):
    source: str
    reason: str


def _named(result: Result, field: str, key: str) -> str | None:
    """Take a name from the system description, or else from the logs."""
    names = ((result.folder.system or {}).get(field), commonest(run.text(key) for run in result.runs))
    usable = (name for name in names if isinstance(name, str) and name.strip() and not description.is_placeholder(name))
    return next(usable, None)


def _bare(place: Place, result: Result) -> BoardEntry:
    member = NamedResult(place.name, result, summary.of(result))
    if result.division == "closed" or not result.unofficial_because:  # a trial makes no claim to follow the rules
        review(result)
    folder, system = result.folder, _named(result, "system_name", "submission_platform")
    organisation = _named(result, "submitter", "submission_org")
    if folder.organisation:
        title, organisation = system or folder.location.parents[1].name, organisation or folder.organisation.name
    else:  # whoever ranks their own launches tells them apart by folder
        title = f"{place.name} on {system}" if system else place.name
    return BoardEntry(place.name, title, organisation, (result.division or "unstated").lower(), [member])


def _entries(place: Place, metric: str | None, rule_set: str | None) -> Iterator[BoardEntry]:
    if place.is_bundle:
        bundle = research.read(place.path)
        said, text = bundle.metadata, prose.html(bundle.write_up, bundle.images)
        yield BoardEntry(place.name, said.title, said.organisation, said.kind, bundle.members, said, text)
    else:
        yield from (
            _bare(place, score_folder(folder)) for folder in discover.find(place.path, metric, rule_set, insist=False)
        )


def _reason(error: Exception, place: Place) -> str:
    """Describe an error without the path to the entry, since the site will be published."""
    text = str(error) if isinstance(error, InputError | OSError) else f"{type(error).__name__}: {error}"
    for path in dict.fromkeys((os.path.realpath(place.path), os.path.abspath(place.path), str(place.path))):
        if path != ".":
            text = text.replace(f"{path}/", "").replace(f"{path}: ", "")
    return " ".join(text.replace("\n", ";").replace("metadata;", "metadata:").split())


def _unpacked(places: Sequence[Place], scratch: Path, left_out: list[LeftOut]) -> Iterator[Place]:
    for place in places:
        try:
            yield from archives.bundles(place, scratch) if place.is_archive else [place]
        except Exception as error:  # as for an entry
            left_out.append(LeftOut(place.name, _reason(error, place).replace(f"{scratch}/", "")))


def collect(
    paths: Sequence[Path], metric: str | None, rule_set: str | None, scratch: Path
) -> tuple[list[BoardEntry], list[LeftOut]]:
    """Read the entries. Zipped bundles are unpacked in `scratch`, which must last as long as the entries."""
    entries: dict[str, BoardEntry] = {}
    left_out: list[LeftOut] = []
    for place in _unpacked(discover.places(paths, metric), scratch, left_out):
        try:
            for entry in _entries(place, metric, rule_set):
                if (first := entries.setdefault(repr(entry.identity), entry)) is not entry:
                    left_out.append(LeftOut(place.name, f"this is a copy of {first.source}"))
        except Exception as error:  # whatever one entry holds, the others get their site
            left_out.append(LeftOut(place.name, _reason(error, place)))
    return list(entries.values()), left_out


def page_name(entry: BoardEntry) -> str:
    """Name an entry's page so that it stays the same as other entries come and go, and as a write-up is revised."""
    who = entry.metadata.authors if entry.metadata else []
    stem = research.slug(" ".join([*(who[:1] or [entry.organisation or ""]), entry.title]))
    return f"{stem or 'entry'}-{lineage.digest((who, entry.title, entry.identity[-1]))}"
