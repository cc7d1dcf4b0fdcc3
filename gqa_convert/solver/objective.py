"""`LayerObjective`: what the fit is handed for one layer, and the statistics drawn from it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from gqa_convert.solver.attention import Attention

# The first position is the attention sink: few tokens, but much of every head's attention.
_SINK_SHARE = 0.3


class LayerObjective(Protocol):
    """Batches of a layer's inputs, and what its attention should add to the residual."""

    @property
    def learn(self) -> Sequence[int]: ...

    @property
    def held_out(self) -> Sequence[int]: ...

    @property
    def natural(self) -> Sequence[int]:
        """Those of `learn` that are text, and so have the statistics of real use."""

    @property
    def probed(self) -> Sequence[int]:
        """Those of `learn` that show how much each head matters."""

    def inputs(self, batch: int) -> Tensor:
        """(B, T, D)"""

    def positions(self, batch: int) -> Tensor:
        """(1, T) or (B, T)"""

    def target(self, batch: int) -> Tensor:
        """(B, T, D)"""

    def weights(self, batch: int) -> Tensor:
        """(B, T, 1): each token's error is multiplied by this before it is squared."""

    def run(self, attention: Attention, inputs: Tensor, batch: int) -> Tensor:
        """What `attention` adds to the residual. Differentiable in its weights."""

    def head_outputs(self, attention: Attention, batch: int) -> tuple[Tensor, Tensor]:
        """The (B, T, H·d) input of the output projection, and what its output lacks."""

    def vjp(self, attention: Attention, batch: int, cotangent: Tensor) -> tuple[Tensor, Tensor]:
        """The gradient at the keys (B, K, T, d), and the heads' outputs (B, H, T, d)."""


def working_dtype(dtype: torch.dtype) -> torch.dtype:
    """For large products that forgive rounding. A model's bf16 will do, but fp16 could overflow."""
    return dtype if dtype == torch.bfloat16 else torch.float32


def residual(objective: LayerObjective, batch: int, output: Tensor) -> Tensor:
    return (output.detach().float() - objective.target(batch)).mul_(objective.weights(batch))


@torch.no_grad()
def held_out_error(objective: LayerObjective, attention: Attention) -> float:
    dtype = objective.inputs(objective.held_out[0]).dtype
    rounded = attention.to(dtype)
    outputs = ((i, objective.run(rounded, objective.inputs(i), i)) for i in objective.held_out)
    return sum(float(residual(objective, i, output).square().sum()) for i, output in outputs)


@dataclass(frozen=True)
class Moments:
    """Of a layer's inputs."""

    mean: Tensor  # (D,)
    covariance: Tensor  # (D, D)


@torch.no_grad()
def input_moments(objective: LayerObjective) -> tuple[Moments, Moments]:
    """Those of the tokens after the first, and those of what attention looks at."""
    # Sums are taken around a rough mean, because the true one can dwarf the spread.
    origin = objective.inputs(objective.natural[0])[:, 1:].float().mean((0, 1))
    counts = [0, 0]
    sums = origin.new_zeros(2, len(origin))
    squares = origin.new_zeros(2, len(origin), len(origin))
    firsts, natural = [], set(objective.natural)

    def add(which: int, rows: Tensor) -> None:
        rows = rows.float() - origin
        counts[which] += len(rows)
        sums[which] += rows.sum(0)
        squares[which].addmm_(rows.T, rows)

    for batch in objective.learn:
        inputs = objective.inputs(batch)
        if batch in natural:
            add(0, inputs[:, 1:].flatten(0, 1))
        firsts.append(inputs[:, 0].clone())
    add(1, torch.cat(firsts))

    def blend(share: float) -> Moments:
        ordinary, first = (1 - share) / counts[0], share / counts[1]
        mean = ordinary * sums[0] + first * sums[1]
        square = (ordinary * squares[0]).add_(squares[1], alpha=first)
        return Moments(origin + mean, square.addr_(mean, mean, alpha=-1))

    return blend(0), blend(_SINK_SHARE)


@dataclass(frozen=True)
class Sensitivity:
    """How much the layer's output depends on each head."""

    keys: Tensor  # (K, d, d): second moment of the gradient at each token's key
    key_shifts: Tensor  # (K, d): the same, for a shift of all keys at once
    outputs: Tensor  # (H, d, d): second moment of each head's output
    output_means: Tensor  # (H, d): whose square is the part of that which a bias could supply


def estimate_sensitivity(
    objective: LayerObjective, attention: Attention, generator: torch.Generator
) -> Sensitivity:
    """Pull random directions of the output back through the source's attention.

    The squared gradient then estimates the squared error that a small change would cause. It
    is near zero for a head that rests on the sink, which the weights alone cannot show.
    """
    heads, kv_heads, d = len(attention["q"]), attention.kv_heads, attention["q"].shape[1]
    zeros = attention["q"].new_zeros
    found = Sensitivity(
        zeros(kv_heads, d, d), zeros(kv_heads, d), zeros(heads, d, d), zeros(heads, d)
    )
    mass = zeros(())
    dtype = objective.inputs(objective.learn[0]).dtype
    rounded = attention.to(dtype)
    scale = objective.weights(objective.learn[0]).mean()  # keeps gradients within fp16's range
    for batch in objective.probed:
        weights = objective.weights(batch) / scale
        noise = torch.randn(*weights.shape[:2], attention["q"].shape[2], generator=generator)
        keys, outputs = objective.vjp(rounded, batch, noise.to(weights.device) * weights)
        keys, outputs = keys.float(), outputs.float() * weights[:, None]
        found.output_means.add_((outputs * weights[:, None]).sum((0, 2)))
        mass += weights.square().sum()
        found.key_shifts.add_(keys.sum(2).square().sum(0))
        for total, rows in ((found.keys, keys), (found.outputs, outputs)):
            flat = rows.transpose(0, 1).flatten(1, 2)
            total.baddbmm_(flat.mT, flat)
    found.output_means.div_(mass.sqrt())
    if all(one.abs().sum().isfinite() for one in vars(found).values()):
        return found
    # The gradients of very large weights overflow, and then every direction counts alike.
    eye = torch.eye(d, device=mass.device)
    return Sensitivity(
        eye.expand(kv_heads, d, d), zeros(kv_heads, d) + 1, eye.expand(heads, d, d), zeros(heads, d)
    )
