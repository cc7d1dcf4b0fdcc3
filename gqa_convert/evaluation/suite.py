"""The token sequences that a measurement runs, and which of their tokens are scored."""

import hashlib
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from gqa_convert.data.roles import MarkedText
from gqa_convert.data.text_source import TextSource
from gqa_convert.data.tokenizer import Tokenizer
from gqa_convert.evaluation.conversations import COMPLETE_REPLIES
from gqa_convert.evaluation.needles import NeedleQuestion, NeedleWindow, needle_windows
from gqa_convert.plan import EvalLengths
from gqa_convert.runtime.activations import Batch

Kind = Literal["windows", "long", "needles", "copy", "chat"]

_BATCH_TOKENS = 1024
_COPY_SPANS = 4
_COPY_LENGTH = 128
_COPY_SEED = 2**31 - 1  # as with the needles, no seed can be chosen to pass a gate
_MOST_FILLER = 8192
_LONGEST_FIXED = 2048


@dataclass(frozen=True)
class EvalBatch:
    kind: Kind
    batch: Batch
    scored: Tensor  # (B, T): whether the prediction of this token is wanted
    stops: tuple[int, ...] = ()  # tokens whose total probability is wanted too

    @property
    def predicting(self) -> Tensor:
        """(B, T): whether this token's hidden state predicts a scored one."""
        return self.scored.roll(-1, 1)


@dataclass(frozen=True)
class EvalSuite:
    text: str
    sampled: bool
    seq_len: int
    context: int
    items: list[EvalBatch]
    questions: list[list[NeedleQuestion]]  # of the long window, then of each row of "needles"
    long_text: Tensor  # (context,): which tokens of the long window are held-out text

    @property
    def tokens(self) -> int:
        return sum(item.batch.tokens.numel() for item in self.items)

    @property
    def digest(self) -> str:
        """Figures can be compared only between suites with the same digest."""
        content = [
            (item.kind, item.batch.tokens.tolist(), item.scored.tolist(), item.stops)
            for item in self.items
        ]
        return hashlib.sha256(repr(content).encode()).hexdigest()


def build_suite(
    text_source: TextSource,
    lengths: EvalLengths,
    long_scored: int,
    seed: int,
    targets_only: bool = False,
) -> EvalSuite:
    """`long_scored` caps the held-out text in the long window; unscored text fills the rest.

    `targets_only` scores only what the next-token loss learns from held-out text.
    """
    tokenizer, context, seq_len = text_source.tokenizer, lengths.context, lengths.seq_len
    if targets_only:
        windows = text_source.target_windows(lengths.windows, seq_len)
    else:
        windows = MarkedText.plain(text_source.validation_windows(lengths.windows, seq_len))
    text, rows = tokenizer.sampler.started(windows.tokens), _rows_per_batch(seq_len)
    scored = windows.targets & (torch.arange(seq_len) > 0)
    items = [
        EvalBatch("windows", Batch(part), wanted)
        for part, wanted in zip(text.split(rows), scored.split(rows), strict=True)
    ]

    long_items, questions, long_text = _long_windows(
        text_source, lengths, text, long_scored, seed, targets_only
    )
    items += long_items

    generator = torch.Generator().manual_seed(_COPY_SEED)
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
        long_text,
    )


