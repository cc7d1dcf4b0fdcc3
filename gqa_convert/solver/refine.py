"""Gradient descent on the merged attention, through the real module.

The module is given whitened inputs and matching weights, so all input directions learn at about
the same speed. Each row moves in proportion to its own size, so one rate suits every model.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from gqa_convert.solver.attention import Attention
from gqa_convert.solver.muon import Muon
from gqa_convert.solver.objective import LayerObjective, Moments, residual, working_dtype
from gqa_convert.solver.subspace import matrix_power

_READERS = ("q", "k", "v")  # the weights that read the layer's input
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

    def __init__(self, moments: Moments, biased: bool, dtype: torch.dtype) -> None:
        self.shift = moments.mean * biased
        offset = moments.mean - self.shift
        square = moments.covariance.addr(offset, offset)
        spread = square.diagonal().clamp_min(0)
        damping = _DAMPING * spread + 1e-4 * spread.mean() + _TINY
        root = torch.linalg.cholesky(square + damping.diag())
        eye = torch.eye(len(square), device=square.device)
        self.inverse = torch.linalg.solve_triangular(root, eye, upper=False).to(dtype)
        self._root = root.to(dtype)

    def whitened(self, attention: Attention) -> Attention:
        root = self._root
        weights = {name: (attention[name].to(root.dtype) @ root).float() for name in "qkv"}
        return self._shifted(attention, 1).updated(weights)

    def changed(self, start: Attention, changes: Mapping[str, Tensor]) -> Attention:
        """`start`, after its whitened form has had these changes. Only they are rounded."""
        shifted, inverse = self._shifted(start, 1), self.inverse
        parts = {
            name: shifted[name] + (one.to(inverse.dtype) @ inverse if name in _READERS else one)
            for name, one in changes.items()
        }
        return self._shifted(start.updated(parts), -1)

    def _shifted(self, attention: Attention, sign: int) -> Attention:
        biased = [name for name in _READERS if f"{name}_bias" in attention.parts]
        shift = sign * self.shift
        return attention.updated(
            {f"{n}_bias": attention[f"{n}_bias"] + attention[n] @ shift for n in biased}
        )


@dataclass(frozen=True)
class _Matrix:
    """A weight's change: a mixture of the rows in `basis`, and maybe a `free` part.

    Both are in units of each row's size. The mixture has few parameters and learns quickly; it is
    the change in the maps of the closed form.
    """

    unit: Tensor
    free: Tensor | None
    mixing: Tensor
    basis: Tensor

    @classmethod
    def of(cls, weight: Tensor, rows: Tensor, dtype: torch.dtype, free: bool) -> _Matrix:
        size = weight.square().mean(-1, keepdim=True)
        # Halfway to the common size, so that rows which the pooling emptied can grow again.
        unit = (size * size.mean()).pow(0.25) + 1e-3 * size.mean().sqrt() + _TINY
        rows = torch.nn.functional.normalize(rows.reshape(len(weight), -1, rows.shape[2]), dim=-1)
        count, length = rows.shape[1:]
        basis = matrix_power(rows @ rows.mT, -0.5, 0.05) * (length / count) ** 0.5 @ rows
        return cls(
            unit,
            torch.zeros_like(weight, requires_grad=True) if free else None,
            weight.new_zeros(*weight.shape[:2], count).requires_grad_(),
            basis.nan_to_num().to(dtype),
        )

    def change(self) -> Tensor:
        dtype = self.basis.dtype
        mixture = (self.mixing * self.unit).to(dtype) @ self.basis
        return mixture if self.free is None else mixture + (self.free * self.unit).to(dtype)


def refine(
    start: Attention,
    source: Attention,
    objective: LayerObjective,
    moments: Moments,
    order: Sequence[int],
) -> Attention:
    """One step for each batch of `order`. `source` has its heads in `start`'s order."""
    dtype = objective.inputs(order[0]).dtype
    whitening = _Whitening(moments, "q_bias" in start.parts, working_dtype(dtype))
    whiten = whitening.inverse.T.to(dtype)
    tokens = sum(objective.weights(batch).numel() for batch in set(order))
    free = tokens >= _TOKENS_FOR_FREE * len(whiten)
    base, rows = whitening.whitened(start), whitening.whitened(source)
    matrices = {name: _Matrix.of(base[name], rows[name], dtype, free) for name in "qkvo"}
    vectors = {
        name: torch.zeros_like(part, requires_grad=True)
        for name, part in base.parts.items()
        if name not in matrices
    }
    groups = [
        {"params": [one.free for one in matrices.values() if free], "lr": _FREE_RATE},
        *(
            {"params": [one], "lr": _FREE_RATE * _vector_unit(name, base)}
            for name, one in vectors.items()
        ),
    ]
    adam = torch.optim.Adam(groups, betas=(_MOMENTUM, 0.97), eps=1e-12, fused=True)
    rates = [group["lr"] for group in adam.param_groups]
    muon = Muon([one.mixing for one in matrices.values()], _MOMENTUM, working_dtype(dtype))
    base = base.updated({name: base[name].to(dtype) for name in matrices})
    del rows

    def changes() -> dict[str, Tensor]:
        return {name: one.change() for name, one in matrices.items()} | vectors

    for step, batch in enumerate(order):
        inputs = (objective.inputs(batch) - whitening.shift).to(dtype) @ whiten
        with torch.enable_grad():
            current = base.updated({name: base[name] + one for name, one in changes().items()})
            output = objective.run(current.to(dtype), inputs, batch)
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
    return whitening.changed(start, {name: one.detach() for name, one in changes().items()})


def _vector_unit(name: str, whitened: Attention) -> float:
    """A gain is near one, and a bias counts as one more input of a matrix."""
    if name.endswith("gain"):
        return 1.0
    return float(whitened[name[0]].square().sum(-1).mean().sqrt()) * 0.2
