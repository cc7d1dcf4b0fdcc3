"""`Tokenizer`: a model's tokenizer, and the rules that every command applies with it."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from gqa_convert import progress
from gqa_convert.architectures.multimodal import text_model
from gqa_convert.architectures.tokenizer_files import load_tokenizer, source_config
from gqa_convert.checkpoint.companions import has_tokenizer
from gqa_convert.checkpoint.documents import read_object
from gqa_convert.checkpoint.source import Source
from gqa_convert.data.chat_template import ChatTemplate
from gqa_convert.data.conversations import Messages, Tools
from gqa_convert.errors import RefusedError

_PROBE = "The 12 quick foxes' naïve  代码:\n\tdef f(x): return x**2  # done!"


def shared_start(first: Sequence[object], second: Sequence[object]) -> int:
    """The length of the start that both have in common."""
    differing = (i for i, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differing, min(len(first), len(second)))


@dataclass(frozen=True)
class TokenSampler:
    """Draws random tokens for synthetic windows."""

    ordinary: Tensor  # every token that is not special
    bos: int | None

    def random(
        self, shape: Sequence[int], generator: torch.Generator, common: bool = False
    ) -> Tensor:
        """`common` leans towards low ids, which tokenizers give to frequent tokens."""
        draws = torch.rand(shape, generator=generator, dtype=torch.float64) ** (2 if common else 1)
        return self.ordinary[(draws * len(self.ordinary)).long()]

    def special(self, tokens: Tensor) -> Tensor:
        return ~torch.isin(tokens, self.ordinary)

    def started(self, windows: Tensor) -> Tensor:
        """BOS replaces the first token, which is never scored, where the tokenizer adds one."""
        windows = windows.long().clone()
        if self.bos is not None:
            windows[..., 0] = self.bos
        return windows


class Tokenizer:
    def __init__(self, source: Source) -> None:
        if not has_tokenizer(source.store.names):
            raise RefusedError(
                f"{source.name} has no tokenizer, and this job needs to read text.",
                "Copy the base model's tokenizer files into its folder.",
            )
        self._source = source
        self.backend: Any = load_tokenizer(source)
        self._template = ChatTemplate(self.backend.apply_chat_template)
        self._embedded = source_config(source).get_text_config().vocab_size
        marked = self.backend("a")["input_ids"][:1] != self.encode("a")[:1]
        # The token that starts every window, for a model that was trained to expect one.
        self.bos: int | None = self.backend("a")["input_ids"][0] if marked else None
        eos = self.backend.eos_token_id
        self.separator: list[int] = self.encode("\n\n") if eos is None else [eos]

    def encode(self, text: str) -> list[int]:
        ids: list[int] = self.backend(text, add_special_tokens=False, verbose=False)["input_ids"]
        if max(ids, default=0) >= self._embedded:
            raise RefusedError(
                f"The tokenizer of {self._source.name} makes token {max(ids)}, "
                f"but the model knows only {self._embedded}.",
                "Use the tokenizer that the model was trained with.",
            )
        return ids

    def tokens_before(self, text: str, places: Sequence[int]) -> list[int]:
        """How many of the tokens of `text` lie wholly before each of these characters."""
        if not getattr(self.backend, "is_fast", False):  # only the fast ones give offsets
            ids = self.encode(text)
            return [shared_start(ids, self.encode(text[:one])) for one in places]
        found = self.backend(
            text, add_special_tokens=False, return_offsets_mapping=True, verbose=False
        )
        ends = [end for _, end in found["offset_mapping"]]
        return [bisect_right(ends, one) for one in places]

    def decode(self, ids: Sequence[int]) -> str:
        return str(self.backend.decode(ids, clean_up_tokenization_spaces=False))

    @cached_property
    def chats(self) -> bool:
        """Whether `question` works. A job that needs no template goes on without a broken one."""
        if not self.backend.chat_template:
            return False
        try:
            self.question("Hello")
        except RefusedError as error:
            progress.note(f"{self._source.name} is treated as a base model. {error.cause}")
            return False
        return True

    def render(self, messages: Messages, reply_follows: bool = False, tools: Tools = None) -> str:
        if not self.backend.chat_template:
            raise RefusedError(
                f"The data holds conversations, but {self._source.name} has no chat template.",
                "Give plain text, or put a chat_template.jinja in the model's folder.",
            )
        return self._template.render(messages, reply_follows, tools)

    def opening(self, text: str) -> list[int]:
        """`text` as the start of a document."""
        ids = self.encode(text)
        return [self.bos, *ids] if self.bos is not None else ids or self.separator

    def question(self, text: str) -> list[int]:
        return self.encode(self.render([{"role": "user", "content": text}], reply_follows=True))

    @cached_property
    def stops(self) -> set[int]:
        """The tokens that end a reply."""
        settings = [text_model(self._source.checkpoint).config]
        if "generation_config.json" in self._source.store.names:
            settings.append(read_object(self._source.store.file("generation_config.json")))
        named = [self.backend.eos_token_id, *(one.get("eos_token_id") for one in settings)]
        listed = [ids if isinstance(ids, list) else [ids] for ids in named]
        return {one for ids in listed for one in ids if isinstance(one, int)}

    @cached_property
    def sampler(self) -> TokenSampler:
        special = {*self.backend.all_special_ids, *self.backend.added_tokens_decoder}
        ids = set(self.backend.get_vocab().values()) - special
        return TokenSampler(
            torch.tensor(sorted(one for one in ids if one < self._embedded)), self.bos
        )

    def require_same_as(self, other: Tokenizer) -> None:
        same = self.backend.get_vocab() == other.backend.get_vocab()
        if not same or self.opening(_PROBE) != other.opening(_PROBE):
            raise RefusedError(
                f"{self._source.name} and {other._source.name} have different tokenizers.",
                "Compare a model with the one that it was converted from.",
            )
