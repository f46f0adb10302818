"""Where samples differ in size, each update waits for the rank with the largest batches."""

import numpy as np
import torch

from mlhpc.core.data.source import Source
from mlhpc.core.distributed.collectives import Group


def gather_sample_sizes(source: Source, group: Group) -> np.ndarray:
    """Return each sample's size in bytes. Collective: all ranks must call it, and each looks up one block."""
    length = -(-source.count // group.size)
    mine = range(source.count)[group.rank * length : (group.rank + 1) * length]
    block = torch.zeros(length, dtype=torch.int32)
    block[: len(mine)] = torch.tensor(source.sizes(mine), dtype=torch.int32)
    source.release()
    gathered = group.all_gather(block.to(group.device))
    with group.waiting():
        return gathered.cpu().numpy().ravel()[: source.count]


def load_balance(loads: list[int], accumulation: int, group: Group) -> float:
    """Return the ranks' mean load over the largest, each summed over the updates. 1 is even. Collective."""
    if group.size == 1 or not loads:
        return 1.0
    own = torch.tensor(np.add.reduceat(loads, range(0, len(loads), accumulation)), dtype=torch.float32)
    own = own.to(group.device)
    mean, largest = group.all_reduce(own.sum()) / group.size, group.all_reduce(own, "max").sum()
    return group.read(mean / largest)
