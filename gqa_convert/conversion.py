"""Merges a model's KV heads with any method, and writes the result."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from gqa_convert import plan
from gqa_convert.checkpoint.cache import remember_path
from gqa_convert.checkpoint.manifest import Manifest, Step
from gqa_convert.checkpoint.tensors import Checkpoint
from gqa_convert.checkpoint.work import Work
from gqa_convert.families.fusion import put_together, taken_apart
from gqa_convert.families.model import Model
from gqa_convert.families.record import number
from gqa_convert.families.translate import read_attention, regrouped
from gqa_convert.heads.attention import Attention
from gqa_convert.recipe import Convert, Sweep

if TYPE_CHECKING:
    from gqa_convert.text.supply import Supply

Groups = list[list[list[int]]]


@dataclass(frozen=True)
class Merged:
    checkpoint: Checkpoint
    kv_heads: int
    groups: Groups


def merge(
    model: Model,
    counts: Sequence[int],
    settings: Convert | Sweep,
    supply: Supply | None,
    work: Work,
) -> list[Merged]:
    """One lazy checkpoint for each count of KV heads. `fit` makes them in a single pass."""
    fitting = [n for n in counts if settings.method == "fit" and n != model.layout.kv_heads]
    fitted = {}
    if fitting and supply is not None:
        from gqa_convert.calibrate.blockwise import calibrate

        fitted = calibrate(model, fitting, settings, supply, work)
    return [
        Merged(fitted[n][0], n, fitted[n][1]) if n in fitting else _pooled(model, n, settings)
        for n in counts
    ]


def _pooled(model: Model, kv_heads: int, settings: Convert | Sweep) -> Merged:
    size = model.layout.kv_heads // kv_heads
    groups = [
        [list(range(g * size, (g + 1) * size)) for g in range(kv_heads)]
    ] * model.layout.layers
    if size == 1:
        return Merged(model.checkpoint, kv_heads, groups)
    checkpoint, layout = taken_apart(model.checkpoint, model.layout)

    def merged(layer: int) -> Attention:
        from gqa_convert.heads import pool

        attention = read_attention(checkpoint, layout, layer, kv_only=True)
        if settings.method == "random":
            std = number(checkpoint.config, "initializer_range", 0.02)
            return pool.random(attention, kv_heads, std, plan.layer_seed(settings.seed, layer))
        return (pool.mean if settings.method == "mean" else pool.first)(attention, kv_heads)

    pooled = regrouped(checkpoint, layout, kv_heads, merged, kv_only=True)
    return Merged(put_together(pooled, model.layout.with_kv_heads(kv_heads)), kv_heads, groups)


def save(
    model: Model, merged: Merged, step: Step, work: Work, name: str, max_shard_size: int
) -> Manifest:
    """Write a complete output as `name` in the work folder."""
    source = model.source
    if not source.store.repo:
        remember_path(source.identity, source.store.folder)
    manifest = replace(
        plan.manifest_for(model, merged.kv_heads), steps=[step], head_groups=merged.groups
    )
    with work.staging(name) as folder:
        model.save(merged.checkpoint, folder, max_shard_size)
        return manifest.complete(folder)
