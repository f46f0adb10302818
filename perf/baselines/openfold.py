"""An Evoformer block in eager float32 PyTorch, step by step as the supplement and the reference have it.

It stores every attention's logits, and masks them by a broadcast sum. Weights go by the reference's names.
"""

import torch
from torch import Tensor
from torch.nn import functional as f


class PlainEvoformerBlock:
    def __init__(self, weights: dict[str, Tensor], msa_heads: int, pair_heads: int, dropout: bool = True) -> None:
        self.parameters = {name: value.detach().clone().requires_grad_() for name, value in weights.items()}
        self._msa_heads, self._pair_heads, self._dropout = msa_heads, pair_heads, dropout

    def _linear(self, name: str, x: Tensor) -> Tensor:
        return f.linear(x, self.parameters[f"{name}.weight"], self.parameters.get(f"{name}.bias"))

    def _norm(self, name: str, x: Tensor) -> Tensor:
        return f.layer_norm(x, x.shape[-1:], self.parameters[f"{name}.weight"], self.parameters[f"{name}.bias"])

    def _drop(self, x: Tensor, rate: float, shared: int) -> Tensor:
        return x * f.dropout(torch.ones_like(x.narrow(shared, 0, 1)), rate) if self._dropout else x

    def _attention(self, name: str, x: Tensor, heads: int, mask: Tensor, bias: Tensor | None = None) -> Tensor:
        q, k, v = (
            self._linear(f"{name}.linear_{part}", x).unflatten(-1, (heads, -1)).transpose(-2, -3) for part in "qkv"
        )
        logits = (q / q.shape[-1] ** 0.5) @ k.transpose(-1, -2)
        logits += 1e9 * (mask[..., None, None, :] - 1)
        if bias is not None:
            logits += bias.permute(0, 3, 1, 2)[:, None]
        attended = (logits.softmax(-1) @ v).transpose(-2, -3)
        gate = self._linear(f"{name}.linear_g", x).sigmoid().unflatten(-1, (heads, -1))
        return self._linear(f"{name}.linear_o", (attended * gate).flatten(-2))

    def _transition(self, name: str, x: Tensor) -> Tensor:
        hidden = self._linear(f"{name}.linear_1", self._norm(f"{name}.layer_norm", x)).relu()
        return self._linear(f"{name}.linear_2", hidden)

    def _outer_product_mean(self, name: str, m: Tensor, mask: Tensor) -> Tensor:
        m = self._norm(f"{name}.layer_norm", m)
        a, b = (self._linear(f"{name}.linear_{part}", m) * mask[..., None] for part in "12")
        outer = torch.einsum("bsic,bsjd->bijcd", a, b).flatten(-2)
        return self._linear(f"{name}.linear_out", outer) / (torch.einsum("bsi,bsj->bij", mask, mask)[..., None] + 1e-3)

    def _triangle_multiplication(self, name: str, z: Tensor, mask: Tensor, equation: str) -> Tensor:
        z = self._norm(f"{name}.layer_norm_in", z)
        a, b = (
            self._linear(f"{name}.linear_{part}_g", z).sigmoid()
            * mask[..., None]
            * self._linear(f"{name}.linear_{part}_p", z)
            for part in "ab"
        )
        product = self._norm(f"{name}.layer_norm_out", torch.einsum(equation, a, b))
        return self._linear(f"{name}.linear_z", product) * self._linear(f"{name}.linear_g", z).sigmoid()

    def _triangle_attention(self, name: str, z: Tensor, mask: Tensor) -> Tensor:
        z = self._norm(f"{name}.layer_norm", z)
        return self._attention(f"{name}.mha", z, self._pair_heads, mask, self._linear(f"{name}.linear", z))

    def __call__(self, m: Tensor, z: Tensor, msa_mask: Tensor, pair_mask: Tensor) -> tuple[Tensor, Tensor]:
        bias = self._linear("msa_att_row.linear_z", self._norm("msa_att_row.layer_norm_z", z))
        rows = self._norm("msa_att_row.layer_norm_m", m)
        m = m + self._drop(self._attention("msa_att_row.mha", rows, self._msa_heads, msa_mask, bias), 0.15, 1)
        columns = self._norm("msa_att_col.layer_norm_m", m.transpose(1, 2))
        m = m + self._attention("msa_att_col.mha", columns, self._msa_heads, msa_mask.mT).transpose(1, 2)
        m = m + self._transition("core.msa_transition", m)
        z = z + self._outer_product_mean("core.outer_product_mean", m, msa_mask)
        z = z + self._drop(self._triangle_multiplication("core.tri_mul_out", z, pair_mask, "bikc,bjkc->bijc"), 0.25, 1)
        z = z + self._drop(self._triangle_multiplication("core.tri_mul_in", z, pair_mask, "bkic,bkjc->bijc"), 0.25, 1)
        z = z + self._drop(self._triangle_attention("core.tri_att_start", z, pair_mask), 0.25, 1)
        ending = self._triangle_attention("core.tri_att_end", z.transpose(1, 2), pair_mask.mT)
        z = z + self._drop(ending.transpose(1, 2), 0.25, 2)
        return m, z + self._transition("core.pair_transition", z)
