"""An exponential moving average of the weights, which is what a run validates and keeps."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor


class WeightAverage:
    """Follows some of a model's tensors, given by name. The first update copies them.

    torch's `AveragedModel` copies the whole module and reads its count back from the device, so it can neither skip an
    overflowed update without the host nor run in a graph.
    """

    def __init__(self, tensors: Mapping[str, Tensor], decay: float) -> None:
        self._names, self._tensors, self._decay = list(tensors), list(tensors.values()), decay
        self._average, self._average_views = _flat_like(self._tensors)
        self._latest, self._latest_views = _flat_like(self._tensors)
        self.updates = self._average.new_zeros(())
        _copy(self._average_views, self._tensors)

    def update(self, skip: Tensor) -> None:
        """Move the average towards the weights, unless `skip` is 1. This reads no value back."""
        taken = 1 - skip
        _copy(self._latest_views, self._tensors)
        self._average.lerp_(self._latest, taken * torch.where(self.updates > 0, 1 - self._decay, 1.0))
        self.updates += taken

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """Put the average into the model for a while. Its tensors stay in place, as graphs and compiled code need."""
        _copy(self._latest_views, self._tensors)
        _copy(self._tensors, self._average_views)
        try:
            yield
        finally:
            _copy(self._tensors, self._latest_views)

    def restore(self, averaged: Mapping[str, Tensor], updates: float) -> None:
        for name, view in zip(self._names, self._average_views, strict=True):
            view.copy_(averaged[name])
        self.updates.fill_(updates)


def _flat_like(tensors: Sequence[Tensor]) -> tuple[Tensor, list[Tensor]]:
    """Return one buffer, and a view of it with each tensor's layout."""
    sizes = [tensor.numel() for tensor in tensors]
    is_double = any(tensor.dtype == torch.float64 for tensor in tensors)
    buffer = tensors[0].new_zeros(sum(sizes), dtype=torch.float64 if is_double else torch.float32)
    parts = zip(tensors, buffer.split(sizes), strict=True)
    return buffer, [part.as_strided(tensor.shape, tensor.stride()) for tensor, part in parts]


@torch.no_grad()
def _copy(targets: list[Tensor], sources: list[Tensor]) -> None:
    torch._foreach_copy_(targets, sources)
