"""Activations: in memory up to a budget, on disk beyond it."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import torch
from torch import Tensor

from gqa_convert.runner.hardware import free_memory

CPU_BUDGET = 256 * 2**20


@dataclass(frozen=True)
class _Spilled:
    offset: int
    like: Tensor  # on the meta device


class Shelf:
    """The room that a job's streams share."""

    def __init__(self, file: IO[bytes], device: torch.device, budget: int) -> None:
        self._file = file
        self._device = device
        self._room = budget
        self._end = 0
        self._gaps: dict[int, list[int]] = {}

    def put(self, tensor: Tensor) -> Tensor | _Spilled:
        if tensor.nbytes <= self._room:
            self._room -= tensor.nbytes
            return tensor
        if gaps := self._gaps.get(tensor.nbytes):
            offset = gaps.pop()
        else:
            offset, self._end = self._end, self._end + tensor.nbytes
        self._file.seek(offset)
        self._file.write(tensor.cpu().reshape(-1).view(torch.uint8).numpy().data)
        return _Spilled(offset, tensor.to("meta"))

    def get(self, item: Tensor | _Spilled) -> Tensor:
        if isinstance(item, Tensor):
            return item
        tensor = torch.empty(item.like.shape, dtype=item.like.dtype)
        self._file.seek(item.offset)
        self._file.readinto(tensor.view(-1).view(torch.uint8).numpy().data)  # type: ignore[attr-defined]
        return tensor.to(self._device)

    def drop(self, item: Tensor | _Spilled) -> None:
        if isinstance(item, Tensor):
            self._room += item.nbytes
        else:
            self._gaps.setdefault(item.like.nbytes, []).append(item.offset)


@contextmanager
def open_shelf(folder: Path, device: torch.device) -> Iterator[Shelf]:
    """The file has no name, so not even a kill leaves it behind."""
    folder.mkdir(parents=True, exist_ok=True)
    budget = free_memory(device) // 3 if device.type == "cuda" else CPU_BUDGET
    with tempfile.TemporaryFile(dir=folder) as file:
        yield Shelf(file, device, budget)


class Stream:
    """One tensor for each batch."""

    def __init__(self, shelf: Shelf) -> None:
        self._shelf = shelf
        self._items: dict[int, Tensor | _Spilled] = {}

    def __len__(self) -> int:
        return len(self._items)

    def __getitem__(self, index: int) -> Tensor:
        return self._shelf.get(self._items[index])

    def like(self, index: int) -> Tensor:
        """A tensor with the same shape and type, without reading the disk."""
        item = self._items[index]
        return item if isinstance(item, Tensor) else item.like

    def __setitem__(self, index: int, tensor: Tensor) -> None:
        if index in self._items:
            self._shelf.drop(self._items[index])
        self._items[index] = self._shelf.put(tensor)

    def clear(self) -> None:
        while self._items:
            self._shelf.drop(self._items.popitem()[1])
