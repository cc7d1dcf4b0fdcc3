"""The token sequences that a measurement runs, and which of their tokens are scored."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from gqa_convert.plan import Lengths
from gqa_convert.runner.passes import Batch
from gqa_convert.text.starts import CONVERSATIONS
from gqa_convert.text.supply import Supply
from gqa_convert.text.tokens import Tokens

Kind = Literal["windows", "long", "copy", "chat"]

_BATCH_TOKENS = 1024
_COPY_SPANS = 4
_COPY_LENGTH = 128
_NEEDLES_PER_LENGTH = 6
_SHORTEST_HAYSTACK = 128
_MOST_FILLER = 8192
_PLACES = """harbour castle garden bridge library tower market station forest museum theatre
bakery island temple factory school palace airport""".split()  # noqa: SIM905


@dataclass(frozen=True)
class Item:
    kind: Kind
    batch: Batch
    scored: Tensor  # (B, T): whether the prediction of this token is wanted


@dataclass(frozen=True)
class Question:
    length: int
    depth: float
    answer: slice  # its place in the long window


@dataclass(frozen=True)
class Suite:
    text: str
    sampled: bool
    seq_len: int
    context: int
    items: list[Item]
    questions: list[Question]
    long_text: Tensor  # (context,): which tokens of the long window are held-out text
    stops: set[int]

    @property
    def tokens(self) -> int:
        return sum(item.batch.tokens.numel() for item in self.items)


def build_suite(supply: Supply, lengths: Lengths, long_scored: int, seed: int) -> Suite:
    """`long_scored` caps the held-out text in the long window; unscored text fills the rest."""
    tokens, generator = supply.tokens, torch.Generator().manual_seed(seed)
    context, seq_len = lengths.context, lengths.seq_len
    text = tokens.palette.started(supply.head_windows(lengths.windows, seq_len))
    items = [_item("windows", part, 1) for part in text.split(max(_BATCH_TOKENS // seq_len, 1))]

    haystack, held_out = _haystack(supply, context, min(long_scored, context))
    scored, questions = _plant_needles(haystack, held_out, tokens, generator)
    if context <= seq_len:
        held_out[:] = False
    items.append(
        Item("long", Batch(tokens.palette.started(haystack[None])), (scored | held_out)[None])
    )

    span = min(_COPY_LENGTH, context // 2)
    copies = tokens.palette.random((_COPY_SPANS, span), generator).repeat(1, 2)
    if tokens.bos is not None:
        copies = torch.cat([torch.full((_COPY_SPANS, 1), tokens.bos), copies], dim=1)[:, :context]
    items.append(_item("copy", copies, span + (tokens.bos is not None)))
    if tokens.chats:
        items += _conversations(tokens, context)
    return Suite(
        supply.label, supply.sampled, seq_len, context, items, questions, held_out, tokens.stops
    )


def _item(kind: Kind, tokens: Tensor, first_scored: int) -> Item:
    scored = torch.arange(tokens.shape[1]) >= first_scored
    return Item(kind, Batch(tokens), scored.expand(tokens.shape))


def _haystack(supply: Supply, context: int, wanted: int) -> tuple[Tensor, Tensor]:
    held = supply.head_stream(wanted).long()
    gap, opening = context - len(held), len(held) // 4
    filler = supply.body_stream(min(gap, _MOST_FILLER)).long() if gap else held
    if not len(filler):
        filler = supply.tokens.palette.random((gap,), torch.Generator().manual_seed(0))
    filler = filler.repeat(gap // len(filler) + 1)[:gap]
    held_out = torch.ones(context, dtype=torch.bool)
    held_out[0] = False
    held_out[opening : opening + gap] = False
    haystack = torch.cat([held[:opening], filler, held[opening:]])
    # A model rightly recalls nothing from before the end of a document, so this is one document.
    special = supply.tokens.palette.special(haystack)
    haystack[special] = supply.tokens.encode("\n")[-1]
    return haystack, held_out & ~special


def _plant_needles(
    haystack: Tensor, held_out: Tensor, tokens: Tokens, generator: torch.Generator
) -> tuple[Tensor, list[Question]]:
    """Overwrite parts of `haystack` with facts and, where each length ends, questions on them.

    A causal model cannot tell the start of a long window from a short one, so one window tests
    every length.
    """
    context = len(haystack)
    taken, scored = torch.zeros(2, context, dtype=torch.bool)
    taken[0] = True
    places, questions = iter(_PLACES), []

    def write(ids: list[int], earliest: int, latest: int) -> int | None:
        for start in range(earliest, latest - len(ids) + 1):
            if not taken[start : start + len(ids)].any():
                haystack[start : start + len(ids)] = torch.tensor(ids)
                taken[start : start + len(ids)] = True
                return start
        return None

    lengths = [n for n in (context // 16, context // 4) if n >= _SHORTEST_HAYSTACK] + [context]
    for length in lengths:
        count, end = max(min(_NEEDLES_PER_LENGTH, length // 96), 1), length
        for index in torch.randperm(count, generator=generator).tolist():
            # The word that tells the needles apart comes last, or small models confuse them.
            cue = f"\nThe secret code is {next(places)}"
            code = int(torch.randint(10_000, 100_000, (), generator=generator))
            fact, asked = tokens.encode(f"{cue}-{code}"), len(tokens.encode(cue))
            start = end - len(fact)
            if start < length // 2 or asked >= len(fact):
                break
            depth = int(0.8 * length * (index + 0.25) / count)
            if (planted := write(fact + tokens.encode(".\n"), depth, start)) is None:
                continue
            if write(fact, start, end) is not None:
                scored[start + asked : end] = True
                questions.append(
                    Question(length, round(planted / length, 2), slice(start + asked, end))
                )
            end = start
    held_out &= ~taken
    return scored, sorted(questions, key=lambda one: (one.length, one.depth))


def _conversations(tokens: Tokens, context: int) -> list[Item]:
    rows = []
    for question, reply in CONVERSATIONS:
        prompt = tokens.question(question)
        row = prompt + tokens.encode(reply) + tokens.separator
        if len(row) <= context:
            rows.append((len(prompt), row))
    if not rows:
        return []
    # Padding on the right is harmless: nothing that is scored can see it.
    padded = torch.nn.utils.rnn.pad_sequence(
        [torch.tensor(row) for _, row in rows], batch_first=True
    )
    place = torch.arange(padded.shape[1])
    scored = torch.stack([(place >= start) & (place < len(row)) for start, row in rows])
    return [Item("chat", Batch(padded), scored)]
