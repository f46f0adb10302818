"""DimeNet++ for periodic frames, with the reference's parameter names.

It gives the reference's numbers by a shorter route:

- No tensor has a row of features per triplet. For each atom, one matrix product joins its outgoing to its incoming
  edges through the angular basis.
- Linear layers that follow each other are multiplied first, and `emb.lin` meets the atoms before they are gathered.
- The reference detaches the angles, so forces come through the distances alone. Autograd therefore stops at the bases,
  and their slopes do the rest.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from mlhpc.benchmarks.oc20.data import ELEMENTS
from mlhpc.benchmarks.oc20.graph import MAX_OFFSET
from mlhpc.benchmarks.oc20.layers.activation import silu
from mlhpc.benchmarks.oc20.layers.basis import Bases
from mlhpc.benchmarks.oc20.layers.dense import Dense
from mlhpc.benchmarks.oc20.settings import Oc20Hparams
from mlhpc.core.benchmark.base import Batch
from mlhpc.core.distributed.device import autocast_type, full_precision

_BASIS_WIDTH, _TRIPLET_WIDTH = 8, 64


def _layer(inputs: int, outputs: int, bias: bool = True) -> nn.Linear:
    """Return a linear layer whose weight is a random orthogonal matrix, rescaled to Glorot's variance."""
    layer = Dense(inputs, outputs, bias)
    with torch.no_grad():
        nn.init.orthogonal_(layer.weight)
        if layer.weight.numel() > 1:
            layer.weight *= math.sqrt(2 / (inputs + outputs)) / layer.weight.std()
        if bias:
            layer.bias.zero_()
    return layer


def _padded(values: Tensor, slots: Tensor, table: Tensor) -> Tensor:
    """Arrange per-edge values as [atom, its edges, width], with zeros in the empty places."""
    width = values.shape[1]
    return values.new_zeros(table.numel(), width).index_copy_(0, slots, values).view(*table.shape, width)


class BasisValues(NamedTuple):
    rbf: Tensor  # [edge, n]
    bessel: Tensor  # [atom, l, incoming edge, n]
    angular: Tensor  # [atom, outgoing edge, l * incoming edge]


class Embedding(nn.Module):
    def __init__(self, radial: int, width: int) -> None:
        super().__init__()
        self.emb = nn.Embedding(ELEMENTS, width)
        self.lin_rbf, self.lin = nn.Linear(radial, width), nn.Linear(3 * width, width)
        nn.init.uniform_(self.emb.weight, -math.sqrt(3), math.sqrt(3))

    def forward(self, batch: Batch, rbf: Tensor) -> Tensor:
        atoms = self.emb(batch["atomic_numbers"])
        for_centre, for_neighbour, for_edge = self.lin.weight.chunk(3, dim=1)
        ends = linear(atoms, for_centre, self.lin.bias).float().index_select(0, batch["target"])
        ends += linear(atoms, for_neighbour).float().index_select(0, batch["source"])
        return silu(torch.addmm(ends, silu(self.lin_rbf(rbf)), for_edge.T))


