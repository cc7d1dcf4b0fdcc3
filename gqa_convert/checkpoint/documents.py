"""Small JSON files: read within limits, written whole or not at all."""

import hashlib
import json
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from gqa_convert.errors import RefusedError, first_line

MAX_BYTES = 100 * 10**6  # the safetensors format's own limit for a header
MAX_DEPTH = 32
PARTIAL = ".partial"
FETCH_AGAIN = "Download or export the checkpoint again."


def parse_object(raw: bytes, name: str) -> dict[str, Any]:
    try:
        value = json.loads(raw)
    except (ValueError, RecursionError) as error:
        raise RefusedError(f"{name} is not valid JSON: {first_line(error)}.", FETCH_AGAIN) from None
    if not isinstance(value, dict):
        raise RefusedError(f"{name} does not hold a JSON object.", FETCH_AGAIN)
    level: list[Any] = [value]
    for _ in range(MAX_DEPTH):
        children = (item.values() if isinstance(item, dict) else item for item in level)
        level = [one for group in children for one in group if isinstance(one, dict | list)]
    if level:
        raise RefusedError(f"{name} nests deeper than {MAX_DEPTH} levels.", FETCH_AGAIN)
    return value


def read_object(path: Path) -> dict[str, Any]:
    if path.stat().st_size > MAX_BYTES:
        raise RefusedError(f"{path} is over the limit of {MAX_BYTES:,} bytes.", FETCH_AGAIN)
    return parse_object(path.read_bytes(), str(path))


def flush(path: Path) -> None:
    """Put a file's bytes, or a folder's names, on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def require_creatable(path: Path) -> None:
    parent = next(one for one in path.parents if one.exists())
    if not (parent.is_dir() and os.access(parent, os.W_OK)):
        raise RefusedError(f"{parent} is not a folder that you can write.", "Choose another path.")


@contextmanager
def atomically(path: Path) -> Iterator[Path]:
    """Yield a scratch name that becomes `path` once the block has succeeded."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(uuid.uuid4().hex + PARTIAL)
    try:
        yield scratch
        flush(scratch)
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def write_object(path: Path, value: dict[str, Any]) -> None:
    with atomically(path) as scratch:
        scratch.write_text(json.dumps(value, indent=2) + "\n", encoding="utf-8")


def digest(*values: object) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:24]
