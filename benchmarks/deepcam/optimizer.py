"""DeepCAM's optimisers and learning-rate schedules."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from mlhpc.benchmarks.deepcam.settings import DeepCamHparams

EPS = 1e-6
_ROW = 256  # weights; every tensor then starts on an aligned address


class Lamb(torch.optim.Optimizer):
    """APEX's FusedLAMB with its defaults, for one group of parameters, in six passes over them.

    It moves the weights into one buffer, where each row belongs to one tensor. A single kernel can then apply every
    tensor's trust ratio. The count of steps lives on the device, and the rate may, so that a graph can hold the step.
    The passes move 16 times the weights' size. Fewer would take a kernel of our own, which sums norms as it writes.
    """

    _step_supports_amp_scaling = True  # a step changes nothing while `found_inf` is 1
    found_inf: Tensor | None = None

    def __init__(self, parameters: list[nn.Parameter], betas: Sequence[float], weight_decay: float) -> None:
        defaults = {"lr": 0.0, "betas": tuple(betas), "eps": EPS, "weight_decay": weight_decay}
        super().__init__(parameters, defaults)
        rows = [math.ceil(parameter.numel() / _ROW) for parameter in parameters]
        self._weights, self._updates = (parameters[0].new_zeros(sum(rows), _ROW) for _ in range(2))
        self._owners = torch.repeat_interleave(torch.tensor(rows, device="cpu")).to(self._weights.device)
        self._update_of: dict[Tensor, Tensor] = {}
        for parameter, place, update in zip(
            parameters, self._weights.split(rows), self._updates.split(rows), strict=True
        ):
            layout = parameter.shape, parameter.stride()
            parameter.data = place.as_strided(*layout).copy_(parameter.detach())
            self._update_of[parameter] = update.as_strided(*layout)

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        (group,) = self.param_groups
        weights, decay = group["params"], group["weight_decay"]
        torch.mul(self._weights, decay, out=self._updates)
        self._add_adam_directions(group)
        if unused := [self._update_of[weight] for weight in weights if weight.grad is None]:
            torch._foreach_zero_(unused)

        rates = self._weights.new_ones(len(weights))
        if decay:  # APEX otherwise leaves the trust ratio out
            sizes, lengths = _norms(weights), _norms(list(self._update_of.values()))
            rates = torch.where((sizes > 0) & (lengths > 0), sizes / lengths, rates)
        rates *= group["lr"]
        if self.found_inf is not None:
            rates *= 1 - self.found_inf
        self._weights.addcmul_(self._updates, rates.index_select(0, self._owners)[:, None], value=-1)

    def _add_adam_directions(self, group: dict[str, Any]) -> None:
        """Clip the gradients, advance the moments, and add their quotient to the updates: Adam at a rate of -1."""
        for weight in group["params"]:
            if not self.state[weight]:
                self.state[weight].update(step=0, exp_avg=torch.zeros_like(weight), exp_avg_sq=torch.zeros_like(weight))
        first = self.state[group["params"][0]]  # holds the count for all
        first["step"] = torch.as_tensor(first["step"], dtype=torch.float32, device=self._weights.device)
        first["step"] += 1 if self.found_inf is None else 1 - self.found_inf
        used = [weight for weight in group["params"] if weight.grad is not None]
        gradients = [weight.grad for weight in used]
        torch._fused_adam_(
            [self._update_of[weight] for weight in used],
            gradients,
            [self.state[weight]["exp_avg"] for weight in used],
            [self.state[weight]["exp_avg_sq"] for weight in used],
            [],
            [first["step"]] * len(used),
            lr=-1.0,
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            weight_decay=0.0,
            eps=group["eps"],
            amsgrad=False,
            maximize=False,
            grad_scale=_norms(gradients).norm().clamp(min=1),
            found_inf=self.found_inf,
        )


def _norms(tensors: list[Tensor]) -> Tensor:
    return torch.stack(torch._foreach_norm(tensors))


def make_optimizer(parameters: list[nn.Parameter], hparams: DeepCamHparams) -> torch.optim.Optimizer:
    beta1, beta2 = hparams.optimizer_betas
    if hparams.optimizer == "LAMB":
        return Lamb(parameters, (beta1, beta2), hparams.weight_decay)
    kind = torch.optim.Adam if hparams.optimizer == "Adam" else torch.optim.AdamW
    return kind(parameters, betas=(beta1, beta2), eps=EPS, weight_decay=hparams.weight_decay, fused=True)


def learning_rate(hparams: DeepCamHparams, update: int) -> float:
    """Return the rate of an update, counted from 1.

    As in the reference, warm-up stops one notch short of its goal, and milestones count from its end.
    """
    start, schedule, warmup = hparams.start_lr, hparams.lr_schedule, hparams.lr_warmup_steps
    if schedule is None:
        return start

    def ramp(step: int) -> float:
        factor = hparams.lr_warmup_factor
        return start * (step / warmup if factor == 1 else 1 + (factor - 1) * step / warmup)

    if update < warmup:
        return ramp(update)
    peak = ramp(warmup - 1) if warmup > 1 else start
    if schedule.t_max is not None:
        elapsed = update - max(warmup, 1)
        height = (start if elapsed > schedule.t_max else peak) - schedule.eta_min
        return schedule.eta_min + height * (1 + math.cos(math.pi * elapsed / schedule.t_max)) / 2
    assert schedule.milestones is not None and schedule.decay_rate is not None
    passed = sum(
        milestone + warmup < update if warmup else 1 <= milestone <= update for milestone in schedule.milestones
    )
    return peak * schedule.decay_rate**passed