def _rows_per_batch(length: int) -> int:
    return max(_BATCH_TOKENS // length, 1)


def _item(kind: Kind, tokens: Tensor, first_scored: int) -> EvalBatch:
    scored = torch.arange(tokens.shape[1]) >= first_scored
    return EvalBatch(kind, Batch(tokens), scored.expand(tokens.shape))


def text_needed(text_source: TextSource, lengths: EvalLengths, long_scored: int) -> tuple[int, int]:
    """The validation tokens and the train tokens that `build_suite` reads."""
    room = int(_planted(text_source, lengths)[0][0].free.sum())
    held = min(long_scored, room)
    return max(lengths.held_out, held), min(room - held, _MOST_FILLER)


def _planted(text_source: TextSource, lengths: EvalLengths) -> tuple[list[NeedleWindow], bool]:
    """The long window and any more for needles, and whether a fixed text surrounds those."""
    windows = needle_windows(text_source.tokenizer, lengths.context)
    # A damaged model's recall varies twofold with the text around the needles, and sampled text
    # varies with the seed. Only a long window holds enough samples to even that out.
    fixed = text_source.sampled and lengths.context <= _LONGEST_FIXED
    if fixed and lengths.context > lengths.seq_len:
        windows.insert(0, NeedleWindow.empty(lengths.context))
    return windows, fixed


def _long_windows(
    text_source: TextSource,
    lengths: EvalLengths,
    short: Tensor,
    long_scored: int,
    seed: int,
    targets_only: bool,
) -> tuple[list[EvalBatch], list[list[NeedleQuestion]], Tensor]:
    """The long window and any more for needles, their questions, and the first's scored text."""
    tokenizer, context = text_source.tokenizer, lengths.context
    (windows, fixed), longer = _planted(text_source, lengths), context > lengths.seq_len
    first, *others = windows
    haystack, held_out = _haystack(
        text_source, int(first.free.sum()), long_scored, seed, targets_only
    )
    if fixed:
        around = torch.tensor(tokenizer.encode("\n".join(map(" ".join, COMPLETE_REPLIES))))
    else:
        around = _one_document(torch.cat([haystack, short.flatten()]), tokenizer)
    long_text = first.free.masked_scatter(first.free, held_out & longer)
    tokens = tokenizer.sampler.started(_filled(first, haystack if longer else around)[None])
    long = EvalBatch("long", Batch(tokens), (first.answers | long_text)[None])
    items = [long, *_more_needles(others, around, tokenizer)]
    return items, [window.questions for window in windows], long_text


def _haystack(
    text_source: TextSource, length: int, wanted: int, seed: int, targets_only: bool
) -> tuple[Tensor, Tensor]:
    """Text that starts and ends with held-out tokens, and which tokens those are."""
    validation = text_source.validation_text(min(wanted, length))
    held = validation.tokens.long()
    gap, opening = length - len(held), len(held) // 4
    filler = text_source.train_tokens(min(gap, _MOST_FILLER)).long() if gap else held
    if not len(filler):
        filler = text_source.tokenizer.sampler.random((gap,), torch.Generator().manual_seed(seed))
    filler = filler.repeat(gap // len(filler) + 1)[:gap]
    held_out = torch.ones(length, dtype=torch.bool)
    held_out[opening : opening + gap] = False
    if targets_only:
        held_out = held_out.masked_scatter(held_out, validation.targets)
    held_out[0] = False
    haystack = torch.cat([held[:opening], filler, held[opening:]])
    special = text_source.tokenizer.sampler.special(haystack)
    return _one_document(haystack, text_source.tokenizer), held_out & ~special


def _one_document(text: Tensor, tokenizer: Tokenizer) -> Tensor:
    """A model rightly recalls nothing from before the end of a document."""
    return text.masked_fill(tokenizer.sampler.special(text), tokenizer.encode("\n")[-1])


def _filled(window: NeedleWindow, text: Tensor) -> Tensor:
    return window.tokens.masked_scatter(
        window.free, text.repeat(len(window.tokens) // len(text) + 1)
    )


def _more_needles(
    windows: list[NeedleWindow], text: Tensor, tokenizer: Tokenizer
) -> list[EvalBatch]:
    if not windows:
        return []
    step, rows = len(text) // (len(windows) + 1), _rows_per_batch(len(windows[0].tokens))
    filled = [_filled(one, text.roll(-index * step)) for index, one in enumerate(windows, 1)]
    tokens = tokenizer.sampler.started(torch.stack(filled))
    scored = torch.stack([one.answers for one in windows])
    return [
        EvalBatch("needles", Batch(part), answers)
        for part, answers in zip(tokens.split(rows), scored.split(rows), strict=True)
    ]


def _conversations(tokenizer: Tokenizer, context: int) -> list[EvalBatch]:
    """The last scored token of each row is where its reply should end."""
    rows = []
    for question, reply in COMPLETE_REPLIES:
        prompt = tokenizer.question(question)
        row = prompt + tokenizer.encode(reply) + tokenizer.separator[:1]
        if len(row) <= context:
            rows.append((len(prompt), row))
    if not rows:
        return []
    rows.sort(key=lambda one: len(one[1]))
    items, size = [], _rows_per_batch(len(rows[-1][1]))
    for first in range(0, len(rows), size):
        part = rows[first : first + size]
        # Padding on the right is harmless: nothing that is scored can see it.
        padded = torch.nn.utils.rnn.pad_sequence(
            [torch.tensor(row) for _, row in part], batch_first=True
        )
        place = torch.arange(padded.shape[1])
        scored = torch.stack([(place >= start) & (place < len(row)) for start, row in part])
        items.append(EvalBatch("chat", Batch(padded), scored, tuple(sorted(tokenizer.stops))))
    return items
