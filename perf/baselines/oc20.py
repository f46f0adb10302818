"""DimeNet++ with a row of features per triplet, gathered and scattered, and forces by autograd from the positions."""

import io
import math
import pickle
import types
from collections.abc import Sequence
from typing import Any

import torch
from scipy.special import spherical_jn
from torch import Tensor
from torch.nn import functional as f

from mlhpc.benchmarks.oc20.layers.basis import bessel_zeros

STD = 2.887317180633545


class _RecordUnpickler(pickle.Unpickler):
    """torch-geometric 2 cannot use the official records, so their fields go into a plain namespace first."""

    def find_class(self, module: str, name: str) -> Any:
        return types.SimpleNamespace if module.startswith("torch_geometric") else super().find_class(module, name)


def unpickle(record: bytes) -> dict[str, Any]:
    """Load a record with plain pickle, which runs its code. Use it only on files that we have just written."""
    return {
        name: value for name, value in vars(_RecordUnpickler(io.BytesIO(record)).load()).items() if value is not None
    }


def load(records: Sequence[bytes]) -> Any:
    from torch_geometric.data import Batch, Data

    graphs = [Data(**unpickle(record)) for record in records]
    batch = Batch.from_data_list(graphs)
    batch.neighbors = torch.tensor([graph.edge_index.shape[1] for graph in graphs])
    return batch


def join(frames: Sequence[dict[str, Any]]) -> dict[str, Tensor]:
    """Make a batch for the training step, without torch-geometric."""
    frames = [{name: torch.tensor(value) for name, value in frame.items()} for frame in frames]
    batch = {
        name: torch.cat([frame[name] for frame in frames])
        for name in ("pos", "force", "fixed", "atomic_numbers", "cell_offsets")
    }
    starts = torch.tensor([0, *(len(frame["pos"]) for frame in frames)]).cumsum(0)
    batch["edges"] = torch.cat(
        [frame["edge_index"].long() + start for frame, start in zip(frames, starts, strict=False)], 1
    )
    batch["cells"] = torch.cat([frame["cell"].expand(len(frame["cell_offsets"]), 3, 3) for frame in frames])
    return batch


def _summed(values: Tensor, rows: Tensor, count: int) -> Tensor:
    return values.new_zeros(count, values.shape[1]).scatter_add_(0, rows[:, None].expand_as(values), values)


def _triplets(j: Tensor, i: Tensor, offsets: Tensor, atoms: int) -> tuple[Tensor, Tensor]:
    """Pair each edge a = (k -> j) with each b = (j -> i) that does not undo it. Edges are grouped by centre."""
    degree = torch.bincount(i, minlength=atoms)
    counts = degree[j]
    b = torch.repeat_interleave(counts)
    a = ((degree.cumsum(0) - degree)[j] - (counts.cumsum(0) - counts))[b] + torch.arange(len(b), device=b.device)
    kept = (j[a] != i[b]) | (offsets[a] + offsets[b] != 0).any(1)
    return a[kept], b[kept]


class PlainDimeNet:
    def __init__(self, weights: dict[str, Tensor]) -> None:
        self.w = {name: value.clone() for name, value in weights.items() if name != "force_std"}
        self.parameters = {name: value.requires_grad_() for name, value in self.w.items() if name != "rbf.freq"}
        zeros = bessel_zeros(7, 6)
        norms = [math.sqrt(2) / abs(spherical_jn(order + 1, zeros[order])) for order in range(7)]
        device = self.w["rbf.freq"].device
        self.zeros, self.norms = (
            torch.tensor(zeros).float().to(device),
            torch.stack(list(map(torch.tensor, norms))).float().to(device),
        )

    def lin(self, x: Tensor, name: str) -> Tensor:
        return f.linear(x, self.w[f"{name}.weight"], self.w.get(f"{name}.bias"))

    def act(self, x: Tensor, name: str) -> Tensor:
        return f.silu(self.lin(x, name))

    def residual(self, t: Tensor, name: str) -> Tensor:
        return t + self.act(self.act(t, f"{name}.lin1"), f"{name}.lin2")

    def bases(self, x: Tensor, a: Tensor, cosines: Tensor) -> tuple[Tensor, Tensor]:
        envelope = 1 / x - 28 * x**5 + 48 * x**6 - 21 * x**7
        radial, legendre = [], [torch.ones_like(cosines), cosines]
        for order in range(7):
            t = self.zeros[order] * x
            before, bessel = torch.cos(t) / t, torch.sin(t) / t
            for step in range(order):
                before, bessel = bessel, (2 * step + 1) / t * bessel - before
            radial.append(self.norms[order] * bessel)
            if order > 1:
                legendre.append(((2 * order - 1) * cosines * legendre[-1] - (order - 1) * legendre[-2]) / order)
        angular = torch.stack([math.sqrt((2 * order + 1) / (4 * math.pi)) * legendre[order] for order in range(7)], 1)
        sbf = (envelope[:, None] * torch.stack(radial, 1))[a] * angular[:, :, None]
        return envelope * torch.sin(self.w["rbf.freq"] * x), sbf.flatten(1)

    def output(self, m: Tensor, rbf: Tensor, i: Tensor, atoms: int, name: str) -> Tensor:
        t = self.lin(_summed(self.lin(rbf, f"{name}.lin_rbf") * m, i, atoms), f"{name}.lin_up")
        for layer in range(3):
            t = self.act(t, f"{name}.lins.{layer}")
        return self.lin(t, f"{name}.lin").sum()

    def forces(self, batch: dict[str, Tensor]) -> Tensor:
        pos, (j, i), offsets = batch["pos"].clone().requires_grad_(), batch["edges"], batch["cell_offsets"]
        vectors = pos[j] - pos[i] + (offsets.float()[:, None] @ batch["cells"])[:, 0]
        distances = vectors.norm(dim=1, keepdim=True)
        a, b = _triplets(j, i, offsets, len(pos))
        directions = (vectors / distances).detach()
        rbf, sbf = self.bases(distances / 6, a, (directions[a] * directions[b]).sum(1))

        h = f.embedding(batch["atomic_numbers"].long(), self.w["emb.emb.weight"])
        m = self.act(torch.cat([h[i], h[j], self.act(rbf, "emb.lin_rbf")], 1), "emb.lin")
        energy = self.output(m, rbf, i, len(pos), "output_blocks.0")
        for number in range(3):
            name = f"interaction_blocks.{number}"
            p = self.act(m, f"{name}.lin_kj") * self.lin(self.lin(rbf, f"{name}.lin_rbf1"), f"{name}.lin_rbf2")
            p = self.act(p, f"{name}.lin_down")
            q = _summed(p[a] * self.lin(self.lin(sbf, f"{name}.lin_sbf1"), f"{name}.lin_sbf2"), b, len(m))
            t = self.residual(
                self.act(m, f"{name}.lin_ji") + self.act(q, f"{name}.lin_up"), f"{name}.layers_before_skip.0"
            )
            m = self.act(t, f"{name}.lin") + m
            for layer in range(2):
                m = self.residual(m, f"{name}.layers_after_skip.{layer}")
            energy = energy + self.output(m, rbf, i, len(pos), f"output_blocks.{number + 1}")
        return -torch.autograd.grad(energy, pos, create_graph=True)[0]

    def loss(self, batch: dict[str, Tensor]) -> Tensor:
        free = ~batch["fixed"]
        return 50 * (self.forces(batch) - batch["force"] / STD)[free].abs().sum() / free.sum()
