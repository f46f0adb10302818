"""The research and education division: writing a bundle, and reading one."""

import dataclasses
import os
import re
import shutil
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from mlhpc import __version__
from mlhpc.core.config import yaml_text
from mlhpc.core.config.schema import nested
from mlhpc.core.data.source import GENERATED_MARK
from mlhpc.errors import InputError
from mlhpc.formats import versions
from mlhpc.formats.redaction import Redactor
from mlhpc.formats.run_folder import LAUNCH_FILE, RunFolder
from mlhpc.submission.packaging import metadata, source, withhold, write_up
from mlhpc.submission.packaging import package as packaging
from mlhpc.submission.packaging.metadata import Metadata
from mlhpc.submission.reading import discover, folders
from mlhpc.submission.reading.discover import BUNDLE_FILE
from mlhpc.submission.reading.folders import POWER, PRUNED, RUN_LOG, SCALING_FILE
from mlhpc.submission.reading.records import record_of
from mlhpc.submission.reading.run import Run
from mlhpc.submission.scoring import lineage, summary
from mlhpc.submission.scoring.result import Result
from mlhpc.submission.scoring.score import score_folder
from mlhpc.submission.scoring.summary import ResultSummary
from mlhpc.utils import files
from mlhpc.utils.text import byte_size

LARGEST, MOST_FILES = 500 * 10**6, 20_000
LIMITS = f"{byte_size(LARGEST)} in {MOST_FILES:,} files"
_WRITE_UP, _RESULTS, _IMAGES = "README.md", "results", "images"


class NamedResult(NamedTuple):
    """A result with its name and its summary, in a bundle or on a leaderboard."""

    name: str
    result: Result
    outcome: ResultSummary


@dataclass
class Bundle:
    root: Path
    metadata: Metadata
    write_up: str
    images: dict[str, Path]  # by their address in the write-up
    members: list[NamedResult]
    withheld: withhold.Withheld = dataclasses.field(default_factory=dict)  # known only as it is written


def slug(text: str, longest: int = 60) -> str:
    """Turn any text into a short name that every file system takes. It may be empty."""
    plain = unicodedata.normalize("NFKD", text).encode("ascii", "ignore").decode().lower()
    return re.sub(r"[^a-z0-9]+", "-", plain).strip("-")[:longest].strip("-")


def _gather(paths: Sequence[Path], metric: str | None, rule_set: str | None) -> tuple[list[NamedResult], list[str]]:
    """Return the results, and why others were left out. Each path must give at least one."""
    members: dict[tuple[bytes, ...], NamedResult] = {}
    notes = []
    for path in paths:
        found, faults = [], []
        for place in discover.places([path], metric):
            try:
                if place.is_archive:
                    raise InputError(f"{place.path} is an archive; unpack it, if it holds runs")
                if place.is_bundle:
                    raise InputError(f"{place.path} is a bundle already; give the runs that it was made from")
                for result in map(score_folder, discover.find(place.path, metric, rule_set, insist=False)):
                    found.append(NamedResult(f"{place.name}/{_inner(result)}".rstrip("/"), result, summary.of(result)))
            except InputError as error:
                faults.append(str(error))
        if not found:
            raise InputError(faults[0] if faults else f"{path} holds no run or launch; give the folder of one")
        for member in found:
            members.setdefault(tuple(run.fingerprint for run in member.result.runs), member)
        notes += faults
    return list(members.values()), notes


def _inner(result: Result) -> str:
    return "" if result.folder.label in (".", result.runs[0].name if result.runs else "") else result.folder.label


def template(paths: Sequence[Path], metric: str | None = None, rule_set: str | None = None) -> str:
    """Return a metadata file to fill in, with what the results under `paths` already say."""
    answers: dict[str, list[str]] = {"dataset": [], "metric": [], "hardware": []}
    for member in _gather(paths, metric, rule_set)[0]:
        answers["dataset"].append(f"{member.outcome.benchmark}, {member.outcome.data}")
        answers["metric"].append(member.outcome.metric)
        answers["hardware"].append(hardware_of(member.result) or "")
    joined = {name: "; ".join(dict.fromkeys(filter(None, values))) for name, values in answers.items()}
    return metadata.template({name: text for name, text in joined.items() if text})


