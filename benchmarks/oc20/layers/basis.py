"""DimeNet++'s bases. They have no trained parameter, so each comes with its slope and autograd never sees them."""

import math

import numpy as np
import torch
from torch import Tensor, nn


def bessel_zeros(orders: int, count: int) -> np.ndarray:
    """Return the first zeros of j_0 to j_(orders - 1). Each order's zeros lie between the previous order's."""
    from scipy.special import spherical_jn

    rows = [math.pi * np.arange(1, count + orders)]
    for order in range(1, orders):
        low, high = rows[-1][:-1], rows[-1][1:]
        sign = np.sign(spherical_jn(order, low))
        for _ in range(60):
            middle = (low + high) / 2
            before = np.sign(spherical_jn(order, middle)) == sign
            low, high = np.where(before, middle, low), np.where(before, high, middle)
        rows.append(low)
    return np.stack([row[:count] for row in rows])


def _bessel_series(orders: int) -> np.ndarray:
    """Return c[l, k] such that j_l(t) is the real part of exp(it) times the sum of c[l, k] / t^k."""
    series = np.zeros((orders + 1, orders + 2), complex)
    series[0, 1], series[1, 1:3] = -1j, (-1, -1j)
    for order in range(1, orders):
        series[order + 1] = (2 * order + 1) * np.roll(series[order], 1) - series[order - 1]
    return series


def _envelope(x: Tensor) -> tuple[Tensor, Tensor]:
    fourth = x**4
    return 1 / x + fourth * x * (-28 + x * (48 - 21 * x)), -1 / x**2 + fourth * (-140 + x * (288 - 147 * x))


class Bases(nn.Module):
    """The radial and angular bases, in float64 because the closed forms of j_l cancel badly at short distances."""

    zeros: Tensor
    series: Tensor

    def __init__(self, radial: int, spherical: int, cutoff: float) -> None:
        super().__init__()
        self.cutoff, self.spherical = cutoff, spherical
        # The reference's PyTorch froze it by accident, and the convergence points were made so.
        self.freq = nn.Parameter(math.pi * torch.arange(1.0, radial + 1), requires_grad=False)

        zeros, series = bessel_zeros(spherical, radial), _bessel_series(spherical)
        powers = np.arange(series.shape[1])
        scaled = zeros[..., None] ** -powers  # turns powers of 1/t, t = zero * x, into powers of 1/x
        following = (np.exp(1j * zeros) * (series[1:, None] * scaled).sum(-1)).real
        values = series[:-1, None] * scaled * (math.sqrt(2) / np.abs(following))[..., None]
        slopes = 1j * zeros[..., None] * values - np.roll(powers * values, 1, axis=-1)
        table = np.stack([values.real, -values.imag, slopes.real, -slopes.imag]).reshape(4, zeros.size, -1)
        self.register_buffer("zeros", torch.from_numpy(zeros.flatten()), persistent=False)
        self.register_buffer("series", torch.from_numpy(table.transpose(0, 2, 1).copy()), persistent=False)

    def radial(self, distances: Tensor) -> tuple[Tensor, Tensor]:
        """Return the radial basis rbf [E, n], and its derivative with respect to the distance."""
        x, freq = distances.double()[:, None] / self.cutoff, self.freq.double()
        return self._enveloped(x, torch.sin(freq * x), freq * torch.cos(freq * x))

    def bessel(self, distances: Tensor) -> tuple[Tensor, Tensor]:
        """Return the radial factor [E, l * n] of sbf, and its derivative with respect to the distance."""
        x = distances.double()[:, None] / self.cutoff
        terms = x ** -torch.arange(self.series.shape[1], device=x.device) @ self.series
        cos, sin = torch.cos(self.zeros * x), torch.sin(self.zeros * x)
        return self._enveloped(x, terms[0] * cos + terms[1] * sin, terms[2] * cos + terms[3] * sin)

    def _enveloped(self, x: Tensor, value: Tensor, slope: Tensor) -> tuple[Tensor, Tensor]:
        envelope, envelope_slope = _envelope(x)
        return (envelope * value).float(), ((envelope_slope * value + envelope * slope) / self.cutoff).float()

    def angular(self, cosines: Tensor, kept: Tensor) -> Tensor:
        """Return the angular factor of sbf, zero where not `kept`. The order l becomes the last axis but one."""
        orders = [kept.to(cosines.dtype).expand_as(cosines) * math.sqrt(1 / (4 * math.pi))]
        for order in range(1, self.spherical):
            # Bonnet's recursion, for Legendre's polynomials scaled by sqrt((2l + 1) / 4 pi)
            gain = math.sqrt(4 * order**2 - 1) / order
            following = (cosines * orders[-1]).mul_(gain)
            if order > 1:
                following.sub_(orders[-2], alpha=gain * (order - 1) / math.sqrt(4 * (order - 1) ** 2 - 1))
            orders.append(following)
        return torch.stack(orders, dim=-2)
