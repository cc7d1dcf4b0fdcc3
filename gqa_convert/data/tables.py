"""The rows of table files and Hub data sets."""

import csv
import json
import re
import tempfile
from codecs import BOM_UTF8
from collections.abc import Iterator
from itertools import chain, islice, tee
from pathlib import Path
from typing import IO, Any

import ijson
lazy import datasets
lazy from huggingface_hub import constants
lazy from pyarrow import ipc
lazy from pyarrow.parquet import ParquetFile

from gqa_convert.data.files import format_of, open_data, reading
from gqa_convert.errors import RefusedError, first_line
lazy from gqa_convert.checkpoint.hub_calls import install_hooks

UNNAMED = "Unnamed: "  # a column with an empty heading, as pandas calls it
_BATCH = 256
_HEAD = 2**20
_LONGEST_CELL = 2**31 - 1
_LIST_ON_EACH_LINE = re.compile(rb"\]\s*\n\s*\[")
_SEPARATOR_HINT = re.compile(r"sep=.\s*")  # a first line for Excel

Row = dict[str, Any]


def file_rows(file: Path) -> Iterator[Row]:
    """Not through `datasets`, which forces one schema on all rows and writes to its cache."""
    readers = {".csv": _delimited, ".tsv": _delimited, ".parquet": _parquet, ".arrow": _arrow}
    with reading(file):
        if file.stat().st_size:
            yield from readers.get(format_of(file), _json)(file)


def hub_rows(name: str) -> Iterator[Row]:
    """`name` is OWNER/NAME[:CONFIG[:SPLIT]]."""
    repo, config, split = (*name.split(":", 2), "", "")[:3]
    install_hooks()
    level = datasets.logging.get_verbosity()
    datasets.logging.set_verbosity(datasets.logging.CRITICAL)
    try:
        yield from datasets.load_dataset(
            repo, config or None, split=split or "train", streaming=True
        )
    except Exception as error:  # pandas, Arrow and the Hub each have their own
        for cache in (constants.HF_HUB_CACHE, datasets.config.HF_DATASETS_CACHE):
            _require_writable(Path(cache), name)
        raise RefusedError(
            f"--data {name} cannot be read: {first_line(error)}.",
            "Check the path, or the name, config and split.",
        ) from error
    finally:
        datasets.logging.set_verbosity(level)


def _require_writable(cache: Path, name: str) -> None:
    try:
        cache.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=cache).close()
    except OSError as error:
        raise RefusedError(
            f"--data {name} needs the Hugging Face cache {cache}, "
            f"which cannot be written: {error.strerror}.",
            "Set HF_HOME to a folder that you can write to.",
        ) from error


def _parquet(file: Path) -> Iterator[Row]:
    with open_data(file, "rb") as stream:
        for batch in ParquetFile(stream, pre_buffer=False).iter_batches(_BATCH, use_threads=False):
            yield from _batch_rows(batch)


def _arrow(file: Path) -> Iterator[Row]:
    with open_data(file, "rb") as stream:
        # The file format is the stream format after eight bytes of signature.
        stream.seek(8 if stream.read(6) == b"ARROW1" else 0)
        for batch in ipc.open_stream(stream):
            for start in range(0, len(batch), _BATCH):
                yield from _batch_rows(batch.slice(start, _BATCH))


def _batch_rows(batch: Any) -> Iterator[Row]:
    columns = [(field.name, field.type) for field in batch.schema]
    for row in batch.to_pylist():
        yield {name: _json_decoded(row[name], kind) for name, kind in columns}


def _json_decoded(value: Any, kind: Any) -> Any:
    """`datasets` stores values of unlike shapes, at any depth, in Arrow's JSON type."""
    if isinstance(value, str) and getattr(kind, "extension_name", "") == "arrow.json":
        return json.loads(value)
    if isinstance(value, dict):
        return {field.name: _json_decoded(value[field.name], field.type) for field in kind}
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [_json_decoded(one, kind.value_type) for one in value]
    return value


def _json(file: Path) -> Iterator[Row]:
    with _after_bom(file) as stream:
        head = stream.read(_HEAD)
    if b"\0" in head[:4]:
        raise UnicodeError
    is_array = head.lstrip().startswith(b"[") and not _LIST_ON_EACH_LINE.search(head)
    for value in _array_items(file) if is_array else _json_lines(file):
        yield value if isinstance(value, dict) else {"text": value}