def hardware_of(result: Result) -> str | None:
    """Name the accelerator, or else the processor, from the system description or the run's result."""
    system = result.folder.system or {}
    record = record_of(result.runs[0], result.folder.path)
    seen = record.section("hardware") if record else {}
    accelerated = str(system.get("accelerators_per_node", 0)).strip() != "0"
    described = system.get("accelerator_model_name" if accelerated else "host_processor_model_name")
    names = (described, seen.get("accelerator"), seen.get("processor"))
    return next((name.strip() for name in names if isinstance(name, str) and name.strip()), None)


def _check_fit(said: Metadata, members: Sequence[NamedResult], file: Path) -> None:
    if not members and said.kind != "class":
        raise InputError(f"{file}: kind is {said.kind}, which needs results; name their folders, or write kind: class")
    named = {" ".join(name.lower().split()) for name in [said.metric or "", *re.split("[;,]", said.metric or "")]}
    if any(named.isdisjoint({member.outcome.metric.lower(), member.outcome.quality_key}) for member in members):
        measured = "; ".join(dict.fromkeys(member.outcome.metric for member in members))
        raise InputError(f"{file}: metric is {said.metric!r}, which the runs did not measure; write metric: {measured}")


def _copy_run(run: Run, result: Result, log: Path, home: Path) -> None:
    """Copy the log and the small files of the run's folder. Its checkpoint and its data stay behind."""
    log.parent.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(run.path, log)
    if (record := record_of(run, result.folder.path)) is None:
        return
    home.mkdir(parents=True, exist_ok=True)
    own, copy = RunFolder(record.folder), RunFolder(home)
    for path in (own.config, own.result, own.metrics):
        if path.is_file():
            shutil.copyfile(path, home / path.name)
    if (recipe := lineage.recipe_of(run, record)) is not None:
        copy.generated_data.mkdir(exist_ok=True)
        versions.GENERATED.write(copy.generated_data / GENERATED_MARK, recipe)


def _copy_result(result: Result, target: Path) -> None:
    """Copy a result in the form of a run's or a launch's folder, so that every other command can read it."""
    folder = result.folder
    if folder.is_one_log:
        _copy_run(result.runs[0], result, target / RUN_LOG, target)
        return
    names = folders.submitted_names([run.name for run in result.runs])
    names |= {run.name: f"{PRUNED}/{run.path.name}" for run in result.pruned}
    for run in result.runs + result.pruned:
        if run.path.is_file():
            index = re.sub(r"^result_|\.txt$", "", Path(names[run.name]).name)
            _copy_run(run, result, target / names[run.name], target / "runs" / index)
    plan = {"benchmark": result.benchmark, "metric": folder.metric, "rules": folder.rule_set}
    versions.LAUNCH.write(target / LAUNCH_FILE, {**plan, "system": folder.system, "instances": []})
    if (folder.path / SCALING_FILE).is_file():
        shutil.copyfile(folder.path / SCALING_FILE, target / SCALING_FILE)
    if (folder.path / POWER).is_dir():
        source.copy_folder(folder.path / POWER, target / POWER)


def _scored(path: Path, rule_set: str) -> Result:
    if not path.is_dir():
        raise InputError(f"{path}: the folder is missing; restore it, or package the entry again")
    return score_folder(discover.find(path, rule_set=rule_set)[0])


def _write(root: Path, said: Metadata, text: str, images: Mapping[str, Path], members: Sequence[NamedResult]) -> None:
    root.mkdir()
    files.write_text(root / _WRITE_UP, text)
    pictures = {}
    for index, (address, path) in enumerate(images.items(), 1):
        pictures[address] = f"{_IMAGES}/{index}-{slug(path.stem)}{path.suffix.lower()}"
        (root / _IMAGES).mkdir(exist_ok=True)
        shutil.copyfile(path, root / pictures[address])
    listed = []
    for index, member in enumerate(members, 1):
        place = f"{_RESULTS}/{index}-{slug(member.name)}".rstrip("-")
        _copy_result(member.result, root / place)
        outcome = summary.of(_scored(root / place, member.outcome.rules))
        listed.append({"name": member.name, "folder": place, "outcome": dataclasses.asdict(outcome)})
    described = dataclasses.asdict(dataclasses.replace(said, write_up=_WRITE_UP))
    header = {"mlhpc": __version__, "division": "research"}
    versions.BUNDLE.write(root / BUNDLE_FILE, {**header, "metadata": described, "images": pictures, "results": listed})


