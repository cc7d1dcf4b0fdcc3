"""What `--data` names: its files, their formats and their text."""

import importlib
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from gqa_convert.checkpoint.documents import digest
from gqa_convert.checkpoint.hashes import probe
from gqa_convert.checkpoint.stores import HUB_ID
from gqa_convert.errors import GqaError, RefusedError, first_line
from gqa_convert.validation import user_path

_TABLES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet", ".arrow")
_CODECS = {".gz": "gzip", ".bz2": "bz2", ".xz": "lzma", ".zst": "zstd", ".zstd": "zstd"}
_FILE_LIKE = (*_TABLES, *_CODECS, ".txt", ".md", ".raw")
_CONTAINERS = (".zip", ".tar", ".tgz", ".7z", ".xls", ".xlsx", ".docx", ".pdf")
_LFS_POINTER = b"version https://git-lfs"
# Files that come with a data set and are not its data, by their path inside its folder.
_NOT_DATA = re.compile(
    r"(readme|licen[cs]e|notice|copying|citation|changelog|datasheet)"
    r"([-_.][a-z][a-z-]*(\d\.\d)?)?(\.(md|txt|rst|cff|bib))?"
    r"|(.*/)?(dataset_infos?\.json|(md5|sha\d+)sums(\.txt)?)"
    r"|.*\.(png|jpe?g|gif|webp|pdf|md5|sha256)",
    re.IGNORECASE,
)
_READ = 2**16
_OPENING = 2048
_OPENING_DIGITS = 12


@dataclass(frozen=True)
class DataFiles:
    name: str  # safe to publish: a Hub id or a bare file name
    identity: str  # of every visible file, read or not: work folders store it
    path: Path | None = None
    files: tuple[Path, ...] = ()  # those that are read
    left_out: tuple[Path, ...] = ()


def is_hub_data(location: str | Path) -> bool:
    repo = str(location).partition(":")[0]
    named = isinstance(location, str) and "/" in repo and HUB_ID.fullmatch(repo) is not None
    return named and not repo.lower().endswith(_FILE_LIKE)


def find_data(location: str | Path, flag: str = "--data") -> DataFiles:
    path = user_path(location)
    if not path.exists():
        if is_hub_data(location):
            return DataFiles(str(location), digest(location))
        raise RefusedError(
            f"{flag} {path} does not exist.", "Give a file, a folder or a Hub data set OWNER/NAME."
        )
    files = tuple(filter(Path.is_file, _visible_files(path) if path.is_dir() else [path]))
    if not files:
        raise RefusedError(f"{flag} {path} holds no regular file.", "Give files that hold text.")
    with files[0].open("rb") as first:
        opening = digest(first.read(_OPENING).hex())[:_OPENING_DIGITS]
    identity = opening + digest(list(map(probe, files)))
    left_out = _not_data(path, files) if path.is_dir() else set()
    read = tuple(file for file in files if file not in left_out)
    if not read:
        raise RefusedError(
            f"{flag} {path} holds no data file, only files such as {files[0].name}.",
            "Download the data too, or name the file to read.",
        )
    return DataFiles(path.resolve().name, identity, path, read, tuple(sorted(left_out)))


def starts_alike(identity: str, other: str) -> bool:
    """A corpus that has grown since a model learned from it is still not all held out."""
    return identity[:_OPENING_DIGITS] == other[:_OPENING_DIGITS]


def _visible_files(folder: Path) -> Iterator[Path]:
    for parent, folders, names in os.walk(folder):
        folders[:] = sorted(name for name in folders if not name.startswith((".", "__")))
        yield from (Path(parent, name) for name in sorted(names) if not name.startswith("."))


def _not_data(folder: Path, files: Sequence[Path]) -> set[Path]:
    named = {file: file.relative_to(folder).as_posix() for file in files}
    found = {
        file
        for file, name in named.items()
        # license_texts.jsonl is data, whatever it is called.
        if _NOT_DATA.fullmatch(name) and (not is_table(file) or "dataset_info" in name)
    }
    # What `save_to_disk` wrote. As on the Hub, the split is `train` where there is one.
    saved = {file.parent for file in files if file.name == "dataset_info.json"}
    found |= {
        file
        for file in files
        if file.parent in saved and re.fullmatch(r"state\.json|cache-.*\.arrow", file.name)
    }
    if (splits := folder / "dataset_dict.json") in named:
        train = folder / "train"
        found |= {splits, *(file for file in files if train in saved and file.parent != train)}
    # A lone script beside tables is the one that loads or made them.
    others = [file for file in files if file not in found and not is_table(file)]
    if len(others) == 1 < len(files) - len(found) and others[0].suffix == ".py":
        found.add(others[0])
    return found


def format_of(file: Path) -> str:
    """Its suffix, under any compression."""
    return (Path(file.stem) if file.suffix.lower() in _CODECS else file).suffix.lower()


def is_table(file: Path) -> bool:
    return format_of(file) in _TABLES


def open_data(file: Path, mode: str, **options: str) -> IO[Any]:
    codec = _CODECS.get(file.suffix.lower())
    opener: Any = importlib.import_module(f"compression.{codec}").open if codec else open
    stream: IO[Any] = opener(file, mode, **options)
    return stream


@contextmanager
def reading(file: Path) -> Iterator[None]:
    """Turns whatever goes wrong with `file` into a refusal that names it."""
    if format_of(file) in _CONTAINERS:
        raise RefusedError(
            f"{file} is a {format_of(file)} file, which is not read.",
            "Unpack it, or export it as text, JSONL, CSV or Parquet.",
        )
    try:
        with file.open("rb") as stream:
            if stream.read(len(_LFS_POINTER)) == _LFS_POINTER:
                raise RefusedError(f"{file} is only a Git LFS pointer.", "Run `git lfs pull`.")
        yield
    except GqaError:
        raise
    except UnicodeError:
        raise not_utf8(file) from None
    except Exception as error:  # each codec and parser has its own
        raise RefusedError(
            f"{file} cannot be read: {first_line(error)}.", "Check the file and its format."
        ) from error


def text_pieces(file: Path) -> Iterator[str]:
    with reading(file), open_data(file, "rt", encoding="utf-8-sig") as stream:
        while piece := stream.read(_READ):
            if "\0" in piece:
                raise UnicodeError
            yield piece


def not_utf8(file: Path | str) -> RefusedError:
    return RefusedError(f"{file} is not UTF-8 text.", "Save it as UTF-8.")
