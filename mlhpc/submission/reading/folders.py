"""A result's folder, and what its surroundings say of it: the metric, the rule set and the system."""

import fnmatch
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mlhpc.errors import InputError
from mlhpc.formats import versions
from mlhpc.formats.redaction import Redactor
from mlhpc.formats.run_folder import LAUNCH_FILE
from mlhpc.rules import LATEST_RULES, RULE_SETS
from mlhpc.submission.findings import Finding, warning
from mlhpc.submission.system import units
from mlhpc.utils import files
from mlhpc.utils.values import count

LOG_PATTERN = "result_*.txt"
RUN_LOG = "mllog.txt"
PRUNED = "pruned_results"
FAILED = "failed_runs"
POWER = "power"
PACKAGE_FILE = "mlhpc_package.json"
SCALING_FILE = "scaling.json"
PLACES = {"tts": "strong", "throughput": "weak"}  # metric: its folder in a submission
SINGLE = "run"  # the metric of one log by itself
_NOTES = re.compile(r"(?i)readme.*|.*\.(md|json)|.*_checker\.log")  # MLCommons' tools drop the last where they run
_METRICS = {place: metric for metric, place in PLACES.items()}


@dataclass
class Folder:
    """The logs of one result."""

    path: Path
    label: str  # relative to the path that the user gave
    metric: str | None
    rule_set: str
    logs: list[str]  # relative to `path`
    pruned: list[str] = field(default_factory=list)
    system: dict[str, Any] | None = None
    system_file: Path | None = None
    organisation: Path | None = None  # the root of the submission tree that holds it
    instances: list[dict[str, Any]] = field(default_factory=list)  # of a launch, with no credential in their reasons
    faults: list[Finding] = field(default_factory=list)

    @property
    def is_one_log(self) -> bool:
        return self.metric == SINGLE

    @property
    def location(self) -> Path:
        return _location(self.path)

    def spelt(self, path: Path) -> Path:
        """Make an absolute path relative if the user gave a relative one."""
        return path if self.path.is_absolute() else Path(os.path.relpath(path))


def submitted_names(logs: Sequence[str]) -> dict[str, str]:
    """Map each log to its name in a submission. All are numbered anew if any lies in a run's folder."""
    if all("/" not in name and fnmatch.fnmatchcase(name, LOG_PATTERN) for name in logs):
        return {name: name for name in logs}
    return {name: f"result_{index}.txt" for index, name in enumerate(logs)}


def rule_set_named(text: str, source: str = "") -> str:
    """Accept 2, 2.0 and v2.0 for 2.0.0."""
    name = ".".join([*text.strip().lower().removeprefix("v").split("."), "0", "0"][:3])
    if name not in RULE_SETS or text.count(".") > 2:
        raise InputError(f"{source}unknown rule set {text!r}; give --rules with one of {', '.join(RULE_SETS)}")
    return name


def in_order(names: Iterable[str]) -> list[str]:
    """Sort names as people count, with result_2 before result_10."""
    return sorted(names, key=lambda name: (re.sub(r"[0-9]+", lambda digits: digits[0].zfill(20), name), name))


def listing(path: Path) -> list[str]:
    try:
        return in_order(name for name in os.listdir(path) if not name.startswith("."))
    except OSError as error:
        raise InputError(f"{path}: cannot list the folder: {error.strerror}; fix its permissions") from None


def _pruned_logs(path: Path) -> list[str]:
    """List the pruned logs. Every file in their folder counts as one, except notes."""
    if not (path / PRUNED).is_dir():
        return []
    names = [name for name in listing(path / PRUNED) if not _NOTES.fullmatch(name)]
    return [f"{PRUNED}/{name}" for name in names if not (path / PRUNED / name).is_dir()]


def _location(path: Path) -> Path:
    """Return the folder's absolute path, following links only if it is not already in strong/ or weak/."""
    named = Path(os.path.abspath(path))
    return named if named.parent.name in _METRICS else path.resolve()


def metric_of(path: Path) -> str | None:
    """Return the metric of a folder that lies in strong/ or weak/."""
    return _METRICS.get(_location(path).parent.name)


def organisation_of(path: Path) -> Path | None:
    """Return the root above results/<system>/<strong or weak>/<benchmark>."""
    parents = _location(path).parents
    return parents[3] if len(parents) > 3 and parents[0].name in _METRICS and parents[2].name == "results" else None


