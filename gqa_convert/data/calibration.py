"""The batches that a calibration runs, and how deep into the model each goes."""

import hashlib
from dataclasses import dataclass

import torch

from gqa_convert.data.mixture import MixtureDataset
from gqa_convert.runtime.activations import Batch

_HELD_OUT_EVERY = 21
_MOST_HELD_OUT = 8
_MOST_EXTRA = 32
_FIRST_TOKENS = 4
_RARITY_LENGTH = 64
_TEXTS_PER_RECALL = 4
_FEWEST_WINDOWS = 7
_FEWEST_PROBED, _MOST_PROBED = 8, 32  # windows of text


@dataclass(frozen=True)
class CalibrationSet:
    batches: list[Batch]
    held_out: list[int]
    counts: list[int]  # how many of the batches reach each layer, and none after the last
    natural: frozenset[int]  # the batches that give the statistics: text, unless it is scarce
    probed: list[int]  # those on which the importance of heads is measured

    @property
    def digest(self) -> str:
        parts = (one for batch in self.batches for one in (batch.tokens, batch.positions))
        raw = b"".join(one.numpy().tobytes() for one in parts if one is not None)
        return hashlib.sha256(raw + str(self.counts).encode()).hexdigest()[:16]

    def tokens(self, layers: range) -> int:
        sizes = [batch.tokens.numel() for batch in self.batches]
        return sum(sum(sizes[: self.counts[layer]]) for layer in layers)


def calibration_set(mixture: MixtureDataset, layers: int) -> CalibrationSet:
    """Early layers act on single tokens and form the sink, so they need more distinct tokens.

    Batches that stop after those layers cost little.
    """
    generator, length = torch.Generator().manual_seed(mixture.plan.seed), mixture.plan.seq_len
    main = [mixture[index] for index in range(len(mixture))]
    extra = min(len(main) // 8 + 1, _MOST_EXTRA)
    openings = [
        mixture.openings(length // _FIRST_TOKENS, _FIRST_TOKENS, generator) for _ in range(extra)
    ]
    short = min(_RARITY_LENGTH, length)
    rarities = [mixture.rarities(length // short, short, generator) for _ in range(3 * extra)]
    counts = [
        len(main) + len(openings) * (3 * layer < layers) + len(rarities) * (8 * layer < layers)
        for layer in range(layers)
    ]
    held_out = list(range(0, max(len(main) - _HELD_OUT_EVERY // 2, 1), _HELD_OUT_EVERY))[
        :_MOST_HELD_OUT
    ]
    batches = main + openings + rarities
    natural = {*mixture.indices("TL"), *range(len(batches) - len(rarities), len(batches))}
    probed = _probed(mixture, held_out)
    if len(main) < _FEWEST_WINDOWS:  # leaving any out would cost much of the recall
        natural = set(range(len(batches)))
    return CalibrationSet(batches, held_out, [*counts, 0], frozenset(natural), probed)


def _probed(mixture: MixtureDataset, held_out: list[int]) -> list[int]:
    """Mostly text. Without some recall, the heads and frequencies that serve it would look idle."""
    texts, far, near = (
        [index for index in mixture.indices(kinds) if index not in held_out]
        for kinds in ("TL", "F", "R")
    )
    texts = texts[: min(max(len(texts) // 3, _FEWEST_PROBED), _MOST_PROBED)]
    return texts + (far or near)[: max(len(texts) // _TEXTS_PER_RECALL, 1)]
