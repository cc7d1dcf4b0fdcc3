"""The statistics of what each attention projection reads, from which its updates are whitened."""

from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass

import torch
from accelerate import Accelerator
from torch import Tensor, nn

from gqa_convert.architectures.family import Family
from gqa_convert.runtime.activations import Batch
from gqa_convert.runtime.lazy_model import LazyModel
from gqa_convert.solver.objective import Moments
from gqa_convert.solver.subspace import TINY
from gqa_convert.training.precision import autocast

_DAMPING = 0.1  # of the mean variance, so that rare directions are not blown up
_POWER = 0.25  # it is applied on both sides of the orthogonalisation
_MEAN = 1


def projections(blocks: nn.ModuleList, family: Family) -> list[list[nn.Linear]]:
    """Attention's linear layers, in groups that read the same input."""
    groups: dict[tuple[int, bool, int], list[nn.Linear]] = {}
    for index, block in enumerate(blocks):
        for name, layer in block.get_submodule(family.attention).named_children():
            if isinstance(layer, nn.Linear):
                key = index, name == family.output, layer.in_features
                groups.setdefault(key, []).append(layer)
    return list(groups.values())


@dataclass
class _Sums:
    """Taken around the first window's mean, because the true one can dwarf the spread."""

    count: int = 0
    parts: tuple[Tensor, Tensor, Tensor] | None = None

    def add(self, _layer: nn.Module, args: tuple[Tensor, ...]) -> None:
        # A window's first token is a sink, whose states are unlike all others.
        rows = args[0][:, 1:].flatten(0, -2).float()
        if self.parts is None:
            width = rows.shape[1]
            self.parts = rows.mean(0), rows.new_zeros(width), rows.new_zeros(width, width)
        origin, total, squares = self.parts
        rows = rows - origin
        total.add_(rows.sum(0))
        squares.addmm_(rows.T, rows)
        self.count += len(rows)

    def moments(self, accelerator: Accelerator) -> Moments:
        assert self.parts is not None
        (origin, total, squares), self.parts = self.parts, None
        offset = total / self.count
        covariance = squares.div_(self.count).addr_(offset, offset, alpha=-1)
        # Processes that differed in the last digit would drift apart.
        return Moments(*(accelerator.reduce(one, "mean") for one in (origin + offset, covariance)))


@torch.no_grad()
def input_sums(
    network: LazyModel, layers: Sequence[nn.Linear], batches: Iterable[Batch]
) -> list[_Sums]:
    sums = [_Sums() for _ in layers]
    with autocast(network), ExitStack() as stack:
        for layer, one in zip(layers, sums, strict=True):
            stack.enter_context(layer.register_forward_pre_hook(one.add))
        for batch in batches:
            network.final_hidden(batch.tokens, batch.positions)
    return sums


def whitener(moments: Moments) -> Tensor:
    """(D, D). A move of unit size in each entry of `move @ whitener` has outputs of unit spread."""
    variance = moments.covariance.diagonal().mean() + TINY
    covariance, mean = moments.covariance / variance, moments.mean / variance.sqrt()
    # The mean is whitened in full: a step along it shifts the output of every token at once.
    mean = mean * (mean.norm().clamp(1, 30) if _MEAN else 1)
    values, vectors = torch.linalg.eigh(covariance.addr(mean, mean).nan_to_num_(0, 0, 0))
    matrix: Tensor = vectors * (values.clamp_min(0) + _DAMPING) ** -_POWER @ vectors.T
    return matrix / ((matrix @ moments.covariance * matrix).sum().sqrt() + TINY)
