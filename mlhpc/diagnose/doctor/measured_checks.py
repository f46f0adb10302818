"""Checks of what was measured: the clocks, the computing and the network."""

import statistics

from mlhpc.diagnose.doctor.check_results import (
    FAIL,
    LEAVE_OUT,
    OK,
    SKIP,
    WARN,
    CheckResult,
    CheckResults,
    Evidence,
    few,
    span,
)
from mlhpc.diagnose.doctor.examination import good, weak_links
from mlhpc.utils.text import byte_size

_SKEW_WARN, _SKEW_FAIL = 0.1, 1.0  # seconds


def skew(evidence: Evidence) -> float:
    offsets = [offset for offset, _ in evidence.found.clocks.values()]
    return max(offsets) - min(offsets) if offsets else 0.0


def clocks(evidence: Evidence) -> CheckResults:
    clocks = evidence.found.clocks
    if len(clocks) < 2:
        yield CheckResult(SKIP, "one node")
        return
    detail = f"the clocks are within {1000 * skew(evidence):.3g} ms of each other"
    yield CheckResult(OK, f"{detail}, measured to {1000 * max(doubt for _, doubt in clocks.values()):.2g} ms")
    # Only what the round trips cannot explain counts. Of two nodes, the leader's is taken to be right.
    ordered = sorted(clocks.values())
    middle, slack = min(ordered[(len(ordered) - 1) // 2 : len(ordered) // 2 + 1], key=lambda clock: abs(clock[0]))
    for status, limit in ((FAIL, _SKEW_FAIL), (WARN, _SKEW_WARN)):
        off = {node: own - middle for node, (own, doubt) in clocks.items() if abs(own - middle) > limit + doubt + slack}
        if off:
            detail = f"the clock is off on {few(f'{node} by {seconds:+.3g} s' for node, seconds in off.items())}"
            remedy = "a throughput score compares the nodes' times; have the site fix chrony or NTP there"
            yield CheckResult(status, detail, remedy, list(off))
            return


def compute(evidence: Evidence) -> CheckResults:
    found, results = evidence.found, good(evidence.found.compute)
    yield from evidence.errors(found.compute, "the test failed", LEAVE_OUT)
    if wrong := [rank for rank, result in results.items() if not result["correct"]]:
        remedy = f"its hardware or its maths library is faulty; {LEAVE_OUT}"
        yield CheckResult(FAIL, f"wrong results from {evidence.where(wrong)}", remedy, evidence.nodes(wrong))
    sure = [rank for rank, (_, certain) in found.slow.items() if certain]
    unsure = [rank for rank in found.slow if rank not in sure]
    for status, ranks, remedy in (
        (FAIL, sure, f"look there for stray processes, a low clock or overheating, or {LEAVE_OUT}"),
        (WARN, unsure, "other work may be the cause; try again on nodes of your own"),
    ):
        if ranks:
            pace = span((found.slow[rank][0] for rank in ranks), ".0%")
            detail = f"{evidence.where(sorted(ranks))} reached {pace} of the usual rate, at best, in every test"
            yield CheckResult(status, detail, remedy, evidence.nodes(ranks))
    if results:
        unit = "GPU" if any(devices["gpus"] for devices in evidence.devices.values()) else "thread"
        rates = span((result["flops"] / 1e9 for result in results.values()), ",.0f")
        yield CheckResult(OK, f"right results, at {rates} GFLOP/s a {unit}")


def all_reduce(evidence: Evidence) -> CheckResults:
    links, whole = evidence.found.links, evidence.found.all_reduce
    weak = weak_links(links)
    if slow := [node for node in weak if "error" not in links[node]]:
        usual = statistics.median_high(link.get("bytes_per_second", 0) for link in links.values())
        rates = few(f"{node} reaches {byte_size(links[node]['bytes_per_second'])}/s" for node in slow)
        detail = f"with any partner {rates}, and other pairs of nodes {byte_size(usual)}/s"
        yield CheckResult(FAIL, detail, f"its cable, card or switch port is at fault; {LEAVE_OUT}", slow)
    remedy = "name the fabric's interface in NCCL_SOCKET_IFNAME or GLOO_SOCKET_IFNAME; NCCL_DEBUG=INFO tells more"
    if broken := [node for node in weak if "error" in links[node]]:
        detail = f"it fails on {few(broken)} with any partner: {links[broken[0]]['error']}"
        yield CheckResult(FAIL, detail, f"{remedy}; or {LEAVE_OUT}", broken)
    if "error" in whole:
        yield CheckResult(FAIL, f"it fails among {whole['ranks']} ranks: {whole['error']}", remedy)
    elif whole:
        rate, size = byte_size(whole["bytes_per_second"]), byte_size(whole["bytes"])
        yield CheckResult(OK, f"{whole['backend']} sums {size} over {whole['ranks']} ranks at {rate}/s")
    else:
        yield CheckResult(SKIP, "it needs two healthy ranks or more")
