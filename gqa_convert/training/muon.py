"""Muon for the attention matrices of a model that is close to its teacher.

There Adam spends its steps on a few sharp directions, and stirs up as much error as it removes.
Whitening the inputs as well, as the fit does, gains nothing more.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack

import torch
from torch import Tensor, nn

from gqa_convert.runtime.activations import Batch
from gqa_convert.runtime.lazy_model import LazyModel
from gqa_convert.solver.muon import orthogonalised
from gqa_convert.solver.subspace import TINY
from gqa_convert.training.precision import autocast
from gqa_convert.training.sharding import gathered, placed_like

_MOMENTUM = 0.8
_BLOCK_ROWS = 128  # to orthogonalise whole matrices would take longer than the backward pass


@torch.no_grad()
def step_units(
    network: LazyModel, layers: Sequence[nn.Linear], batches: Iterable[Batch]
) -> list[Tensor]:
    """Each layer's `step_unit` on this text."""
    variances: dict[nn.Module, list[tuple[Tensor, Tensor]]] = defaultdict(list)

    def note(layer: nn.Module, args: tuple[Tensor, ...], output: Tensor) -> None:
        # A window's first token is a sink, whose states are unlike all others.
        inputs, outputs = (one[:, 1:].flatten(0, -2).float().var(0) for one in (args[0], output))
        variances[layer].append((inputs, outputs))

    with autocast(network), ExitStack() as stack:
        for layer in layers:
            stack.enter_context(layer.register_forward_hook(note))
        for batch in batches:
            network.final_hidden(batch.tokens, batch.positions)
    return [
        step_unit(*(torch.stack(one).mean(0) for one in zip(*variances[layer], strict=True)))
        for layer in layers
    ]


def step_unit(inputs: Tensor, outputs: Tensor) -> Tensor:
    """(blocks, 1, 1): the size of random weights that would give these variances of a layer.

    The weights' own size says less, as a fit leaves large ones in directions that no input takes.
    """
    blocks = outputs.view(-1, math.gcd(len(outputs), _BLOCK_ROWS), 1).mean(1, keepdim=True)
    # Halfway to the common size, so that a quiet head can grow.
    return (blocks.sqrt() * blocks.mean().sqrt() / (inputs.sum() + TINY)).sqrt()


class BlockMuon(torch.optim.Optimizer):
    """Orthogonalises each block of a matrix's rows, and moves it by about the rate in its unit."""

    def __init__(self, units: Mapping[Tensor, Tensor], peak: float, dtype: torch.dtype) -> None:
        """`dtype` is that of the steps, which need little precision."""
        super().__init__(list(units), {"peak": peak})
        self._units, self._dtype = units, dtype

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for weight, unit in self._units.items():
            if (gradient := weight.grad) is None:
                continue
            if not (state := self.state[weight]):
                state["momentum"] = torch.zeros_like(gradient)
            average = state["momentum"].lerp_(gradient, 1 - _MOMENTUM)
            blocks = gathered(gradient.lerp_(average, _MOMENTUM)).unflatten(0, (len(unit), -1))
            move = (orthogonalised(blocks, self._dtype) * unit).flatten(0, 1)
            size = self.param_groups[0]["lr"] * max(blocks.shape[1:]) ** 0.5
            weight.sub_(placed_like(weight, move), alpha=size)
