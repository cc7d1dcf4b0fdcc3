"""Which optimizer moves each weight, at what rate, and the schedule of those rates."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor, nn

from gqa_convert.architectures.spec import ModelSpec
from gqa_convert.solver.objective import working_dtype
from gqa_convert.solver.refine import rate_factor
from gqa_convert.training.models import StudentTeacher
from gqa_convert.training.muon import BlockMuon
from gqa_convert.training.sharding import gathered

# Adam moves each weight by about the rate, so the rate is a share of the weights' size. A layer's
# output sums one such move for each input, so the share is this number over the width.
_RELATIVE_RATE = 1.0
# The rate that suits a pooled model adds more noise to a fitted one than there is left to gain.
_FITTED_SHARE = 0.35
_WARM_UP_STEPS = 10  # Adam's first moves are its largest, and can wipe out retrieval
_RATES_PER_DOUBLING = 2  # weights of one rate and device share one launch of the fused kernel


class Optimizers:
    """Muon for the matrices that have `units`, and Adam for all other weights."""

    def __init__(
        self,
        models: StudentTeacher,
        units: Mapping[Tensor, Tensor],
        spec: ModelSpec,
        rate: float | None,
        share: float,
    ) -> None:
        """`rate` is one peak rate for Adam's weights. Without it, each gets `share` of its own."""
        share *= _FITTED_SHARE if units else 1
        self._parts: list[torch.optim.Optimizer] = []
        if rest := [one for one in models.trained.values() if one not in units]:
            self._parts.append(_adam(rest, spec, rate, share))
        if units:
            peak, dtype = share * _RELATIVE_RATE / spec.hidden, working_dtype(models.student.dtype)
            self._parts.append(BlockMuon(units, peak, dtype))
        self._groups = [(part, group) for part in self._parts for group in part.param_groups]
        self._owners = {one: part for part, group in self._groups for one in group["params"]}

    def state(self, weight: Tensor) -> dict[str, Tensor]:
        found: dict[str, Tensor] = self._owners[weight].state[weight]
        return found

    def step(self, step: int, steps: int) -> None:
        factor = min(rate_factor(step, steps), (step + 1) / _WARM_UP_STEPS)
        for _, group in self._groups:
            group["lr"] = group["peak"] * factor
        for part in self._parts:
            part.step()

    def zero_grad(self) -> None:
        for part in self._parts:
            part.zero_grad()


def _adam(
    weights: Iterable[nn.Parameter], spec: ModelSpec, rate: float | None, share: float
) -> torch.optim.Adam:
    groups: dict[tuple[float, torch.device], list[nn.Parameter]] = defaultdict(list)
    for weight in weights:
        groups[
            rate or share * _rounded(_rate(gathered(weight), spec.hidden)), weight.device
        ].append(weight)
    return torch.optim.Adam(
        [{"params": params, "peak": peak} for (peak, _), params in groups.items()],
        betas=(0.9, 0.98),
        eps=1e-10,
        fused=True,
    )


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
