"""Summing gradients over the steps of an update, and over the ranks."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from mlhpc.core.distributed.collectives import Group


class Gradients:
    """The gradients since the last update, and some scalars that are summed with them.

    This base class serves a lone rank. It keeps the tensors that autograd made, which saves a pass over them.
    """

    def __init__(self, parameters: Sequence[nn.Parameter], scalars: int, group: Group) -> None:
        self._group = group
        self.sums: list[Tensor | None] = [None] * len(parameters)  # None for a parameter that has not been used
        self.scalars = torch.zeros(scalars, device=parameters[0].device)

    def add(self, gradients: Sequence[Tensor | None]) -> None:
        """Add one gradient per parameter. The caller gives the tensors up."""
        for index, gradient in enumerate(gradients):
            if gradient is not None:
                earlier = self.sums[index]
                self.sums[index] = gradient if earlier is None else earlier.add_(gradient)

    def all_reduce(self) -> None:
        """Sum the gradients and the scalars over the ranks. Collective: all ranks must call it."""

    def tensors(self) -> list[Tensor]:
        """Return tensors that together hold every gradient, for work on all of them in place."""
        present = [gradient for gradient in self.sums if gradient is not None]
        return [gradient._values() if gradient.is_sparse else gradient for gradient in present]

    def clip(self, largest_norm: float) -> None:
        """Shrink the gradients so that their joint norm is at most the given one. This reads no value back."""
        present = [gradient for gradient in self.sums if gradient is not None]
        if not present:
            return
        # Parameter by parameter, since a CPU's float32 norm of one long buffer loses digits.
        parts = [gradient.coalesce().values() if gradient.is_sparse else gradient for gradient in present]
        norm = torch.stack(torch._foreach_norm(parts)).norm()
        torch._foreach_mul_(self.tensors(), (largest_norm / (norm + 1e-6)).clamp_(max=1))

    def clear(self) -> None:
        self.sums = [None] * len(self.sums)
        self.scalars.zero_()


class FlatGradients(Gradients):
    """Keeps them in one float32 buffer, which stays in place and takes a single all-reduce.

    The buffer ends with the scalars, and with a count per parameter of the ranks that have not used it.
    """

    def __init__(self, parameters: Sequence[nn.Parameter], scalars: int, group: Group) -> None:
        super().__init__(parameters, scalars, group)
        sizes = [parameter.numel() for parameter in parameters]
        self._buffer = self.scalars.new_zeros(sum(sizes) + scalars + len(parameters))
        self._values, self.scalars, self._unused = self._buffer.split([sum(sizes), scalars, len(parameters)])
        parts = zip(parameters, self._values.split(sizes), strict=True)
        self.views = [part.as_strided(parameter.shape, parameter.stride()) for parameter, part in parts]

    def add(self, gradients: Sequence[Tensor | None]) -> None:
        # A multi-tensor operator is one kernel only if its sources have one type.
        batches: dict[tuple[bool, torch.dtype], tuple[list[Tensor], list[Tensor]]] = {}
        for index, gradient in enumerate(gradients):
            if gradient is not None:
                targets, sources = batches.setdefault((self.sums[index] is None, gradient.dtype), ([], []))
                targets.append(self.views[index])
                sources.append(gradient.to_dense() if gradient.is_sparse else gradient)
                self.sums[index] = self.views[index]
        for (is_first, _), (targets, sources) in batches.items():
            if is_first:
                torch._foreach_copy_(targets, sources)
            else:
                torch._foreach_add_(targets, sources)

    def all_reduce(self) -> None:
        unused = [gradient is None for gradient in self.sums]
        self._unused.zero_()
        if not any(unused):  # then no parameter is unused on all ranks, and there is nothing to read back
            self._group.all_reduce(self._buffer)
            return
        torch._foreach_zero_([view for view, is_unused in zip(self.views, unused, strict=True) if is_unused])
        if self._group.size > 1:
            self._unused.copy_(torch.tensor(unused))
            self._group.all_reduce(self._buffer)
            counts = zip(self.views, self._group.read(self._unused), strict=True)
            self.sums = [view if count < self._group.size else None for view, count in counts]

    def tensors(self) -> list[Tensor]:
        return [self._values]