class Residual(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.lin1, self.lin2 = _layer(width, width), _layer(width, width)

    def forward(self, t: Tensor) -> Tensor:
        return t + silu(self.lin2(silu(self.lin1(t))))


class Interaction(nn.Module):
    def __init__(self, shape: Oc20Hparams) -> None:
        super().__init__()
        width = shape.hidden_channels
        self.lin_rbf1 = _layer(shape.num_radial, _BASIS_WIDTH, bias=False)
        self.lin_rbf2 = _layer(_BASIS_WIDTH, width, bias=False)
        self.lin_sbf1 = _layer(shape.num_spherical * shape.num_radial, _BASIS_WIDTH, bias=False)
        self.lin_sbf2 = _layer(_BASIS_WIDTH, _TRIPLET_WIDTH, bias=False)
        self.lin_kj, self.lin_ji = _layer(width, width), _layer(width, width)
        self.lin_down = _layer(width, _TRIPLET_WIDTH, bias=False)
        self.lin_up = _layer(_TRIPLET_WIDTH, width, bias=False)
        self.layers_before_skip = nn.Sequential(*(Residual(width) for _ in range(shape.num_before_skip)))
        self.lin = _layer(width, width)
        self.layers_after_skip = nn.Sequential(*(Residual(width) for _ in range(shape.num_after_skip)))

    def forward(self, messages: Tensor, batch: Batch, geometry: BasisValues) -> Tensor:
        radial = geometry.rbf @ (self.lin_rbf1.weight.T @ self.lin_rbf2.weight.T)
        sent = silu(self.lin_down(silu(self.lin_kj(messages)) * radial))
        _, orders, _, count = geometry.bessel.shape
        filters = geometry.bessel @ (self.lin_sbf1.weight.T @ self.lin_sbf2.weight.T).view(orders, count, -1)
        incoming = filters * _padded(sent, batch["incoming_slot"], batch["incoming"])[:, None]
        outgoing = torch.bmm(geometry.angular, incoming.flatten(1, 2))
        received = outgoing.flatten(0, 1).index_select(0, batch["outgoing_slot"])
        t = self.layers_before_skip(silu(self.lin_ji(messages)) + silu(self.lin_up(received)))
        return self.layers_after_skip(silu(self.lin(t)) + messages)


class OutputBlock(nn.Module):
    def __init__(self, shape: Oc20Hparams) -> None:
        super().__init__()
        width = shape.out_emb_channels
        self.lin_rbf = _layer(shape.num_radial, shape.hidden_channels, bias=False)
        self.lin_up = _layer(shape.hidden_channels, width)
        nn.init.uniform_(self.lin_up.bias, -(shape.hidden_channels**-0.5), shape.hidden_channels**-0.5)
        self.lins = nn.ModuleList(_layer(width, width) for _ in range(shape.num_output_layers))
        self.lin = nn.Linear(width, 1, bias=False)
        nn.init.zeros_(self.lin.weight)

    def forward(self, messages: Tensor, batch: Batch, rbf: Tensor) -> Tensor:
        # With `linear`'s layout of so narrow a matrix, MKL's products for the gradients are several times slower.
        per_edge = (rbf @ self.lin_rbf.weight.T.contiguous() * messages).to(rbf.dtype)
        t = per_edge.new_zeros(batch["incoming"].shape[0], per_edge.shape[1]).index_add_(0, batch["target"], per_edge)
        t = self.lin_up(t)
        for layer in self.lins:
            t = silu(layer(t))
        with full_precision(t.device):
            return self.lin(t.to(rbf.dtype))[:, 0]


class DimeNetPlusPlus(nn.Module):
    force_std: Tensor

    def __init__(self, shape: Oc20Hparams) -> None:
        super().__init__()
        self.rbf = Bases(shape.num_radial, shape.num_spherical, shape.cutoff)
        self.emb = Embedding(shape.num_radial, shape.hidden_channels)
        self.output_blocks = nn.ModuleList(OutputBlock(shape) for _ in range(shape.num_blocks + 1))
        self.interaction_blocks = nn.ModuleList(Interaction(shape) for _ in range(shape.num_blocks))
        self.register_buffer("force_std", torch.tensor(shape.grad_target_std))
        self._trains_energy = shape.energy_coefficient > 0

    def _angular(self, batch: Batch, directions: Tensor) -> Tensor:
        incoming, outgoing = batch["incoming"], batch["outgoing"]
        # An edge undoes another if it leads back to the same atom in the same cell.
        base, offsets = 2 * MAX_OFFSET + 1, batch["offsets"].long()
        cell = (offsets[:, 0] * base + offsets[:, 1]) * base + offsets[:, 2]
        origin, destination = batch["source"] * base**3 + cell, batch["target"] * base**3 - cell
        with full_precision(directions.device):
            cosines = torch.bmm(directions[outgoing], directions[incoming].mT)
        return self.rbf.angular(cosines, destination[outgoing][:, :, None] != origin[incoming][:, None]).flatten(2)

    def forward(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Return each atom's share of the energy, and the force on it, in units of `force_std`."""
        distances = batch["vectors"].norm(dim=1)
        directions, device = batch["vectors"] / distances[:, None], distances.device
        (rbf, rbf_slope), (bessel, bessel_slope) = self.rbf.radial(distances), self.rbf.bessel(distances)
        angular = self._angular(batch, directions).to(autocast_type(device) or rbf.dtype)  # once, not in every block

        differentiable = torch.is_grad_enabled()
        with torch.enable_grad():
            per_atom = _padded(bessel.requires_grad_(), batch["incoming_slot"], batch["incoming"])
            per_atom = per_atom.unflatten(2, (self.rbf.spherical, -1)).transpose(1, 2).contiguous()
            geometry = BasisValues(rbf.requires_grad_(), per_atom, angular)
            messages = self.emb(batch, rbf)
            energies = self.output_blocks[0](messages, batch, rbf)
            for interaction, output in zip(self.interaction_blocks, self.output_blocks[1:], strict=True):
                messages = interaction(messages, batch, geometry)
                energies = energies + output(messages, batch, rbf)
            with full_precision(device):
                by_rbf, by_bessel = torch.autograd.grad(energies.sum(), (rbf, bessel), create_graph=differentiable)

        pull = ((by_rbf * rbf_slope).sum(1) + (by_bessel * bessel_slope).sum(1))[:, None] * directions
        forces = pull.new_zeros(energies.shape[0], 3).index_add_(0, batch["target"], pull)
        if not (differentiable and self._trains_energy):
            energies = energies.detach()
        return energies, forces.index_add_(0, batch["source"], pull, alpha=-1)
