"""`Corpus`: one `--data` as a stream of tokens, read only as far as is needed."""

import re
from array import array
from collections.abc import Iterable, Iterator
from functools import cached_property

import torch

from gqa_convert import progress
from gqa_convert.data.documents import Document, documents, error_at
from gqa_convert.data.fields import listed
from gqa_convert.data.files import DataFiles
from gqa_convert.data.roles import PLAIN, MarkedText
from gqa_convert.data.tokenizer import Tokenizer
from gqa_convert.data.turns import TurnFormat
from gqa_convert.errors import RefusedError

HELD_OUT = 16_384
HELD_OUT_SHARE = 4  # a small corpus gives up a quarter instead
_SHOWN = 80
_LAST_WORD = re.compile(r"(?s).*(?<=\s)(\S*\w)(?= \w)")


class Corpus:
    def __init__(self, data: DataFiles, column: str | None, tokenizer: Tokenizer) -> None:
        self.data = data
        self._tokenizer = tokenizer
        self._turns = TurnFormat(tokenizer)
        self._read, self._roles = array("i"), array("B")
        self._rest = self._encoded(documents(data, column, progress.note))

    def first(self, count: int) -> MarkedText:
        """The first `count` tokens, or all if there are fewer."""
        while len(self._read) < count and (part := next(self._rest, None)) is not None:
            ids, roles = part
            self._read.extend(ids)
            self._roles.extend(roles or [PLAIN] * len(ids))
        if not (tokens := self._read[:count]):
            return MarkedText.of([], [])
        return MarkedText(
            torch.frombuffer(tokens, dtype=torch.int32),
            torch.frombuffer(self._roles[:count], dtype=torch.uint8),
        )

    @cached_property
    def held_out(self) -> int:
        """The length of the validation split. It depends on the corpus alone."""
        return len(self.first(HELD_OUT * HELD_OUT_SHARE)) // HELD_OUT_SHARE

    def validation(self, count: int) -> MarkedText:
        return self.first(min(count, self.held_out))

    def train(self, count: int) -> MarkedText:
        return self.first(self.held_out + count)[self.held_out :]

    def _encoded(
        self, documents: Iterable[Document]
    ) -> Iterator[tuple[list[int], list[int] | None]]:
        """Tokens, with their roles if they are a conversation's."""
        for number, document in enumerate(documents):
            if (chat := _rendered(document, self._tokenizer)) is not None:
                ids = self._tokenizer.encode(chat)
                try:
                    roles = self._turns.roles(document.messages, document.tools, chat, ids)
                except RefusedError as error:
                    raise error_at(document.place, error) from error
                yield ids, roles
                continue
            if number:
                yield self._tokenizer.separator, None
            yield from ((ids, None) for ids in self._text(document.text or ()))

    def _text(self, pieces: Iterable[str]) -> Iterator[list[int]]:
        """The tokens of the whole text, without holding all of it.

        A cut falls before a space between words, which no token spans. The word before the cut
        is encoded again and dropped, so that the tokenizer does not see a new start.
        """
        pending, repeated = "", 0
        for piece in pieces:
            if pending:
                found = _LAST_WORD.match(pending, max(len(pending) - 1000, 0))
                start, end = found.span(1) if found else (len(pending), len(pending))
                yield self._tokenizer.encode(pending[:end])[repeated:]
                repeated = len(self._tokenizer.encode(pending[start:end]))
                pending = pending[start:]
            pending += piece
        yield self._tokenizer.encode(pending)[repeated:]


def first_document(data: DataFiles, column: str | None, tokenizer: Tokenizer) -> str:
    """One line of plain text that shows how `data` is read."""
    for document in documents(data, column, lambda _: None):
        chat = _rendered(document, tokenizer)
        if text := chat or next(iter(document.text or ()), ""):
            fields = f", from {listed(document.fields)}" if document.fields else ""
            form = "a conversation" if chat else "text"
            start = text[:_SHOWN] + "..." * (len(text) > _SHOWN)
            return f"{document.place}{fields}, as {form}: {start!r}"
    return f"{data.name} holds no text"


def _rendered(document: Document, tokenizer: Tokenizer) -> str | None:
    """A conversation in the model's chat template. None means that it is read as text."""
    if not document.messages or (document.text and not tokenizer.chats):
        return None
    try:
        return tokenizer.render(document.messages, tools=document.tools)
    except RefusedError as error:
        raise error_at(document.place, error) from error
