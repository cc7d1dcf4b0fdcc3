"""`Corpus`: one `--data` as a stream of tokens, read only as far as is needed."""

import re
from array import array
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import cast

import torch
from torch import Tensor

from gqa_convert.data.files import DataFiles, Document, table_kind, text_pieces
from gqa_convert.data.tokenizer import Messages, Tokenizer

HELD_OUT = 16_384
HELD_OUT_SHARE = 4  # a small corpus gives up a quarter instead
_LAST_WORD = re.compile(r"(?s).*(?<=\s)(\S*\w)(?= \w)")


class Corpus:
    def __init__(self, data: DataFiles, column: str | None, tokenizer: Tokenizer) -> None:
        self.data = data
        self._tokenizer = tokenizer
        self._read = array("i")
        self._rest = self._encoded(_documents(data, column))

    def first(self, count: int) -> Tensor:
        """The first `count` tokens, or all if there are fewer."""
        while len(self._read) < count and (ids := next(self._rest, None)) is not None:
            self._read.extend(ids)
        part = self._read[:count]
        return (
            torch.frombuffer(part, dtype=torch.int32) if part else torch.empty(0, dtype=torch.int32)
        )

    @cached_property
    def held_out(self) -> int:
        """The length of the validation split. It depends on the corpus alone."""
        return len(self.first(HELD_OUT * HELD_OUT_SHARE)) // HELD_OUT_SHARE

    def validation(self, count: int) -> Tensor:
        return self.first(min(count, self.held_out))

    def train(self, count: int) -> Tensor:
        return self.first(self.held_out + count)[self.held_out :]

    def _encoded(self, documents: Iterable[Document]) -> Iterator[list[int]]:
        for number, document in enumerate(documents):
            if isinstance(document, list):
                yield self._tokenizer.encode(self._tokenizer.render(cast("Messages", document)))
                continue
            if number:
                yield self._tokenizer.separator
            yield from self._text(document)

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


def _documents(data: DataFiles, column: str | None) -> Iterator[Document]:
    for source in data.files or (data.name,):
        if isinstance(source, str) or table_kind(source):
            from gqa_convert.data import tables

            yield from tables.documents(source, column)
        else:
            yield text_pieces(source)
