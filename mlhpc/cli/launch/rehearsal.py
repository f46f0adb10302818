"""The findings of a rehearsal and of a health check, as text."""

from typing import Any

from mlhpc.core.config import overrides
from mlhpc.launch.modes import estimate
from mlhpc.utils.text import byte_size, counted, duration, printable, table

_SHOWN = 10


def health_check_lines(doctor: dict[str, Any]) -> list[str]:
    skew, excluded = doctor["clock_skew_seconds"], doctor["excluded"]
    clocks = "the clock skew is unknown" if skew is None else f"their clocks agree to {skew:.2g} s"
    lines = [f"the health check passed {counted(len(doctor['good']), 'node')} and left out {len(excluded)}; {clocks}"]
    return lines + [f"  {host}: {why}" for host, why in list(excluded.items())[:_SHOWN]]


def _size(count: int | None) -> str:
    return "not measured" if count is None else byte_size(count)


def _cells(part: dict[str, Any]) -> list[Any]:
    name = " ".join([counted(part["ranks"], "rank"), *overrides.words(part["settings"])])
    if not part["rehearsed"]:
        return [name, *[None] * 6]
    times = (duration(part[key]) for key in ("start_up_seconds", "epoch_seconds", "run_seconds"))
    return [name, f"{part['device']} {part['precision']}", f"{part['samples_per_second']:.4g}", *times, part["runs"]]


def as_text(state: dict[str, Any]) -> str:
    lines = [f"{state['benchmark']} rehearsal in {state['out']}: {state['state']}; nothing in it can be scored"]
    if "reason" in state:
        lines.append(f"it could not be made: {state['reason']}")
    if not state["parts"]:
        return "\n".join(map(printable, lines))
    header = ["runs with", "on", "samples/s", "start-up", "an epoch", "a run", "runs"]
    lines += table(header, map(_cells, state["parts"])).splitlines()
    lines += health_check_lines(state["doctor"]) if state["doctor"] else []
    failures = [failure for part in state["parts"] for failure in part["failures"]]
    lines += [f"run {run['index']} failed on {','.join(run['hosts'])}: {run['reason']}" for run in failures[:_SHOWN]]
    if len(failures) > _SHOWN:
        lines.append(f"... and {len(failures) - _SHOWN} more; --json lists them")
    slow = [node for part in state["parts"] for node in part.get("slow_nodes", [])]
    lines += [
        f"{node['host']} takes {node['slowness']:.2f} times as long to compute as its run's other nodes"
        for node in slow[:_SHOWN]
    ]
    if state["transport"]:
        host, device = (state[f"peak_{place}_memory_bytes"] for place in ("host", "device"))
        lines.append(
            f"peak memory of a rank: host {_size(host)}" + ("" if device is None else f", device {_size(device)}")
        )
        lines.append(f"transport: {state['transport']}")
    if (expected := state["projected_seconds"]) is not None:
        most = (
            f", and {duration(state['most_seconds'])} if no run converges" if state["most_seconds"] > expected else ""
        )
        margin = f"site.time={state['time_limit']} leaves {estimate.MARGIN - 1:.0%} or more to spare"
        lines.append(f"projected wall time: {duration(expected)}{most}; {margin}. This assumes:")
        lines += [f"  - {text}" for text in state["assumptions"]]
    return "\n".join(map(printable, lines))
