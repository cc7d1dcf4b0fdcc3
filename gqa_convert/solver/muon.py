"""Muon (Jordan et al., 2024) for stacks of small matrices: momentum, with its spectrum flattened.

torch's own takes only single matrices, and a layer has about a hundred.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

# An odd polynomial which, applied repeatedly, takes every singular value in (0, 1] close to one.
_POLYNOMIAL = (3.4445, -4.775, 2.0315)
_ROUNDS = 4
_LEAST_NORM = 1e-15  # squares underflow below this, and too low a norm makes the rounds explode


class Muon:
    def __init__(self, stacks: Sequence[Tensor], momentum: float, dtype: torch.dtype) -> None:
        """`dtype` is that of the steps, which need little precision."""
        self._stacks = stacks
        self._momentum = momentum
        self._dtype = dtype
        self._sums = [torch.zeros_like(one) for one in stacks]

    @torch.no_grad()
    def step(self, rate: float) -> None:
        """Move each entry by about `rate`, and clear the gradients."""
        for stack, total in zip(self._stacks, self._sums, strict=True):
            if (gradient := stack.grad) is not None:
                total.mul_(self._momentum).add_(gradient)
                direction = orthogonalised(gradient.add_(total, alpha=self._momentum), self._dtype)
                stack.sub_(direction, alpha=rate * max(stack.shape[1:]) ** 0.5)
                stack.grad = None


def orthogonalised(stack: Tensor, dtype: torch.dtype) -> Tensor:
    if stack.shape[1] > stack.shape[2]:
        return orthogonalised(stack.mT, dtype).mT
    a, b, c = _POLYNOMIAL
    stack = torch.nn.functional.normalize(stack, dim=(1, 2), eps=_LEAST_NORM).to(dtype)
    for _ in range(_ROUNDS):
        gram = stack @ stack.mT
        stack = stack.baddbmm(gram.baddbmm(gram, gram, beta=b, alpha=c), stack, beta=a)
    return stack
