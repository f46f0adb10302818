"""The doctor's report: each check's verdict and remedy, and the nodes to leave out."""

from mlhpc.cluster.rank_env import Placement
from mlhpc.diagnose.doctor import measured_checks, setup_checks
from mlhpc.diagnose.doctor.examination import Findings, good
from mlhpc.diagnose.doctor.links import Message
from mlhpc.diagnose.doctor.panel import Panel
from mlhpc.diagnose.doctor.plan import Plan
from mlhpc.diagnose.doctor.remarks import FAIL, SKIP, STATUSES, Case, Remark
from mlhpc.formats import versions

_CHECKS = (
    setup_checks.ranks,
    setup_checks.versions,
    setup_checks.devices,
    setup_checks.binding,
    setup_checks.mpi,
    measured_checks.clocks,
    setup_checks.shared_folders,
    setup_checks.scratch_folders,
    measured_checks.compute,
    measured_checks.all_reduce,
)


def conclude(plan: Plan, place: Placement, panel: Panel, found: Findings) -> Message:
    case, checks, exclude = Case(plan, place, panel, found), [], set[str]()
    for check in _CHECKS:
        remarks = list(check(case)) or [Remark(SKIP, "no rank could be tested")]
        remarks.sort(key=lambda remark: -STATUSES.index(remark.status))
        shown = [remark for remark in remarks if remark.remedy] or remarks[:1]
        blamed = {node for remark in shown if remark.status == FAIL for node in remark.exclude}
        exclude |= blamed
        detail = "; ".join(dict.fromkeys(remark.detail for remark in shown))
        remedy = "; ".join(dict.fromkeys(remark.remedy for remark in shown)) or None
        verdict = {"name": check.__name__, "status": shown[0].status, "detail": detail, "remedy": remedy}
        checks.append({**verdict, "exclude": sorted(blamed)})
    rates = {rank: answer["flops"] for rank, answer in good(found.compute).items()}
    return {
        "format": versions.ANSWER.version,
        "ok": all(check["status"] != FAIL for check in checks),
        "exclude": sorted(exclude),
        "clock_skew_seconds": measured_checks.skew(case),
        "all_reduce_bytes_per_second": found.all_reduce.get("bytes_per_second"),
        "launcher": place.launcher,
        "ranks": panel.size,
        "checks": checks,
        "nodes": [
            {
                "name": node,
                "ranks": ranks,
                "flops": min((rates[rank] for rank in ranks if rank in rates), default=None),
                "link_bytes_per_second": found.links.get(node, {}).get("bytes_per_second"),
                "clock_offset_seconds": found.clocks[node][0] if node in found.clocks else None,
            }
            for node, ranks in panel.by_node(sorted(panel.nodes)).items()
        ],
    }
