"""Which dimensions of the target's keys serve which of the source's."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from gqa_convert.solver.attention import AttentionSpec

# A pair between two frequencies serves the faster one up to this share of the way. It is over a
# half so that rounding does not decide the pairs in the middle, as half are at twice the width.
_FASTER_SHARE = 0.6


@dataclass(frozen=True)
class ScoreSpec:
    """What an attention does to the products of queries and keys before its softmax."""

    frequencies: tuple[float, ...]  # of the rotary pairs, in radians for each position
    softmax_scale: float
    rotary_factor: float = 1.0  # multiplies cos and sin, as in YaRN

    def scales(self, spec: AttentionSpec) -> Tensor:
        """(d,): what multiplies each dimension's product."""
        scales = torch.full((spec.head_dim,), self.softmax_scale)
        scales[: spec.rotary_dims] *= self.rotary_factor**2
        return scales


@dataclass(frozen=True)
class KeyLayout:
    pairs: tuple[tuple[int, ...], ...]  # of the target, for each source frequency, closest first
    scores: tuple[ScoreSpec, ScoreSpec] | None = None  # the source's and the target's
    positions: int = 0

    @classmethod
    def unchanged(cls, spec: AttentionSpec) -> KeyLayout:
        """For heads that keep their width. It needs no frequencies, and then shares none."""
        return cls(tuple((pair,) for pair in range(spec.rotary_dims // 2)))

    @classmethod
    def between(cls, source: ScoreSpec, target: ScoreSpec, positions: int) -> KeyLayout:
        assigned = _assign_pairs(source.frequencies, target.frequencies)
        return cls(tuple(map(tuple, assigned)), (source, target), positions)

    def query_gains(self, source: AttentionSpec, target: AttentionSpec) -> Tensor:
        """(d, w): they make up for the target's own scales."""
        if self.scores is None:
            return torch.ones(source.head_dim, target.head_dim)
        return self.scores[0].scales(source)[:, None] / self.scores[1].scales(target)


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
