"""From every rank's timed updates to the run's rate, its noise, its waits and its slow nodes."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from mlhpc.formats.timing import Timing, Updates

SLOW_NODE = 1.25  # times the other nodes' computing time, from which a node is named
_STRETCHES = 8  # of the updates. Sums over them show a node that stalls often, but only in some of its updates
_STEADILY = 1.1  # it must also be this slow in three stretches of four, so that a passing delay names nobody


def as_table(updates: Updates) -> np.ndarray:
    """Return a row for each of the fields, and a column for each update."""
    return np.array(dataclasses.astuple(updates), np.float32)


def noise_of(step_seconds: np.ndarray, period: int = 1) -> float | None:
    """Return half the 95% confidence interval of the mean, as a share of the mean. Whole periods count as one."""
    from scipy.special import stdtrit  # slow to import, and an ordinary run does without

    if (periods := len(step_seconds) // period) > 1:
        step_seconds = step_seconds[: periods * period].reshape(periods, period).mean(axis=1)
    if (count := len(step_seconds)) < 2:
        return None
    return float(stdtrit(count - 1, 0.975) * step_seconds.std(ddof=1) / math.sqrt(count) / step_seconds.mean())


def _against_the_rest(by_node: np.ndarray) -> np.ndarray:
    """Divide each node's time in each stretch by the median of the other nodes' times."""
    ordered, others = np.sort(by_node, axis=0), len(by_node) - 1
    place = by_node.argsort(axis=0).argsort(axis=0)
    # Without the node itself, each time above its own moves down by one place.
    low, high = (np.where(place <= k, ordered[k + 1], ordered[k]) for k in ((others - 1) // 2, others // 2))
    return by_node / np.maximum((low + high) / 2, 1e-12)


def slow_nodes(hosts: Sequence[str], compute: np.ndarray, load: np.ndarray) -> list[dict[str, Any]]:
    """Return the nodes whose slowest rank computes markedly slower than the others', the slowest first.

    The tables are by rank and update. A node must be slow both by the step and for the size of its batches, since the
    time may follow that size or not.
    """
    ranks_of: dict[str, list[int]] = {}
    for rank, host in enumerate(hosts):
        ranks_of.setdefault(host, []).append(rank)
    all_at_work = (load > 0).all(axis=0)
    if len(ranks_of) < 2 or not all_at_work.any():
        return []
    starts = np.unique(np.arange(_STRETCHES) * all_at_work.sum() // _STRETCHES)
    compute, load = (np.add.reduceat(table[:, all_at_work], starts, axis=1) for table in (compute, load))
    usual = np.median(compute, axis=1)
    slowest = [max(ranks, key=usual.__getitem__) for ranks in ranks_of.values()]
    ratios = np.minimum(_against_the_rest(compute[slowest]), _against_the_rest((compute / load)[slowest]))
    found = [
        {"host": hosts[rank], "rank": rank, "slowness": round(float(np.median(own)), 3)}
        for rank, own in zip(slowest, ratios, strict=True)
        if np.median(own) >= SLOW_NODE and np.quantile(own, 0.25) >= _STEADILY
    ]
    return sorted(found, key=lambda node: -node["slowness"])


def summarise(
    hosts: Sequence[str], tables: Sequence[np.ndarray], step_counts: Sequence[int], epoch_samples: int, period: int = 1
) -> Timing:
    """Return the figures, given each rank's host and table, and the number of steps in each update."""
    wait, passes, optimizer, exchange, samples, load = np.array(tables, float).swapaxes(0, 1)
    whole = wait + passes + optimizer + exchange
    by_update = whole[whole.sum(axis=1).argmax()]  # the ranks end together, but the warm-up may leave one ahead
    seconds, step_seconds = float(by_update.sum()), by_update / np.array(step_counts)
    rate = float(samples.sum()) / seconds
    return Timing(
        ranks=len(hosts),
        nodes=len(set(hosts)),
        steps=sum(step_counts),
        seconds=seconds,
        samples_per_second=rate,
        samples_per_second_per_device=rate / len(hosts),
        step_seconds=seconds / sum(step_counts),
        step_seconds_spread=float(step_seconds.std(ddof=1)) if len(step_seconds) > 1 else None,
        noise=noise_of(step_seconds, period),
        data_wait_share=float(wait.sum() / whole.sum()),
        rank_wait_share=float(exchange.sum() / whole.sum()),
        slow_nodes=slow_nodes(hosts, passes + optimizer, load),
        hosts=list(dict.fromkeys(hosts)),
        epoch_samples=epoch_samples,
    )
