"""Means of stored rows, made with numpy. Importing torch takes as long as copying gigabytes."""

from dataclasses import dataclass
from typing import Any

lazy import numpy
lazy import torch
lazy from numpy.typing import NDArray

from gqa_convert.checkpoint.tensors import FLOATS, LazyTensor, StoredTensor, torch_dtype

# numpy has no bf16, which is the upper half of an fp32.
_STORED_AS = {"F32": "<f4", "F16": "<f2", "BF16": "<u2"}


def can_average(entry: LazyTensor) -> bool:
    return entry.dtype in FLOATS and all(isinstance(one, StoredTensor) for one in entry.pieces())


@dataclass(frozen=True)
class AveragedTensor(LazyTensor):
    """Each of `groups` runs of rows is the mean of consecutive runs of the same size in `source`.

    They are added in order in fp32, and rounded once.
    """

    source: LazyTensor
    groups: int

    def array(self) -> tuple[NDArray[Any], bool]:
        """The stored bytes, and whether every value is finite."""
        result = numpy.empty((self.groups, self.numel // self.groups), _STORED_AS[self.dtype])
        rows, finite = self.source.shape[0] // self.groups, True
        # One group at a time stays in the CPU's cache.
        runs = numpy.empty((self.source.numel // self.numel, result.shape[1]), result.dtype)
        for group in range(self.groups):
            space = runs.reshape(-1).view(numpy.uint8).data
            for piece in self.source.rows(group * rows, rows).pieces():
                assert isinstance(piece, StoredTensor)
                piece.read_into(space[: piece.nbytes])
                space = space[piece.nbytes :]
            with numpy.errstate(all="ignore"):
                total = _widened(runs[0])
                for run in runs[1:]:
                    total += _widened(run)
                total /= len(runs)
            # A finite mean lies between its terms, so it cannot overflow when it is rounded.
            finite &= bool(numpy.isfinite(total).all())
            result[group] = _bf16_bits(total) if self.dtype == "BF16" else total
        return result.reshape(self.shape), finite

    def rows(self, start: int, count: int) -> LazyTensor:
        run, size = self.shape[0] // self.groups, self.source.shape[0] // self.shape[0]
        if start % run or count % run:
            return super().rows(start, count)
        source = self.source.rows(start * size, count * size)
        return AveragedTensor(self.dtype, (count, *self.shape[1:]), source, count // run)

    def load(self) -> torch.Tensor:
        return torch.from_numpy(self.array()[0]).view(torch_dtype(self.dtype))


def _widened(values: NDArray[Any]) -> NDArray[Any]:
    if values.dtype.kind == "f":
        return values.astype("f4")
    bits = values.astype("u4")
    bits <<= 16
    return bits.view("f4")


def _bf16_bits(values: NDArray[Any]) -> NDArray[Any]:
    """Rounded to the nearest, and ties to even."""
    bits = values.view("u4")
    rounded: NDArray[Any] = bits >> 16
    rounded &= 1
    rounded += 0x7FFF
    rounded += bits
    rounded >>= 16
    return rounded
