"""DeepCAM's optimisers and learning-rate schedules."""

import math
from collections.abc import Sequence

import torch
from torch import nn

from mlhpc.benchmarks.deepcam.settings import Hyperparameters

EPS = 1e-6


class Lamb(torch.optim.Optimizer):
    """APEX's FusedLAMB with its defaults, for one group of parameters.

    The count of steps lives on the device, and the rate may, so that a CUDA graph can hold the step.
    """

    def __init__(self, parameters: list[nn.Parameter], betas: Sequence[float], weight_decay: float) -> None:
        super().__init__(parameters, {"lr": 0.0, "betas": tuple(betas), "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        (group,) = self.param_groups
        weights, (beta1, beta2), decay = group["params"], group["betas"], group["weight_decay"]
        states = [self.state[weight] for weight in weights]
        for weight, state in zip(weights, states, strict=True):
            if not state:
                state.update(step=0, exp_avg=torch.zeros_like(weight), exp_avg_sq=torch.zeros_like(weight))
        step = states[0]["step"] = torch.as_tensor(states[0]["step"], device=weights[0].device).add_(1)
        gradients = [weight.grad for weight in weights]
        means, squares = ([state[name] for state in states] for name in ("exp_avg", "exp_avg_sq"))

        torch._foreach_mul_(gradients, 1 / torch.stack(torch._foreach_norm(gradients)).norm().clamp(min=1))
        torch._foreach_lerp_(means, gradients, 1 - beta1)
        torch._foreach_mul_(squares, beta2)
        torch._foreach_addcmul_(squares, gradients, gradients, 1 - beta2)

        # The gradients are spent, so their memory takes the updates.
        updates, root = gradients, (1 - beta2 ** step.double()).sqrt().float()
        factor = root / (1 - beta1 ** step.double()).float()  # both bias corrections
        torch._foreach_copy_(updates, squares)
        torch._foreach_sqrt_(updates)
        torch._foreach_add_(updates, EPS * root, alpha=1)  # without alpha, PyTorch reads the tensor back as a number
        torch._foreach_reciprocal_(updates)
        torch._foreach_mul_(updates, means)
        torch._foreach_mul_(updates, factor)
        ratios = factor.new_ones(len(weights))
        if decay:  # APEX otherwise leaves the trust ratio out
            torch._foreach_add_(updates, weights, alpha=decay)
            sizes, lengths = torch.stack(torch._foreach_norm(weights)), torch.stack(torch._foreach_norm(updates))
            ratios = torch.where((sizes > 0) & (lengths > 0), sizes / lengths, ratios)
        torch._foreach_addcmul_(weights, updates, (ratios * group["lr"]).unbind(), -1)


def make_optimizer(parameters: list[nn.Parameter], hparams: Hyperparameters) -> torch.optim.Optimizer:
    beta1, beta2 = hparams.optimizer_betas
    if hparams.optimizer == "LAMB":
        return Lamb(parameters, (beta1, beta2), hparams.weight_decay)
    kind = torch.optim.Adam if hparams.optimizer == "Adam" else torch.optim.AdamW
    return kind(parameters, betas=(beta1, beta2), eps=EPS, weight_decay=hparams.weight_decay, fused=True)


def learning_rate(hparams: Hyperparameters, update: int) -> float:
    """The rate of an update, counted from 1.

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
