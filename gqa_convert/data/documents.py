"""The documents of one `--data`: each text file, and each row as text or as a conversation."""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import chain, islice
from typing import Any

from gqa_convert.data.conversations import (
    Message,
    Messages,
    Tools,
    conversation,
    decoded,
    objects,
    text_of,
)
from gqa_convert.data.fields import CONVERSATIONS, SYSTEMS, FieldChooser, flattened, listed, plain
from gqa_convert.data.files import DataFiles, is_table, text_pieces
from gqa_convert.data.tables import Row, file_rows, hub_rows
from gqa_convert.errors import RefusedError

_ROWS_TO_JUDGE = 100


@dataclass(frozen=True)
class Document:
    """A prompt and its reply have both forms: `text` is for a model with no chat template."""

    place: str
    fields: Sequence[str] = ()
    text: Iterable[str] | None = None  # in pieces
    messages: Messages = ()
    tools: Tools = None


def documents(
    data: DataFiles, column: str | None, note: Callable[[str], None]
) -> Iterator[Document]:
    """`note` is told of whatever is not read."""
    once = cache(lambda fact: note(f"In {data.name}, {fact}."))
    if data.path is None:
        yield from _row_documents(hub_rows(data.name), data.name, column, once)
        return
    folder = data.path if data.path.is_dir() else data.path.parent
    if data.left_out:
        names = listed(str(file.relative_to(folder)) for file in data.left_out)
        once(f"{len(data.left_out)} of the files are not read as data: {names}")
    for file in data.files:
        name = str(file.relative_to(folder))
        if is_table(file):
            yield from _row_documents(file_rows(file), name, column, once)
        else:
            yield Document(name, text=text_pieces(file))


def error_at(place: str, error: RefusedError) -> RefusedError:
    return RefusedError(f"{place}: {error.cause}", error.next_step)


def _row_documents(
    table: Iterator[Row], source: str, column: str | None, note: Callable[[str], None]
) -> Iterator[Document]:
    rows = (
        (number, row)
        for number, row in enumerate(map(flattened, table), start=1)
        if any(value not in (None, "") for value in row.values())
    )
    if not (first := list(islice(rows, _ROWS_TO_JUDGE))):
        return
    chooser = FieldChooser([row for _, row in first], column, source, note)
    for number, row in chain(first, rows):
        place = f"{source}, row {number}"
        try:
            if names := chooser.fields(row):
                yield _document(place, {name: row[name] for name in names})
        except RefusedError as error:
            raise error_at(place, error) from None


def _document(place: str, values: Row) -> Document:
    try:
        json.dumps(values, ensure_ascii=False, default=str).encode()
    except UnicodeError:
        raise RefusedError(
            "The text holds half of a Unicode surrogate pair.", "Mend or remove the row."
        ) from None
    *before, last = names = list(values)
    if not before:
        if messages := conversation(values[last]):
            return Document(place, names, messages=messages)
        return Document(place, names, (_text(last, values[last]).replace("\r\n", "\n"),))

    messages, tools, asked = [], None, []
    for name in before:
        if plain(name) == "tools":
            tools = objects(values[name])
            if tools is None:
                raise _not_text(name)
        elif turns := conversation(values[name]):
            messages += turns
        elif plain(name) == "history":
            messages += _history(name, values[name])
        elif plain(name) in SYSTEMS:
            messages.append({"role": "system", "content": _text(name, values[name])})
        else:
            asked.append(_text(name, values[name]))
    if asked:
        messages.append({"role": "user", "content": "\n\n".join(dict.fromkeys(asked))})
    reply = conversation(values[last])
    reply = reply or [{"role": "assistant", "content": _text(last, values[last])}]
    # Some sets repeat the prompt, or the system message, at the start of the turns.
    messages = reply if reply[: len(messages)] == messages else messages + reply
    text = None if plain(last) in CONVERSATIONS else (_joined(messages),)
    return Document(place, names, text, messages, tools)


def _text(name: str, value: Any) -> str:
    if value is None or value != value:
        return ""
    if isinstance(value, int | float):
        return str(value)
    text = text_of(value)
    if text is None or (plain(name) in CONVERSATIONS and objects(value)):
        raise _not_text(name)
    return text


def _history(name: str, value: Any) -> list[Message]:
    """Earlier turns as pairs of a prompt and its reply."""
    pairs = decoded(value)
    if not isinstance(pairs, list) or any(
        not isinstance(pair, list | tuple) or len(pair) != 2 for pair in pairs
    ):
        raise _not_text(name)
    return [
        {"role": role, "content": _text(name, one)}
        for pair in pairs
        for role, one in zip(("user", "assistant"), pair, strict=True)
    ]


def _joined(messages: Messages) -> str:
    """A completion that brings its own white space continues its prompt."""
    text = ""
    for content in filter(None, (str(one["content"]) for one in messages)):
        apart = not text or text[-1].isspace() or content[0].isspace()
        text += content if apart else f"\n\n{content}"
    return text.replace("\r\n", "\n")


def _not_text(name: str) -> RefusedError:
    return RefusedError(
        f"{listed([name])} holds neither text nor a conversation.",
        "Give text, or a list of objects with a role and a content, or use --text-column.",
    )
