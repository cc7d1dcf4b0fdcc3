"""Between a layer's tensors, under their own names, and `Attention`."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import lru_cache, partial

lazy import torch
lazy from torch import Tensor

from gqa_convert.architectures.fusion import fuse, unfuse
from gqa_convert.architectures.spec import ModelSpec
from gqa_convert.checkpoint.tensors import Checkpoint, ComputedTensor, LazyTensor
from gqa_convert.solver.attention import Attention, AttentionSpec

_HEADLESS_PARTS = ("o_bias", "q_common_gain", "k_common_gain")


def unpack(tensors: Mapping[str, Tensor], spec: ModelSpec) -> Attention:
    """`tensors` are named as inside the attention module. Slots that are absent are skipped."""
    parts: dict[str, Tensor] = {}
    single: dict[str, list[Tensor]] = {}
    for name, slot in spec.slots().items():
        if name not in tensors:
            continue
        tensor, part = tensors[name], slot.parts[0]
        if slot.head is not None:
            single.setdefault(part, []).append(tensor)
        elif part in _HEADLESS_PARTS or (part.endswith("gain") and tensor.ndim == 2):
            parts[part] = tensor
        else:
            pieces = [tensor.T if part == "o" else tensor]
            if len(slot.parts) > 1:
                pieces = unfuse(tensor, spec, torch.split, torch.cat)
            for one, piece in zip(slot.parts, pieces, strict=True):
                parts[one] = piece.unflatten(0, (-1, spec.head_dim))
    return Attention(
        parts | {name: torch.stack(rows) for name, rows in single.items()}, spec.attention
    )


def pack(attention: Attention, spec: ModelSpec) -> dict[str, Tensor]:
    """The inverse of `unpack`, at the attention's own shape. Differentiable."""
    spec = replace(spec, attention=attention.spec)
    tensors = {}
    for name, slot in spec.slots().items():
        if slot.parts[0] not in attention.parts:
            continue
        tensor = attention[slot.parts[0]]
        if len(slot.parts) > 1:
            rows = [attention[part].flatten(0, 1) for part in slot.parts]
            tensor = fuse(rows, spec, torch.split, torch.cat)
        if slot.head is not None:
            tensor = tensor[slot.head]
        tensors[name] = (
            tensor.flatten(0, 1).T if slot.parts == ("o",) else tensor.reshape(slot.shape)
        )
    return tensors


def read_attention(
    checkpoint: Checkpoint, spec: ModelSpec, layer: int, kv_only: bool = False
) -> Attention:
    tensors = {
        name: checkpoint.tensors[spec.prefix(layer) + name].load()
        for name, slot in spec.slots().items()
        if slot.holds_kv or not kv_only
    }
    return unpack(tensors, spec)


def regrouped(
    checkpoint: Checkpoint,
    spec: ModelSpec,
    shape: AttentionSpec,
    merged: Callable[[int], Attention],
    kv_only: bool = False,
) -> Checkpoint:
    """`checkpoint` with `merged(layer)` as each layer's attention, computed when it is read."""
    target = replace(spec, attention=shape)

    @lru_cache(maxsize=1)
    def packed(layer: int) -> dict[str, Tensor]:
        return pack(merged(layer), spec)

    def tensor(layer: int, name: str) -> Tensor:
        return packed(layer)[name]

    tensors: dict[str, LazyTensor] = dict(checkpoint.tensors)
    old, new = spec.slots(), target.slots()
    for layer in range(spec.layers):
        for name, slot in old.items():
            key = spec.prefix(layer) + name
            if name not in new:
                del tensors[key]
            elif slot.holds_kv or not kv_only:
                make = partial(tensor, layer, name)
                tensors[key] = ComputedTensor(tensors[key].dtype, new[name].shape, make)
    return Checkpoint(target.configured(checkpoint.config), tensors)
