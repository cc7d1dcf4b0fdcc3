"""This program's folder in the user's cache. Everything in it may be deleted."""

import os
import tempfile
from contextlib import suppress
from pathlib import Path

from gqa_convert.checkpoint.documents import atomically


def cache_folder() -> Path:
    base = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(os.environ.get("GQA_CONVERT_CACHE") or Path(base) / "gqa-convert")


def is_writable() -> bool:
    folder = cache_folder()
    return os.access(next(one for one in (folder, *folder.parents) if os.path.exists(one)), os.W_OK)  # noqa: PTH110


def scratch_folder() -> Path:
    """For large temporary files. The system's is the second choice, as it is often in memory."""
    return cache_folder() if is_writable() else Path(tempfile.gettempdir())


def remember(kind: str, key: str, value: str) -> None:
    with suppress(OSError), atomically(cache_folder() / kind / key) as scratch:
        scratch.write_bytes(os.fsencode(value))


def recall(kind: str, key: str) -> str | None:
    note = cache_folder() / kind / key
    return os.fsdecode(note.read_bytes()) if key.isalnum() and note.is_file() else None


def remember_path(identity: str, path: Path) -> None:
    """A manifest may hold no local path, so this machine keeps its own note of them."""
    known = dict.fromkeys([path.resolve(), *recall_paths(identity)])
    remember("paths", identity, "\0".join(map(str, known)))


def recall_paths(identity: str) -> list[Path]:
    """Every place where it was seen that still exists, the latest first."""
    noted = (recall("paths", identity) or "").split("\0")
    return [Path(one) for one in noted if one and Path(one).exists()]
