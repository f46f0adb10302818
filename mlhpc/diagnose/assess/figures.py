"""From the measurements to the named figures that the scores and the decision tree are made of.

Each update ends when its slowest rank does. So the run's time splits into the mean computing, what the slowest rank
computes beyond that (imbalance), what waiting for batches adds to the slowest (I/O), and the rest (communication).
A `..._cost` is the share of the run's time that mending something would save.
"""

import math
import statistics
from collections.abc import Sequence
from typing import Any

import numpy as np

from mlhpc.diagnose.assess.measurements import Measurements, Rank

Figures = dict[str, Any]
SLOW = 1.2  # times the usual rank's time, from which a rank is listed as slow
_CONFIRMED = 1.1  # in both of its measures; below that, the larger is taken for noise
# Bytes a second that any cluster's network carries: half of 10 Gbit Ethernet; with GPUs, what takes RDMA to reach.
_LEAST_BANDWIDTH = {"cpu": 0.5e9, "gpu": 4e9}
_MOST_LATENCY = 2e-3  # seconds for each doubling of the ranks
_MOST_NAMED = 8


def _usual(values: Sequence[float] | np.ndarray) -> float:
    """Return the lower quartile, which reflects the healthy ranks even if most are slow."""
    return float(sorted(values)[(len(values) - 1) // 4])


def _table(ranks: Sequence[Rank], name: str) -> np.ndarray:
    """Return one of the updates' figures as an array, by rank and update."""
    return np.array([getattr(rank.updates, name) for rank in ranks], float)


def _named(ranks: Sequence[Rank], chosen: Sequence[int]) -> str:
    names = ", ".join(f"{number} (on {ranks[number].seat.host})" for number in chosen[:_MOST_NAMED])
    more = f" and {len(chosen) - _MOST_NAMED} more" if len(chosen) > _MOST_NAMED else ""
    return f"{'ranks' if len(chosen) > 1 else 'rank'} {names}{more}"


def _evenness(table: np.ndarray) -> float:
    return float(table.mean(0).sum() / table.max(0).sum()) if table.any() else 1.0


def _nodes(ranks: Sequence[Rank]) -> list[list[int]]:
    nodes: dict[str, list[int]] = {}
    for number, rank in enumerate(ranks):
        nodes.setdefault(rank.seat.host, []).append(number)
    return list(nodes.values())


def _time(found: Measurements, compute: np.ndarray, wait: np.ndarray) -> Figures:
    nodes, samples = _nodes(found.ranks), float(_table(found.ranks, "samples").sum())
    mean, slowest, busiest = compute.mean(0).sum(), compute.max(0).sum(), (compute + wait).max(0).sum()
    slowest_in_node = statistics.fmean(compute[node].max(0).sum() for node in nodes)
    training = (compute + wait + _table(found.ranks, "exchange")).mean(0).sum() if found.network else busiest
    exchange = max(0.0, training - busiest)
    within = exchange
    if found.network and len(nodes) > 1:
        within = min(exchange, found.network.within_node * compute.shape[1])
    staging = (found.staging or 0.0) * samples / found.max_epochs
    total = busiest + exchange + staging
    return {
        "nodes": len(nodes),
        "ranks_per_node": max(map(len, nodes)),
        "samples_per_second": samples / (busiest + exchange),
        "compute_share": mean / total,
        "imbalance_share": (slowest - mean) / total,
        "wait_share": (busiest - slowest) / total,
        "staging_share": staging / total,
        "communication_share": exchange / total,
        "within_node_share": within / total,
        "between_nodes_share": (exchange - within) / total,
        "load_balance": mean / slowest,
        "communication_efficiency": slowest / (slowest + exchange),
        "within_node_efficiency": mean / (slowest_in_node + within),
        "between_nodes_efficiency": (slowest_in_node + within) / (slowest + exchange),
        "balance_between_nodes": slowest_in_node / slowest,
    }


def _loading(found: Measurements, wait: np.ndarray) -> Figures:
    waits = wait.sum(1)
    worst = found.ranks[int(waits.argmax())]
    starved = np.flatnonzero(waits > max(waits.max() / 2, 3 * _usual(waits))).tolist()
    return {
        "wait_ms": 1000 * float(waits.max()) / wait.shape[1],
        "read_ms": 1000 * worst.read,
        "reading_off_cpu": max(0.0, 1 - worst.read_cpu / worst.read) if worst.read else 0.0,
        "starved_count": len(starved),
        "starved": _named(found.ranks, starved),
        "workers": worst.seat.workers,
        "more_workers": max(2, 2 * worst.seat.workers),
    }


def _threads(found: Measurements, busy_share: float) -> Figures:
    ranks, alone = found.ranks, dict(zip(found.lone.threads, found.lone.steps, strict=True))
    on_gpu = found.on_gpu  # where a rank's threads but one are idle
    crowded = max(ranks, key=lambda rank: (1 if on_gpu else rank.seat.threads) / rank.seat.cpus).seat
    fastest = min(ranks, key=lambda rank: rank.same_batch)
    seat, by_itself = fastest.seat, alone[fastest.seat.threads]
    given, on_cores = (
        _usual([getattr(rank, name) for rank in ranks]) for name in ("same_batch", "same_batch_on_cores")
    )
    if on_gpu:
        width, serial, at_width = 1, by_itself, given
    else:
        width, serial, at_width = (
            max(seat.threads, seat.cores),
            alone[1],
            on_cores if seat.cores > seat.threads else given,
        )
    fewer = min((count for count in alone if count < seat.threads), key=alone.__getitem__, default=seat.threads)
    fewer_gain, crowding = 1 - alone[fewer] / by_itself, (1 if on_gpu else crowded.threads) / crowded.cpus
    free = [
        min(1, rank.seat.free_cpus / min(1 if on_gpu else rank.seat.threads, rank.seat.cpus))
        for rank in ranks
        if rank.seat.free_cpus is not None
    ]
    taken = _usual([1 - part for part in free]) if free else 0.0
    thread_efficiency = min(1, serial / (width * (alone.get(width) or at_width)))
    return {
        "threads": seat.threads,
        "cores": seat.cores,
        "width": width,
        "step_ms": 1000 * given,
        "step_alone_ms": 1000 * by_itself,
        "step_on_cores_ms": 1000 * on_cores,
        "serial_ms": 1000 * serial,
        "core_efficiency": min(1, serial / (width * at_width)),
        "crowding": crowding,
        "crowded_threads": crowded.threads,
        "crowded_cpus": crowded.cpus,
        "crowded_cores": crowded.cores,
        "crowding_cost": busy_share * max(0, 1 - min(on_cores, *alone.values()) / given),
        "fewer_threads": fewer,
        "fewer_threads_ms": 1000 * alone[fewer],
        "fewer_threads_gain": fewer_gain,
        "fewer_threads_cost": busy_share * fewer_gain,
        "more_threads_gain": 1 - on_cores / given if seat.cores > seat.threads else 0.0,
        "more_threads_cost": busy_share * (1 - on_cores / given),
        "taken": taken,
        "taken_cost": busy_share * taken,
        "thread_efficiency": thread_efficiency,
        "thread_efficiency_cost": busy_share * (1 - min(1, serial / ((1 if on_gpu else seat.threads) * by_itself))),
        "computation_scaling": min(1, by_itself / given),
        "computation_cost": busy_share * max(0, 1 - by_itself / given),
    }


def _balance(found: Measurements, compute: np.ndarray, busy_share: float) -> Figures:
    """Find the slow ranks. A rank must be slow both on the batch that all have, and in training."""
    load = _table(found.ranks, "load")
    same = np.array([rank.same_batch for rank in found.ranks])
    # By either measure, for the time may follow the size of the batches or not.
    in_training = [values / _usual(values) for values in (compute.sum(1), compute.sum(1) / load.sum(1).clip(1))]
    both = np.array([same / _usual(same), np.maximum(*in_training)])
    slowness = np.where(both.min(0) >= _CONFIRMED, both.mean(0), both.min(0))
    slow = sorted(np.flatnonzero(slowness >= SLOW).tolist(), key=lambda number: -slowness[number])
    seat = found.ranks[int(slowness.argmax())].seat
    is_taken = seat.free_cpus is not None and seat.free_cpus < 0.8 * min(seat.threads, seat.cpus)
    steadiness = _evenness(compute / compute.mean(1, keepdims=True))
    return {
        "slowness": float(slowness.max()),
        "slow_ranks": _named(found.ranks, slow),
        "slow_hosts": ",".join(dict.fromkeys(found.ranks[number].seat.host for number in slow)),
        "slow_because": " Other work is using its cores." if is_taken else "",
        "slow_cost": busy_share * (1 - 1 / float(slowness.max())),
        "steadiness": steadiness,
        "unsteady_cost": busy_share * (1 - steadiness),
        "size_evenness": _evenness(load),
    }


def _network(found: Measurements, crowding: float) -> Figures:
    """Rate the network. Less is asked of it where the ranks have too few processors to drive it."""
    if (network := found.network) is None:
        return {}
    free = min((rank.seat.free_cpus for rank in found.ranks if rank.seat.free_cpus is not None), default=1)
    allowance = max(1, crowding, 1 / max(free, 0.1))
    least = _LEAST_BANDWIDTH["gpu" if found.on_gpu else "cpu"] / allowance
    most = _MOST_LATENCY * math.log2(len(found.ranks)) * allowance
    return {
        "gradient_mb": network.gradient_bytes / 1e6,
        "bandwidth_mb": network.bandwidth / 1e6,
        "least_bandwidth_mb": least / 1e6,
        "latency_ms": 1000 * network.latency,
        "most_latency_ms": 1000 * most,
        "link_shortfall": max(least / network.bandwidth, network.latency / most),
    }


def _arithmetic(found: Measurements, serial: float, busy_share: float) -> Figures:
    """Compare a core with its scalar peak, as the method does, and a GPU with its dense products."""
    lone, achieved = found.lone, found.operations * found.batch_size / serial
    peak = lone.peak if found.on_gpu else lone.peak_fp32 / lone.lanes
    optimizer, passes = (_table(found.ranks, name).sum() for name in ("optimizer", "passes"))
    return {
        "gflops": achieved / 1e9,
        "peak_gflops": peak / 1e9,
        "dense_gflops": lone.peak / 1e9,
        "of_peak": min(1, achieved / peak),
        "of_dense": achieved / lone.peak,
        "arithmetic_cost": busy_share * max(0, 1 - achieved / peak),
        "precision_speed": lone.peak / lone.peak_fp32,
        "precision_cost": busy_share * max(0, 1 - lone.peak / lone.peak_fp32),
        "optimizer_part": optimizer / (optimizer + passes),
        "optimizer_cost": busy_share * optimizer / (optimizer + passes),
        "gpu_idle": lone.gpu_idle or 0.0,
        "gpu_idle_cost": busy_share * (lone.gpu_idle or 0.0),
        "bits": 32 if found.precision == "fp32" else 16,
    }


def derive(found: Measurements) -> Figures:
    compute, wait = _table(found.ranks, "passes") + _table(found.ranks, "optimizer"), _table(found.ranks, "wait")
    figures = _time(found, compute, wait) | _loading(found, wait)
    busy_share = figures["compute_share"] + figures["imbalance_share"]
    figures |= _threads(found, busy_share) | _balance(found, compute, busy_share)
    figures |= _network(found, figures["crowding"]) | _arithmetic(found, figures["serial_ms"] / 1000, busy_share)
    figures |= {name: getattr(found, name) for name in ("benchmark", "precision", "backend", "max_epochs")}
    return {name: value.item() if isinstance(value, np.generic) else value for name, value in figures.items()}
