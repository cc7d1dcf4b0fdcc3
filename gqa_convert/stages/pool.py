"""The pooling stage: `mean`, `first` and `random`, which read only keys and values."""

from dataclasses import dataclass
from random import Random

from gqa_convert.architectures.family import number
from gqa_convert.architectures.fusion import fused_again, unfused
from gqa_convert.architectures.model import Model
from gqa_convert.architectures.spec import ModelSpec
from gqa_convert.architectures.translate import read_attention, regrouped
from gqa_convert.checkpoint.averaging import AveragedTensor, can_average
from gqa_convert.checkpoint.tensors import Checkpoint
from gqa_convert.plan import PoolPlan
from gqa_convert.solver.attention import Attention
lazy from gqa_convert.solver import pool


@dataclass(frozen=True)
class MergedHeads:
    checkpoint: Checkpoint
    target: ModelSpec
    groups: list[list[list[int]]]  # for each layer and new KV head, the source's KV heads


def layer_seed(seed: int, layer: int) -> int:
    """Hashed, because torch's CPU generator reads only 32 bits of a seed."""
    return Random(f"{seed} {layer}").getrandbits(32)


def pool_heads(model: Model, target: ModelSpec, plan: PoolPlan) -> MergedHeads:
    size, shape = model.spec.kv_heads // target.kv_heads, target.attention
    groups = [
        [list(range(g * size, (g + 1) * size)) for g in range(shape.kv_heads)]
    ] * target.layers
    if size == 1:
        return MergedHeads(model.checkpoint, target, groups)
    checkpoint, spec = unfused(model.checkpoint, model.spec)

    def merged(layer: int) -> Attention:
        attention = read_attention(checkpoint, spec, layer, kv_only=True)
        if plan.method == "random":
            std = number(checkpoint.config, "initializer_range", 0.02)
            return pool.random(attention, shape, std, layer_seed(plan.seed, layer))
        return (pool.mean if plan.method == "mean" else pool.first)(attention, shape)

    pooled = regrouped(checkpoint, spec, shape, merged, kv_only=True)
    if plan.method == "mean":
        pooled = _without_torch(pooled, checkpoint, spec, shape.kv_heads)
    return MergedHeads(fused_again(pooled, target), target, groups)


def _without_torch(
    pooled: Checkpoint, source: Checkpoint, spec: ModelSpec, groups: int
) -> Checkpoint:
    """The same means, taken straight from the file wherever a tensor is stored head by head."""
    names = [
        spec.prefix(layer) + name
        for name, slot in spec.slots().items()
        if slot.holds_kv and len(slot.parts) == 1 and slot.head is None
        for layer in range(spec.layers)
    ]
    direct = {
        name: AveragedTensor(entry.dtype, pooled.tensors[name].shape, entry, groups)
        for name in names
        if can_average(entry := source.tensors[name])
    }
    return Checkpoint(pooled.config, {**pooled.tensors, **direct})
