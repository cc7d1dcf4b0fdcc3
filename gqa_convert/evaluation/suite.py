"""The token sequences that a measurement runs, and which of their tokens are scored."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from gqa_convert.data.prompts import CONVERSATIONS
from gqa_convert.data.text_source import TextSource
from gqa_convert.data.tokenizer import Tokenizer
from gqa_convert.plan import EvalLengths
from gqa_convert.runtime.activations import Batch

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
class EvalBatch:
    kind: Kind
    batch: Batch
    scored: Tensor  # (B, T): whether the prediction of this token is wanted


@dataclass(frozen=True)
class NeedleQuestion:
    length: int
    depth: float
    answer: slice  # its place in the long window


@dataclass(frozen=True)
class EvalSuite:
    text: str
    sampled: bool
    seq_len: int
    context: int
    items: list[EvalBatch]
    questions: list[NeedleQuestion]
    long_text: Tensor  # (context,): which tokens of the long window are held-out text
    stops: set[int]

    @property
    def tokens(self) -> int:
        return sum(item.batch.tokens.numel() for item in self.items)


def build_suite(
    text_source: TextSource, lengths: EvalLengths, long_scored: int, seed: int
) -> EvalSuite:
    """`long_scored` caps the held-out text in the long window; unscored text fills the rest."""
    tokenizer, generator = text_source.tokenizer, torch.Generator().manual_seed(seed)
    context, seq_len = lengths.context, lengths.seq_len
    text = tokenizer.sampler.started(text_source.validation_windows(lengths.windows, seq_len))
    items = [_item("windows", part, 1) for part in text.split(max(_BATCH_TOKENS // seq_len, 1))]

    haystack, held_out = _haystack(text_source, context, min(long_scored, context))
    scored, questions = _plant_needles(haystack, held_out, tokenizer, generator)
    if context <= seq_len:
        held_out[:] = False
    items.append(
        EvalBatch(
            "long", Batch(tokenizer.sampler.started(haystack[None])), (scored | held_out)[None]
        )
    )

    span = min(_COPY_LENGTH, context // 2)
    copies = tokenizer.sampler.random((_COPY_SPANS, span), generator).repeat(1, 2)
    if tokenizer.bos is not None:
        copies = torch.cat([torch.full((_COPY_SPANS, 1), tokenizer.bos), copies], dim=1)[
            :, :context
        ]
    items.append(_item("copy", copies, span + (tokenizer.bos is not None)))
    if tokenizer.chats:
        items += _conversations(tokenizer, context)
    return EvalSuite(
        text_source.label,
        text_source.sampled,
        seq_len,
        context,
        items,
        questions,
        held_out,
        tokenizer.stops,
    )


def _item(kind: Kind, tokens: Tensor, first_scored: int) -> EvalBatch:
    scored = torch.arange(tokens.shape[1]) >= first_scored
    return EvalBatch(kind, Batch(tokens), scored.expand(tokens.shape))


def _haystack(text_source: TextSource, context: int, wanted: int) -> tuple[Tensor, Tensor]:
    held = text_source.validation_tokens(wanted).long()
    gap, opening = context - len(held), len(held) // 4
    filler = text_source.train_tokens(min(gap, _MOST_FILLER)).long() if gap else held
    if not len(filler):
        filler = text_source.tokenizer.sampler.random((gap,), torch.Generator().manual_seed(0))
    filler = filler.repeat(gap // len(filler) + 1)[:gap]
    held_out = torch.ones(context, dtype=torch.bool)
    held_out[0] = False
    held_out[opening : opening + gap] = False
    haystack = torch.cat([held[:opening], filler, held[opening:]])
    # A model rightly recalls nothing from before the end of a document, so this is one document.
    special = text_source.tokenizer.sampler.special(haystack)
    haystack[special] = text_source.tokenizer.encode("\n")[-1]
    return haystack, held_out & ~special


def _plant_needles(
    haystack: Tensor, held_out: Tensor, tokenizer: Tokenizer, generator: torch.Generator
) -> tuple[Tensor, list[NeedleQuestion]]:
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
            fact, asked = tokenizer.encode(f"{cue}-{code}"), len(tokenizer.encode(cue))
            start = end - len(fact)
            if start < length // 2 or asked >= len(fact):
                break
            depth = int(0.8 * length * (index + 0.25) / count)
            if (planted := write(fact + tokenizer.encode(".\n"), depth, start)) is None:
                continue
            if write(fact, start, end) is not None:
                scored[start + asked : end] = True
                questions.append(
                    NeedleQuestion(length, round(planted / length, 2), slice(start + asked, end))
                )
            end = start
    held_out &= ~taken
    return scored, sorted(questions, key=lambda one: (one.length, one.depth))


def _conversations(tokenizer: Tokenizer, context: int) -> list[EvalBatch]:
    rows = []
    for question, reply in CONVERSATIONS:
        prompt = tokenizer.question(question)
        row = prompt + tokenizer.encode(reply) + tokenizer.separator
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
    return [EvalBatch("chat", Batch(padded), scored)]
