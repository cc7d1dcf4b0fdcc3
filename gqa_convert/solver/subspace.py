"""Weighted principal subspaces of groups of heads."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

TINY = 1e-30
_FLOOR = 1e-4  # keeps the weight of an idle direction, or an idle head, invertible
_COST_CHUNK = 2**22
_MOST_MATRICES = 8192  # cuSOLVER rejects very large batches


@contextmanager
def _one_thread() -> Iterator[None]:
    """LAPACK's threads meet at every column, which makes small eigenproblems many times slower."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


@_one_thread()
def matrix_power(matrix: Tensor, power: float, floor: float) -> Tensor:
    """Of Hermitian matrices, with `floor` times the mean eigenvalue added to each."""
    values, vectors = torch.linalg.eigh(_double(matrix))
    values = values.clamp_min(0) + floor * values.mean(-1, keepdim=True).abs() + TINY
    result: Tensor = (vectors * values[..., None, :] ** power) @ vectors.mH
    return result.to(matrix.dtype)


def _double(matrix: Tensor) -> Tensor:
    return matrix.to(torch.complex128 if matrix.is_complex() else torch.float64)


@dataclass(frozen=True)
class SubspaceProblem:
    """Merging a group's vectors, of e real or complex numbers each, into one of m numbers."""

    root: Tensor  # (K, e, e): the root of the weight on each vector's error
    moment: Tensor  # (K, K, e, e): second moments of the weighted vectors
    kept: int  # m
    leak: float  # the share of what it holds that each number after the first e loses anyway

    @classmethod
    def of(cls, weight: Tensor, moment: Tensor, kept: int, leak: float = 0) -> SubspaceProblem:
        size = weight.diagonal(dim1=-2, dim2=-1).abs().mean()
        eye = torch.eye(weight.shape[-1], device=weight.device)
        root = matrix_power(weight + _FLOOR**2 * size * eye, 0.5, _FLOOR)
        weighted = root[:, None] @ moment @ root[None].mH
        if not weighted.isfinite().all():  # a product of four large weights can overflow fp32
            weighted = _double(root)[:, None] @ _double(moment) @ _double(root)[None].mH
        return cls(root, weighted, kept, leak)

    def _stacked(self, groups: Tensor) -> Tensor:
        """(G, n·e, n·e)"""
        blocks = self.moment[groups[:, :, None], groups[:, None, :]]
        return _double(blocks.transpose(2, 3).flatten(3).flatten(1, 2))

    @_one_thread()
    def cost(self, groups: Tensor, size: int) -> Tensor:
        """The weighted error that each group is left with: its discarded eigenvalues.

        A part of a group of `size` heads keeps its share, but no less than one head's numbers.
        """
        e, members = self.root.shape[-1], groups.shape[1]
        chunks = groups.split(max(min(_COST_CHUNK // (members * e) ** 2, _MOST_MATRICES), 1))
        values = torch.cat([torch.linalg.eigvalsh(self._stacked(one)) for one in chunks])
        kept = max(self.kept * members // size, e)
        return values[:, :-kept].sum(1) + self.leak * values[:, -kept:-e].sum(1)

    @_one_thread()
    def solve(self, groups: Tensor, least: float = 0) -> tuple[Tensor, Tensor]:
        """The maps (G, n, m, e) into the merged vector, and (G, n, e, m) back out of it.

        The most important number comes first, and any beyond a group's own n·e are zero. So are
        those whose eigenvalue is under `least` times the first's.
        """
        root = _double(self.root[groups])
        values, vectors = torch.linalg.eigh(self._stacked(groups))
        used = values.abs() >= least * values[:, -1:]
        top = (vectors * used[:, None]).flip(-1)[..., : self.kept]
        top = torch.nn.functional.pad(top, (0, self.kept - top.shape[-1]))
        top = top.unflatten(1, root.shape[1:3])
        into, read = top.mH @ root, torch.linalg.solve(root, top)
        return into.to(self.root.dtype), read.to(self.root.dtype)
