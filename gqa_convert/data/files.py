"""What `--data` names, and the documents in it."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from gqa_convert.checkpoint.documents import digest
from gqa_convert.checkpoint.source import probe
from gqa_convert.checkpoint.stores import HUB_ID
from gqa_convert.errors import RefusedError

TABLES = {
    ".jsonl": "json",
    ".ndjson": "json",
    ".json": "json",
    ".csv": "csv",
    ".tsv": "csv",
    ".parquet": "parquet",
}
_FILE_LIKE = (*TABLES, ".txt", ".md", ".raw", ".gz")
_READ = 2**16
_OPENING = 2048
_OPENING_DIGITS = 12

# A text in pieces, or a conversation.
Document = Iterable[str] | list[dict[str, str]]


@dataclass(frozen=True)
class DataFiles:
    name: str  # safe to publish: a Hub id or a bare file name
    identity: str
    path: Path | None = None
    files: tuple[Path, ...] = ()


def is_hub_data(location: str | Path) -> bool:
    repo = str(location).partition(":")[0]
    named = isinstance(location, str) and "/" in repo and HUB_ID.fullmatch(repo) is not None
    return named and not repo.lower().endswith(_FILE_LIKE)


def find_data(location: str | Path) -> DataFiles:
    path = Path(location).expanduser()
    if not path.exists():
        if is_hub_data(location):
            return DataFiles(str(location), digest(location))
        raise RefusedError(
            f"--data {path} does not exist.", "Give a file, a folder or a Hub data set OWNER/NAME."
        )
    files = tuple(filter(Path.is_file, _visible_files(path) if path.is_dir() else [path]))
    if not files:
        raise RefusedError(f"--data {path} holds no regular file.", "Give files that hold text.")
    with files[0].open("rb") as first:
        opening = digest(first.read(_OPENING).hex())[:_OPENING_DIGITS]
    return DataFiles(path.resolve().name, opening + digest(list(map(probe, files))), path, files)


def starts_alike(identity: str, other: str) -> bool:
    """A corpus that has grown since a model learned from it is still not all held out."""
    return identity[:_OPENING_DIGITS] == other[:_OPENING_DIGITS]


def _visible_files(folder: Path) -> Iterator[Path]:
    for parent, folders, names in os.walk(folder):
        folders[:] = sorted(name for name in folders if not name.startswith((".", "__")))
        yield from (Path(parent, name) for name in sorted(names) if not name.startswith("."))


def table_kind(file: Path) -> str | None:
    return TABLES.get(Path(file.name.lower().removesuffix(".gz")).suffix)


def text_pieces(file: Path) -> Iterator[str]:
    try:
        with file.open(encoding="utf-8-sig") as stream:
            while piece := stream.read(_READ):
                if "\0" in piece:
                    raise UnicodeError
                yield piece
    except UnicodeError:
        raise not_utf8(file) from None


def not_utf8(file: Path | str) -> RefusedError:
    return RefusedError(f"{file} is not UTF-8 text.", "Save it as UTF-8.")
