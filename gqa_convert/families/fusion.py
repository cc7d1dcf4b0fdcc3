"""The order of rows in a projection that holds q, k and v, for tensors and for lazy entries."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeVar

from gqa_convert.checkpoint.tensors import Checkpoint, Stored, joined, split_rows
from gqa_convert.families.layout import Layout

T = TypeVar("T")
Split = Callable[[T, list[int]], Sequence[T]]
Join = Callable[[list[T]], T]

_SEPARATE = ("q_proj", "k_proj", "v_proj")


def _runs(layout: Layout) -> tuple[int, list[int]]:
    """How often q, k and v take turns, and the rows of each in one turn."""
    turns = layout.kv_heads if layout.family.fusion == "grouped" else 1
    heads = (layout.heads, layout.kv_heads, layout.kv_heads)
    return turns, [count // turns * layout.head_dim for count in heads]


def unfuse(whole: T, layout: Layout, split: Split[T], join: Join[T]) -> list[T]:
    turns, rows = _runs(layout)
    pieces = list(split(whole, rows * turns))
    return [join(pieces[part::3]) for part in range(3)]


def fuse(parts: Sequence[T], layout: Layout, split: Split[T], join: Join[T]) -> T:
    turns, rows = _runs(layout)
    pieces = [split(part, [count] * turns) for part, count in zip(parts, rows, strict=True)]
    return join([piece for turn in zip(*pieces, strict=True) for piece in turn])


def _fused_names(layout: Layout) -> dict[str, list[str]]:
    fused = [name for name, slot in layout.slots().items() if len(slot.parts) > 1]
    return {
        prefix + name: [f"{prefix}{one}.{name.rpartition('.')[2]}" for one in _SEPARATE]
        for prefix in map(layout.prefix, range(layout.layers))
        for name in fused
    }


def taken_apart(checkpoint: Checkpoint, layout: Layout) -> tuple[Checkpoint, Layout]:
    """With q, k and v as byte ranges of their own, so that queries can be copied unread."""
    names, tensors = _fused_names(layout), dict(checkpoint.tensors)
    if not names or not all(isinstance(tensors[name], Stored) for name in names):
        return checkpoint, layout
    for name, separate in names.items():
        parts = unfuse(tensors.pop(name), layout, split_rows, joined)
        tensors.update(zip(separate, parts, strict=True))
    biased = layout.biased | set(_SEPARATE if layout.family.fused in layout.biased else ())
    apart = replace(layout, family=replace(layout.family, fused=None), biased=biased)
    return Checkpoint(checkpoint.config, tensors), apart


def put_together(checkpoint: Checkpoint, layout: Layout) -> Checkpoint:
    """The inverse of `taken_apart`, at `layout`'s number of KV heads."""
    tensors = dict(checkpoint.tensors)
    for name, separate in _fused_names(layout).items():
        if name not in tensors:
            parts = [tensors.pop(one) for one in separate]
            tensors[name] = fuse(parts, layout, split_rows, joined)
    return Checkpoint(checkpoint.config, tensors)
