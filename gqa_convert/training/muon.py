"""Muon on whitened inputs, for the attention matrices of a model that is close to its teacher.

There Adam spends its steps on a few sharp directions, and stirs up as much error as it removes.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from gqa_convert.solver.muon import orthogonalised
from gqa_convert.solver.objective import Moments
from gqa_convert.solver.subspace import TINY
from gqa_convert.training.sharding import gathered, placed_like
from gqa_convert.training.whitening import whitener

_MOMENTUM = 0.8
_BLOCK_ROWS = 128  # to orthogonalise whole matrices would take longer than the backward pass
_ROW_POWER = 0.25


@dataclass(frozen=True)
class Matrix:
    weight: Tensor
    whitener: Tensor
    unit: Tensor  # (blocks, 1, 1): the spread of each block's outputs


def matrices(layers: Sequence[nn.Linear], moments: Moments, dtype: torch.dtype) -> list[Matrix]:
    """Of layers that read one input. `dtype` is that of the steps, which need little precision."""
    shared, found = whitener(moments).to(dtype), []
    for layer in layers:
        rows = gathered(layer.weight)
        variances = (rows @ moments.covariance * rows).sum(1).clamp_min(0)
        blocks = variances.view(-1, math.gcd(len(rows), _BLOCK_ROWS), 1).mean(1, keepdim=True)
        # Halfway to the common size, so that a quiet head can grow.
        unit = (blocks / (blocks.mean() + TINY)) ** _ROW_POWER * blocks.mean().sqrt()
        found.append(Matrix(layer.weight, shared, unit))
    return found


class WhitenedMuon(torch.optim.Optimizer):
    def __init__(self, matrices: Sequence[Matrix], peak: float) -> None:
        """A step at the rate r moves a layer's outputs by about r times their spread."""
        super().__init__([one.weight for one in matrices], {"peak": peak})
        self._matrices = matrices

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for one in self._matrices:
            if (gradient := one.weight.grad) is None:
                continue
            state = self.state[one.weight]
            if not state:
                state["momentum"] = torch.zeros_like(gradient)
            average = state["momentum"].lerp_(gradient, 1 - _MOMENTUM)
            direction = gathered(gradient.lerp_(average, _MOMENTUM)).to(one.whitener.dtype)
            blocks = (direction @ one.whitener).unflatten(0, (len(one.unit), -1))
            move = orthogonalised(blocks, blocks.dtype) @ one.whitener * one.unit
            size = self.param_groups[0]["lr"] * max(blocks.shape[1:]) ** 0.5
            one.weight.sub_(placed_like(one.weight, move.flatten(0, 1)), alpha=size)
