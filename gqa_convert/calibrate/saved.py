"""Finished blocks in the work folder, from which an interrupted calibration continues."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from gqa_convert.checkpoint.header import read_header
from gqa_convert.checkpoint.tensors import Computed, Entry, held
from gqa_convert.checkpoint.writer import write_file
from gqa_convert.runner.stream import Stream

GROUPS = "groups"


@dataclass(frozen=True)
class Saved:
    """The streams are written after a block's weights, so their file marks it as finished."""

    folder: Path

    def _block(self, layer: int, kv_heads: int) -> Path:
        return self.folder / f"block-{layer}-kv-{kv_heads}.safetensors"

    def _streams(self) -> dict[int, Path]:
        return {int(path.stem.rpartition("-")[2]): path for path in self.folder.glob("streams-*")}

    @property
    def finished(self) -> int:
        return max(self._streams(), default=0)

    def write_block(self, layer: int, groups: Tensor, tensors: Mapping[str, Entry]) -> None:
        write_file(self._block(layer, len(groups)), {**tensors, GROUPS: held(groups)})

    def read_block(self, layer: int, kv_heads: int) -> tuple[dict[str, Entry], list[list[int]]]:
        tensors: dict[str, Entry] = dict(read_header(self._block(layer, kv_heads)))
        return tensors, tensors.pop(GROUPS).load().tolist()

    def write_streams(self, finished: int, streams: Mapping[str, Stream], count: int) -> None:
        earlier, entries = self._streams(), {}
        for name, stream in streams.items():
            for index in range(count):
                like = held(stream.like(index))
                entries[f"{name}/{index}"] = Computed(
                    like.dtype, like.shape, partial(stream.__getitem__, index)
                )
        write_file(self.folder / f"streams-{finished}.safetensors", entries)
        for path in earlier.values():
            path.unlink()

    def read_streams(
        self, streams: Mapping[str, Stream], device: torch.device, dtype: torch.dtype
    ) -> None:
        for key, entry in read_header(self._streams()[self.finished]).items():
            name, _, index = key.partition("/")
            if name in streams:
                streams[name][int(index)] = entry.load().to(device, dtype)
