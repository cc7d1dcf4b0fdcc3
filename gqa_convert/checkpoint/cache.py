"""This program's folder in the user's cache. Everything in it may be deleted."""

import os
from contextlib import suppress
from pathlib import Path

from gqa_convert.checkpoint.documents import atomically


def cache_folder() -> Path:
    base = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(os.environ.get("GQA_CONVERT_CACHE") or Path(base) / "gqa-convert")


def remember_path(identity: str, path: Path) -> None:
    """A manifest may hold no local path, so this machine keeps its own note of them."""
    with suppress(OSError), atomically(cache_folder() / "paths" / identity) as scratch:
        scratch.write_bytes(os.fsencode(path.resolve()))


def recall_path(identity: str) -> Path | None:
    note = cache_folder() / "paths" / identity
    if not (identity.isalnum() and note.is_file()):
        return None
    path = Path(os.fsdecode(note.read_bytes()))
    return path if path.exists() else None
