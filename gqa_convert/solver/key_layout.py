"""Which dimensions of the target's keys serve which of the source's."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from gqa_convert.solver.attention import AttentionSpec

# A pair between two frequencies serves the faster one up to this share of the way. It is over a
# half so that rounding does not decide the pairs in the middle, as half are at twice the width.
_FASTER_SHARE = 0.6
# Frequencies can stand in for each other if they drift apart by no more than this many radians
# over all the model's positions.
_BAND_ANGLE = 1.5


@dataclass(frozen=True)
class ScoreSpec:
    """What an attention does to the products of queries and keys before its softmax."""

    frequencies: tuple[float, ...]  # of the rotary pairs, in radians for each position
    softmax_scale: float
    rotary_factor: float = 1.0  # multiplies cos and sin, as in YaRN


@dataclass(frozen=True)
class Band:
    """Rotary pairs of the source that are merged as one vector, and the pairs that hold it."""

    source: tuple[int, ...]
    target: tuple[int, ...]  # for one frequency the closest first, and otherwise the fastest
    angles: tuple[float, ...] = (0.0,)  # how far each source pair turns over all positions


@dataclass(frozen=True)
class KeyLayout:
    bands: tuple[Band, ...]
    # On the queries, to make up for the target's own scales.
    plain_gain: float = 1.0
    rotary_gain: float = 1.0

    @classmethod
    def unchanged(cls, spec: AttentionSpec) -> KeyLayout:
        """For heads that keep their width. It needs no frequencies, and then pools none."""
        pairs = range(spec.rotary_dims // 2)
        return cls(tuple(Band((pair,), (pair,), (math.nan,)) for pair in pairs))

    @classmethod
    def between(cls, source: ScoreSpec, target: ScoreSpec, positions: int) -> KeyLayout:
        """One band for each of the source's frequencies."""
        assigned = _assign_pairs(source.frequencies, target.frequencies)
        bands = (
            Band((index,), tuple(pairs), (source.frequencies[index] * positions,))
            for index, pairs in enumerate(assigned)
        )
        gain = source.softmax_scale / target.softmax_scale
        return cls(tuple(bands), gain, gain * (source.rotary_factor / target.rotary_factor) ** 2)

    def pooled(self) -> KeyLayout:
        """With the slow frequencies joined in bands."""
        bands: list[Band] = []
        for band in reversed(self.bands):
            if bands and abs(band.angles[0] - bands[-1].angles[-1]) <= _BAND_ANGLE:
                slower = bands.pop()
                target = tuple(sorted(band.target + slower.target))
                bands.append(Band(band.source + slower.source, target, band.angles + slower.angles))
            else:
                bands.append(band)
        return replace(self, bands=tuple(reversed(bands)))


def _assign_pairs(source: tuple[float, ...], target: tuple[float, ...]) -> list[list[int]]:
    """Every source frequency takes its closest pair, and each other pair joins a neighbour."""

    def distance(frequency: int, pair: int) -> float:
        slower = math.log(source[frequency] / target[pair])
        return slower / _FASTER_SHARE if slower > 0 else -slower / (1 - _FASTER_SHARE)

    frequencies, pairs = range(len(source)), range(len(target))
    assigned: list[list[int]] = [[] for _ in source]
    free = set(pairs)
    by_distance = sorted((distance(f, pair), f, pair) for f in frequencies for pair in pairs)
    for only_first in (True, False):
        for _, frequency, pair in by_distance:
            if pair in free and not (only_first and assigned[frequency]):
                assigned[frequency].append(pair)
                free.remove(pair)
    return assigned
