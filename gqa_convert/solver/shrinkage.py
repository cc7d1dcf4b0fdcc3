"""Aims the fit a little beyond its target, to undo the shrinkage of least squares.

A least-squares fit writes less of what it can only partly predict. Every layer errs in that same
direction, so the later ones suffer more from it than from noise of the same size.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from gqa_convert.solver.attention import Attention
from gqa_convert.solver.objective import LayerObjective
from gqa_convert.solver.subspace import TINY

_GAIN_PER_LOSS = 0.7
_MOST_GAIN = 0.25


def compensated(objective: LayerObjective, source: Attention, merged: Attention) -> LayerObjective:
    """The gain follows the share of the output's variance that `merged` loses."""
    lost = total = 0.0
    for batch in objective.held_out:
        inputs, weights = objective.inputs(batch), objective.weights(batch)
        old, new = (
            objective.run(one.to(inputs.dtype), inputs, batch).float() for one in (source, merged)
        )
        lost += _variance(new - old, weights)
        total += _variance(old, weights)
    gain = min(_GAIN_PER_LOSS * lost / (total + TINY), _MOST_GAIN)
    means = [objective.target(one)[:, 1:].float().mean((0, 1)) for one in objective.natural]
    return _Amplified(objective, torch.stack(means).mean(0), gain)


def _variance(outputs: Tensor, weights: Tensor) -> float:
    ordinary = outputs[:, 1:]
    return float(((ordinary - ordinary.mean((0, 1))) * weights[:, 1:]).square().sum())


@dataclass(frozen=True)
class _Amplified:
    """An objective whose targets lie further from their mean, except at the attention sink."""

    inner: LayerObjective
    mean: Tensor
    gain: float

    def _extra(self, target: Tensor) -> Tensor:
        extra = (target - self.mean).mul_(self.gain)
        extra[:, 0] = 0
        return extra

    def target(self, batch: int) -> Tensor:
        target = self.inner.target(batch)
        return self._extra(target).add_(target)

    def head_outputs(self, attention: Attention, batch: int) -> tuple[Tensor, Tensor]:
        heads, lacking = self.inner.head_outputs(attention, batch)
        extra = self._extra(self.inner.target(batch))
        return heads, lacking.add(extra, alpha=1 / attention.spec.multiplier)

    @property
    def learn(self) -> Sequence[int]:
        return self.inner.learn

    @property
    def held_out(self) -> Sequence[int]:
        return self.inner.held_out

    @property
    def natural(self) -> Sequence[int]:
        return self.inner.natural

    @property
    def probed(self) -> Sequence[int]:
        return self.inner.probed

    def inputs(self, batch: int) -> Tensor:
        return self.inner.inputs(batch)

    def positions(self, batch: int) -> Tensor:
        return self.inner.positions(batch)

    def weights(self, batch: int) -> Tensor:
        return self.inner.weights(batch)

    def run(self, attention: Attention, inputs: Tensor, batch: int) -> Tensor:
        return self.inner.run(attention, inputs, batch)

    def vjp(self, attention: Attention, batch: int, cotangent: Tensor) -> tuple[Tensor, Tensor]:
        return self.inner.vjp(attention, batch, cotangent)