def _implied_rule_set(location: Path, launch_file: Path | None) -> str:
    organisation = organisation_of(location)
    package_file = organisation and organisation / PACKAGE_FILE
    for file, stored_format in ((launch_file, versions.LAUNCH), (package_file, versions.PACKAGE)):
        if file and file.is_file() and (stated := stored_format.read(file).get("rules")) is not None:
            return rule_set_named(str(stated), f"{file}: ")
    inner = organisation or location  # a system's name may end in its framework's version
    for folder in (inner, *inner.parents):
        if named := re.search(r"hpc_results_v(\d+\.\d+)|_v([123]\.0)(\.0)?$", folder.name):
            return rule_set_named(named[1] or named[2], f"{folder}: ")
    return LATEST_RULES


def _attach_system(folder: Folder, location: Path, launch: dict[str, Any]) -> None:
    folder.organisation = organisation_of(location)
    if folder.organisation:
        folder.system_file = folder.spelt(folder.organisation / "systems" / f"{location.parents[1].name}.json")
        try:
            folder.system = files.read_json(folder.system_file, "fix the file")
        except InputError as error:
            cause = str(error).removeprefix(f"{folder.system_file}: ")
            folder.faults.append(warning("system-invalid", f"the sizes are unknown: {cause}", folder.system_file))
    elif isinstance(launch.get("system"), dict):
        folder.system, folder.system_file = launch["system"], folder.path / LAUNCH_FILE
    if folder.system is not None and folder.system_file and units(folder.system) is None:
        message = "the sizes are unknown: number_of_nodes or accelerators_per_node is not a count"
        folder.faults.append(warning("system-invalid", message, folder.system_file))


def _instances(path: Path, launch: dict[str, Any]) -> list[dict[str, Any]]:
    listed = launch.get("instances")
    instances = [one for one in listed if isinstance(one, dict)] if isinstance(listed, list) else []
    if failed := [one for one in instances if one.get("reason") and one.get("status") != "success"]:
        redactor = Redactor.of_folders(path)
        for instance in failed:
            instance["reason"] = redactor.message(str(instance["reason"]))
    return instances


def _overlooked(folder: Folder) -> Iterator[Finding]:
    """Warn about runs that the score would otherwise ignore silently."""
    names = listing(folder.path)
    for name in names:
        if re.fullmatch(r"(?i)results?[-_ ]?[0-9]+(\.(txt|log|out)(\.gz|\.txt)?)?", name) and name not in folder.logs:
            yield warning("log-misnamed", "this is not named result_<i>.txt, so it is not scored", folder.path / name)
    names += [*folder.pruned, *(listing(folder.path / FAILED) if (folder.path / FAILED).is_dir() else [])]
    logged = {int(named[1]) for name in names if (named := re.search(r"result_([0-9]+)\.txt$", name))}
    for instance in folder.instances:
        index = count(instance.get("index"))
        if index is not None and index not in logged:
            outcome = ": ".join(str(instance[key]) for key in ("status", "reason") if instance.get(key))
            message = f"instance {index} ({outcome or 'no outcome'}) has no result_{index}.txt"
            yield warning("log-absent", message, folder.path / LAUNCH_FILE)


def of_logs(path: Path, label: str, logs: list[str], metric: str | None, rule_set: str | None) -> Folder:
    location = _location(path)
    launch = versions.LAUNCH.read(path / LAUNCH_FILE) if (path / LAUNCH_FILE).exists() else {}
    stated = metric_of(path) or next((m for m in PLACES if m == launch.get("metric")), None)
    rule_set = rule_set or _implied_rule_set(location, path / LAUNCH_FILE)
    folder = Folder(path, label, stated or metric, rule_set, logs, _pruned_logs(path))
    _attach_system(folder, location, launch)
    folder.instances = _instances(path, launch)
    folder.faults += _overlooked(folder)
    return folder


def of_log(log: Path, label: str, rule_set: str | None) -> Folder:
    home = _location(log.parent)
    # A launch's log lies in its folder, in pruned_results/ or in runs/<i>/.
    launches = [folder / LAUNCH_FILE for folder in (home, *home.parents)[:3] if (folder / LAUNCH_FILE).is_file()]
    rule_set = rule_set or _implied_rule_set(home, launches[0] if launches else None)
    return Folder(log.parent, label, SINGLE, rule_set, [log.name])
