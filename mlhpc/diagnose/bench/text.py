"""A bench.json as text for a terminal."""

import shlex
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from mlhpc.core.config import overrides
from mlhpc.formats.bench_record import BENCH_FILE
from mlhpc.formats.versions import Document
from mlhpc.utils.text import byte_size, counted, duration, number, percent, printable, table

_MOST_NAMED = 8


def _step(size: Document) -> str:
    spread = size["step_seconds_spread"]
    return duration(size["step_seconds"]) + (f" +- {duration(spread, 2)}" if spread else "")


def _figure(key: str, form: Callable[[Any], str] = number) -> Callable[[Document], str | None]:
    return lambda size: None if size[key] is None else form(size[key])


# A column that no size has a value for is left out.
_COLUMNS = {
    "ranks": _figure("ranks"),
    "nodes": _figure("nodes"),
    "batch": _figure("global_batch_size"),
    "samples/s": _figure("samples_per_second"),
    "per device": _figure("samples_per_second_per_device"),
    "published H100": _figure("published_h100_samples_per_second"),
    "efficiency": _figure("efficiency", percent),
    "steps": _figure("steps"),
    "step": _step,
    "epoch": _figure("epoch_seconds", duration),
    "data wait": _figure("data_wait_share", percent),
    "rank wait": _figure("rank_wait_share", percent),
    "host memory": _figure("peak_host_memory_bytes", byte_size),
    "GPU memory": _figure("peak_device_memory_bytes", byte_size),
    "J/sample": _figure("joules_per_sample"),
    "projected": _figure("projected_minutes", lambda minutes: duration(60 * minutes)),
}


def _sizes_table(sizes: list[Document]) -> list[str]:
    columns = {title: list(map(cell, sizes)) for title, cell in _COLUMNS.items()}
    columns = {title: cells for title, cells in columns.items() if any(cells)}
    return table(list(columns), zip(*columns.values(), strict=True)).splitlines()


def _findings(document: Document) -> Iterator[str]:
    for size in document["sizes"]:
        for node in size["slow_nodes"][:_MOST_NAMED]:
            yield (
                f"Slow node on {counted(size['ranks'], 'rank')}: {node['host']} (rank {node['rank']}) takes "
                f"{node['slowness']:.2f} times as long to compute as the rest."
            )
        if len(size["slow_nodes"]) > _MOST_NAMED:
            yield f"... and {len(size['slow_nodes']) - _MOST_NAMED} more; --json lists them."
    for failure in document["failures"]:
        yield f"No figures on {counted(failure['ranks'], 'rank')}: {failure['reason']}"
    by_grounds: dict[str, list[str]] = {}
    for size in document["sizes"]:
        title = "No projection" if size["projected_minutes"] is None else "Projected time to solution"
        by_grounds.setdefault(f"{title}{{}}: {size['projected_from']}.", []).append(str(size["ranks"]))
    for text, ranks in by_grounds.items():
        yield text.format("" if len(by_grounds) == 1 else f" with {', '.join(ranks)} rank(s)")
    yield from document["notes"]


def _shown(value: Any) -> str:
    if isinstance(value, list) and len(value) > _MOST_NAMED:
        return f"{overrides.shown(value[:_MOST_NAMED])} and {len(value) - _MOST_NAMED} more"
    return "unset" if value is None else overrides.shown(value)


def _comparison(baseline: Document, sizes: list[Document]) -> Iterator[str]:
    tolerance = baseline["tolerance"]
    yield f"Against {baseline['file']}, with a tolerance of {percent(tolerance)}:"
    for size in baseline["sizes"]:
        verdict = "SLOWER" if size["slower"] else "passed"
        if not size["slower"] and -size["change"] > tolerance:
            verdict = "passed, but only within the noise; raise bench.steps"
        yield (
            f"  {counted(size['ranks'], 'rank')}: {size['change']:+.1%} from {number(size['samples_per_second'])} "
            f"samples/s, with a noise of {percent(size['noise'])}: {verdict}"
        )
    compared = {size["ranks"] for size in baseline["sizes"]}
    for size in sizes:
        if size["ranks"] not in compared:
            yield f"  {counted(size['ranks'], 'rank')}: no verdict, since the baseline lacks this size"
    yield "What has changed:" if baseline["changes"] else "No version, driver, setting or node has changed."
    for change in baseline["changes"]:
        is_everywhere = len(change["ranks"]) == len(baseline["sizes"])
        where = "" if is_everywhere else f" (with {', '.join(map(str, change['ranks']))} rank(s))"
        yield f"  {change['key']}: {_shown(change['before'])} -> {_shown(change['now'])}{where}"


def changes_text(changes: Document) -> str:
    return " ".join(overrides.words(changes)) or "the given settings"


def _tuning(trials: list[Document], tuned: Document) -> Iterator[str]:
    rows = (
        [changes_text(trial["settings"]), _figure("samples_per_second")(trial), "yes" if trial["accepted"] else "no"]
        for trial in trials
    )
    with_reasons = ([*row, trial["reason"]] for row, trial in zip(rows, trials, strict=True))
    yield from table(["trial", "samples/s", "counts", "reason"], with_reasons).splitlines()
    if tuned["untried"]:
        yield f"There was no time left for: {'; '.join(map(changes_text, tuned['untried']))}"
    gain = f", {tuned['speed_up']:.2f} times as fast as the given settings" if tuned["speed_up"] else ""
    yield f"The fastest: {changes_text(tuned['settings'])}{gain if tuned['settings'] else ''}."
    yield f"Give `--config {shlex.quote(tuned['file'])}` to train, launch or bench."


def as_text(document: Document) -> str:
    first = document["sizes"][0]
    settings, hardware = first["settings"], first["hardware"]
    device = hardware["accelerator"] or f"{hardware['processor']}, {counted(settings['threads'], 'thread')} a rank"
    lines = [f"{document['benchmark']}, preset {settings['preset']}, in {settings['precision']} on {device}", ""]
    lines += [*_sizes_table(document["sizes"]), "", *_findings(document)]
    if document["tuned"]:
        lines += ["", *_tuning(document["trials"], document["tuned"])]
    if document["baseline"] and not document["baseline"]["refused"]:
        lines += ["", *_comparison(document["baseline"], document["sizes"])]
    return "\n".join(map(printable, [*lines, "", f"Written to {Path(document['out'], BENCH_FILE)}"]))
