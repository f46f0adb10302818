"""The updates of a block that are not attention: transitions, the outer product and triangle multiplications."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from mlhpc.benchmarks.openfold.network.layers import Norm, Projection, chunk_rows, chunks, joined, lean, stacked


class Transition(nn.Module):
    """Alg. 9 and 15."""

    def __init__(self, width: int, widening: int) -> None:
        super().__init__()
        self.layer_norm = Norm(width)
        self.linear_1 = Projection(width, widening * width, "relu")
        self.linear_2 = Projection(widening * width, width, "zero")

    def _widen(self, rows: Tensor) -> Tensor:
        return self.linear_1(self.layer_norm(rows).flatten(0, 2))  # a view of the result would make `relu_` costly

    def forward(self, values: Tensor) -> Tensor:
        return joined([self.linear_2(lean(self._widen, part).relu_()).view(part.shape) for part in chunks(values)])


class OuterProductMean(nn.Module):
    """Alg. 10. As in the reference, the last layer's bias is divided too: with no rows at all, by 0.001."""

    def __init__(self, width: int, pair_width: int, outer_width: int) -> None:
        super().__init__()
        self.layer_norm = Norm(width)
        self.linear_1 = Projection(width, outer_width)
        self.linear_2 = Projection(width, outer_width)
        self.linear_out = Projection(outer_width**2, pair_width, "zero")

    def _project_products(self, right: Tensor, left: Tensor) -> Tensor:
        products = left.flatten(2).mT @ right.flatten(2)
        products = products.view(len(left), *left.shape[2:], *right.shape[2:]).transpose(2, 3)
        return functional.linear(products.flatten(3), self.linear_out.weight)

    def forward(self, m: Tensor, mask: Tensor, shared_rows: Tensor) -> Tensor:
        """`shared_rows` [B, N, N, 1] counts the rows that are unmasked at both residues."""
        projection = stacked(self.linear_1, self.linear_2)
        factors = [lean(lambda rows: functional.linear(self.layer_norm(rows), *projection), part) for part in chunks(m)]
        left, right = joined(factors).chunk(2, -1)
        scale = 2.0 ** m.shape[1].bit_length()  # keeps the sum over the rows within float16, and rounds nothing
        mask = mask[..., None].to(left.dtype)
        left, right = left * (mask / scale), right * mask
        sizes = chunk_rows(shared_rows.expand(-1, -1, -1, self.linear_out.out_features))
        sums = joined([lean(self._project_products, right, part) for part in chunks(left, sizes, dim=2)])
        return (self.linear_out.bias.add(sums, alpha=scale) / (shared_rows + 1e-3)).to(sums.dtype)


class TriangleMultiplication(nn.Module):
    """Alg. 11 and 12. The factors are made with their channels first, which is how their product needs them."""

    def __init__(self, width: int, outgoing: bool) -> None:
        super().__init__()
        self._outgoing = outgoing
        self.linear_a_p = Projection(width, width)
        self.linear_a_g = Projection(width, width, "gate")
        self.linear_b_p = Projection(width, width)
        self.linear_b_g = Projection(width, width, "gate")
        self.linear_g = Projection(width, width, "gate")
        self.linear_z = Projection(width, width, "zero")
        self.layer_norm_in = Norm(width)
        self.layer_norm_out = Norm(width)

    def _gated_update(self, rows: Tensor, product: Tensor) -> Tensor:
        gate = self.linear_g(self.layer_norm_in(rows)).sigmoid()
        return gate * self.linear_z(self.layer_norm_out(product.permute(0, 2, 3, 1)))

    def forward(self, z: Tensor, residue_mask: Tensor) -> Tensor:
        samples, length = residue_mask.shape
        weight, bias = stacked(self.linear_a_p, self.linear_b_p, self.linear_a_g, self.linear_b_g)

        def project(rows: Tensor) -> Tensor:
            normed = self.layer_norm_in(rows).flatten(1, 2)
            return torch.baddbmm(bias[:, None], weight.expand(samples, -1, -1), normed.mT)

        sizes = chunk_rows(z)
        parts = chunks(z, sizes)
        factors = [functional.glu(lean(project, part), 1).unflatten(2, (-1, length)).chunk(2, 1) for part in parts]
        left, right = (joined(side, 2) for side in zip(*factors, strict=True))
        mask = residue_mask[:, None, None].to(left.dtype)
        product = (left * mask) @ right.mT if self._outgoing else (left.mT * mask) @ right
        pairs = zip(parts, chunks(product, sizes, dim=2), strict=True)
        return joined([lean(self._gated_update, *pair) for pair in pairs])
