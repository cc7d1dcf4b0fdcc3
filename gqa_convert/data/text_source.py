"""`TextSource`: a job's text, from `--data` or sampled, split into validation and train."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial

import torch
from torch import Tensor

from gqa_convert import progress
from gqa_convert.architectures.model import Model
from gqa_convert.checkpoint.manifest import Manifest
from gqa_convert.data import overlap
from gqa_convert.data.corpus import HELD_OUT, HELD_OUT_SHARE, Corpus
from gqa_convert.data.files import DataFiles, starts_alike
from gqa_convert.data.roles import MarkedText
from gqa_convert.data.sampling import ModelSamples
from gqa_convert.data.tokenizer import Tokenizer
from gqa_convert.errors import RefusedError

Reader = Callable[[int], MarkedText]  # up to this many tokens, from the start


@dataclass(frozen=True)
class TextSource:
    tokenizer: Tokenizer
    label: str
    validation: Sequence[Reader]
    train: Sequence[Reader]
    samples: ModelSamples | None = None
    reserved: bool = True  # whether some validation split stops where learning starts
    filtered: bool = False  # whether text that a model learned earlier is left out of validation

    @property
    def sampled(self) -> bool:
        return self.samples is not None

    def require(self, validation: int, train: int, seq_len: int) -> int:
        """Refuse early if these counts cannot be had. Returns the memory that sampling needs."""
        if self.samples:
            return self.samples.memory_needed(head=validation, body=train)
        self.validation_windows(validation // seq_len, seq_len)
        if (found := len(self.train_tokens(train))) < train:
            total = train + min(HELD_OUT, -(-train // (HELD_OUT_SHARE - 1)))
            raise RefusedError(
                f"{self.label} has {found:,} tokens after its held-out start, "
                f"and this needs {train:,} (about {total:,} in all).",
                "Give more text, or ask for fewer tokens.",
            )
        return 0

    def prepare(self, validation: int, train: int) -> None:
        if self.samples:
            self.samples.prepare(head=validation, body=train)

    def validation_windows(self, count: int, length: int) -> Tensor:
        parts = _share_out(self.validation, count, length)
        if sum(map(len, parts)) < count * length:
            found = sum(len(read(count * length)) for read in self.validation)
            limit = f" (its first quarter, at most {HELD_OUT:,})" if self.reserved else ""
            limit += " that the model has not learned" * self.filtered
            raise RefusedError(
                f"{self.label} has {found:,} held-out tokens{limit}, "
                f"and {count} windows of {length} need {count * length:,}.",
                "Give more text, or ask for fewer or shorter windows.",
            )
        return MarkedText.joined(parts).tokens.view(count, length)

    def target_windows(self, count: int, length: int) -> MarkedText:
        """Up to `count` validation windows in which the next-token loss has something to score."""
        wanted = count
        while True:
            rows = MarkedText.joined(_share_out(self.validation, wanted, length))
            rows = rows.reshaped(len(rows) // length, length)
            useful = rows[rows.targets[:, 1:].any(1)]
            if len(useful) >= count or len(rows) < wanted:
                break
            wanted *= 2
        if not len(useful):
            raise RefusedError(
                f"The held-out start of {self.label} has no turn of the assistant to score.",
                "Give conversations with replies whose role is assistant, or use --loss distill.",
            )
        return useful[:count]

    def validation_text(self, count: int) -> MarkedText:
        return MarkedText.joined(_share_out(self.validation, count, 1))

    def validation_tokens(self, count: int) -> Tensor:
        return self.validation_text(count).tokens

    def train_text(self, count: int) -> MarkedText:
        """Up to `count` tokens that may be learned from."""
        return MarkedText.joined(_share_out(self.train, count, 1))

    def train_tokens(self, count: int) -> Tensor:
        return self.train_text(count).tokens

    def record_learned(self, tokens: Tensor) -> list[str]:
        """Notes the user's text that a model has learned. Returns the names for its manifest."""
        return (
            [] if self.sampled else [overlap.record_learned(tokens, self.tokenizer.separator[-1])]
        )

    def learned_share(self, count: int, length: int, manifests: Sequence[Manifest]) -> float | None:
        """Of the validation windows. None if a record of learned text is not on this machine."""
        records = [name for manifest in manifests for name in manifest.learned_records]
        known, complete = overlap.recall_learned([] if self.sampled else records)
        scored = self.validation_windows(count, length).flatten()
        share = overlap.covered(scored, known, self.tokenizer.separator[-1]).double().mean()
        return float(share) if complete else None

    def unseen_text(self, count: int, used: int, validation: int) -> MarkedText:
        """Like `train_text`, but past the first `used` tokens. At its end the text starts over."""
        if self.samples:
            return self.samples.fresh(count, used, validation)
        parts = _share_out(self.train, count + used, 1)
        total = max(sum(map(len, parts)), 1)
        if used and total < count + used:
            progress.note(f"The run passes the end of {self.label}, and starts over in it.")

        def piece(part: MarkedText) -> MarkedText:
            start = len(part) * (used % total) // total
            length = -(-len(part) * min(count, total) // total)
            return part.repeated(start + length)[start:]

        return MarkedText.joined(piece(part) for part in parts if len(part))


def _share_out(readers: Sequence[Reader], count: int, unit: int) -> list[MarkedText]:
    """Equal numbers of units from each reader; the longer ones make up for the shorter."""
    shares = [0] * len(readers)
    live = list(range(len(readers)))
    while live:
        asked = {
            index: (count + len(live) - 1 - place) // len(live) for place, index in enumerate(live)
        }
        for index in live:
            shares[index] = len(readers[index](asked[index] * unit)) // unit
        short = [index for index in live if shares[index] < asked[index]]
        count -= sum(shares[index] for index in short)
        live = [index for index in live if index not in short] if short else []
    return [read(share * unit) for read, share in zip(readers, shares, strict=True)]


def sampled_source(
    model: Model, tokenizer: Tokenizer, seed: int, device: torch.device
) -> TextSource:
    samples = ModelSamples(model, tokenizer, seed, device)
    validation, train = (partial(samples.take, part) for part in ("head", "body"))
    return TextSource(
        tokenizer, f"text sampled from {model.source.name}", [validation], [train], samples
    )


def corpus_source(
    data: Sequence[DataFiles],
    column: str | None,
    tokenizer: Tokenizer,
    manifests: Sequence[Manifest] = (),
    learns: bool = True,
    judged: Tensor | None = None,
    outputs: Sequence[Manifest] = (),
) -> TextSource:
    """Validation leaves out what the models of `manifests` learned, and train what is validated.

    Unless the job learns, a corpus that none of them learned from is held out whole. `judged`
    are tokens of another text that will be scored, so train leaves them out too. The job's own
    `outputs` count only by content, since it was planned on all of this text.
    """
    corpora, separator = [Corpus(one, column, tokenizer) for one in data], tokenizer.separator[-1]
    records = [name for manifest in (*manifests, *outputs) for name in manifest.learned_records]
    unrecorded = [one for one in outputs if not overlap.recall_learned(one.learned_records)[1]]
    identities = [name for manifest in (*manifests, *unrecorded) for name in manifest.learned_from]

    @cache
    def held_out() -> overlap.Hashes:
        texts = [one.validation(HELD_OUT).tokens for one in corpora]
        texts += [] if judged is None else [judged]
        return overlap.union([overlap.span_hashes(one, separator) for one in texts])

    def excluding(corpus: Corpus, read: Reader, known: Callable[[], overlap.Hashes]) -> Reader:
        start = partial(corpus.first, HELD_OUT * HELD_OUT_SHARE)
        usual = cache(lambda: overlap.boilerplate(start().tokens, separator))
        return overlap.FilteredReader(read, known, usual, separator)

    learned = cache(lambda: overlap.recall_learned(records)[0])
    validation, train = [], []
    for corpus in corpora:
        split = learns or any(starts_alike(corpus.data.identity, one) for one in identities)
        read = corpus.validation if split else corpus.first
        validation.append(excluding(corpus, read, learned) if records else read)
        train += [excluding(corpus, corpus.train, held_out)] if split else []
    label = ", ".join(one.name for one in data)
    return TextSource(
        tokenizer, label, validation, train, reserved=bool(train), filtered=bool(records)
    )
