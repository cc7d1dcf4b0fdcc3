"""The windows that `fit` and `uptrain` learn from: text, with what text alone would miss.

Perplexity on plain text hides lost retrieval, sinks that fail to form and damage at long
distances, so repeated spans, varied first tokens and long positions are mixed in.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from random import Random

import torch
from torch import Tensor

from gqa_convert.data.packing import packed
from gqa_convert.data.roles import PLAIN, REPLY, START, MarkedText
from gqa_convert.data.tokenizer import TokenSampler
from gqa_convert.runtime.activations import Batch

# One letter for each window of a cycle: Text, Far repeats in text, Repeated random spans,
# Openings, and Long, which is one window of several slots.
_NEAR_CYCLE = "TRTTOTTRTTTLTTRTTTTRT"
_FAR_CYCLE = "TFFTOTRFTTRLTFTTRTFTT"
_FEWEST_FOR_FAR = _FAR_CYCLE.index("R") + 1  # windows
_LONG = 4
_OPENING = 8
_JUMPS = 3
_FAR_SPAN = 16
_ALPHABET = 12  # tokens, of which a window's codes are made


@dataclass(frozen=True)
class MixturePlan:
    total: int
    seq_len: int
    context: int  # no window is longer
    reach: int  # no spread position is higher
    seed: int
    rotary: bool
    # Off for the next-token loss, which must learn neither random tokens nor the user's turns.
    synthetic: bool = True

    @property
    def cycle(self) -> str:
        """Far repeats need room, and RoPE: their jumps spoil a model with learned positions.

        Copying at short range comes first, so a budget too small for both goes without them.
        """
        room = self.reach > self.seq_len >= 4 * _FAR_SPAN
        far = self.rotary and room and self.total // self.seq_len >= _FEWEST_FOR_FAR
        return _FAR_CYCLE if far else _NEAR_CYCLE

    @property
    def text_tokens(self) -> int:
        """How much text the mixture is made from."""
        slots = self.cycle.count("T") + self.cycle.count("F") + _LONG
        needed = math.ceil(self.total * slots / (len(self.cycle) - 1 + _LONG))
        return needed if self.synthetic else self.total

    @property
    def longest(self) -> int:
        enough = self.total >= 2 * len(_NEAR_CYCLE) * self.seq_len
        return max(min(_LONG, self.context // self.seq_len) * enough, 1) * self.seq_len

    @property
    def windows(self) -> int:
        """The length of the data set, without listing it."""
        extra = self.longest // self.seq_len - 1 if self.synthetic else 0
        cycles, rest = divmod(self.total // self.seq_len, len(self.cycle) + extra)
        return cycles * len(self.cycle) + max(min(rest, self.cycle.index("L") + 1), rest - extra)

    def steps(self, windows_per_step: int) -> int:
        return math.ceil(self.windows / windows_per_step)


@dataclass(frozen=True)
class MixtureDataset:
    """Each batch is a function of its index and the seed, so a run can resume anywhere."""

    text: Tensor
    sampler: TokenSampler
    plan: MixturePlan
    roles: Tensor | None = None  # of the tokens of `text`, which is plain without them

    @cached_property
    def _windows(self) -> list[tuple[str, int, int]]:
        """Each batch's kind, its length and where its text starts."""
        windows: list[tuple[str, int, int]] = []
        plan, cycle, used, read = self.plan, self.plan.cycle, 0, 0
        while used + plan.seq_len <= plan.total:
            kind = cycle[len(windows) % len(cycle)] if plan.synthetic else "T"
            length = min(plan.longest if kind == "L" else plan.seq_len, plan.total - used)
            windows.append((kind, length, read))
            used, read = used + length, read + length * (kind in "TFL")
        # Text is shuffled; the synthetic windows stay evenly spread.
        texts = [one for one in windows if one[0] == "T"]
        Random(plan.seed).shuffle(texts)
        return [texts.pop() if one[0] == "T" else one for one in windows]

    @cached_property
    def _packed(self) -> MarkedText:
        """The text in the order in which the windows read it."""
        if self.roles is None or (self.roles == PLAIN).all():
            return MarkedText.plain(self.text)
        reading = sorted((start, n, kind) for kind, n, start in self._windows if kind in "TFL")
        windows = [(length, kind == "F") for _, length, kind in reading]
        return packed(MarkedText(self.text, self.roles), windows)

    def __len__(self) -> int:
        return len(self._windows)

    def indices(self, kinds: str) -> list[int]:
        """Of the batches whose letter in the cycle is one of `kinds`."""
        return [index for index, (kind, _, _) in enumerate(self._windows) if kind in kinds]

    def __getitem__(self, index: int) -> Batch:
        (kind, length, start), random = self._windows[index], Random(f"{self.plan.seed} {index}")
        generator = torch.Generator().manual_seed(random.getrandbits(32))
        if kind == "O":
            return self.openings(length // _OPENING, _OPENING, generator)
        if kind == "R":
            tokens = self._repeats(length, random, generator)
        else:
            text = self._packed[torch.arange(start, start + length) % len(self._packed)]
            tokens = text.tokens.long()
            if kind == "F":
                self._echo_across(tokens, random, generator)
                return Batch(self.sampler.started(tokens[None]), self._scattered(length, random))
            if not text.is_plain:
                return self._conversations(text, random)
            if self.plan.synthetic:
                self._echo(tokens, random, generator)
        return Batch(
            self.sampler.started(tokens[None]), self._spread(length, range(1, length), random)
        )

    def _conversations(self, text: MarkedText, random: Random) -> Batch:
        """No token is edited, and positions jump only between a reply and the next turn."""
        tokens, roles = text.tokens.long()[None], text.roles
        if roles[0] != START:  # the template decides whether a conversation opens with BOS
            tokens = self.sampler.started(tokens)
        if not self.plan.synthetic:
            return Batch(tokens, mask=text.targets[None])
        between = ((roles[:-1] == REPLY) & (roles[1:] != REPLY)).nonzero()[:, 0] + 1
        return Batch(tokens, self._spread(len(text), between.tolist(), random))

    def _pieces(self, count: int, length: int, generator: torch.Generator) -> Tensor:
        starts = torch.randint(len(self.text), (count, 1), generator=generator)
        return self.text[(starts + torch.arange(length)) % len(self.text)].long()

    def openings(self, count: int, length: int, generator: torch.Generator) -> Batch:
        """Very short windows with all kinds of first tokens, with and without BOS."""
        tokens = self._pieces(count, length, generator)
        tokens[::2, 0] = self._common(len(tokens[::2]), generator)
        tokens[1::4] = self.sampler.started(tokens[1::4])
        return Batch(tokens)

    def rarities(self, count: int, length: int, generator: torch.Generator) -> Batch:
        """Text with half its tokens replaced, to show the first layers more of the vocabulary."""
        tokens = self._pieces(count, length, generator)
        others = self._common(tokens.numel(), generator).view_as(tokens)
        swapped = torch.rand(tokens.shape, generator=generator) < 0.5
        return Batch(self.sampler.started(torch.where(swapped, others, tokens)))

    def _repeats(self, length: int, random: Random, generator: torch.Generator) -> Tensor:
        parts: list[Tensor] = []
        while (left := length - sum(map(len, parts))) > 0:
            span = min(random.randint(length // 16, length // 3), -(-left // 2))
            parts += [self.sampler.random((span,), generator)] * 2
        return torch.cat(parts)[:length]

    def _echo(self, tokens: Tensor, random: Random, generator: torch.Generator) -> None:
        """Repeat a few spans further on, as names and phrases recur in a long text."""
        for _ in range(len(tokens) // 256 if random.random() < 0.5 else 0):
            span = random.randint(4, 24)
            first = random.randint(1, len(tokens) - 2 * span)
            second = random.randint(first + span, len(tokens) - span)
            if random.random() < 0.5:
                tokens[first : first + span] = self._common(span, generator)
            tokens[second : second + span] = tokens[first : first + span]

    def _echo_across(self, tokens: Tensor, random: Random, generator: torch.Generator) -> None:
        """Repeat many spans of the first half in the second, in another order."""
        # A model looks no further back than the last end of a document.
        special = self.sampler.special(tokens)
        tokens[special] = self._common(int(special.sum()), generator)
        half = len(tokens) // 2
        slots = range(1, half - _FAR_SPAN + 1, _FAR_SPAN)
        count, alphabet = -(-3 * len(slots) // 4), self._common(_ALPHABET, generator)
        for first, slot in zip(*(random.sample(slots, count) for _ in range(2)), strict=True):
            span, second = random.randint(6, _FAR_SPAN), half + slot
            if (kind := random.random()) < 0.6:
                tokens[first : first + span] = self._common(span, generator)
            if kind < 0.4:
                # Like numbers and identifiers, these codes share their tokens. To go on with one,
                # a model has to match several tokens, which takes heads that no other span needs.
                letters = torch.randint(_ALPHABET, (span - 1,), generator=generator)
                tokens[first + 1 : first + span] = alphabet[letters]
            tokens[second : second + span] = tokens[first : first + span]

    def _common(self, count: int, generator: torch.Generator) -> Tensor:
        return self.sampler.random((count,), generator, common=True)

    def _scattered(self, length: int, random: Random) -> Tensor:
        """Positions that strew the first half, in pieces, over the whole reach before the second.

        Recall survives only at the distances that were shown, and a fit has few such windows.
        """
        positions, room = torch.arange(length), self.plan.reach - length
        cuts = range(1 + 2 * _FAR_SPAN, length // 2 + 2, 2 * _FAR_SPAN)
        shifts = [*sorted(random.randint(0, room) for _ in cuts[1:]), room]
        for cut, shift in zip(cuts, shifts, strict=True):
            positions[cut:] = torch.arange(cut, length) + shift
        return positions[None]

    def _spread(self, length: int, places: Sequence[int], random: Random) -> Tensor | None:
        """For some windows, positions that jump at a few of `places`, to show long distances."""
        # Jumps make text less natural, so they are rarer where far repeats show long distances.
        share = 0.25 if self.plan.cycle == _FAR_CYCLE else 0.5
        room = (self.plan.reach - length) // _JUMPS
        if not (self.plan.synthetic and random.random() < share and room >= 1 and places):
            return None
        positions = torch.arange(length)
        for _ in range(_JUMPS):
            positions[random.choice(places) :] += int(room ** random.uniform(0.6, 1))
        return positions[None]
