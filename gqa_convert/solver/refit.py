"""Ridge regression for a correction to the whole output projection."""

import torch
from torch import Tensor

from gqa_convert.solver.attention import Attention
from gqa_convert.solver.objective import LayerObjective, working_dtype

_PRIOR_TOKENS_PER_DIMENSION = 6.0  # the penalty weighs as much as this many tokens, times D
_BATCHES_AT_ONCE = 6  # adding to the sums takes as long as one batch's products
_BLOCK = 512


@torch.no_grad()
def refit_output(attention: Attention, objective: LayerObjective) -> Attention:
    output = attention["o"].flatten(0, 1)
    square, cross, tokens = output.new_zeros(len(output), len(output)), torch.zeros_like(output), 0
    dtype = objective.inputs(objective.learn[0]).dtype
    rounded = attention.to(dtype)
    working = working_dtype(dtype)  # the heavy penalty forgives rounding

    def weighted(batch: int) -> list[Tensor]:
        pair, weights = objective.head_outputs(rounded, batch), objective.weights(batch)
        return [(one * weights).flatten(0, 1).to(working) for one in pair]

    for start in range(0, len(objective.learn), _BATCHES_AT_ONCE):
        pairs = map(weighted, objective.learn[start : start + _BATCHES_AT_ONCE])
        heads, lacking = (torch.cat(one) for one in zip(*pairs, strict=True))
        for rows in _blocks(len(square)):  # the factorisation reads only the lower triangle
            square[rows, : rows.stop] += heads[:, rows].T @ heads[:, : rows.stop]
        cross += heads.T @ lacking
        tokens += len(heads)
    diagonal = square.diagonal()
    penalty = max(_PRIOR_TOKENS_PER_DIMENSION * output.shape[1] / tokens, 0.1)
    diagonal += penalty * diagonal + 1e-4 * diagonal.mean() + 1e-30
    # A failed factorisation gives a poor result, which the held-out check then drops.
    change = _cholesky_solve(cross, torch.linalg.cholesky_ex(square.T, upper=True).L.T)
    return attention.updated({"o": (output + change).view(attention["o"].shape)})


def _blocks(size: int) -> list[slice]:
    return [slice(start, start + _BLOCK) for start in range(0, size, _BLOCK)]


def _cholesky_solve(right: Tensor, lower: Tensor) -> Tensor:
    """In place and by blocks, which leaves most of the work to products. LAPACK's is slower."""
    for rows in _blocks(len(lower)):
        rest = right[rows] - lower[rows, : rows.start] @ right[: rows.start]
        right[rows] = torch.linalg.solve_triangular(lower[rows, rows], rest, upper=False)
    for rows in reversed(_blocks(len(lower))):
        rest = right[rows] - lower[rows.stop :, rows].T @ right[rows.stop :]
        right[rows] = torch.linalg.solve_triangular(lower[rows, rows].T, rest, upper=True)
    return right
