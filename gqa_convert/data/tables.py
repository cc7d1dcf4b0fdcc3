"""Documents from the rows of tables and Hub data sets."""

import glob
import gzip
import itertools
import json
from codecs import BOM_UTF8
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import datasets
import ijson

from gqa_convert.data.files import Document, not_utf8, table_kind
from gqa_convert.errors import RefusedError, first_line

_USUAL = (
    "messages",
    "conversations",
    "conversation",
    "text",
    "content",
    "document",
    "body",
    "code",
)
_ROLES = {"human": "user", "gpt": "assistant"}
_UNNAMED = "Unnamed: "  # what pandas calls a column with an empty heading
_ROWS_TO_JUDGE = 100
_PROSE_LENGTH = 40

Row = Mapping[str, Any]


def documents(source: Path | str, column: str | None) -> Iterator[Document]:
    """`source` is a table file, or a Hub data set as OWNER/NAME[:CONFIG[:SPLIT]]."""
    if isinstance(source, Path) and not source.stat().st_size:
        return
    rows = _rows(source)
    first = list(itertools.islice(rows, _ROWS_TO_JUDGE))
    if not first:
        return
    name = _text_column(first, column, source)
    for number, row in enumerate(itertools.chain(first, rows), start=1):
        value = row.get(name)
        if conversation := _conversation(value):
            yield conversation
        elif isinstance(value, str) and value.strip():
            yield (value.replace("\r\n", "\n"),)
        elif value and isinstance(value, list | dict):
            raise RefusedError(
                f"Row {number} of {source} holds neither text nor a conversation in {name}.",
                "Give text, or a list of objects with a role and a content.",
            )


def _rows(source: Path | str) -> Iterator[Row]:
    level = datasets.logging.get_verbosity()
    datasets.logging.set_verbosity(datasets.logging.CRITICAL)
    try:
        for row in _file(source) if isinstance(source, Path) else _hub(source):
            # pandas takes surplus cells for an index, which would shift every column.
            if "__index_level_0__" in row and _is_csv(source):
                raise ValueError("its rows have more cells than its first line, the header")
            if any(value not in (None, "") for value in row.values()):
                yield row
    except UnicodeError:
        raise not_utf8(source) from None
    except Exception as error:  # pandas, Arrow and the Hub each have their own
        hint = (
            "file and its format"
            if isinstance(source, Path)
            else "path, or the name, config and split"
        )
        raise RefusedError(
            f"--data {source} cannot be read: {first_line(error)}.", f"Check the {hint}."
        ) from error
    finally:
        datasets.logging.set_verbosity(level)


def _is_csv(source: Path | str) -> bool:
    return isinstance(source, Path) and table_kind(source) == "csv"


def _opened(path: Path, mode: str, **options: str) -> Any:
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    return opener(path, mode, **options)


def _is_array(path: Path) -> bool:
    with _opened(path, "rb") as stream:
        return bool(stream.read(4096).removeprefix(BOM_UTF8).lstrip().startswith(b"["))


def _array_items(path: Path) -> Iterator[Any]:
    """datasets would hold all of a JSON array, at ten times the file's size."""
    count = 0
    with _opened(path, "rb") as stream:
        start = stream.seek(len(BOM_UTF8) * (stream.read(len(BOM_UTF8)) == BOM_UTF8))
        try:
            for item in ijson.items(stream, "item"):
                yield item
                count += 1
        except ijson.JSONError:  # Python writes NaN, which only its own reader accepts
            stream.seek(start)
            yield from json.load(stream, strict=False)[count:]


def _file(path: Path) -> Any:
    kind, options = table_kind(path), dict[str, Any]()
    if kind == "json" and _is_array(path):
        return (one if isinstance(one, dict) else {"text": one} for one in _array_items(path))
    if kind == "csv":
        with _opened(path, "rt", encoding="utf-8-sig", errors="replace") as stream:
            header = next((line for line in stream if line.strip()), "")
        separator = "\t" if ".tsv" in path.name.lower() else max(",;\t", key=header.count)
        options = {"sep": separator, "na_filter": False}
    # Not load_dataset, which reports each use to the Hub even for a local file.
    read = getattr(datasets.IterableDataset, f"from_{kind}")
    return read(glob.escape(str(path.absolute())), **options)


def _hub(name: str) -> Any:
    repo, config, split = (*name.split(":", 2), "", "")[:3]
    return datasets.load_dataset(repo, config or None, split=split or "train", streaming=True)


def _decoded(value: Any) -> Any:
    """A CSV cell holds a conversation as JSON, and Arrow does so for messages of unlike shapes."""
    if isinstance(value, str) and value.startswith(("[{", "{")):
        with suppress(ValueError, RecursionError):
            return json.loads(value)
    return value


def _conversation(value: Any) -> list[dict[str, Any]] | None:
    value = _decoded(value)
    turns = list(map(_decoded, value)) if isinstance(value, list) else []
    if not (turns and all(isinstance(one, dict) for one in turns)):
        return None
    if all({"from", "value"} <= one.keys() for one in turns):
        turns = [{"role": one["from"], "content": one["value"]} for one in turns]
    if not all(isinstance(one.get("role"), str) for one in turns):
        return None
    return list(map(_message, turns))


def _message(turn: Row) -> dict[str, Any]:
    role = turn["role"].strip().lower()
    # Arrow gives every message every key, and templates test for a key's presence.
    given = {key: value for key, value in turn.items() if value is not None}
    return {"content": ""} | given | {"role": _ROLES.get(role, role)}


def _text_column(rows: list[Row], asked: str | None, source: Path | str) -> str:
    names = list(dict.fromkeys(name for row in rows for name in row))
    sizes = {
        name: sum(len(str(row[name])) for row in rows if _is_text(row.get(name))) / len(rows)
        for name in names
    }
    candidates = [name for name in names if sizes[name]]
    if asked is not None:
        found = [name for name in candidates if name.strip().lower() == asked.lower()]
        found = [asked] if asked in found else found
        cause = f"{source} has no text column {asked}"
    else:
        usual = [name for word in _USUAL for name in names if name.strip().lower() == word]
        long = [name for name in candidates if sizes[name] >= _PROSE_LENGTH]
        cells = {str(one).strip().lower() for row in rows[:3] for one in row.values()}
        lower_header = not usual and not long and cells & set(_USUAL)
        if _is_csv(source) and (lower_header or any(name.startswith(_UNNAMED) for name in long)):
            raise RefusedError(
                f"The first row of {source} is not its column names.",
                "Remove the rows above them, or name the column with --text-column.",
            )
        # Where the text column is empty, short strings beside it are dates or labels.
        found = [name for name in usual if sizes[name]][:1] or long or ([] if usual else candidates)
        cause = f"{source} has no obvious text column"
    if len(found) != 1:
        listed = ", ".join(name[:40] for name in names[:20])
        raise RefusedError(f"{cause}; it has {listed}.", "Name one with --text-column.")
    return found[0]


def _is_text(value: Any) -> bool:
    return isinstance(value, str) or _conversation(value) is not None
