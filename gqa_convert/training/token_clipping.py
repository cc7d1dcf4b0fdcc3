"""Gradient clipping for each token, all through the backward pass.

Sharp attention amplifies a few tokens' gradients a hundredfold, and they then set the whole
update. Clipping the update's norm only makes that noise smaller, along with everything else.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from gqa_convert.architectures.calls import main_output
from gqa_convert.architectures.family import Family
from gqa_convert.training.models import projections

_LIMIT = 1.0  # in mean norms of the token's own window, so batching does not change it


def clipped_modules(blocks: nn.ModuleList, family: Family) -> list[nn.Module]:
    """The blocks, and the projections that feed their attention."""
    return [*blocks, *(one for name, one in projections(blocks, family) if name != family.output)]


@contextmanager
def clipping_tokens(modules: Sequence[nn.Module]) -> Iterator[None]:
    """The gradients of what these modules return meanwhile are clipped, whenever they come."""
    with ExitStack() as stack:
        for module in modules:
            stack.enter_context(module.register_forward_hook(_watch))
        yield


def _watch(_module: nn.Module, _args: object, output: Any) -> None:
    if (states := main_output(output)).requires_grad:
        states.register_hook(_clipped)


def _clipped(gradient: Tensor) -> Tensor:
    norms: Tensor = torch.linalg.vector_norm(gradient, dim=-1, keepdim=True, dtype=torch.float32)
    limit = (_LIMIT * norms.mean(-2, keepdim=True)).clamp_min_(torch.finfo(norms.dtype).tiny)
    return gradient * (limit / torch.maximum(norms, limit)).to(gradient.dtype)
