"""A pool of forked processes that never outlives its parent."""

import itertools
import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Callable, Generator, Iterable
from concurrent import futures
from typing import Any, TypeVar

from mlhpc.errors import RunError
from mlhpc.utils.signals import STOP_SIGNALS

T = TypeVar("T")
R = TypeVar("R")
_work: Callable[[Any], Any]  # in a worker: inherited through the fork, so that it is not sent with every item


def die_with(parent: int) -> None:
    """Leave the stop signals to the parent, since Slurm sends them to every process, and end when it has ended."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        os._exit(1)

    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    threading.Thread(target=watch, daemon=True).start()


def _start(parent: int, work: Callable[[Any], Any]) -> None:
    global _work
    _work = work
    die_with(parent)


def _call(item: Any) -> Any:
    return _work(item)


def in_parallel(work: Callable[[T], R], items: Iterable[T], workers: int) -> Generator[R, None, None]:
    """Yield the results as they come. A few items are under way at a time; closing the generator abandons them."""
    if workers <= 1:
        yield from map(work, items)
        return
    others, items = set(multiprocessing.active_children()), iter(items)
    pool = futures.ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), _start, (os.getpid(), work))
    running: set[futures.Future[R]] = set()
    try:
        while True:
            running |= {pool.submit(_call, item) for item in itertools.islice(items, 2 * workers - len(running))}
            if not running:
                break
            done, _ = futures.wait(running, return_when=futures.FIRST_COMPLETED, timeout=0.5)
            ours = set(multiprocessing.active_children()) - others
            # The pool would notice too, but then wait for ever on workers that ignore its SIGTERM.
            if len(ours) < workers:
                raise futures.BrokenExecutor
            for future in done:
                running.remove(future)
                yield future.result()
    except futures.BrokenExecutor:
        raise RunError("a worker process was killed, perhaps for want of memory; try fewer workers") from None
    finally:
        if running:
            for worker in set(multiprocessing.active_children()) - others:
                worker.kill()
        pool.shutdown(cancel_futures=True)
