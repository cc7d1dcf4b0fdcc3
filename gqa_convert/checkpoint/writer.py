"""Writes any `Checkpoint` as safetensors, holding one tensor at a time.

Every shape is known in advance, so the headers go first and each tensor has a fixed place.
A second thread copies byte ranges while this one computes the rest.
"""

import errno
import json
import os
import threading
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

lazy import torch

from gqa_convert import progress
from gqa_convert.checkpoint.averaging import AveragedTensor
from gqa_convert.checkpoint.documents import atomically, flush, write_object
from gqa_convert.checkpoint.tensors import (
    DTYPES,
    Checkpoint,
    LazyTensor,
    StoredTensor,
    natural_order,
    not_finite,
    rounded,
)

_CHUNK = 32 * 2**20
_NO_KERNEL_COPY = (errno.EXDEV, errno.ENOSYS, errno.EINVAL, errno.EOPNOTSUPP, errno.EPERM)


@dataclass(frozen=True)
class _Place:
    path: Path
    offset: int


def write_checkpoint(checkpoint: Checkpoint, folder: Path, max_shard_size: int) -> None:
    shards = _split(checkpoint.tensors, max_shard_size)
    names = [f"model-{i + 1:05d}-of-{len(shards):05d}.safetensors" for i in range(len(shards))]
    files = dict(zip(names if len(shards) > 1 else ["model.safetensors"], shards, strict=True))
    with progress.task("Writing", checkpoint.nbytes) as advance:
        _write_files({folder / name: shard for name, shard in files.items()}, advance)
    if len(files) > 1:
        weight_map = {key: name for name, shard in files.items() for key in shard}
        index = {"metadata": {"total_size": checkpoint.nbytes}, "weight_map": weight_map}
        write_object(folder / "model.safetensors.index.json", index)
    write_object(folder / "config.json", checkpoint.config)


def write_file(path: Path, tensors: Mapping[str, LazyTensor]) -> None:
    """One file, whole or not at all."""
    with atomically(path) as scratch:
        _write_files({scratch: tensors})


def _write_files(
    files: Mapping[Path, Mapping[str, LazyTensor]], tick: progress.Tick = lambda _: None
) -> None:
    copies: list[tuple[StoredTensor, _Place]] = []
    computed: list[tuple[str, LazyTensor, _Place]] = []
    for path, tensors in files.items():
        for name, start in _start_file(path, tensors).items():
            offset = start
            for entry in tensors[name].pieces():
                if isinstance(entry, StoredTensor):
                    copies.append((entry, _Place(path, offset)))
                else:
                    computed.append((name, entry, _Place(path, offset)))
                offset += entry.nbytes

    stop = threading.Event()
    with ThreadPoolExecutor(1) as pool:
        try:
            copying = pool.submit(_copy_all, copies, tick, stop)
            for name, entry, place in sorted(computed, key=lambda item: natural_order(item[0])):
                if copying.done():
                    copying.result()
                _write_computed(name, entry, place)
                tick(entry.nbytes)
            copying.result()
        finally:
            stop.set()
    for path in files:
        flush(path)


def _split(tensors: Mapping[str, LazyTensor], limit: int) -> list[dict[str, LazyTensor]]:
    shards: list[dict[str, LazyTensor]] = [{}]
    size = 0
    for name in sorted(tensors, key=natural_order):
        if shards[-1] and size + tensors[name].nbytes > limit:
            shards.append({})
            size = 0
        shards[-1][name] = tensors[name]
        size += tensors[name].nbytes
    return shards


def _start_file(path: Path, tensors: Mapping[str, LazyTensor]) -> dict[str, int]:
    table: dict[str, object] = {"__metadata__": {"format": "pt"}}
    starts, end = {}, 0
    # Wider types first keeps every tensor aligned without gaps.
    for name, entry in sorted(tensors.items(), key=lambda item: -DTYPES[item[1].dtype][1]):
        starts[name], end = end, end + entry.nbytes
        offsets = [starts[name], end]
        table[name] = {"dtype": entry.dtype, "shape": entry.shape, "data_offsets": offsets}
    header = json.dumps(table, separators=(",", ":")).encode()
    header += b" " * (-len(header) % 8)
    path.write_bytes(len(header).to_bytes(8, "little") + header)
    return {name: 8 + len(header) + start for name, start in starts.items()}


def _contents(name: str, entry: LazyTensor) -> memoryview:
    if isinstance(entry, AveragedTensor):
        array, finite = entry.array()
        if not finite:
            raise not_finite(name, entry.dtype)
        return array.data
    tensor = rounded(name, entry.load(), entry.dtype)
    if tensor.shape != entry.shape:
        raise RuntimeError(f"{name} was planned as {entry.shape} but is {tuple(tensor.shape)}.")
    return tensor.reshape(-1).view(torch.uint8).numpy().data if entry.nbytes else memoryview(b"")


def _write_computed(name: str, entry: LazyTensor, place: _Place) -> None:
    contents = _contents(name, entry)
    if entry.nbytes:
        with place.path.open("r+b") as file:
            file.seek(place.offset)
            file.write(contents)
            _start_writeback(file.fileno(), place.offset, entry.nbytes)


def _copy_all(
    copies: list[tuple[StoredTensor, _Place]], tick: progress.Tick, stop: threading.Event
) -> None:
    for entry, place in copies:
        with entry.path.open("rb") as source, place.path.open("r+b") as target:
            done = 0
            while done < entry.nbytes and not stop.is_set():
                size, offset = min(_CHUNK, entry.nbytes - done), place.offset + done
                moved = _copy(source.fileno(), target.fileno(), size, entry.offset + done, offset)
                if not moved:
                    raise entry.cut_short()
                _start_writeback(target.fileno(), offset, moved)
                done += moved
                tick(moved)


def _copy(source: int, target: int, size: int, source_offset: int, target_offset: int) -> int:
    if hasattr(os, "copy_file_range"):
        try:
            if moved := os.copy_file_range(source, target, size, source_offset, target_offset):
                return moved
        except OSError as error:
            if error.errno not in _NO_KERNEL_COPY:
                raise
    return os.pwrite(target, os.pread(source, size, source_offset), target_offset)


def _start_writeback(descriptor: int, offset: int, size: int) -> None:
    """Have Linux send these bytes to the disk now, so that the final flush has little to do."""
    if hasattr(os, "posix_fadvise") and size >= 2**20:
        os.posix_fadvise(descriptor, offset, size, os.POSIX_FADV_DONTNEED)
