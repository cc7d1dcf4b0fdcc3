"""With which queries, and from how far away, the source reads each head's keys."""

from dataclasses import dataclass

import torch
from torch import Tensor

from gqa_convert.solver.attention import Attention, AttentionSpec
from gqa_convert.solver.key_layout import ScoreSpec
from gqa_convert.solver.objective import LayerObjective, working_dtype

_MOST_QUERIES = 128  # of a window
_MOST_SCORES = 2**22


@dataclass(frozen=True)
class KeyUse:
    """Each pair of tokens counts by how much an error in its score would move the output."""

    queries: Tensor  # (K, d, d): their second moment, before RoPE and with the softmax's scale
    # (K, n): the weight at distances of 0, 1, 2 to 3, 4 to 7 and so on. The sink is left out,
    # since its distance is only the length of the window.
    distances: Tensor


@torch.no_grad()
def measure_key_use(
    objective: LayerObjective, attention: Attention, score: ScoreSpec, positions: int
) -> KeyUse:
    spec, device = attention.spec, attention["q"].device
    dtype = working_dtype(objective.inputs(objective.probed[0]).dtype)
    weights = {name: attention[name].flatten(0, 1).to(dtype) for name in "qkv"}
    gram = (attention["o"] @ attention["o"].mT).unflatten(0, (spec.kv_heads, -1))
    scales, frequencies = score.scales(spec).to(device), torch.tensor(score.frequencies).to(device)
    octaves = 2 ** torch.arange(max(positions - 1, 1).bit_length(), device=device)
    moment = gram.new_zeros(spec.kv_heads, spec.head_dim, spec.head_dim)
    distances = gram.new_zeros(spec.kv_heads, len(octaves) + 1)

    def projected(name: str, inputs: Tensor) -> Tensor:
        """(B, K, heads of each, T, d)"""
        heads: Tensor = (inputs.to(dtype) @ weights[name].T).float()
        heads = heads.unflatten(2, (-1, spec.head_dim)) + attention.parts.get(f"{name}_bias", 0)
        return heads.transpose(1, 2).reshape(len(heads), spec.kv_heads, -1, *heads.shape[1::2])

    for batch in objective.probed:
        inputs = objective.inputs(batch)
        places = objective.positions(batch).to(device).expand(inputs.shape[:2])
        step = -(-inputs.shape[1] // _MOST_QUERIES)
        asked = slice(step - 1, None, step)
        rows = max(_MOST_SCORES // (spec.heads * _MOST_QUERIES * inputs.shape[1]), 1)
        parts = (one.split(rows) for one in (inputs, places, objective.weights(batch)))
        for x, place, weight in zip(*parts, strict=True):
            queries, values = projected("q", x[:, asked]) * scales, projected("v", x)
            angles = place[:, None, None, :, None] * frequencies
            keys = _turned(projected("k", x), angles, spec)
            scores = _turned(queries, angles[..., asked, :], spec) @ keys.mT
            apart = place[:, asked, None] - place[:, None]
            shares = scores.masked_fill_(apart[:, None, None] < 0, -torch.inf).softmax(-1)
            effects = _effects(shares, values, gram) * weight[:, None, None, asked].square()
            moment += ((queries * effects.sum(-1, keepdim=True)).mT @ queries).sum((0, 2))
            bins = torch.bucketize(apart[..., 1:].contiguous(), octaves, right=True).flatten()
            members = (bins[:, None] == torch.arange(len(octaves) + 1, device=device)).float()
            distances += effects[..., 1:].sum(2).transpose(0, 1).flatten(1) @ members
    return KeyUse(moment.cpu(), distances.cpu())


def _turned(heads: Tensor, angles: Tensor, spec: AttentionSpec) -> Tensor:
    (re, im), cos, sin = spec.rotary_pairs(), angles.cos(), angles.sin()
    turned = heads.clone()
    turned[..., re] = heads[..., re] * cos - heads[..., im] * sin
    turned[..., im] = heads[..., re] * sin + heads[..., im] * cos
    return turned


def _effects(shares: Tensor, values: Tensor, gram: Tensor) -> Tensor:
    """The squared derivative of a head's output by each score: p² · |O (v - Σ p v)|²."""
    mixed = shares @ values
    own, written = (values @ gram * values).sum(-1), mixed @ gram
    gaps = own[..., None, :] + (written * mixed).sum(-1, keepdim=True) - 2 * written @ values.mT
    return gaps.clamp_min_(0).mul_(shares.square_())
