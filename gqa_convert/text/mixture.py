"""The windows that `fit` and `uptrain` learn from: text, with what text alone would miss.

Perplexity on plain text hides lost retrieval, sinks that fail to form and damage at long
distances, so repeated spans, varied first tokens and long positions are mixed in.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from random import Random

import torch
from torch import Tensor

from gqa_convert.heads.attention import Form
from gqa_convert.runner.passes import Batch
from gqa_convert.text.tokens import Palette

# One letter for each window of a cycle: Text, Far repeats in text, Repeated random spans,
# Openings, and Long, which is one window of several slots.
_NEAR_CYCLE = "TRTTOTTRTTTLTTRTTTTRT"
_FAR_CYCLE = "TFFTOTRFTTRLTFTTRTFTT"
_FEWEST_FOR_FAR = _FAR_CYCLE.index("R") + 1  # windows
_LONG = 4
_OPENING = 8
_JUMPS = 3
_FAR_SPAN = 16


def cycle_for(form: Form, total: int, reach: int, seq_len: int) -> str:
    """Far repeats need room, and RoPE: their jumps spoil a model with learned positions.

    Copying at short range comes first, so a budget too small for both goes without them.
    """
    room = reach > seq_len >= 4 * _FAR_SPAN and total // seq_len >= _FEWEST_FOR_FAR
    return _FAR_CYCLE if form.rotary_dims and room else _NEAR_CYCLE


def natural_tokens(total: int, cycle: str) -> int:
    """How much text a mixture of `total` tokens is made from."""
    slots = cycle.count("T") + cycle.count("F") + _LONG
    return math.ceil(total * slots / (len(cycle) - 1 + _LONG))


@dataclass(frozen=True)
class Mixture:
    """Each batch is a function of its index and the seed, so a run can resume anywhere."""

    text: Tensor
    palette: Palette
    total: int
    seq_len: int
    context: int  # no window is longer
    reach: int  # no spread position is higher
    seed: int
    cycle: str
    synthetic: bool = True  # off for the next-token loss, to which random tokens are noise

    @staticmethod
    def longest(total: int, seq_len: int, context: int) -> int:
        slots = min(_LONG, context // seq_len) if total >= 2 * len(_NEAR_CYCLE) * seq_len else 1
        return max(slots, 1) * seq_len

    @cached_property
    def _plan(self) -> list[tuple[str, int, int]]:
        """Each batch's kind, its length and where its text starts."""
        plan: list[tuple[str, int, int]] = []
        used = read = 0
        while used + self.seq_len <= self.total:
            kind = self.cycle[len(plan) % len(self.cycle)] if self.synthetic else "T"
            length = (
                self.longest(self.total, self.seq_len, self.context)
                if kind == "L"
                else self.seq_len
            )
            length = min(length, self.total - used)
            plan.append((kind, length, read))
            used, read = used + length, read + length * (kind in "TFL")
        # Text is shuffled; the made-up windows stay evenly spread.
        texts = [one for one in plan if one[0] == "T"]
        Random(self.seed).shuffle(texts)
        return [texts.pop() if one[0] == "T" else one for one in plan]

    def __len__(self) -> int:
        return len(self._plan)

    def __getitem__(self, index: int) -> Batch:
        (kind, length, start), random = self._plan[index], Random(f"{self.seed} {index}")
        generator = torch.Generator().manual_seed(random.getrandbits(32))
        if kind == "O":
            return self.openings(length // _OPENING, _OPENING, generator)
        if kind == "R":
            tokens = self._repeats(length, random, generator)
        else:
            tokens = self.text[torch.arange(start, start + length) % len(self.text)].long()
            if kind == "F":
                self._echo_across(tokens, random, generator)
                return Batch(self.palette.started(tokens[None]), self._scattered(length, random))
            if self.synthetic:
                self._echo(tokens, random, generator)
        spread = self.synthetic and random.random() < 0.5
        return Batch(
            self.palette.started(tokens[None]), self._spread(length, random) if spread else None
        )

    def _pieces(self, count: int, length: int, generator: torch.Generator) -> Tensor:
        starts = torch.randint(len(self.text), (count, 1), generator=generator)
        return self.text[(starts + torch.arange(length)) % len(self.text)].long()

    def openings(self, count: int, length: int, generator: torch.Generator) -> Batch:
        """Very short windows with all kinds of first tokens, with and without BOS."""
        tokens = self._pieces(count, length, generator)
        tokens[::2, 0] = self.palette.random((len(tokens[::2]),), generator, common=True)
        tokens[1::4] = self.palette.started(tokens[1::4])
        return Batch(tokens)

    def rarities(self, count: int, length: int, generator: torch.Generator) -> Batch:
        """Text with half its tokens replaced, to show the first layers more of the vocabulary."""
        tokens = self._pieces(count, length, generator)
        others = self.palette.random(tokens.shape, generator, common=True)
        swapped = torch.rand(tokens.shape, generator=generator) < 0.5
        return Batch(self.palette.started(torch.where(swapped, others, tokens)))

    def _repeats(self, length: int, random: Random, generator: torch.Generator) -> Tensor:
        parts: list[Tensor] = []
        while (left := length - sum(map(len, parts))) > 0:
            span = min(random.randint(length // 16, length // 3), -(-left // 2))
            parts += [self.palette.random((span,), generator)] * 2
        return torch.cat(parts)[:length]

    def _echo(self, tokens: Tensor, random: Random, generator: torch.Generator) -> None:
        """Repeat a few spans further on, as names and phrases recur in a long text."""
        for _ in range(len(tokens) // 256 if random.random() < 0.5 else 0):
            span = random.randint(4, 24)
            first = random.randint(1, len(tokens) - 2 * span)
            second = random.randint(first + span, len(tokens) - span)
            self._copy(tokens, first, second, span, random.random() < 0.5, generator)

    def _echo_across(self, tokens: Tensor, random: Random, generator: torch.Generator) -> None:
        """Repeat many spans of the first half in the second, in another order."""
        # A model looks no further back than the last end of a document.
        special = self.palette.special(tokens)
        tokens[special] = self.palette.random((int(special.sum()),), generator, common=True)
        half = len(tokens) // 2
        slots = range(1, half - _FAR_SPAN + 1, _FAR_SPAN)
        count = -(-3 * len(slots) // 4)
        for first, slot in zip(*(random.sample(slots, count) for _ in range(2)), strict=True):
            span, second = random.randint(6, _FAR_SPAN), half + slot
            self._copy(tokens, first, second, span, random.random() < 0.6, generator)

    def _copy(
        self,
        tokens: Tensor,
        first: int,
        second: int,
        span: int,
        made_up: bool,
        generator: torch.Generator,
    ) -> None:
        if made_up:
            tokens[first : first + span] = self.palette.random((span,), generator, common=True)
        tokens[second : second + span] = tokens[first : first + span]

    def _scattered(self, length: int, random: Random) -> Tensor:
        """Positions that strew the first half, in pieces, over the whole reach before the second.

        Recall survives only at the distances that were shown, and a fit has few such windows.
        """
        positions, room = torch.arange(length), self.reach - length
        cuts = range(1 + 2 * _FAR_SPAN, length // 2 + 2, 2 * _FAR_SPAN)
        shifts = [*sorted(random.randint(0, room) for _ in cuts[1:]), room]
        for cut, shift in zip(cuts, shifts, strict=True):
            positions[cut:] = torch.arange(cut, length) + shift
        return positions[None]

    def _spread(self, length: int, random: Random) -> Tensor | None:
        """Positions with a few jumps, so that a short window holds long distances."""
        room = (self.reach - length) // _JUMPS
        if room < 1:
            return None
        positions = torch.arange(length)
        for _ in range(_JUMPS):
            positions[random.randrange(1, length) :] += int(room ** random.uniform(0.6, 1))
        return positions[None]
