"""What the rendezvous costs as the ranks grow in number, with all present and with one absent.

Rank 0 is a process of its own, which also serves the store. The other ranks are threads of a second process, four to a
pretended node. All run the real rendezvous and watchdog over TCP, and none trains.

requests_per_rank      to the store, polls aside
polls_per_second       of all ranks together, while they wait. The rate is capped, whatever their number
root_cpu_ms_per_rank   rank 0's CPU time, the store's included
"""

import collections
import multiprocessing
import os
import resource
import sys
import threading
import time
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path
from typing import Any

from perf import harness

_POLLS = {("check", "summary"), ("get", "present"), ("add", "left")}


class _Counted:
    """A store that notes each request's method and first key.

    Ranks that share an interpreter would starve the late ones with their polls, so they wait for each other first.
    """

    def __init__(self, store: Any, requests: list[tuple[str, str]], registered: threading.Barrier) -> None:
        self._store, self._requests, self._registered = store, requests, registered

    def __getattr__(self, method: str) -> Any:
        def call(keys: Any, *values: Any) -> Any:
            self._requests.append((method, keys if isinstance(keys, str) else keys[0]))
            answer = getattr(self._store, method)(keys, *values)
            if method == "append":
                self._registered.wait()
            return answer

        return self._store.set_timeout if method == "set_timeout" else call


def _play(ranks: range, size: int, folder: Path, timeout: float, start: threading.Barrier) -> dict[str, Any]:
    os.environ["TORCH_CPP_LOG_LEVEL"] = "ERROR"
    os.environ["RES_OPTIONS"] = "attempts:0"  # torch asks the name server about both ends of each connection
    from unittest import mock

    import torch.distributed as dist

    from mlhpc.cluster.rank_env import Placement
    from mlhpc.core.config.settings import Timeouts
    from mlhpc.core.distributed import rendezvous
    from mlhpc.core.distributed.roster import Member
    from mlhpc.core.distributed.watchdog import Watchdog
    from mlhpc.errors import RunError

    def be(rank: int) -> str:
        member = Member(f"node{rank // 4:05}", 2**128 - 1, gpu_cpus=[2**128 - 1] * 4)
        try:
            joined = rendezvous.join(Placement("stand-in", rank, size, "perf"), member, folder, timeout)
        except RunError as error:
            return str(error)
        Watchdog(joined, rank, Timeouts(silence=600)).close()
        return "joined"

    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    sys.setswitchinterval(10)  # or thousands of threads that want the interpreter would each wake every 5 ms
    requests: list[tuple[str, str]] = []
    prefixed, registered = dist.PrefixStore, threading.Barrier(len(ranks))
    counted = mock.patch.object(dist, "PrefixStore", lambda *words: _Counted(prefixed(*words), requests, registered))
    start.wait()
    while 0 not in ranks and not any(folder.glob(".address-perf")):
        time.sleep(0.01)
    began, used = time.perf_counter(), time.process_time()
    with counted, mock.patch("sys.stderr"), ThreadPoolExecutor(len(ranks)) as pool:
        outcomes = collections.Counter(pool.map(be, ranks))
    polls = sum(request in _POLLS for request in requests)
    times = {"seconds": time.perf_counter() - began, "cpu": time.process_time() - used}
    return {"outcomes": outcomes, "polls": polls, "others": len(requests) - polls, **times}


def measure(size: int, absent: int) -> dict[str, Any]:
    timeout = size / 100 if absent else 60 + size / 10  # long enough for the threads to arrive
    context = multiprocessing.get_context("spawn")
    with harness.scratch() as folder, context.Manager() as manager, ProcessPoolExecutor(2, context) as pool:
        start = manager.Barrier(2)
        futures = [
            pool.submit(_play, ranks, size, folder, timeout, start) for ranks in (range(1), range(1, size - absent))
        ]
        root, others = (future.result() for future in futures)
    return {
        "outcomes": dict(root["outcomes"] + others["outcomes"]),
        "seconds": root["seconds"],
        "requests_per_rank": (root["others"] + others["others"]) / size,
        "polls_per_second": (root["polls"] + others["polls"]) / root["seconds"],
        "root_cpu_ms_per_rank": 1000 * root["cpu"] / size,
    }


def main(words: Sequence[str]) -> None:
    parser = harness.parser(__doc__, benchmarks=False)
    parser.add_argument("--ranks", type=int, nargs="+", default=[256, 1024, 4096])
    args = parser.parse_args(words)
    figures = {
        f"{size} ranks": {"all present": measure(size, 0), "one absent": measure(size, 1)} for size in args.ranks
    }
    harness.report(figures, args.json)
