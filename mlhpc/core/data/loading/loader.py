"""Delivers the batches of one pass after another on the device, with or without workers."""

import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import torch

from mlhpc.core.data.loading.assembly import Batcher, assemble
from mlhpc.core.data.loading.prefetcher import Prefetcher
from mlhpc.core.data.loading.ring import Batch
from mlhpc.core.data.loading.transfer import PLAIN_PATH, Transfer
from mlhpc.core.data.sampler import Shard
from mlhpc.core.data.source import Source
from mlhpc.errors import RunError


@dataclass(frozen=True, eq=False)
class Pass:
    source: Source
    shard: Shard


class Loader:
    """One pool of workers for all splits. It starts at once, off the clock, and reads no sample until asked."""

    def __init__(self, batcher: Batcher, batch_sizes: Mapping[Source, int], spare_bytes: int) -> None:
        self.wait_seconds = 0.0  # spent waiting for data in the latest pass
        self._batcher, hardware = batcher, batcher.hardware
        self._transfer = Transfer(hardware, batcher.settings.gpu) if hardware.on_gpu else None
        self._prefetcher: Prefetcher | None = None
        self._prefetched: Pass | None = None  # the pass whose first batch is the prefetcher's next
        if hardware.workers:
            self._prefetcher = Prefetcher(batcher, batch_sizes, spare_bytes, self._transfer)
            try:
                self._prefetcher.start()
                self._check_ring(self._prefetcher)
            except BaseException:
                self.close()
                raise

    def _check_ring(self, prefetcher: Prefetcher) -> None:
        """Send synthetic batches twice round the ring. As in a run, nothing waits for the device between them."""
        numbers = range(1, 2 * prefetcher.ring.memory.nbytes // prefetcher.pattern.size + 3)
        wrong = torch.zeros((), dtype=torch.int64, device=self._batcher.hardware.device)
        for number, batch in zip(numbers, self.batches(Pass(prefetcher.pattern, Shard.of(numbers, 1))), strict=True):
            low, high = batch["words"].aminmax()
            wrong += (low != number) | (high != number)
        if wrong.item():
            remedy = "set data.workers=0" if self._transfer is None else PLAIN_PATH
            raise RunError(
                f"in the warm-up, the loader's ring delivered other bytes than were sent, in {wrong.item()} of "
                f"{len(numbers)} synthetic batches; {remedy}"
            )

    def batches(self, current: Pass, following: Pass | None = None) -> Iterator[Batch]:
        """Yield a pass's batches in order, and read ahead into the following one. An empty batch is `{}`."""
        prefetcher = self._prefetcher
        if prefetcher is not None:
            if self._prefetched is not current:
                prefetcher.abandon()
                prefetcher.append(current.source, current.shard)
            if following is not None:
                prefetcher.append(following.source, following.shard)
        self.wait_seconds, self._prefetched = 0.0, None
        for draws in current.shard:
            asked = time.perf_counter()
            batch = prefetcher.take() if prefetcher else self._read_here(current.source, draws)
            self.wait_seconds += time.perf_counter() - asked
            yield batch
        self._prefetched = following

    def _read_here(self, source: Source, draws: np.ndarray) -> Batch:
        batch = assemble(source, draws, self._batcher) if len(draws) else {}
        return batch if self._transfer is None else self._transfer.copy(batch)[0]

    def close(self) -> None:
        if self._prefetcher is not None:
            self._prefetcher.close()
        if self._transfer is not None:
            self._transfer.close()
