"""A result's energy to solution, by the runs' own estimates and by MLPerf Power logs, and its peak memory."""

import dataclasses
import math
from collections import Counter
from collections.abc import Sequence

from mlhpc.formats.mllog import USAGE_RECORD
from mlhpc.formats.usage import Usage
from mlhpc.submission.findings import warning
from mlhpc.submission.reading import folders, power
from mlhpc.submission.reading.run import Run, one_for_all
from mlhpc.submission.scoring import arithmetic
from mlhpc.submission.scoring.result import Result, Throughput
from mlhpc.utils.values import count


def _basis(result: Result) -> tuple[list[Run], float]:
    """Return the runs whose energies are summed, and the weight of that sum."""
    if not result.has_score:
        return [], 1.0
    if result.folder.is_one_log or isinstance(result.figures, Throughput):
        return result.counted, 1.0
    kept = arithmetic.without_extremes(sorted(result.counted, key=lambda run: run.minutes or math.inf))
    return kept, (result.figures.scaling_json or 1.0) / len(kept)


def _read_power_logs(result: Result) -> None:
    home = result.folder.path / folders.POWER
    names = folders.submitted_names([run.name for run in result.runs])
    measured: list[tuple[Run, power.Measured]] = []
    for run in result.counted:
        name = (run.name if result.folder.is_one_log else names[run.name]).partition(".")[0]
        if run.valid and (not result.folder.is_one_log or (home / name).is_dir()):
            try:
                measured.append((run, power.measure(home / name, run.span)))
            except power.Unusable as error:
                result.findings.append(error.finding)
    # Of counts that are equally common, the larger: files get lost more often than added.
    counts = Counter(own.files for _, own in measured)
    usual = max(counts, key=lambda files: (counts[files], files), default=(0, 0))
    for run, own in measured:
        if own.files == usual:
            run.mlperf_power_joules = own.joules
        else:
            message = "the power logs of nodes and switches number {} and {} here, and {} and {} in other runs"
            result.findings.append(warning("power-invalid", message.format(*own.files, *usual), run.path))
    if doubts := [doubt for _, own in measured for doubt in own.doubts]:
        others = f" (and {len(doubts) - 1} more fall short)" if len(doubts) > 1 else ""
        result.findings.append(dataclasses.replace(doubts[0], message=doubts[0].message + others))


def _shares_nodes(result: Result) -> bool:
    per_node = count((result.folder.system or {}).get("accelerators_per_node")) or 1
    return isinstance(result.figures, Throughput) and (result.figures.S or per_node) < per_node


def _power_score(result: Result, basis: Sequence[Run], weight: float) -> float | None:
    if _shares_nodes(result):
        message = "instances share nodes, so the sum of their power logs would count a node more than once"
        result.findings.append(warning("power-invalid", message, result.folder.path / folders.POWER))
    elif basis and all(run.mlperf_power_joules for run in basis):
        return weight * math.fsum(run.mlperf_power_joules or 0 for run in basis)
    return None


def account(result: Result) -> None:
    """Add the energy and memory to a result whose time has been scored."""
    basis, weight = _basis(result)
    estimate = Usage.of_all([run.usage for run in basis], weight)
    result.usage = dataclasses.replace(
        Usage.of_all([run.usage for run in result.counted]),
        energy_joules=estimate.energy_joules,
        energy_sources=estimate.energy_sources,
    )
    if estimate.energy_joules is None and any(run.usage.energy_joules for run in basis):
        fullest = max((run.usage.energy_sources for run in basis), key=len)
        odd = [run for run in basis if not run.usage.energy_joules or run.usage.energy_sources != fullest]
        message = f"there is no energy to solution: other runs have {' + '.join(fullest)}, but this one does not"
        result.findings += one_for_all("energy-partial", odd, USAGE_RECORD, message)
    if (result.folder.path / folders.POWER).is_dir():
        _read_power_logs(result)
        result.mlperf_power_joules = _power_score(result, basis, weight)
