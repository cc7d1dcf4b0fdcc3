"""The three starts of Ainslie et al. (2023). Each changes only keys and values."""

import torch

from gqa_convert.solver.attention import KV_PARTS, Attention, AttentionSpec


def _grouped(attention: Attention, target: AttentionSpec) -> dict[str, torch.Tensor]:
    parts = attention.parts
    return {
        name: parts[name].unflatten(0, (target.kv_heads, -1)) for name in KV_PARTS if name in parts
    }


def mean(attention: Attention, target: AttentionSpec) -> Attention:
    groups = _grouped(attention, target).items()
    return attention.updated({name: _mean(part) for name, part in groups}, target)


def _mean(groups: torch.Tensor) -> torch.Tensor:
    # Adding head by head, and rounding here, never holds an fp32 copy of a whole projection.
    total = groups[:, 0].to(torch.float32, copy=True)
    for head in groups.unbind(1)[1:]:
        total += head
    return total.div_(groups.shape[1]).to(groups.dtype)


def first(attention: Attention, target: AttentionSpec) -> Attention:
    groups = _grouped(attention, target).items()
    return attention.updated({name: part[:, 0] for name, part in groups}, target)


def random(attention: Attention, target: AttentionSpec, std: float, seed: int) -> Attention:
    """Fresh projections, drawn as the model's were before training, and zero biases."""
    generator = torch.Generator().manual_seed(seed)
    pooled = mean(attention, target)
    fresh = {name: torch.randn(pooled[name].shape, generator=generator) * std for name in "kv"}
    biases = [name for name in ("k_bias", "v_bias") if name in pooled.parts]
    return pooled.updated(fresh | {name: torch.zeros_like(pooled[name]) for name in biases})
