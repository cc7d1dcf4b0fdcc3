"""Reads the table of contents of a safetensors file, and trusts none of it."""

from pathlib import Path
from typing import Any

from gqa_convert.checkpoint.documents import FETCH_AGAIN, MAX_BYTES, parse_object
from gqa_convert.checkpoint.tensors import DTYPES, StoredTensor
from gqa_convert.errors import RefusedError

_MAX_DIMENSIONS = 8


def require_real_file(path: Path) -> None:
    if not path.is_file():
        raise RefusedError(f"The weight file {path} is missing.", FETCH_AGAIN)
    with path.open("rb") as file:
        if file.read(23) == b"version https://git-lfs":
            raise RefusedError(
                f"{path} is a Git LFS pointer, not the weights.",
                "Run `git lfs pull` in its folder.",
            )


def check_dtype(name: str, dtype: object) -> None:
    if not isinstance(dtype, str) or dtype not in DTYPES:
        raise RefusedError(
            f"The tensor {name} has the unsupported type {dtype}.",
            "Convert an fp32, fp16 or bf16 checkpoint.",
        )


def read_header(path: Path) -> dict[str, StoredTensor]:
    require_real_file(path)
    size = path.stat().st_size
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        if length > MAX_BYTES:
            raise RefusedError(
                f"{path} is not a safetensors file with a header of at most {MAX_BYTES:,} bytes.",
                FETCH_AGAIN,
            )
        if 8 + length > size:
            raise RefusedError(f"{path} is cut short inside its header.", FETCH_AGAIN)
        table = parse_object(file.read(length), f"The header of {path}")
    table.pop("__metadata__", None)
    entries = {name: _entry(path, name, row, 8 + length) for name, row in table.items()}

    end = 8 + length
    for entry in sorted(entries.values(), key=lambda entry: (entry.offset, entry.nbytes)):
        if entry.offset != end:
            raise RefusedError(f"The tensors in {path} overlap or leave gaps.", FETCH_AGAIN)
        end += entry.nbytes
    if end != size:
        fault = "is cut short" if size < end else "is too long"
        raise RefusedError(f"{path} {fault}: it has {size:,} bytes, not {end:,}.", FETCH_AGAIN)
    return entries


def _entry(path: Path, name: str, row: Any, start: int) -> StoredTensor:
    match row:
        case {"dtype": dtype, "shape": [*shape], "data_offsets": [begin, end]} if len(
            shape
        ) <= _MAX_DIMENSIONS and all(
            type(n) is int and 0 <= n < 2**63 for n in (*shape, begin, end)
        ):
            check_dtype(name, dtype)
            entry = StoredTensor(dtype, tuple(shape), path, start + begin)
            if entry.nbytes == end - begin:
                return entry
    raise RefusedError(f"The header of {path} describes {name} wrongly.", FETCH_AGAIN)
