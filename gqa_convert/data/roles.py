"""`MarkedText`: tokens, each with the part that it plays in a conversation, if any."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from safetensors.torch import load_file
from torch import Tensor

from gqa_convert.checkpoint.tensors import held
from gqa_convert.checkpoint.writer import write_file

# These values are stored in caches and work folders.
PLAIN = 0  # outside any conversation
START = 1  # the first token of a conversation
PROMPT = 2  # the template's own text, and every turn but the assistant's
REPLY = 3  # an assistant's turn, with the token that ends it
_ROLES = "roles of "


@dataclass(frozen=True)
class MarkedText:
    tokens: Tensor
    roles: Tensor  # uint8, of the same shape

    @classmethod
    def of(cls, tokens: Sequence[int], roles: Sequence[int]) -> Self:
        return cls(torch.tensor(tokens, dtype=torch.int32), torch.tensor(roles, dtype=torch.uint8))

    @classmethod
    def plain(cls, tokens: Tensor) -> Self:
        return cls(tokens, torch.full_like(tokens, PLAIN, dtype=torch.uint8))

    @classmethod
    def joined(cls, parts: Iterable[MarkedText]) -> Self:
        every = list(parts) or [cls.of([], [])]
        return cls(torch.cat([one.tokens for one in every]), torch.cat([x.roles for x in every]))

    def __len__(self) -> int:
        return len(self.tokens)

    def __getitem__(self, index: Any) -> Self:
        return type(self)(self.tokens[index], self.roles[index])

    def reshaped(self, *shape: int) -> Self:
        return type(self)(self.tokens.reshape(shape), self.roles.reshape(shape))

    def repeated(self, length: int) -> Self:
        """Cut or repeated to this length."""
        return self.joined([self] * (length // len(self) + 1))[:length]

    @property
    def targets(self) -> Tensor:
        """Which tokens the next-token loss learns: plain text, and the assistant's turns."""
        return (self.roles == PLAIN) | (self.roles == REPLY)

    @property
    def is_plain(self) -> bool:
        return bool((self.roles == PLAIN).all())


def save_texts(path: Path, texts: Mapping[str, MarkedText]) -> None:
    """Plain text is stored as its tokens alone."""
    roles = {_ROLES + name: held(one.roles) for name, one in texts.items() if not one.is_plain}
    write_file(path, {name: held(one.tokens) for name, one in texts.items()} | roles)


def load_texts(path: Path) -> dict[str, MarkedText]:
    # The clones outlive the mapped file, which may be replaced.
    stored = {name: one.clone() for name, one in load_file(path).items()}
    return {
        name: MarkedText(one, stored[_ROLES + name])
        if _ROLES + name in stored
        else MarkedText.plain(one)
        for name, one in stored.items()
        if not name.startswith(_ROLES)
    }
