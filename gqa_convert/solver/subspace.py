"""Weighted principal subspaces of groups of heads.

The eigenproblems are small and many, and are solved on the CPU whatever the device: a GPU takes
them one at a time in some versions of torch, and most GPUs are slow in fp64.
"""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

TINY = 1e-30
_FLOOR = 1e-4  # keeps the weight of an idle direction, or an idle head, invertible
_CHUNK = 2**18  # entries of the matrices that one thread takes at a time


@contextmanager
def _one_thread() -> Iterator[None]:
    """LAPACK's threads meet at every column, which makes small problems many times slower."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def in_parallel[T](solve: Callable[[Tensor], T], items: Tensor, side: int) -> list[T]:
    """`solve` of each chunk of `items`, which stand for matrices of this side."""
    chunks = items.split(max(_CHUNK // side**2, 1))
    threads = min(torch.get_num_threads(), len(chunks))
    with _one_thread(), ThreadPoolExecutor(threads) as pool:
        return list((pool.map if threads > 1 else map)(solve, chunks))


def _eigh(matrices: Tensor) -> tuple[Tensor, Tensor]:
    parts = in_parallel(torch.linalg.eigh, matrices, matrices.shape[-1])
    values, vectors = map(torch.cat, zip(*parts, strict=True))
    return values, vectors


def matrix_power(matrix: Tensor, power: float, floor: float) -> Tensor:
    """Of a stack of Hermitian matrices, with `floor` times the mean eigenvalue added to each."""
    values, vectors = _eigh(_double(matrix.cpu()))
    values = values.clamp_min(0) + floor * values.mean(-1, keepdim=True).abs() + TINY
    result: Tensor = (vectors * values[..., None, :] ** power) @ vectors.mH
    return result.to(matrix.device, matrix.dtype)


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
        weight, moment = weight.cpu(), moment.cpu()
        size = weight.diagonal(dim1=-2, dim2=-1).abs().mean()
        eye = torch.eye(weight.shape[-1])
        root = matrix_power(weight + _FLOOR**2 * size * eye, 0.5, _FLOOR)
        weighted = root[:, None] @ moment @ root[None].mH
        if not weighted.isfinite().all():  # a product of four large weights can overflow fp32
            weighted = _double(root)[:, None] @ _double(moment) @ _double(root)[None].mH
        return cls(root, weighted, kept, leak)

    def _stacked(self, groups: Tensor) -> Tensor:
        """(G, n·e, n·e)"""
        blocks = self.moment[groups[:, :, None], groups[:, None, :]]
        return _double(blocks.transpose(2, 3).flatten(3).flatten(1, 2))

    def cost(self, groups: Tensor, size: int) -> Tensor:
        """The weighted error that each group is left with: its discarded eigenvalues.

        A part of a group of `size` heads keeps its share, but no less than one head's numbers.
        """
        e, members = self.root.shape[-1], groups.shape[1]
        parts = in_parallel(lambda x: torch.linalg.eigvalsh(self._stacked(x)), groups, members * e)
        values = torch.cat(parts)
        kept = max(self.kept * members // size, e)
        return values[:, :-kept].sum(1) + self.leak * values[:, -kept:-e].sum(1)

    def solve(self, groups: Tensor, least: float = 0) -> tuple[Tensor, Tensor]:
        """The maps (G, n, m, e) into the merged vector, and (G, n, e, m) back out of it.

        The most important number comes first, and any beyond a group's own n·e are zero. So are
        those whose eigenvalue is under `least` times the first's.
        """
        root = _double(self.root[groups])
        values, vectors = _eigh(self._stacked(groups))
        used = values.abs() >= least * values[:, -1:]
        top = (vectors * used[:, None]).flip(-1)[..., : self.kept]
        top = torch.nn.functional.pad(top, (0, self.kept - top.shape[-1]))
        top = top.unflatten(1, root.shape[1:3])
        with _one_thread():
            into, read = top.mH @ root, torch.linalg.solve(root, top)
        return into.to(self.root.dtype), read.to(self.root.dtype)
