"""Gradient descent on the merged attention, through the real module.

The module is given whitened inputs and matching weights, so all input directions learn at about
the same speed. Each row moves in proportion to its own size, so one rate suits every model.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from gqa_convert.solver.attention import Attention
from gqa_convert.solver.muon import Muon
from gqa_convert.solver.objective import LayerObjective, Moments, residual
from gqa_convert.solver.subspace import matrix_power

_DAMPING = 0.3  # rare input directions are not blown up, as they would overfit
_FREE_RATE = 0.004
_MIXING_RATE = 0.005
_MOMENTUM = 0.8
# With fewer tokens than this for each hidden dimension, a free change would learn mostly noise.
_TOKENS_FOR_FREE = 16
_WARM_UP = 0.08
_GRADIENT_ROOM = 64  # sums over a batch's tokens must fit in fp16
_TINY = 1e-20


def rate_factor(step: int, steps: int) -> float:
    """A short warm-up, then a linear decay."""
    return min((step + 1) / max(_WARM_UP * steps, 1), (1 - step / steps) / (1 - _WARM_UP), 1)


class _Whitening:
    """x = shift + root · z. Without biases to absorb a shift, the mean is scaled instead."""

    def __init__(self, moments: Moments, biased: bool) -> None:
        self.shift = moments.mean * biased
        offset = moments.mean - self.shift
        square = moments.covariance.addr(offset, offset)
        spread = square.diagonal().clamp_min(0)
        damping = _DAMPING * spread + 1e-4 * spread.mean() + _TINY
        self.root = torch.linalg.cholesky(square + damping.diag())
        eye = torch.eye(len(square), device=square.device)
        self.inverse = torch.linalg.solve_triangular(self.root, eye, upper=False)

    def enter(self, attention: Attention) -> Attention:
        new = {name: attention[name] @ self.root for name in "qkv"}
        biased = [name for name in "qkv" if f"{name}_bias" in attention.parts]
        return attention.updated(
            new | {f"{n}_bias": attention[f"{n}_bias"] + attention[n] @ self.shift for n in biased}
        )

    def leave(self, attention: Attention) -> Attention:
        new = {name: attention[name] @ self.inverse for name in "qkv"}
        biased = [name for name in "qkv" if f"{name}_bias" in attention.parts]
        return attention.updated(
            new | {f"{n}_bias": attention[f"{n}_bias"] - new[n] @ self.shift for n in biased}
        )


@dataclass(frozen=True)
class _Matrix:
    """A weight's `free` change and a mixture of the rows in `basis`, in units of each row's size.

    The mixture has few parameters and learns quickly; it is the change in A, B, P and R.
    """

    unit: Tensor
    start: Tensor
    rounded: Tensor  # `start` in the model's type, which then need not be made at every step
    free: Tensor | None
    mixing: Tensor
    basis: Tensor

    @classmethod
    def of(cls, weight: Tensor, rows: Tensor, dtype: torch.dtype, free: bool) -> "_Matrix":
        size = weight.square().mean(-1, keepdim=True)
        # Halfway to the common size, so that rows which the pooling emptied can grow again.
        unit = (size * size.mean()).pow(0.25) + 1e-3 * size.mean().sqrt() + _TINY
        rows = torch.nn.functional.normalize(rows, dim=-1)
        basis = (
            matrix_power(rows @ rows.mT, -0.5, 0.05) @ rows * (rows.shape[2] / rows.shape[1]) ** 0.5
        )
        mixing = weight.new_zeros(*weight.shape[:2], rows.shape[1])
        change = torch.zeros_like(weight, requires_grad=True) if free else None
        basis = basis.nan_to_num().to(dtype)
        return cls(unit, weight, weight.to(dtype), change, mixing.requires_grad_(), basis)

    def value(self, dtype: torch.dtype) -> Tensor:
        if self.free is not None:
            start = self.start.addcmul(self.free, self.unit)
        else:
            start = self.rounded if dtype == self.rounded.dtype else self.start
        mixing = (self.mixing * self.unit).to(dtype)
        return torch.baddbmm(start.to(dtype), mixing, self.basis.to(dtype))


def refine(
    start: Attention,
    source: Attention,
    objective: LayerObjective,
    moments: Moments,
    order: Sequence[int],
) -> Attention:
    """One step for each batch of `order`. `source` has its heads in `start`'s order."""
    dtype = objective.inputs(order[0]).dtype
    whitening = _Whitening(moments, "q_bias" in start.parts)
    whiten = whitening.inverse.T.to(dtype)
    start = whitening.enter(start)
    tokens = sum(objective.weights(batch).numel() for batch in set(order))
    free = tokens >= _TOKENS_FOR_FREE * len(whiten)
    matrices = {}
    for name in "qkvo":
        rows = source[name] if name == "o" else source[name] @ whitening.root
        matrices[name] = _Matrix.of(
            start[name], rows.reshape(len(start[name]), -1, rows.shape[2]), dtype, free
        )
    vectors = {
        name: part.clone().requires_grad_()
        for name, part in start.parts.items()
        if name not in matrices
    }
    groups = [
        {"params": [one.free for one in matrices.values() if free], "lr": _FREE_RATE},
        *(
            {"params": [one], "lr": _FREE_RATE * _vector_unit(name, start)}
            for name, one in vectors.items()
        ),
    ]
    adam = torch.optim.Adam(groups, betas=(_MOMENTUM, 0.97), eps=1e-12, fused=True)
    rates = [group["lr"] for group in adam.param_groups]
    muon = Muon([one.mixing for one in matrices.values()], _MOMENTUM, dtype)
    spec = start.spec
    del start

    def current(dtype: torch.dtype) -> Attention:
        parts = {name: one.value(dtype) for name, one in matrices.items()}
        return Attention(parts | {name: one.to(dtype) for name, one in vectors.items()}, spec)

    for step, batch in enumerate(order):
        inputs = (objective.inputs(batch) - whitening.shift).to(dtype) @ whiten
        with torch.enable_grad():
            output = objective.run(current(dtype), inputs, batch)
        gradient = residual(objective, batch, output).mul_(objective.weights(batch))
        # Every batch pulls equally hard, so that one odd window cannot dominate.
        gradient /= gradient.square().mean().sqrt() * _GRADIENT_ROOM + _TINY
        output.backward(gradient.to(output.dtype))
        factor = rate_factor(step, len(order))
        for group, rate in zip(adam.param_groups, rates, strict=True):
            group["lr"] = rate * factor
        adam.step()
        adam.zero_grad()
        muon.step(_MIXING_RATE * factor)
    adam.state.clear()
    return whitening.leave(current(torch.float32).map(Tensor.detach))


def _vector_unit(name: str, whitened: Attention) -> float:
    """A gain is near one, and a bias counts as one more input of a matrix."""
    if name.endswith("gain"):
        return 1.0
    return float(whitened[name[0]].square().sum(-1).mean().sqrt()) * 0.2
