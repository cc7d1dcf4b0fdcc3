"""The order of rows in a projection that holds q, k and v, for tensors and for lazy entries."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from gqa_convert.architectures.spec import ModelSpec
from gqa_convert.checkpoint.tensors import Checkpoint, StoredTensor, joined, split_rows

type Split[T] = Callable[[T, list[int]], Sequence[T]]
type Concat[T] = Callable[[list[T]], T]

_SEPARATE = ("q_proj", "k_proj", "v_proj")


def _runs(spec: ModelSpec) -> tuple[int, list[int]]:
    """How often q, k and v take turns, and the rows of each in one turn."""
    turns = spec.kv_heads if spec.family.fusion == "grouped" else 1
    heads = (spec.heads, spec.kv_heads, spec.kv_heads)
    return turns, [count // turns * spec.head_dim for count in heads]


def unfuse[T](whole: T, spec: ModelSpec, split: Split[T], join: Concat[T]) -> list[T]:
    turns, rows = _runs(spec)
    pieces = list(split(whole, rows * turns))
    return [join(pieces[part::3]) for part in range(3)]


def fuse[T](parts: Sequence[T], spec: ModelSpec, split: Split[T], join: Concat[T]) -> T:
    turns, rows = _runs(spec)
    pieces = [split(part, [count] * turns) for part, count in zip(parts, rows, strict=True)]
    return join([piece for turn in zip(*pieces, strict=True) for piece in turn])


def _fused_names(spec: ModelSpec) -> dict[str, list[str]]:
    fused = [name for name, slot in spec.slots().items() if len(slot.parts) > 1]
    return {
        prefix + name: [f"{prefix}{one}.{name.rpartition('.')[2]}" for one in _SEPARATE]
        for prefix in map(spec.prefix, range(spec.layers))
        for name in fused
    }


def unfused(checkpoint: Checkpoint, spec: ModelSpec) -> tuple[Checkpoint, ModelSpec]:
    """With q, k and v as byte ranges of their own, so that queries can be copied unread."""
    names, tensors = _fused_names(spec), dict(checkpoint.tensors)
    if not names or not all(isinstance(tensors[name], StoredTensor) for name in names):
        return checkpoint, spec
    for name, separate in names.items():
        parts = unfuse(tensors.pop(name), spec, split_rows, joined)
        tensors.update(zip(separate, parts, strict=True))
    biased = spec.biased | set(_SEPARATE if spec.family.fused in spec.biased else ())
    apart = replace(spec, family=replace(spec.family, fused=None), biased=biased)
    return Checkpoint(checkpoint.config, tensors), apart


def fused_again(checkpoint: Checkpoint, spec: ModelSpec) -> Checkpoint:
    """The inverse of `unfused`, at `spec`'s number of KV heads."""
    tensors = dict(checkpoint.tensors)
    for name, separate in _fused_names(spec).items():
        if name not in tensors:
            parts = [tensors.pop(one) for one in separate]
            tensors[name] = fuse(parts, spec, split_rows, joined)
    return Checkpoint(checkpoint.config, tensors)