def _after_bom(file: Path) -> IO[bytes]:
    stream = open_data(file, "rb")
    stream.seek(len(BOM_UTF8) * (stream.read(len(BOM_UTF8)) == BOM_UTF8))
    return stream


def _array_items(file: Path) -> Iterator[Any]:
    """`json` would hold all of an array, at several times the file's size."""
    count = 0
    try:
        with _after_bom(file) as stream:
            for item in ijson.items(stream, "item", use_float=True):
                yield item
                count += 1
    except ijson.JSONError:  # NaN and huge integers, which only Python's own reader accepts
        with open_data(file, "rt", encoding="utf-8-sig") as text:
            yield from json.load(text, strict=False)[count:]


def _json_lines(file: Path) -> Iterator[Any]:
    count = 0
    with open_data(file, "rt", encoding="utf-8-sig") as text:
        for number, line in enumerate(text, start=1):
            if line.isspace():
                continue
            try:
                # Files that were joined keep their byte-order marks.
                yield json.loads(line.removeprefix("\ufeff"), strict=False)
            except json.JSONDecodeError as error:
                yield from _json_values(file, count, f"line {number} is not JSON ({error.msg})")
                return
            count += 1


def _json_values(file: Path, skipped: int, fault: str) -> Iterator[Any]:
    """Objects that are indented over several lines, or share one."""
    try:
        with _after_bom(file) as stream:
            values = ijson.items(stream, "", multiple_values=True, use_float=True)
            yield from islice(values, skipped, None)
    except ijson.JSONError as error:
        raise ValueError(fault if skipped else f"{fault}; {first_line(error)}") from error


def _delimited(file: Path) -> Iterator[Row]:
    csv.field_size_limit(_LONGEST_CELL)
    with open_data(file, "rt", encoding="utf-8-sig", newline="") as stream:
        filled = ((number, line) for number, line in enumerate(stream, start=1) if line.strip())
        first, header = next(filled, (1, ""))
        if _SEPARATOR_HINT.fullmatch(header):
            first, header = next(filled, (1, ""))
        if "\0" in header:
            raise UnicodeError
        separator = max(",;\t|", key=header.count)
        if format_of(file) == ".tsv" and ("\t" in header or separator not in header):
            separator = "\t"
        # As in `id, text`. Elsewhere a space at the start of a cell is part of its text.
        spaced = 0 < header.count(separator) == header.count(f"{separator} ")
        names: list[str] = []
        for number, cells in _records(chain([header], stream), first, separator, spaced):
            if not names:
                names = _column_names(cells) if any(map(str.strip, cells)) else []
            elif any(map(str.strip, cells[len(names) :])):
                raise RefusedError(
                    f"Line {number} of {file} has more cells than its first line, the header.",
                    f"Start with the column names, and quote each cell that holds {separator!r}.",
                )
            else:
                yield {
                    name: cell.replace("\r\n", "\n")
                    for name, cell in zip(names, cells, strict=False)
                }


def _column_names(cells: list[str]) -> list[str]:
    names = [cell if cell.strip() else f"{UNNAMED}{index}" for index, cell in enumerate(cells)]
    return [f"{one}.{index}" if one in names[:index] else one for index, one in enumerate(names)]


def _records(
    lines: Iterator[str], first: int, separator: str, spaced: bool
) -> Iterator[tuple[int, list[str]]]:
    """Each record's line number and cells.

    Spreadsheets and pandas quote the cells of a TSV; most other programs write quotes as plain
    text. The first record that makes no sense as quoted shows that a file is of the second kind.
    """
    lines, unread = tee(lines)
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=spaced, strict=True)
    done, width = 0, 0
    try:
        for cells in reader:
            raw = list(islice(unread, reader.line_num - done))
            if separator == "\t" and len(cells) < sum(one.count("\t") + 1 for one in raw):
                rows = [one.split("\t") for one in raw]
                if width > 1 and all(len(row) == width and row[0] for row in rows):
                    unread = chain(raw, unread)
                    break
            yield first + done, cells
            done, width = reader.line_num, width or len(cells)
        else:
            return
    except csv.Error as error:
        if separator != "\t":
            raise ValueError(f"the row at line {first + done} has a stray quote") from error
    del reader, lines  # or `tee` would keep every later line for them
    for number, line in enumerate(unread, start=first + done):
        yield number, line.rstrip("\r\n").split("\t")
