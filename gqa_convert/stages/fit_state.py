"""Finished blocks in the work folder, from which an interrupted fit continues."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from itertools import count
from pathlib import Path

import torch
from torch import Tensor

from gqa_convert.architectures.spec import ModelSpec
from gqa_convert.checkpoint.header import read_header
from gqa_convert.checkpoint.tensors import ComputedTensor, LazyTensor, held
from gqa_convert.checkpoint.writer import write_file
from gqa_convert.runtime.activations import ActivationCache

_GROUPS = "groups"


@dataclass(frozen=True)
class FitState:
    """Every file is written whole or not at all.

    A block is finished once its weights are there. The hidden states are far larger and are saved
    only now and then, since running the finished blocks again gives exactly the same ones.
    """

    folder: Path
    source: ModelSpec

    def label(self, target: ModelSpec) -> str:
        wide = target.is_wider_than(self.source)
        return f"{target.kv_heads}x{target.head_dim}" if wide else str(target.kv_heads)

    def _block(self, layer: int, target: ModelSpec) -> Path:
        return self.folder / f"block-{layer}-kv-{self.label(target)}.safetensors"

    def _states(self) -> dict[int, Path]:
        return {int(path.stem.rpartition("-")[2]): path for path in self.folder.glob("streams-*")}

    def finished(self, target: ModelSpec) -> int:
        return next(layer for layer in count() if not self._block(layer, target).exists())

    def write_block(
        self, layer: int, target: ModelSpec, groups: Tensor, tensors: Mapping[str, LazyTensor]
    ) -> None:
        write_file(self._block(layer, target), {**tensors, _GROUPS: held(groups)})

    def read_block(
        self, layer: int, target: ModelSpec
    ) -> tuple[dict[str, LazyTensor], list[list[int]]]:
        tensors: dict[str, LazyTensor] = dict(read_header(self._block(layer, target)))
        return tensors, tensors.pop(_GROUPS).load().tolist()

    def write_states(
        self, finished: int, caches: Mapping[str, ActivationCache], key: str, batches: int
    ) -> None:
        """`key` stands for the batches that these are the states of."""
        entries = {}
        for name, cache in caches.items():
            for index in range(batches):
                like, read = held(cache.like(index)), partial(cache.__getitem__, index)
                entries[f"{key}/{name}/{index}"] = ComputedTensor(like.dtype, like.shape, read)
        write_file(self.folder / f"streams-{finished}.safetensors", entries)
        self.discard_states(keep=finished)

    def discard_states(self, keep: int | None = None) -> None:
        for finished, path in self._states().items():
            if finished != keep:
                path.unlink()

    def read_states(
        self,
        caches: Mapping[str, ActivationCache],
        key: str,
        device: torch.device,
        dtype: torch.dtype,
    ) -> int:
        """Returns the number of blocks that `caches` are now past: none, for other batches."""
        finished = max(self._states(), default=0)
        saved = read_header(self._states()[finished]) if finished else {}
        if not all(f"{key}/{name}/0" in saved for name in caches):
            return 0
        for entry, tensor in saved.items():
            _, name, index = entry.split("/")
            if name in caches:
                caches[name][int(index)] = tensor.load().to(device, dtype)
        return finished
