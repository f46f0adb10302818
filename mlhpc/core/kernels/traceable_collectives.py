"""A group's collectives as functional operators, which `torch.compile` keeps inside one graph.

torch's own functional collectives know neither MPI nor the watchdog. An operator takes only tensors and numbers, so a
group is named by the key that `register` returns.
"""

import itertools
import weakref

import torch
from torch import Tensor

from mlhpc.core.distributed.collectives import Group

_groups: weakref.WeakValueDictionary[int, Group] = weakref.WeakValueDictionary()
_keys = itertools.count()


def register(group: Group) -> int:
    key = next(_keys)
    _groups[key] = group
    return key


@torch.library.custom_op("mlhpc::all_reduce", mutates_args=())
def all_reduce(tensor: Tensor, key: int) -> Tensor:
    return _groups[key].all_reduce(tensor.clone(memory_format=torch.contiguous_format))


@torch.library.custom_op("mlhpc::all_gather", mutates_args=())
def all_gather(tensor: Tensor, key: int, ranks: int) -> Tensor:
    return _groups[key].all_gather(tensor.contiguous())


all_reduce.register_fake(lambda tensor, key: tensor.new_empty(tensor.shape))
all_gather.register_fake(lambda tensor, key, ranks: tensor.new_empty((ranks, *tensor.shape)))
