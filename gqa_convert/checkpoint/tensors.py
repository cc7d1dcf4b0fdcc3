"""`Checkpoint`: a config and a lazy map from tensor names to their contents."""

import math
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import Any, cast

lazy import torch

from gqa_convert.errors import GqaError

Config = dict[str, Any]
Shape = tuple[int, ...]
# A dataclass evaluates its fields' types, which would import torch, but not an alias's value.
type _Maker = Callable[[], torch.Tensor]

# safetensors' name of a type: torch's name, and bytes per element.
DTYPES = {
    "F64": ("float64", 8),
    "F32": ("float32", 4),
    "F16": ("float16", 2),
    "BF16": ("bfloat16", 2),
    "F8_E4M3": ("float8_e4m3fn", 1),
    "F8_E5M2": ("float8_e5m2", 1),
    "I64": ("int64", 8),
    "I32": ("int32", 4),
    "I16": ("int16", 2),
    "I8": ("int8", 1),
    "U32": ("uint32", 4),
    "U8": ("uint8", 1),
    "BOOL": ("bool", 1),
}
DTYPE_BY_TORCH_NAME = {torch_name: name for name, (torch_name, _) in DTYPES.items()}
FLOATS = ("F32", "F16", "BF16")


def torch_dtype(name: str) -> torch.dtype:
    return cast("torch.dtype", getattr(torch, DTYPES[name][0]))


@dataclass(frozen=True)
class LazyTensor:
    """A tensor of which only the type and shape are known: its file is not here yet."""

    dtype: str
    shape: Shape

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.numel * DTYPES[self.dtype][1]

    def load(self) -> torch.Tensor:
        raise RuntimeError("The weights were read before they were fetched.")

    def rows(self, start: int, count: int) -> LazyTensor:
        shape = (count, *self.shape[1:])
        return ComputedTensor(self.dtype, shape, lambda: self.load()[start : start + count])

    def pieces(self) -> Sequence[LazyTensor]:
        """Entries whose bytes, one after another, are this one's."""
        return [self]


@dataclass(frozen=True)
class StoredTensor(LazyTensor):
    """A tensor that is a range of bytes in a file."""

    path: Path
    offset: int

    def load(self) -> torch.Tensor:
        # Read, not mapped: mapped pages stay resident, and an edit would show in later reads.
        raw = torch.empty(self.nbytes, dtype=torch.uint8)
        self.read_into(raw.numpy().data)
        return raw.view(torch_dtype(self.dtype)).reshape(self.shape)

    def read_into(self, space: memoryview) -> None:
        with self.path.open("rb") as file:
            file.seek(self.offset)
            if file.readinto(space) != self.nbytes:
                raise self.cut_short()

    def rows(self, start: int, count: int) -> LazyTensor:
        offset = self.offset + start * (self.nbytes // self.shape[0])
        return StoredTensor(self.dtype, (count, *self.shape[1:]), self.path, offset)

    def cut_short(self) -> GqaError:
        return GqaError(f"{self.path} shrank while it was read.", "Restore it and run again.")


@dataclass(frozen=True)
class ComputedTensor(LazyTensor):
    """A tensor made on demand. It may be wider than `dtype`: the writer rounds it, once."""

    make: _Maker

    def load(self) -> torch.Tensor:
        return self.make()


@dataclass(frozen=True)
class JoinedTensor(LazyTensor):
    """Entries stacked by rows. The writer still copies those that are byte ranges."""

    parts: tuple[LazyTensor, ...]

    def load(self) -> torch.Tensor:
        return torch.cat([part.load().to(torch_dtype(self.dtype)) for part in self.parts])

    def rows(self, start: int, count: int) -> LazyTensor:
        found, place = [], 0
        for part in self.parts:
            first, last = max(start - place, 0), min(start + count - place, part.shape[0])
            if first < last:
                found.append(part.rows(first, last - first))
            place += part.shape[0]
        return joined(found)

    def pieces(self) -> Sequence[LazyTensor]:
        return self.parts


def joined(entries: Sequence[LazyTensor]) -> LazyTensor:
    parts = tuple(piece for entry in entries for piece in entry.pieces())
    shape = (sum(part.shape[0] for part in parts), *parts[0].shape[1:])
    return JoinedTensor(parts[0].dtype, shape, parts) if len(parts) > 1 else parts[0]


def split_rows(entry: LazyTensor, counts: Sequence[int]) -> list[LazyTensor]:
    starts = accumulate(counts, initial=0)
    return [entry.rows(start, count) for start, count in zip(starts, counts, strict=False)]


def held(tensor: torch.Tensor, dtype: str | None = None) -> ComputedTensor:
    """The entry of a tensor that is in memory, to be stored in `dtype` or as it is."""
    own = DTYPE_BY_TORCH_NAME[str(tensor.dtype).removeprefix("torch.")]
    return ComputedTensor(dtype or own, tuple(tensor.shape), lambda: tensor)


@dataclass(frozen=True)
class Checkpoint:
    config: Config
    tensors: Mapping[str, LazyTensor]

    @property
    def nbytes(self) -> int:
        return sum(entry.nbytes for entry in self.tensors.values())

    @property
    def parameters(self) -> int:
        return sum(entry.numel for entry in self.tensors.values())

    @property
    def itemsize(self) -> int:
        return DTYPES[self.dtype][1]

    @property
    def dtype(self) -> str:
        """The type of most weights; the config's word for it when no tensor is known."""
        counts: Counter[str] = Counter()
        for entry in self.tensors.values():
            if entry.dtype in FLOATS:
                counts[entry.dtype] += entry.numel
        if counts:
            return counts.most_common(1)[0][0]
        named = self.config.get("dtype") or self.config.get("torch_dtype")
        return DTYPE_BY_TORCH_NAME.get(str(named), "F32")


def natural_order(name: str) -> list[str]:
    """A sort key that keeps each layer's tensors together, and layer 2 before layer 10."""
    return [part.zfill(12) if part.isdigit() else part for part in re.split(r"(\d+)", name)]


def is_finite(tensor: torch.Tensor) -> bool:
    """In one pass and with no copy: a NaN or an infinity shows in the extremes."""
    return not tensor.numel() or all(map(math.isfinite, tensor.detach().aminmax()))


def rounded(name: str, tensor: torch.Tensor, dtype: str) -> torch.Tensor:
    """`tensor` in its stored type. A NaN or an overflow is reported instead of saved."""
    result = tensor.detach().to("cpu", torch_dtype(dtype)).contiguous()
    if dtype in FLOATS and not is_finite(result):
        raise not_finite(name, dtype)
    return result


def not_finite(name: str, dtype: str) -> GqaError:
    return GqaError(
        f"The new {name} is not finite in {DTYPES[dtype][0]}.",
        "Check the source's weights with `gqa-convert verify`.",
    )
