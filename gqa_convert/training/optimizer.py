"""Adam, with a rate for each weight, and the schedule of those rates."""

import math
from collections import defaultdict

import torch
from torch import Tensor, nn

from gqa_convert.architectures.spec import ModelSpec
from gqa_convert.solver.refine import rate_factor
from gqa_convert.training.sharding import gathered

# Adam moves each weight by about the rate, so the rate is a share of the weights' size. A layer's
# output sums one such move for each input, so the share is this number over the width.
_RELATIVE_RATE = 1.0
_WARM_UP_STEPS = 10  # Adam's first moves are its largest, and can wipe out retrieval
_RATES_PER_DOUBLING = 2  # weights of one rate and device share one launch of the fused kernel


def make_adam(
    weights: dict[str, nn.Parameter], spec: ModelSpec, rate: float | None, share: float
) -> torch.optim.Adam:
    """`rate` is one peak rate for all weights. Without it, each gets `share` of its own."""
    groups: dict[tuple[float, torch.device], list[nn.Parameter]] = defaultdict(list)
    for weight in weights.values():
        groups[
            rate or share * _rounded(_rate(gathered(weight), spec.hidden)), weight.device
        ].append(weight)
    return torch.optim.Adam(
        [{"params": params, "peak": peak} for (peak, _), params in groups.items()],
        betas=(0.9, 0.98),
        eps=1e-10,
        fused=True,
    )


def set_rates(adam: torch.optim.Adam, step: int, steps: int) -> None:
    factor = min(rate_factor(step, steps), (step + 1) / _WARM_UP_STEPS)
    for group in adam.param_groups:
        group["lr"] = group["peak"] * factor


def clip_gradients(weights: list[nn.Parameter], divisor: float) -> Tensor:
    """Divide the gradients by `divisor` and clip them to norm 1. Returns their norm before."""
    norm = gathered(nn.utils.get_total_norm([one.grad for one in weights if one.grad is not None]))
    nn.utils.clip_grads_with_norm_(weights, 1.0, norm.clamp_min(divisor))
    return norm


def _rate(weight: Tensor, hidden: int) -> float:
    # Biases may start at zero and gains near one, so vectors get the size of a usual matrix.
    size = float(weight.detach().square().mean().sqrt()) if weight.ndim > 1 else hidden**-0.5
    return float(_RELATIVE_RATE * size / hidden)


def _rounded(rate: float) -> float:
    return rate and float(2 ** (round(math.log2(rate) * _RATES_PER_DOUBLING) / _RATES_PER_DOUBLING))
