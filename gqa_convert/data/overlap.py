"""Finds text that two token streams share, by the hashes of its spans.

The hashes of what a model learned would let anyone test a guess at that text. So they stay in
this machine's cache, and a manifest holds only the random names of their files.
"""

import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy
import torch
from numpy.typing import NDArray
from torch import Tensor

from gqa_convert.checkpoint.cache import cache_folder
from gqa_convert.checkpoint.documents import atomically
from gqa_convert.data.roles import MarkedText

Hashes = NDArray[numpy.uint64]  # sorted, and each only once

SPAN = 32
_SHORTEST_DOCUMENT = 8  # a document shorter than a span counts as one
_BOILERPLATE_REPEATS = 4
_CHUNK = 2**20
_RECORDED_WHOLE = 2**22  # of more tokens than this, only some spans are recorded
_SPARSEST = 8
_BASE = 0x9E3779B97F4A7C15


def _spans(
    tokens: Tensor, separator: int
) -> Iterator[tuple[NDArray[numpy.int64], NDArray[numpy.int64], Hashes]]:
    """The start, the end and a polynomial hash of each span, a chunk at a time."""
    for first in range(0, len(tokens), _CHUNK):
        ids = tokens[first : first + _CHUNK + SPAN - 1].numpy()
        edges = numpy.flatnonzero(
            numpy.r_[first == 0, ids == separator, first + len(ids) == len(tokens)]
        )
        lengths = numpy.diff(edges) - 1
        short = (lengths >= _SHORTEST_DOCUMENT) & (lengths < SPAN)
        starts = numpy.arange(len(ids) - SPAN + 1)
        starts, ends = (
            numpy.r_[starts, edges[:-1][short]],
            numpy.r_[starts + SPAN, edges[1:][short] - 1],
        )
        powers, inverses = (
            numpy.full(len(ids), base, numpy.uint64).cumprod()
            for base in (_BASE, pow(_BASE, -1, 2**64))
        )
        sums = numpy.insert(((ids.astype(numpy.uint64) + 1) * powers).cumsum(), 0, 0)
        yield starts + first, ends + first, (sums[ends] - sums[starts]) * inverses[starts]


def union(parts: Sequence[Hashes]) -> Hashes:
    return numpy.unique(numpy.concatenate([numpy.empty(0, numpy.uint64), *parts]))


def span_hashes(tokens: Tensor, separator: int) -> Hashes:
    every = min(len(tokens) // _RECORDED_WHOLE + 1, _SPARSEST)
    return union([one[(one >> 32) % every == 0] for *_, one in _spans(tokens, separator)])


def boilerplate(corpus: Tensor, separator: int) -> Hashes:
    """What a corpus keeps repeating, such as a system prompt. It belongs in both of its splits."""
    spans = [numpy.empty(0, numpy.uint64), *(one for *_, one in _spans(corpus, separator))]
    values, counts = numpy.unique(numpy.concatenate(spans), return_counts=True)
    return values[counts >= _BOILERPLATE_REPEATS]


def _among(values: Hashes, known: Hashes) -> NDArray[numpy.bool_]:
    if not len(known):
        return numpy.zeros(len(values), bool)
    found: NDArray[numpy.bool_] = known.take(known.searchsorted(values), mode="clip") == values
    return found


def covered(tokens: Tensor, known: Hashes, separator: int, spared: Tensor | None = None) -> Tensor:
    """Which tokens lie in a span whose hash is known, and which has no `spared` token."""
    changes = numpy.zeros(len(tokens) + 1, numpy.int8)
    blocked = numpy.flatnonzero(spared.numpy() if spared is not None else [])
    for starts, ends, hashes in _spans(tokens, separator) if len(known) else ():
        found = _among(hashes, known) & (blocked.searchsorted(starts) == blocked.searchsorted(ends))
        numpy.add.at(changes, starts[found], 1)
        numpy.add.at(changes, ends[found], -1)
    return torch.from_numpy(changes[:-1].cumsum(dtype=numpy.int8) > 0)


@dataclass
class FilteredReader:
    """A reader of tokens that leaves out the known spans, unless they are `usual`."""

    read: Callable[[int], MarkedText]
    known: Callable[[], Hashes]
    usual: Callable[[], Hashes]
    separator: int

    def __post_init__(self) -> None:
        self._kept, self._asked, self._ended = MarkedText.of([], []), 0, False

    def __call__(self, count: int) -> MarkedText:
        while len(self._kept) < count and not self._ended:
            self._asked = max(2 * self._asked, count + 2 * SPAN)
            text = self.read(self._asked)
            tokens = text.tokens
            self._ended = len(tokens) < self._asked
            spared = covered(tokens, self.usual(), self.separator)
            kept = ~covered(tokens, self.known(), self.separator, spared)
            if not self._ended:
                kept[-2 * SPAN :] = False  # a span may go on past what was read
            self._kept = text[kept]
        return self._kept[:count]


def _record_file(name: str) -> Path:
    return cache_folder() / "learned" / f"{name}.npy"


def record_learned(tokens: Tensor, separator: int) -> str:
    """Returns the record's name. A cache that cannot be written only leaves it unknown."""
    name = uuid.uuid4().hex
    with suppress(OSError), atomically(_record_file(name)) as scratch, scratch.open("wb") as file:
        numpy.save(file, span_hashes(tokens, separator))
    return name


def recall_learned(names: Sequence[str]) -> tuple[Hashes, bool]:
    """The hashes in these records, and whether all of them were found."""
    found = [
        _record_file(name) for name in names if name.isalnum() and _record_file(name).is_file()
    ]
    return union([numpy.load(path) for path in found]), len(found) == len(names)
