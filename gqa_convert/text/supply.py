"""`Supply`: a job's text, from `--data` or sampled, with its head held out."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from gqa_convert.errors import RefusedError
from gqa_convert.text.corpus import HELD_OUT, HELD_OUT_SHARE, Corpus
from gqa_convert.text.data import Data, starts_alike
from gqa_convert.text.sampling import Samples
from gqa_convert.text.tokens import Tokens

Reader = Callable[[int], Tensor]  # up to this many tokens, from the start


@dataclass(frozen=True)
class Supply:
    tokens: Tokens
    label: str
    heads: Sequence[Reader]
    bodies: Sequence[Reader]
    samples: Samples | None = None
    reserved: bool = True  # whether some head stops where learning starts

    @property
    def sampled(self) -> bool:
        return self.samples is not None

    def check(self, head: int, body: int, seq_len: int) -> int:
        """Refuse early if these counts cannot be had. Returns the memory that sampling needs."""
        if self.samples:
            return self.samples.memory_needed(head=head, body=body)
        self.head_windows(head // seq_len, seq_len)
        if (found := len(self.body_stream(body))) < body:
            total = body + min(HELD_OUT, -(-body // (HELD_OUT_SHARE - 1)))
            raise RefusedError(
                f"{self.label} has {found:,} tokens after its held-out head, "
                f"and this needs {body:,} (about {total:,} in all).",
                "Give more text, or ask for fewer tokens.",
            )
        return 0

    def prepare(self, head: int, body: int) -> None:
        if self.samples:
            self.samples.prepare(head=head, body=body)

    def head_windows(self, count: int, length: int) -> Tensor:
        parts = _share_out(self.heads, count, length)
        if sum(map(len, parts)) < count * length:
            found = sum(len(read(count * length)) for read in self.heads)
            limit = f" (its first quarter, at most {HELD_OUT:,})" if self.reserved else ""
            raise RefusedError(
                f"{self.label} has {found:,} held-out tokens{limit}, "
                f"and {count} windows of {length} need {count * length:,}.",
                "Give more text, or ask for fewer or shorter windows.",
            )
        return torch.cat(parts).view(count, length)

    def head_stream(self, count: int) -> Tensor:
        return torch.cat(_share_out(self.heads, count, 1))

    def body_stream(self, count: int) -> Tensor:
        """Up to `count` tokens that may be learned from."""
        return torch.cat([torch.empty(0, dtype=torch.int32), *_share_out(self.bodies, count, 1)])

    def fresh_stream(self, count: int, used: int, head: int) -> Tensor:
        """Like `body_stream`, but past the first `used` tokens as far as the text allows."""
        if self.samples:
            return self.samples.fresh(count, used, head)
        parts = _share_out(self.bodies, count + used, 1)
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


def sampled_supply(samples: Samples, tokens: Tokens, name: str) -> Supply:
    return Supply(
        tokens,
        f"text sampled from {name}",
        [lambda count: samples.take("head", count)],
        [lambda count: samples.take("body", count)],
        samples,
    )


def data_supply(
    data: Sequence[Data], column: str | None, tokens: Tokens, learned: Collection[str] | None = None
) -> Supply:
    """`learned` names the corpora that a model has learned from; None means all of them.

    Any other corpus is held out whole.
    """
    heads: list[Reader] = []
    bodies: list[Reader] = []
    for one in data:
        corpus = Corpus(one, column, tokens)
        if learned is None or any(starts_alike(one.identity, other) for other in learned):
            heads.append(corpus.head)
            bodies.append(corpus.body)
        else:
            heads.append(corpus.first)
    return Supply(tokens, ", ".join(one.name for one in data), heads, bodies, reserved=bool(bodies))
