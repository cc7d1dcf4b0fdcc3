"""Reads `.bin` weight files. Only tensors are ever unpickled."""

import pickle
import zipfile
from functools import lru_cache, partial
from pathlib import Path

import torch

from gqa_convert.checkpoint.documents import FETCH_AGAIN
from gqa_convert.checkpoint.header import check_dtype
from gqa_convert.checkpoint.tensors import (
    DTYPE_BY_TORCH_NAME,
    ComputedTensor,
    LazyTensor,
    StoredTensor,
)
from gqa_convert.errors import RefusedError, first_line
from gqa_convert.library_internals import storage_offset


def read_pickle(path: Path) -> dict[str, LazyTensor]:
    """The file's tensors: byte ranges where their bytes lie in order, else read on demand."""
    as_ranges = _is_plain_zip(path)
    entries: dict[str, LazyTensor] = {}
    for name, tensor in _unpickle(path, "meta").items():
        torch_name = str(tensor.dtype).removeprefix("torch.")
        dtype = DTYPE_BY_TORCH_NAME.get(torch_name, torch_name)
        check_dtype(name, dtype)
        start = storage_offset(tensor)
        if as_ranges and start is not None and tensor.is_contiguous():
            offset = start + int(tensor.storage_offset()) * tensor.element_size()
            entries[name] = StoredTensor(dtype, tuple(tensor.shape), path, offset)
        else:
            entries[name] = ComputedTensor(dtype, tuple(tensor.shape), partial(_tensor, path, name))
    return entries


def _is_plain_zip(path: Path) -> bool:
    if not zipfile.is_zipfile(path):
        return False
    with zipfile.ZipFile(path) as archive:
        return all(item.compress_type == zipfile.ZIP_STORED for item in archive.infolist())


def _tensor(path: Path, name: str) -> torch.Tensor:
    return _contents(path, path.stat().st_mtime_ns)[name].clone()


@lru_cache(maxsize=1)
def _contents(path: Path, _modified: int) -> dict[str, torch.Tensor]:
    return _unpickle(path, "cpu")


def _unpickle(path: Path, device: str) -> dict[str, torch.Tensor]:
    mapped = device == "cpu" and _is_plain_zip(path)
    try:
        state = torch.load(path, map_location=device, weights_only=True, mmap=mapped)
    except pickle.UnpicklingError as error:
        old = "not in the zipfile format" in str(error)
        why = (
            "is in a format from before torch 1.6"
            if old
            else "is damaged or holds more than tensors"
        )
        raise RefusedError(
            f"{path} {why}, so unpickling it is not safe.", "Get the checkpoint as safetensors."
        ) from None
    except Exception as error:  # a damaged pickle can raise nearly anything
        cause = f"{path} is cut short or damaged: {first_line(error)}."
        raise RefusedError(cause, FETCH_AGAIN) from error
    if not isinstance(state, dict) or not all(
        isinstance(name, str) and isinstance(value, torch.Tensor) for name, value in state.items()
    ):
        raise RefusedError(f"{path} is not a map from names to tensors.", FETCH_AGAIN)
    return state
