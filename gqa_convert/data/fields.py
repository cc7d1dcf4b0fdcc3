"""Which fields of a table's rows hold the text."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from enum import IntEnum
from typing import Any

from gqa_convert.data.tables import UNNAMED, Row
from gqa_convert.errors import RefusedError

# Each in order of preference.
CONVERSATIONS = ("messages", "conversations", "conversation")
SYSTEMS = ("system", "system_prompt")
_OFTEN_LABELS = ("document", "code")
_TEXTS = (*CONVERSATIONS, "text", "content", "document", "body", "code")
_PROMPTS = ("instruction", "prompt", "question", "query", "problem", "input", "inputs", "context")
_REPLIES = ("output", "completion", "response", "solution", "answer", "outputs", "targets")
_LONG = 40  # characters in the average row
_URL = re.compile(r"\w+://\S*")
_LETTER = re.compile(r"[^\W\d_]")
_DATE_OR_FLAG = re.compile(r"[\d\s:.+-]+[TEe][\d:.+-]+Z?|true|false", re.IGNORECASE)
_NAME_THEM = "Name one with --text-column, or a prompt and its reply as --text-column A,B."


class Kind(IntEnum):
    NO_TEXT = 0  # nothing, a number, a date or a URL
    WORD = 1
    PROSE = 2


def flattened(row: Row, prefix: str = "") -> Row:
    """With the fields of nested objects named as `outer.inner`."""
    flat: Row = {}
    for name, value in row.items():
        nested = isinstance(value, dict)
        flat |= flattened(value, f"{prefix}{name}.") if nested else {f"{prefix}{name}": value}
    return flat


def plain(name: str) -> str:
    return name.strip().lower()


def listed(names: Iterable[str]) -> str:
    return ", ".join(repr(name[:40])[1:-1] for name in list(names)[:20])


class FieldChooser:
    """Judges from the first rows, and then holds every row to account."""

    def __init__(
        self, sample: Sequence[Row], asked: str | None, source: str, note: Callable[[str], None]
    ) -> None:
        self._source, self._note = source, note
        self._names = list(dict.fromkeys(name for row in sample for name in row))
        columns = {name: [row.get(name) for row in sample] for name in self._names}
        self._filled = [name for name, values in columns.items() if any(map(_is_filled, values))]
        self._kinds = {name: _kind(values) for name, values in columns.items()}
        self._sizes = {name: _size(values) / len(sample) for name, values in columns.items()}
        self._long = [name for name in self._having(Kind.PROSE) if self._sizes[name] >= _LONG]
        self._asked = self._resolved(asked) if asked is not None else []

        usual = _among(_TEXTS, self._filled)
        self._doubted = list(filter(self._may_be_a_label, usual))
        self._main = next((name for name in usual if name not in self._doubted), None)
        if not (self._asked or self._main or any(map(_pair, sample))):
            self._main = self._only_text(sample)
        self._expected = dict.fromkeys(self._asked)  # every field that has been read
        self._beside: dict[str, Kind] = {}  # the most that each other field has held beside them
        for row in sample:
            self._learn(row, self._chosen(row))

    def fields(self, row: Row) -> list[str]:
        """One field, or those of a conversation in its order. Empty for a row with no text."""
        names = self._chosen(row)
        self._learn(row, names)
        if not names:
            self._require_no_text(row)
        elif not self._asked and (unread := self._unread(row, names)):
            if len(names) > 1 and plain(names[-1]) in _REPLIES:
                raise RefusedError(
                    f"There is text in {listed(unread)} beside {listed(names)}.", _NAME_THEM
                )
            self._note(f"only {listed(names)} is read, not {listed(unread)}")
        return names

    def _unread(self, row: Row, names: list[str]) -> list[str]:
        """Fields that are more than labels, and that `names` do not repeat."""
        known = [*self._long, *_among((*_TEXTS, *_PROMPTS, *_REPLIES), row)]
        read = list(_strings([row[name] for name in names]))
        return [
            name
            for name, value in row.items()
            if name not in names
            and (name in known or (name not in self._names and _size(value) >= _LONG))
            and _kind(value) == Kind.PROSE
            and not all(any(text in one for one in read) for text in _strings(value))
        ]

    def _chosen(self, row: Row) -> list[str]:
        filled = [name for name, value in row.items() if _is_filled(value)]
        if self._asked:
            same = {plain(name): name for name in row}
            names = [one if one in row else same.get(plain(one), one) for one in self._asked]
            if names[-1] not in row or not set(names) & set(filled):
                return []
            return [*(name for name in names[:-1] if name in filled), names[-1]]
        texts = [
            name
            for name in _among(_TEXTS, filled)
            if name not in self._doubted
            and (name == self._main or plain(name) == "text" or _kind(row[name]) == Kind.PROSE)
        ]
        if self._main in filled and self._main not in texts:
            texts = [self._main]
        if texts and plain(texts[0]) in CONVERSATIONS and _is_list(row[texts[0]]):
            return [*_among(SYSTEMS, filled)[:1], *_among(["tools"], filled), texts[0]]
        pair = _pair(row)
        # Many instruction sets also hold each whole example as `text`.
        if pair and (not texts or _size(row[texts[0]]) < _size(row[pair[-1]])):
            return pair
        return texts[:1]

    def _learn(self, row: Row, names: list[str]) -> None:
        self._expected |= dict.fromkeys(names)
        for name in row.keys() - names if names else ():
            if (most := self._beside.get(name, Kind.NO_TEXT)) < Kind.PROSE:
                self._beside[name] = max(most, _kind(row[name]))

    def _require_no_text(self, row: Row) -> None:
        """A title beside an empty text is no loss, but text under a new name would be."""
        # An empty field under the right name, and the user's own choice, each excuse more.
        excused = any(name in row for name in self._expected) + bool(self._asked)
        elsewhere = [
            name
            for name, value in row.items()
            if _kind(value) > max(self._beside.get(name, 0), excused)
        ]
        if elsewhere:
            missing = [name for name in self._expected if name not in elsewhere]
            raise RefusedError(
                f"There is no text in {listed(missing)}, but some in {listed(elsewhere)}.",
                "Give every row the same fields.",
            )
        if any(map(_is_filled, row.values())):
            self._note(f"rows with nothing in {listed(self._expected)} are skipped")

    def _resolved(self, asked: str) -> list[str]:
        whole = _among([plain(asked)], self._names)
        parts = [asked] if whole else asked.split(",")
        found = [
            [one] if one in self._names else _among([plain(one)], self._names) for one in parts
        ]
        if any(len(names) != 1 for names in found) or found[-1][0] not in self._filled:
            raise self._unclear(f"has no text column {asked}")
        return [names[0] for names in found]

    def _may_be_a_label(self, name: str) -> bool:
        overshadowed = bool(self._long) and self._sizes[name] < _LONG
        if plain(name) in _OFTEN_LABELS:
            return overshadowed or (self._kinds[name] < Kind.PROSE and len(self._filled) > 1)
        return plain(name) != "text" and overshadowed and self._kinds[name] < Kind.PROSE

    def _only_text(self, sample: Sequence[Row]) -> str:
        words = [name for name in self._having(Kind.WORD) if name not in self._doubted]
        long = self._long or [name for name in words if self._sizes[name] >= _LONG]
        # Labels repeat.
        varied = [
            name
            for name in words
            if len({str(row.get(name)) for row in sample})
            > max(len(sample) // 2, len(self._names) > 1)
        ]
        empty = [name for name in _among(_TEXTS, self._names) if name not in self._filled]
        if empty and not self._long:
            raise self._unclear(f"has no obvious text column, as {listed(empty)} is empty")
        found = self._long or self._having(Kind.PROSE) or long or varied
        cells = {plain(one) for row in sample[:3] for one in row.values() if isinstance(one, str)}
        is_cell = [name.startswith(UNNAMED) or len(name) >= _LONG for name in found]
        if any(is_cell) or (not long and cells & set(_TEXTS) and not _among(_TEXTS, self._names)):
            raise RefusedError(
                f"The first row of {self._source} is not its column names.",
                "Start the file with them, or name the column with --text-column.",
            )
        rivals = [
            name
            for name in self._doubted
            if self._kinds[name] == Kind.PROSE or plain(name) not in _OFTEN_LABELS
        ]
        if len(found) != 1 or rivals:
            raise self._unclear("has no obvious text column")
        return found[0]

    def _having(self, kind: Kind) -> list[str]:
        return [name for name in self._names if self._kinds[name] == kind]

    def _unclear(self, fault: str) -> RefusedError:
        return RefusedError(f"{self._source} {fault}; it has {listed(self._names)}.", _NAME_THEM)


def _pair(row: Row) -> list[str]:
    """The fields of a prompt and its reply, if the row has both and one is filled."""
    filled = [name for name, value in row.items() if _is_filled(value)]
    prompts = _among(_PROMPTS, filled) or _among(_PROMPTS, row)[:1]
    replies = _among(_REPLIES, filled) or _among(_REPLIES, row)
    if not (prompts and replies and {prompts[0], replies[0]} & set(filled)):
        return []
    # A `prompt` that repeats the instruction is the example in some model's format.
    first = str(row[prompts[0]])
    rest = [name for name in prompts[1:] if plain(name) != "prompt" or first not in str(row[name])]
    before = [*_among(SYSTEMS, filled)[:1], *_among(("tools", "history"), filled)]
    return [*before, prompts[0], *rest, replies[0]]


def _among(wanted: Iterable[str], names: Iterable[str]) -> list[str]:
    """Those of `names` that are wanted, in the order of `wanted`."""
    given = [(plain(name), name) for name in names]
    return [name for word in wanted for key, name in given if key == word]


def _is_filled(value: Any) -> bool:
    if isinstance(value, str):
        return value.strip() not in ("", "[]")
    return value is not None and value != [] and value == value


def _is_list(value: Any) -> bool:
    return not isinstance(value, str) or value.lstrip().startswith("[")


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value.strip()
    elif isinstance(value, list | dict):
        for one in value.values() if isinstance(value, dict) else value:
            yield from _strings(one)


def _size(value: Any) -> int:
    return sum(map(len, _strings(value)))


def _kind(value: Any) -> Kind:
    if isinstance(value, list) and any(isinstance(one, dict) and "role" in one for one in value):
        return Kind.PROSE
    most = Kind.NO_TEXT
    for text in _strings(value):
        if _LETTER.search(text) and not (_URL.fullmatch(text) or _DATE_OR_FLAG.fullmatch(text)):
            # Some scripts have no spaces.
            if not text.isascii() or len(text.split(maxsplit=1)) > 1:
                return Kind.PROSE
            most = Kind.WORD
    return most
