"""What `mlhpc assess`, `mlhpc bench` and `mlhpc feed` leave behind, read for the page."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from mlhpc.core.config import overrides
from mlhpc.errors import InputError
from mlhpc.formats import bench_record, versions
from mlhpc.report import charts
from mlhpc.report.charts import Plot, Rows
from mlhpc.report.results import bench
from mlhpc.report.results.summary import Tile
from mlhpc.rules import title_of
from mlhpc.utils import text
from mlhpc.utils.text import counted, percent
from mlhpc.utils.values import number

_GRADES = {"green": ("good", "good"), "yellow": ("fair", "warn"), "red": ("poor", "bad")}
_SHARES = {
    "compute": ("Computing", "c0"),
    "io": ("I/O", "c4"),
    "imbalance": ("Imbalance", "c1"),
    "communication": ("Communication", "c2"),
}
_LIMITS = {
    "storage": "It cannot deliver enough for more.",
    "processor": "The cores were full, so the storage may give more.",
    "data": "The data has too few samples to try more.",
    "memory": "The memory holds no more loaders.",
    "search": "No more were tried.",
}


class Topic(NamedTuple):
    title: str
    score: float | None
    grade: tuple[str, str]  # word and tone
    summary: str


class Cause(NamedTuple):
    title: str
    is_fault: bool
    cost: float
    evidence: str
    remedy: str


@dataclass
class Study:
    file: Path
    benchmark: str
    label: str  # as a result's
    tiles: list[Tile]
    notes: list[str]


@dataclass
class AssessmentStudy(Study):
    topics: list[Topic]
    time: Rows
    scaling: dict[str, str]
    causes: list[Cause]
    kind = "assessment"


@dataclass
class FeedStudy(Study):
    verdict: str
    tone: str
    plots: list[Plot]
    trials: list[dict[str, Any]]
    kind = "storage feed"


@dataclass
class BenchStudy(Study):
    notices: list[tuple[str, str]]  # tone and text
    plots: list[Plot]
    time: Rows
    sizes: list[list[str]]
    changes: list[list[str]]  # since the baseline: what, before and now
    trials: list[tuple[str, float | None, bool, str]]  # settings, rate, whether it counts, and why
    kind = "bench"


def _figure(value: Any) -> float:
    if (known := number(value)) is None or abs(known) > 1e30:
        raise ValueError(value)
    return known


def _topic(topic: dict[str, Any]) -> Topic:
    score = None if topic["score"] is None else min(max(_figure(topic["score"]), 0), 1)
    return Topic(str(topic["title"]), score, _GRADES.get(topic["colour"], ("", "")), str(topic["summary"]))


def _assessment(file: Path, document: dict[str, Any]) -> AssessmentStudy:
    run = document["run"]
    time = Rows("Where the time went", charts.linear("Per cent of the time", (0, 100), margin=0))
    row, now = time.row("Training"), 0.0
    for key, value in document["time"].items():
        (name, kind), share = _SHARES.get(key, (key, "other")), _figure(value)
        row.bars.append(time.bar(kind, f"{name}: {percent(share)}", now, now := now + 100 * share))
        time.legend[f"{name} {percent(share)}"] = kind
    tiles = [
        Tile("Samples per second", text.number(run["samples_per_second"]), f"{run['processor']}, {run['precision']}"),
        Tile("Ranks", text.number(run["ranks"]), f"of {counted(run['threads'], 'thread')}"),
        Tile("Nodes", text.number(run["nodes"]), f"through {run['backend']}" if run["ranks"] != 1 else ""),
    ]
    generated = run["data"] is None or any("is generated" in note for note in document["notes"])
    return AssessmentStudy(
        file,
        title_of(str(document["benchmark"])),
        "generated data" if generated else "",
        tiles,
        [str(note) for note in document["notes"]],
        [_topic(topic) for topic in document["topics"].values()],
        time,
        {key.replace("_", " ").capitalize(): percent(value) for key, value in (document["scaling"] or {}).items()},
        [
            Cause(str(one["title"]), bool(one["fault"]), _figure(one["cost"]), str(one["evidence"]), str(one["remedy"]))
            for one in document["causes"]
        ],
    )


def _feed_plots(trials: Sequence[dict[str, Any]], required: float) -> list[Plot]:
    counts = [trial["accelerators"] for trial in trials]
    wide = min(counts) > 0 and max(counts) > 8 * min(counts)
    name = "Emulated accelerators"
    x = charts.logarithmic(name, counts) if wide else charts.linear(name, counts, whole=True)
    busy = [(trial["accelerators"], 100 * trial["utilisation"]) for trial in trials]
    rates = [(trial["accelerators"], trial["samples_per_second"]) for trial in trials]
    plots = [
        Plot("Utilisation", x, charts.linear("Per cent of the time computing", (0, 100))),
        Plot("Delivery", x, charts.linear("Samples per second", [0, *(y for _, y in rates)], margin=0.08)),
    ]
    plots[0].level(f"required {percent(required)}", 100 * required)
    for plot, points in zip(plots, (busy, rates), strict=True):
        plot.legend = {"Kept busy": "dot c0", "Starved": "dot failed"}
        plot.line("c0", plot.title, points)
        for trial, point in zip(trials, points, strict=True):
            title = f"{counted(point[0], 'accelerator')}: {text.number(point[1])}"
            plot.dot("c0" if trial["holds"] else "failed", title, *point)
    return plots


def _feed(file: Path, document: dict[str, Any]) -> FeedStudy:
    keys = ("accelerators", "utilisation", "samples_per_second", "bytes_per_second")
    trials = [{key: _figure(one[key]) for key in keys} | {"holds": bool(one["holds"])} for one in document["trials"]]
    trials.sort(key=lambda trial: trial["accelerators"])
    fed, required, data = _figure(document["accelerators"]), _figure(document["required_utilisation"]), document["data"]
    tried = counted(fed or trials[0]["accelerators"], "accelerator")
    if all(one["holds"] for one in trials):
        tried += " or more"
    verdict = f"The storage {'keeps' if fed else 'cannot keep'} {tried} at least {percent(required)} busy."
    step = f"{text.duration(document['step_seconds'])} a batch of {text.number(document['batch_size'])}"
    stored = f"from {text.byte_size(data['bytes'])}{', packed' if data['packed'] else ''}"
    nodes = counted(document["nodes"], "node")
    tiles = [
        Tile("Accelerators fed", text.number(fed), f"{str(document['accelerator'] or '').upper()}, {step}".strip(", ")),
        Tile("Utilisation", percent(document["utilisation"]), f"{percent(required)} required"),
        Tile("Samples per second", text.number(document["samples_per_second"]), f"on {nodes}"),
        Tile("Read rate", f"{text.byte_size(document['bytes_per_second'])}/s", stored),
    ]
    return FeedStudy(
        file,
        title_of(str(document["benchmark"])),
        "generated data" if data["generated"] else "",
        tiles,
        [f"{note[:1].upper()}{note[1:].removesuffix('.')}." for note in document["warnings"]],
        f"{verdict} {_LIMITS.get(document['limited_by'], '')}",
        "good" if fed else "bad",
        _feed_plots(trials, required),
        trials,
    )


def _bench(file: Path, document: dict[str, Any]) -> BenchStudy:
    sizes, changes = document["sizes"], (document["baseline"] or {}).get("changes", [])
    title = "No projection" if sizes[-1]["projected_minutes"] is None else "The projection rests on"
    return BenchStudy(
        file,
        title_of(document["benchmark"]),
        "" if document["work"]["generated"] is None else "generated data",
        bench.tiles(sizes[-1], is_smallest=len(sizes) == 1),
        [*map(str, document["notes"]), f"{title}: {sizes[-1]['projected_from']}."],
        list(bench.notices(document)),
        bench.plots(document),
        bench.time_shares(sizes),
        bench.size_rows(sizes),
        [[overrides.shown(change[key]) for key in ("key", "before", "now")] for change in changes],
        [
            (bench.words(one["settings"]), number(one["samples_per_second"]), bool(one["accepted"]), str(one["reason"]))
            for one in document["trials"]
        ],
    )


# By the file's name: what reads it, and what makes a study of that.
READERS = {
    "assessment.json": (versions.ASSESSMENT.read, _assessment),
    bench_record.BENCH_FILE: (bench_record.read, _bench),
    "feed.json": (versions.FEED.read, _feed),
}


def read(file: Path) -> Study:
    read_document, reader = READERS[file.name]
    document = read_document(file)
    try:
        return reader(file, document)
    except (LookupError, ArithmeticError, TypeError, ValueError, AttributeError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else "a value is not of its kind"
        raise InputError(f"{file} is damaged: {cause}; restore it, or measure again") from None
