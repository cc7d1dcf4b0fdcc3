"""Windows that hold facts at several depths and, later on, a question about each."""

import random
from dataclasses import dataclass, field

import torch
from torch import Tensor

from gqa_convert.data.tokenizer import Tokenizer

_WANTED = 48  # at the full length
_WANTED_SHORTER = 8  # at each shorter length
_SHORTEST = 128
_MOST_WINDOWS = 8
_DEPTHS = 8  # facts stand in groups, so that the text between them stays readable
# Most tokenizers give each of these a token of its own, and none ends in another.
_WORDS = """castle garden bridge library tower market forest museum temple factory palace airport
tiger rabbit eagle whale spider turtle monkey dragon salmon horse lemon cherry potato garlic
butter honey pepper coffee cheese tomato copper silver marble velvet cotton rubber diamond
crystal hammer ladder mirror candle basket pillow bottle helmet pencil wallet piano guitar
rocket wagon thunder desert canyon glacier volcano planet doctor pirate farmer wizard
""".split()  # noqa: SIM905


@dataclass(frozen=True)
class NeedleQuestion:
    length: int
    depth: float
    answer: slice  # its place in its window


@dataclass
class NeedleWindow:
    """Facts and questions in their places. Text is to fill the rest."""

    tokens: Tensor
    taken: bytearray
    questions: list[NeedleQuestion] = field(default_factory=list)

    @classmethod
    def empty(cls, length: int) -> NeedleWindow:
        return cls(torch.zeros(length, dtype=torch.long), bytearray(length))

    @property
    def free(self) -> Tensor:
        return torch.tensor(list(self.taken)) == 0

    @property
    def answers(self) -> Tensor:
        mask = torch.zeros(len(self.tokens), dtype=torch.bool)
        for question in self.questions:
            mask[question.answer] = True
        return mask

    def write(self, ids: list[int], earliest: int, end: int) -> int | None:
        """Puts `ids` in the first free place that they fit, and returns it."""
        if (start := self.taken.find(bytes(len(ids)), earliest, end)) < 0:
            return None
        self.tokens[start : start + len(ids)] = torch.tensor(ids)
        self.taken[start : start + len(ids)] = b"\1" * len(ids)
        return start


def needle_windows(tokenizer: Tokenizer, context: int) -> list[NeedleWindow]:
    """One window or, where one is too short for enough needles, several.

    A causal model cannot tell the start of a long window from a short one, so the first also tests
    shorter lengths. No seed changes the needles, so none can be chosen to pass a gate.
    """
    draw = random.Random(0)
    windows: list[NeedleWindow] = []
    asked = 0
    while asked < _WANTED and len(windows) < _MOST_WINDOWS:
        window = NeedleWindow.empty(context)
        words = draw.sample(_WORDS, len(_WORDS))
        for length in (context // 16, context // 4):
            if length >= _SHORTEST and not windows:
                own, words = words[:_WANTED_SHORTER], words[_WANTED_SHORTER:]
                _plant(window, length, _facts(tokenizer, own, length // 4, draw), draw)
        facts = _facts(tokenizer, words[:_WANTED], context // 2, draw)
        planted = _plant(window, context, facts, draw)
        if not planted:
            return windows or [window]
        windows.append(window)
        asked += planted
    return windows


@dataclass(frozen=True)
class _Fact:
    ids: list[int]
    cue: int  # how many of them a question gives


def _facts(tokenizer: Tokenizer, words: list[str], room: int, draw: random.Random) -> list[_Fact]:
    """As many as fit in `room` tokens, with their questions."""
    facts = []
    for word, code in zip(words, draw.sample(range(10_000, 100_000), len(words)), strict=True):
        # The word that tells the needles apart comes last, or small models confuse them.
        cue = f"\nCode {word}"
        ids, given = tokenizer.encode(f"{cue}-{code}"), len(tokenizer.encode(cue))
        if (room := room - 2 * len(ids)) < 0:
            break
        if given < len(ids):
            facts.append(_Fact(ids, given))
    return facts


def _plant(window: NeedleWindow, length: int, facts: list[_Fact], draw: random.Random) -> int:
    """Returns how many of `facts` found a place."""
    # Text follows the questions, so that the last positions are scored too.
    start = length - length // 32 - sum(len(fact.ids) for fact in facts)
    reach, groups = min(0.8 * length, 0.9 * start), min(len(facts), _DEPTHS)
    placed = []
    for index, fact in enumerate(facts):
        depth = reach * (index * groups // len(facts) + 0.25) / groups
        if (place := window.write(fact.ids, max(int(depth), 1), start)) is not None:
            placed.append((fact, round(place / length, 2)))
    # In the order of the facts, one answer would lead a model to the next.
    draw.shuffle(placed)
    for fact, depth in placed:
        window.write(fact.ids, start, length)
        answer = slice(start + fact.cue, start + len(fact.ids))
        window.questions.append(NeedleQuestion(length, depth, answer))
        start = answer.stop
    return len(placed)
