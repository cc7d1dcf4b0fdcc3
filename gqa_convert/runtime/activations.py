"""Passes that hold one block at a time, and their activations, which spill to disk."""

import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO

import torch
from torch import Tensor

from gqa_convert.architectures.calls import ModuleCall
from gqa_convert.progress import Tick
from gqa_convert.runtime.hardware import free_memory
from gqa_convert.runtime.lazy_model import OUTER, LazyModel

CPU_BUDGET = 256 * 2**20
PASS_VALUES_PER_WIDTH = 24  # what a block holds at its peak for each token, in hidden sizes
_STORE_SHARE = 0.85  # the rest is for masks, rotary tables and the allocator's gaps
MOST_BATCH_TOKENS = 2**15  # more make no GPU faster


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


def activation_room(device: torch.device, working: int | None) -> int:
    """The bytes of activations that stay in memory. `working` is what else the job needs there."""
    if device.type == "cpu":
        return CPU_BUDGET
    free = free_memory(device)
    return free // 3 if working is None else max(int(_STORE_SHARE * (free - working)), 0)


@contextmanager
def open_activation_store(
    folder: Path, device: torch.device, working: int | None = None
) -> Iterator[ActivationStore]:
    """The file has no name, so not even a kill leaves it behind."""
    folder.mkdir(parents=True, exist_ok=True)
    budget = activation_room(device, working)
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

    def __contains__(self, index: int) -> bool:
        return index in self._items

    def pop(self, index: int) -> Tensor:
        tensor = self[index]
        self._store.drop(self._items.pop(index))
        return tensor

    def clear(self) -> None:
        while self._items:
            self._store.drop(self._items.popitem()[1])


@dataclass(frozen=True)
class Batch:
    tokens: Tensor  # (B, T)
    positions: Tensor | None = None  # (1, T) or (B, T), where they are not 0, 1, 2 and so on
    mask: Tensor | None = None  # (B, T): the tokens whose prediction counts, where not all do

    @property
    def scored(self) -> int:
        """How many predictions a loss sums. Nothing predicts the first token of a row."""
        return self.tokens[:, 1:].numel() if self.mask is None else int(self.mask[:, 1:].sum())


def like_batches(batches: Sequence[Batch], most_tokens: Callable[[int], int]) -> list[list[int]]:
    """Indices of batches that can run as one, of at most `most_tokens(length)` tokens."""
    groups: list[list[int]] = []
    filling: dict[object, list[int]] = {}
    for index, batch in enumerate(batches):
        length = batch.tokens.shape[1]
        # longrope changes the table for a whole batch once any position reaches a power of two.
        last = length - 1 if batch.positions is None else int(batch.positions.max())
        key = (length, last.bit_length())
        members = [*filling.get(key, ()), index]
        if key in filling and sum(batches[i].tokens.numel() for i in members) <= most_tokens(
            length
        ):
            filling[key].append(index)
        else:
            filling[key] = [index]
            groups.append(filling[key])
    return groups


def stacked(batches: Sequence[Batch]) -> Batch:
    """One batch for a forward pass, from several of equal length."""
    if len(batches) == 1:
        return batches[0]
    tokens = torch.cat([one.tokens for one in batches])
    mask = None
    if any(one.mask is not None for one in batches):
        masks = [torch.ones_like(x.tokens).bool() if x.mask is None else x.mask for x in batches]
        mask = torch.cat(masks)
    if all(one.positions is None for one in batches):
        return Batch(tokens, None, mask)
    plain = torch.arange(tokens.shape[1])
    rows = [(plain if x.positions is None else x.positions).expand_as(x.tokens) for x in batches]
    return Batch(tokens, torch.cat(rows), mask)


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
    groups = like_batches(batches, partial(_batch_tokens, network))
    joined = [stacked([batches[one] for one in group]) for group in groups]
    hidden, calls = embed(network, joined, store)
    for layer, block in enumerate(network.blocks):
        with network.loaded(layer):
            for index, batch in enumerate(joined):
                hidden[index] = calls[index][layer](block, hidden[index])
                tick(batch.tokens.numel())
    states = ActivationCache(store)
    for index, group in enumerate(groups):
        parts = hidden.pop(index).split([len(batches[one].tokens) for one in group])
        for one, part in zip(group, parts, strict=True):
            states[one] = part
    return states


def _batch_tokens(network: LazyModel, length: int) -> int:
    """How many tokens a pass takes at once. A CPU gains nothing from more than it is handed."""
    if network.device.type == "cpu":
        return 0
    config = network.module.config
    scores = 10 * config.num_attention_heads * length  # in case no fused kernel serves it
    per_token = PASS_VALUES_PER_WIDTH * config.hidden_size * network.dtype.itemsize + scores
    return min(free_memory(network.device) // 3 // int(per_token), MOST_BATCH_TOKENS)
