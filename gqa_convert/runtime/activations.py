"""Passes that hold one block at a time, and their activations, which spill to disk."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import torch
from torch import Tensor

from gqa_convert.architectures.calls import ModuleCall
from gqa_convert.progress import Tick
from gqa_convert.runtime.hardware import free_memory
from gqa_convert.runtime.lazy_model import OUTER, LazyModel

CPU_BUDGET = 256 * 2**20


@dataclass(frozen=True)
class _Spilled:
    offset: int
    like: Tensor  # on the meta device


class ActivationStore:
    """The room that a job's activation caches share."""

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
def open_activation_store(folder: Path, device: torch.device) -> Iterator[ActivationStore]:
    """The file has no name, so not even a kill leaves it behind."""
    folder.mkdir(parents=True, exist_ok=True)
    budget = free_memory(device) // 3 if device.type == "cuda" else CPU_BUDGET
    with tempfile.TemporaryFile(dir=folder) as file:
        yield ActivationStore(file, device, budget)


class ActivationCache:
    """One tensor for each batch."""

    def __init__(self, store: ActivationStore) -> None:
        self._store = store
        self._items: dict[int, Tensor | _Spilled] = {}

    def __len__(self) -> int:
        return len(self._items)

    def __getitem__(self, index: int) -> Tensor:
        return self._store.get(self._items[index])

    def like(self, index: int) -> Tensor:
        """A tensor with the same shape and type, without reading the disk."""
        item = self._items[index]
        return item if isinstance(item, Tensor) else item.like

    def __setitem__(self, index: int, tensor: Tensor) -> None:
        if index in self._items:
            self._store.drop(self._items[index])
        self._items[index] = self._store.put(tensor)

    def clear(self) -> None:
        while self._items:
            self._store.drop(self._items.popitem()[1])


@dataclass(frozen=True)
class Batch:
    tokens: Tensor  # (B, T)
    positions: Tensor | None = None  # (1, T), where they are not 0, 1, 2 and so on
    mask: Tensor | None = None  # (B, T): the tokens whose prediction counts, where not all do

    @property
    def scored(self) -> int:
        """How many predictions a loss sums. Nothing predicts the first token of a row."""
        return self.tokens[:, 1:].numel() if self.mask is None else int(self.mask[:, 1:].sum())


def embed(
    network: LazyModel, batches: Sequence[Batch], store: ActivationStore
) -> tuple[ActivationCache, list[list[ModuleCall]]]:
    """The first block's inputs, and the other arguments of each batch at each block."""
    hidden, calls = ActivationCache(store), []
    # Masks and rotary tables depend only on these keys, so like batches share them.
    known: dict[object, list[ModuleCall]] = {}
    with network.loaded(OUTER):
        for index, batch in enumerate(batches):
            hidden[index], found = network.enter(batch.tokens, batch.positions)
            positions = None if batch.positions is None else batch.positions.numpy().tobytes()
            calls.append(known.setdefault((batch.tokens.shape, positions), found))
    return hidden, calls


@torch.no_grad()
def final_states(
    network: LazyModel, batches: Sequence[Batch], store: ActivationStore, tick: Tick
) -> ActivationCache:
    """The last block's outputs. `tick` hears of every token that passes a block."""
    hidden, calls = embed(network, batches, store)
    for layer, block in enumerate(network.blocks):
        with network.loaded(layer):
            for index, batch in enumerate(batches):
                hidden[index] = calls[index][layer](block, hidden[index])
                tick(batch.tokens.numel())
    return hidden
