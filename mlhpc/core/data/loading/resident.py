"""Keeps a rank's share of a split in the device's memory, for `data.on_device`."""

from collections.abc import Iterator

import numpy as np
import torch

from mlhpc.core.data.loading.loader import Pass
from mlhpc.core.data.loading.ring import Batch, empty_stack
from mlhpc.core.data.sampler import Shard


class Resident:
    """A rank's share in device memory, which is allocated before the clock starts and filled on the clock."""

    def __init__(self, share: Pass, device: torch.device) -> None:
        indices = np.sort(share.shard.indices)
        self.filling = Pass(share.source, Shard.of(indices, share.shard.batch_size))
        self._samples, self._device = empty_stack(share.source.spec or {}, len(indices), device), device
        self._filled = 0

    def store(self, batch: Batch) -> None:
        """Keep the next batch of `filling`."""
        for name, samples in self._samples.items():
            samples[self._filled : self._filled + len(batch[name])] = batch[name]
        self._filled += self.filling.shard.batch_size

    def batches(self, shard: Shard) -> Iterator[Batch]:
        """Yield copies, since a benchmark may change its batch in place."""
        rows = torch.from_numpy(self.filling.shard.indices.searchsorted(shard.indices)).to(self._device)
        for step in range(shard.steps):
            chosen = rows[step * shard.batch_size : (step + 1) * shard.batch_size]
            yield {name: samples[chosen] for name, samples in self._samples.items()} if len(chosen) else {}
