"""A loss between the student's and the teacher's hidden states, after every block.

The KL tells a block about each token only through the blocks above it, in a few sharp directions.
The states give it a target in all of them, so fewer tokens average out the noise.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from gqa_convert.architectures.calls import main_output
from gqa_convert.runtime.lazy_model import LazyModel
from gqa_convert.solver.subspace import TINY
from gqa_convert.training.sharding import gathered

_WEIGHT = 10  # of the blocks' mean relative squared error, beside the KL
_COMPARED_TOKENS, _ALIKE = 1024, 0.9
_LEAST_SPREAD = 1e-3  # of a state's squared size, for windows whose tokens are all alike


def states_are_comparable(student: LazyModel, teacher: LazyModel) -> bool:
    """A relative of the source has much the same embeddings. Another model has its own basis."""
    ours, theirs = (
        gathered(one.module.get_input_embeddings().weight) for one in (student, teacher)
    )
    rows = min(len(ours), len(theirs), _COMPARED_TOKENS)
    ours, theirs = (one[:rows].to("cpu", torch.float32).flatten() for one in (ours, theirs))
    return ours.shape == theirs.shape and bool(torch.cosine_similarity(ours, theirs, 0) > _ALIKE)


class StateMatching:
    """Give `keep` the teacher's states of one batch, and then `compare` the student's."""

    def __init__(self) -> None:
        self._wanted: list[Tensor] = []
        self.surrogates: list[Tensor] = []  # their gradients add up to that of the summed loss

    def keep(self, states: Tensor) -> None:
        self._wanted.append(states)

    def compare(self, states: Tensor) -> None:
        blocks = len(self._wanted) + len(self.surrogates)
        wanted = self._wanted.pop(0).to(states.device, torch.float32)
        with torch.no_grad():
            # A window's first token is a sink, which would dominate the mean.
            spread = (wanted - wanted[:, 1:].mean(1, keepdim=True)).square().sum(-1, keepdim=True)
            spread += _LEAST_SPREAD * wanted.square().sum(-1, keepdim=True) + TINY
            gradient = (states - wanted).mul_(2 * _WEIGHT / blocks).div_(spread)
        self.surrogates.append((states * gradient).sum())


@contextmanager
def watching(blocks: nn.ModuleList, take: Callable[[Tensor], None]) -> Iterator[None]:
    def hook(_block: nn.Module, _args: object, output: Any) -> None:
        take(main_output(output))

    with ExitStack() as stack:
        for block in blocks:
            stack.enter_context(block.register_forward_hook(hook))
        yield
