"""Finished blocks in the work folder, from which an interrupted fit continues."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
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
    """Hidden states are written after a block's weights, so their file marks it as finished."""

    folder: Path
    source: ModelSpec

    def label(self, target: ModelSpec) -> str:
        wide = target.is_wider_than(self.source)
        return f"{target.kv_heads}x{target.head_dim}" if wide else str(target.kv_heads)

    def _block(self, layer: int, target: ModelSpec) -> Path:
        return self.folder / f"block-{layer}-kv-{self.label(target)}.safetensors"

    def _states(self) -> dict[int, Path]:
        return {int(path.stem.rpartition("-")[2]): path for path in self.folder.glob("streams-*")}

    @property
    def finished(self) -> int:
        return max(self._states(), default=0)

    def can_fit(self, target: ModelSpec) -> bool:
        """False where blocks have been finished without this target."""
        return not self.finished or self._block(0, target).exists()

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
        self, finished: int, caches: Mapping[str, ActivationCache], key: str, count: int
    ) -> None:
        """`key` stands for the batches that these are the states of."""
        earlier, entries = self._states(), {}
        for name, cache in caches.items():
            for index in range(count):
                like, read = held(cache.like(index)), partial(cache.__getitem__, index)
                entries[f"{key}/{name}/{index}"] = ComputedTensor(like.dtype, like.shape, read)
        write_file(self.folder / f"streams-{finished}.safetensors", entries)
        for path in earlier.values():
            path.unlink()

    def read_states(
        self,
        caches: Mapping[str, ActivationCache],
        key: str,
        device: torch.device,
        dtype: torch.dtype,
    ) -> int:
        """Returns the number of blocks that `caches` are now past: none, for other batches."""
        saved = read_header(self._states()[self.finished]) if self.finished else {}
        if not all(f"{key}/{name}/0" in saved for name in caches):
            return 0
        for entry, tensor in saved.items():
            _, name, index = entry.split("/")
            if name in caches:
                caches[name][int(index)] = tensor.load().to(device, dtype)
        return self.finished
