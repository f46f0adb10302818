"""Checks of what was measured: the clocks, the computing and the network."""

import statistics

from mlhpc.diagnose.doctor.examination import good, weak_links
from mlhpc.diagnose.doctor.remarks import FAIL, LEAVE_OUT, OK, SKIP, WARN, Case, Remark, Remarks, few, span
from mlhpc.utils.text import byte_size

_SKEW_WARN, _SKEW_FAIL = 0.1, 1.0  # seconds


def skew(case: Case) -> float:
    offsets = [offset for offset, _ in case.found.clocks.values()]
    return max(offsets) - min(offsets) if offsets else 0.0


def clocks(case: Case) -> Remarks:
    clocks = case.found.clocks
    if len(clocks) < 2:
        yield Remark(SKIP, "one node")
        return
    detail = f"the clocks are within {1000 * skew(case):.3g} ms of each other"
    yield Remark(OK, f"{detail}, measured to {1000 * max(doubt for _, doubt in clocks.values()):.2g} ms")
    # Only what the round trips cannot explain counts. Of two nodes, the leader's is taken to be right.
    ordered = sorted(clocks.values())
    middle, slack = min(ordered[(len(ordered) - 1) // 2 : len(ordered) // 2 + 1], key=lambda clock: abs(clock[0]))
    for status, limit in ((FAIL, _SKEW_FAIL), (WARN, _SKEW_WARN)):
        off = {node: own - middle for node, (own, doubt) in clocks.items() if abs(own - middle) > limit + doubt + slack}
        if off:
            detail = f"the clock is off on {few(f'{node} by {seconds:+.3g} s' for node, seconds in off.items())}"
            remedy = "a throughput score compares the nodes' times; have the site mend chrony or NTP there"
            yield Remark(status, detail, remedy, list(off))
            return


def compute(case: Case) -> Remarks:
    found, results = case.found, good(case.found.compute)
    yield from case.errors(found.compute, "the test failed", LEAVE_OUT)
    if wrong := [rank for rank, result in results.items() if not result["correct"]]:
        remedy = f"its hardware or its maths library is faulty; {LEAVE_OUT}"
        yield Remark(FAIL, f"wrong results from {case.where(wrong)}", remedy, case.nodes(wrong))
    sure = [rank for rank, (_, certain) in found.slow.items() if certain]
    unsure = [rank for rank in found.slow if rank not in sure]
    for status, ranks, remedy in (
        (FAIL, sure, f"look there for stray processes, a low clock or overheating, or {LEAVE_OUT}"),
        (WARN, unsure, "other work may be the cause; try again on nodes of your own"),
    ):
        if ranks:
            pace = span((found.slow[rank][0] for rank in ranks), ".0%")
            detail = f"{case.where(sorted(ranks))} reached {pace} of the usual rate, at best, in every test"
            yield Remark(status, detail, remedy, case.nodes(ranks))
    if results:
        unit = "GPU" if any(devices["gpus"] for devices in case.devices.values()) else "thread"
        rates = span((result["flops"] / 1e9 for result in results.values()), ",.0f")
        yield Remark(OK, f"right results, at {rates} GFLOP/s a {unit}")


def all_reduce(case: Case) -> Remarks:
    links, whole = case.found.links, case.found.all_reduce
    weak = weak_links(links)
    if slow := [node for node in weak if "error" not in links[node]]:
        usual = statistics.median_high(link.get("bytes_per_second", 0) for link in links.values())
        rates = few(f"{node} reaches {byte_size(links[node]['bytes_per_second'])}/s" for node in slow)
        detail = f"with any partner {rates}, and other pairs of nodes {byte_size(usual)}/s"
        yield Remark(FAIL, detail, f"its cable, card or switch port is at fault; {LEAVE_OUT}", slow)
    remedy = "name the fabric's interface in NCCL_SOCKET_IFNAME or GLOO_SOCKET_IFNAME; NCCL_DEBUG=INFO tells more"
    if broken := [node for node in weak if "error" in links[node]]:
        detail = f"it fails on {few(broken)} with any partner: {links[broken[0]]['error']}"
        yield Remark(FAIL, detail, f"{remedy}; or {LEAVE_OUT}", broken)
    if "error" in whole:
        yield Remark(FAIL, f"it fails among {whole['ranks']} ranks: {whole['error']}", remedy)
    elif whole:
        rate, size = byte_size(whole["bytes_per_second"]), byte_size(whole["bytes"])
        yield Remark(OK, f"{whole['backend']} sums {size} over {whole['ranks']} ranks at {rate}/s")
    else:
        yield Remark(SKIP, "it needs two sound ranks or more")
