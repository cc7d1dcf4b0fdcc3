"""Hashes of files: a quick one that recognises a file, and a full one that sees any edit."""

import hashlib
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from gqa_convert.checkpoint.cache import recall, remember
from gqa_convert.checkpoint.documents import digest

PROBED_WHOLE = 2**20  # `probe` reads all of a file up to this size
_PIECE = 4096
_WORTH_REMEMBERING = 2**24
_CLOCK_TICK_NS = 10**9


def probe(path: Path) -> str:
    """A hash of a file's size and of evenly spaced pieces of it."""
    size = path.stat().st_size
    hashed = hashlib.sha256(str(size).encode())
    with path.open("rb", buffering=0) as file:
        for offset in range(0, size, max(size // (PROBED_WHOLE // _PIECE), _PIECE)):
            file.seek(offset)
            hashed.update(file.read(_PIECE))
    return hashed.hexdigest()[:24]


def file_hashes(paths: Iterable[Path]) -> list[str]:
    """SHA-256 of every byte. A large file is read once, for as long as it does not change."""
    with ThreadPoolExecutor() as pool:
        return list(pool.map(_file_hash, paths))


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _file_hash(path: Path) -> str:
    status, now = path.stat(), time.time_ns()
    # Unlike the modification time, the change time cannot be set back by a copy or an editor.
    key = digest(status.st_dev, status.st_ino, status.st_size, status.st_ctime_ns)
    large = status.st_size >= _WORTH_REMEMBERING
    if large and (known := recall("hashes", key)):
        return known
    found = sha256(path)
    # An edit within the clock tick of the last one would leave the key as it is.
    if large and now - status.st_ctime_ns > _CLOCK_TICK_NS:
        remember("hashes", key, found)
    return found