def package(
    paths: Sequence[Path], metadata_file: Path, out: Path, *, metric: str | None = None, rule_set: str | None = None
) -> tuple[Bundle, list[str]]:
    """Write `out`/<first author and title>, or raise and write nothing. Also says which results were left out."""
    values = yaml_text.read_mapping(metadata_file)
    try:
        values = nested(values)
    except (InputError, RecursionError):
        raise InputError(f"{metadata_file}: a field is given twice, or an alias refers to itself") from None
    said = metadata.checked(values, bool(paths), metadata_file)
    try:
        file = write_up.locate(metadata_file.parent, os.path.expanduser(said.write_up))
        text = write_up.read(file)
        images = write_up.local_images(text, file.parent)
        write_up.check_size(text, images)
        for path in images.values():
            write_up.read_file(path, write_up.LARGEST_IMAGE)
    except InputError as error:
        raise InputError(f"{metadata_file}: write_up: {error}") from None
    members, notes = _gather(paths, metric, rule_set)
    _check_fit(said, members, metadata_file)

    parts = [slug(said.authors[0], 30), slug(said.title)]
    root = out / "-".join(filter(None, parts if all(parts) else [*parts, lineage.digest((said.authors, said.title))]))
    if os.path.lexists(root):
        raise InputError(f"{root} exists already, and is never overwritten; to revise it, remove that folder first")
    with packaging.aside(root) as draft:
        _write(draft, said, text, images, members)
        launches = Redactor.of_folders(*(member.result.folder.path for member in members))
        _check_files(draft)
        withheld = withhold.clean(draft, launches)
    return dataclasses.replace(read(root), withheld=withheld), notes


def _inside(root: Path, name: Any) -> Path:
    if not isinstance(name, str) or "\0" in name or not (root / name).resolve().is_relative_to(root.resolve()):
        raise InputError(f"{root / BUNDLE_FILE}: {name!r} is no place within the bundle; package the entry again")
    return root / name


def _check_files(root: Path) -> None:
    """Refuse a bundle that is too large, or has a link that leads out of it: the link's target would be published."""
    count = size = 0
    for parent, inner, names in os.walk(root):
        for path in (Path(parent, name) for name in inner + names):
            if path.is_symlink() and not (path.is_file() and path.resolve().is_relative_to(root.resolve())):
                raise InputError(f"{path}: this link leads out of the bundle, or to no file; put the file itself there")
            count, size = count + 1, size + path.stat().st_size
            if count > MOST_FILES or size > LARGEST:
                raise InputError(f"{root}: a bundle may hold {LIMITS}, and this one has more; leave some results out")


def _member(root: Path, listed: Any, seen: set[Path]) -> NamedResult:
    try:
        name, place, packaged = str(listed["name"]), listed["folder"], listed["outcome"]
        rule_set, base = str(packaged["rules"]), str(packaged["benchmark"])
    except (KeyError, TypeError):
        raise InputError(f"{root / BUNDLE_FILE}: a result is not described in full; package the entry again") from None
    if (folder := _inside(root, place)).resolve() in seen:
        raise InputError(f"{root / BUNDLE_FILE}: {place!r} is listed twice; package the entry again")
    seen.add(folder.resolve())
    result = _scored(folder, rule_set)
    return NamedResult(name, result, summary.of(result, base))


def read(root: Path) -> Bundle:
    """Open a bundle. The metadata is checked again, and the figures come from the logs."""
    _check_files(root)
    file = root / BUNDLE_FILE
    document = versions.BUNDLE.read(file)
    described, pictures, listed = (document.get(key) for key in ("metadata", "images", "results"))
    if not (isinstance(described, dict) and isinstance(pictures, dict) and isinstance(listed, list)):
        raise InputError(f"{file}: metadata, images or results is missing; package the entry again")
    said = metadata.checked(described, bool(listed), file)
    seen: set[Path] = set()
    members = [_member(root, entry, seen) for entry in listed]
    _check_fit(said, members, file)
    images = {address: _inside(root, name) for address, name in pictures.items()}
    text = write_up.read(_inside(root, said.write_up))
    write_up.check_size(text, images)
    return Bundle(root, said, text, images, members)
