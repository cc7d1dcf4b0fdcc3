"""A pass over batches of tokens that holds one block at a time."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from gqa_convert.families.calls import Call
from gqa_convert.progress import Tick
from gqa_convert.runner.network import OUTER, Network
from gqa_convert.runner.stream import Shelf, Stream


@dataclass(frozen=True)
class Batch:
    tokens: Tensor  # (B, T)
    positions: Tensor | None = None  # (1, T), where they are not 0, 1, 2 and so on


def embed(
    network: Network, batches: Sequence[Batch], shelf: Shelf
) -> tuple[Stream, list[list[Call]]]:
    """The first block's inputs, and the other arguments of each batch at each block."""
    stream, calls = Stream(shelf), []
    # Masks and rotary tables depend only on these keys, so like batches share them.
    known: dict[object, list[Call]] = {}
    with network.holding(OUTER):
        for index, batch in enumerate(batches):
            stream[index], found = network.enter(batch.tokens, batch.positions)
            positions = None if batch.positions is None else batch.positions.numpy().tobytes()
            calls.append(known.setdefault((batch.tokens.shape, positions), found))
    return stream, calls


@torch.no_grad()
def final_states(network: Network, batches: Sequence[Batch], shelf: Shelf, tick: Tick) -> Stream:
    """The last block's outputs. `tick` hears of every token that passes a block."""
    stream, calls = embed(network, batches, shelf)
    for layer, block in enumerate(network.blocks):
        with network.holding(layer):
            for index, batch in enumerate(batches):
                stream[index] = calls[index][layer](block, stream[index])
                tick(batch.tokens.numel())
    return stream
