"""`TextSource`: a job's text, from `--data` or sampled, split into validation and train."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from gqa_convert.architectures.model import Model
from gqa_convert.data.corpus import HELD_OUT, HELD_OUT_SHARE, Corpus
from gqa_convert.data.files import DataFiles, starts_alike
from gqa_convert.data.sampling import ModelSamples
from gqa_convert.data.tokenizer import Tokenizer
from gqa_convert.errors import RefusedError

Reader = Callable[[int], Tensor]  # up to this many tokens, from the start


@dataclass(frozen=True)
class TextSource:
    tokenizer: Tokenizer
    label: str
    validation: Sequence[Reader]
    train: Sequence[Reader]
    samples: ModelSamples | None = None
    reserved: bool = True  # whether some validation split stops where learning starts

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
            raise RefusedError(
                f"{self.label} has {found:,} held-out tokens{limit}, "
                f"and {count} windows of {length} need {count * length:,}.",
                "Give more text, or ask for fewer or shorter windows.",
            )
        return torch.cat(parts).view(count, length)

    def validation_tokens(self, count: int) -> Tensor:
        return torch.cat(_share_out(self.validation, count, 1))

    def train_tokens(self, count: int) -> Tensor:
        """Up to `count` tokens that may be learned from."""
        return torch.cat([torch.empty(0, dtype=torch.int32), *_share_out(self.train, count, 1)])

    def unseen_tokens(self, count: int, used: int, validation: int) -> Tensor:
        """Like `train_tokens`, but past the first `used` tokens as far as the text allows."""
        if self.samples:
            return self.samples.fresh(count, used, validation)
        parts = _share_out(self.train, count + used, 1)
        surplus = max(1 - count / max(sum(map(len, parts)), 1), 0)
        return torch.cat([part[int(len(part) * surplus) :] for part in parts])


def _share_out(readers: Sequence[Reader], count: int, unit: int) -> list[Tensor]:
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
    learned: Collection[str] | None = None,
) -> TextSource:
    """`learned` names the corpora that a model has learned from; None means all of them.

    Any other corpus is held out whole.
    """
    validation: list[Reader] = []
    train: list[Reader] = []
    for one in data:
        corpus = Corpus(one, column, tokenizer)
        if learned is None or any(starts_alike(one.identity, other) for other in learned):
            validation.append(corpus.validation)
            train.append(corpus.train)
        else:
            validation.append(corpus.first)
    return TextSource(
        tokenizer, ", ".join(one.name for one in data), validation, train, reserved=bool(train)
    )
