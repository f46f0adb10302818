"""What `mlhpc bench` leaves behind, as tiles, charts and notices."""

from collections.abc import Iterator
from typing import Any

from mlhpc.core.config import overrides
from mlhpc.formats.versions import Document
from mlhpc.report import charts
from mlhpc.report.charts import Plot, Rows
from mlhpc.report.results.summary import Tile
from mlhpc.utils.text import byte_size, counted, duration, number, percent

_PARTS = {"Computing": "c0", "Waiting for data": "c4", "Waiting for other ranks": "c2"}


def tiles(size: Document, is_smallest: bool) -> list[Tile]:
    settings, hardware, published = size["settings"], size["hardware"], size["published_h100_samples_per_second"]
    device = f"{hardware['accelerator'] or hardware['processor']}, {settings['precision']}"
    beside = f"the best published per H100 is {number(published)}" if published else device
    spread = f"± {duration(size['step_seconds_spread'], 2)}, " if size["step_seconds_spread"] else ""
    where = f"{counted(size['ranks'], 'rank')} on {counted(size['nodes'], 'node')}"
    made = [
        Tile("Samples per second", number(size["samples_per_second"]), where),
        Tile("Per device", number(size["samples_per_second_per_device"]), beside),
        Tile("Step", duration(size["step_seconds"]), f"{spread}of {counted(size['steps'], 'step')}"),
    ]
    if not is_smallest:
        made.append(Tile("Scaling efficiency", percent(size["efficiency"]), "against the smallest size"))
    if size["projected_minutes"] is not None:
        made.append(Tile("Projected time to solution", duration(60 * size["projected_minutes"]), "at this rate"))
    if peak := size["peak_device_memory_bytes"] or size["peak_host_memory_bytes"]:
        made.append(
            Tile("Peak memory", byte_size(peak), "of a GPU" if size["peak_device_memory_bytes"] else "of a rank")
        )
    return made


def plots(document: Document) -> list[Plot]:
    """Draw the rate and the efficiency by size, where there are several sizes."""
    sizes = document["sizes"]
    if len(sizes) < 2:
        return []
    counts = [size["ranks"] for size in sizes]
    x, first = charts.logarithmic("Ranks", counts, counts), sizes[0]
    rates = [(size["ranks"], size["samples_per_second"]) for size in sizes]
    ideal = [(count, count * first["samples_per_second_per_device"]) for count in (counts[0], counts[-1])]
    before = [(size["ranks"], size["samples_per_second"]) for size in (document["baseline"] or {}).get("sizes", [])]
    shares = [(size["ranks"], 100 * size["efficiency"]) for size in sizes]
    rate = Plot(
        "Rate", x, charts.logarithmic("Samples per second, logarithmic", (y for _, y in rates + ideal + before))
    )
    share_axis = charts.linear("Per cent of ideal", [0, *(y for _, y in shares)], margin=0.08)
    efficiency = Plot("Scaling efficiency", x, share_axis)
    for plot, points, best in ((rate, rates, ideal), (efficiency, shares, [(counts[0], 100), (counts[-1], 100)])):
        plot.legend = {"Measured": "stroke c0", "Ideal": "stroke ideal"}
        plot.line("ideal", "ideal", best)
        plot.line("c0", "measured", points)
        for point in points:
            plot.dot("c0", f"{counted(point[0], 'rank')}: {number(point[1])}", *point)
    for point in before:
        rate.legend["Baseline"] = "dot c1"
        rate.dot("c1", f"the baseline on {counted(point[0], 'rank')}: {number(point[1])}", *point)
    return [rate, efficiency]


def time_shares(sizes: list[Document]) -> Rows:
    chart = Rows("Where the time went", charts.linear("Per cent of the time", (0, 100), margin=0), legend=dict(_PARTS))
    for size in sizes:
        waits = size["data_wait_share"], size["rank_wait_share"]
        row, now = chart.row(counted(size["ranks"], "rank")), 0.0
        for (name, kind), share in zip(_PARTS.items(), (1 - sum(waits), *waits), strict=True):
            row.bars.append(chart.bar(kind, f"{name}: {percent(share)}", now, now := now + 100 * share))
    return chart


def notices(document: Document) -> Iterator[tuple[str, str]]:
    """Yield the tone and the text of each verdict."""
    for size in document["sizes"]:
        for node in size["slow_nodes"]:
            slowness = f"{number(node['slowness'], 3)} times as long to compute as the rest"
            yield "bad", f"On {counted(size['ranks'], 'rank')}, the node {node['host']} takes {slowness}."
    for failure in document["failures"]:
        yield "bad", f"There are no figures on {counted(failure['ranks'], 'rank')}: {failure['reason']}"
    if baseline := document["baseline"]:
        if baseline["refused"]:
            yield "bad", f"There is no verdict: {baseline['refused']}"
        limit = f"the tolerance is {percent(baseline['tolerance'])}"
        for size in baseline["sizes"]:
            verdict = "slower than the baseline" if size["slower"] else "passed against the baseline"
            change = f"{size['change']:+.1%}; {limit} and the noise {percent(size['noise'])}"
            yield "bad" if size["slower"] else "good", f"On {counted(size['ranks'], 'rank')}: {verdict} ({change})."
    if tuned := document["tuned"]:
        yield "good", f"The fastest of the trials: {words(tuned['settings'])}."


def words(changes: dict[str, Any]) -> str:
    return " ".join(overrides.words(changes)) or "the given settings"


def size_rows(sizes: list[Document]) -> list[list[str]]:
    return [
        [
            *(number(size[key]) for key in ("ranks", "nodes", "global_batch_size", "samples_per_second")),
            percent(size["efficiency"]),
            duration(size["step_seconds"]),
            *(byte_size(size[f"peak_{place}_memory_bytes"]) for place in ("host", "device")),
            number(size["joules_per_sample"]),
            duration(size["projected_minutes"] and 60 * size["projected_minutes"]),
        ]
        for size in sizes
    ]
