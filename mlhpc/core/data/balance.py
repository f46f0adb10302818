"""Where samples differ in size, each update waits for the rank with the largest batches."""

import numpy as np
import torch

from mlhpc.core.data.source import Source
from mlhpc.core.distributed.collectives import Group


def stored_sizes(source: Source, group: Group) -> np.ndarray:
    """Of every sample. Each rank looks up a block of them."""
    start, stop = (source.count * rank // group.size for rank in (group.rank, group.rank + 1))
    sizes = torch.zeros(source.count)
    sizes[start:stop] = torch.tensor([source.size(index) for index in range(start, stop)])
    source.release()
    return np.array(group.read(group.all_reduce(sizes.to(group.device))))


def load_balance(loads: list[int], accumulation: int, group: Group) -> float:
    """The mean over the ranks of an update's load over its maximum, each summed over the updates. 1 is even."""
    if group.size == 1 or not loads:
        return 1.0
    own = torch.tensor(np.add.reduceat(loads, range(0, len(loads), accumulation)), dtype=torch.float32)
    own = own.to(group.device)
    mean, largest = group.all_reduce(own.sum()) / group.size, group.all_reduce(own, "max").sum()
    return group.read(mean / largest)
