"""The doctor's report: each check's verdict and remedy, and the nodes to leave out."""

from mlhpc.cluster.rank_env import Placement
from mlhpc.diagnose.doctor import measured_checks, setup_checks
from mlhpc.diagnose.doctor.check_results import FAIL, SKIP, STATUSES, CheckResult, Evidence
from mlhpc.diagnose.doctor.examination import ProbeAnswers, good
from mlhpc.diagnose.doctor.links import Message, RankLinks
from mlhpc.diagnose.doctor.options import DoctorOptions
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


def conclude(options: DoctorOptions, place: Placement, peers: RankLinks, found: ProbeAnswers) -> Message:
    evidence, checks, exclude = Evidence(options, place, peers, found), [], set[str]()
    for check in _CHECKS:
        results = list(check(evidence)) or [CheckResult(SKIP, "no rank could be tested")]
        results.sort(key=lambda result: -STATUSES.index(result.status))
        shown = [result for result in results if result.remedy] or results[:1]
        blamed = {node for result in shown if result.status == FAIL for node in result.exclude}
        exclude |= blamed
        detail = "; ".join(dict.fromkeys(result.detail for result in shown))
        remedy = "; ".join(dict.fromkeys(result.remedy for result in shown)) or None
        verdict = {"name": check.__name__, "status": shown[0].status, "detail": detail, "remedy": remedy}
        checks.append({**verdict, "exclude": sorted(blamed)})
    rates = {rank: answer["flops"] for rank, answer in good(found.compute).items()}
    return {
        "format": versions.ANSWER.version,
        "ok": all(check["status"] != FAIL for check in checks),
        "exclude": sorted(exclude),
        "clock_skew_seconds": measured_checks.skew(evidence),
        "all_reduce_bytes_per_second": found.all_reduce.get("bytes_per_second"),
        "launcher": place.launcher,
        "ranks": peers.size,
        "checks": checks,
        "nodes": [
            {
                "name": node,
                "ranks": ranks,
                "flops": min((rates[rank] for rank in ranks if rank in rates), default=None),
                "link_bytes_per_second": found.links.get(node, {}).get("bytes_per_second"),
                "clock_offset_seconds": found.clocks[node][0] if node in found.clocks else None,
            }
            for node, ranks in peers.by_node(sorted(peers.nodes)).items()
        ],
    }
