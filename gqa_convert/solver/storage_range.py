"""Keeps the fit of a layer that fp16 can hold within fp16's range."""

import torch

from gqa_convert.solver.attention import Attention

_LARGEST = torch.finfo(torch.float16).max
# Scaling one side of a pair up and the other down changes nothing.
_PAIRS = ((("v", "v_bias"), ("o",)), (("k", "k_bias"), ("q", "q_bias")))


def fits_fp16(attention: Attention) -> bool:
    return _excess(attention, tuple(attention.parts)) == 1


def within_fp16(attention: Attention) -> Attention:
    """Size moves to the other side of a pair, and what has no room there is clipped."""
    if fits_fp16(attention):
        return attention
    parts = dict(attention.parts)
    for pooled, readers in _PAIRS:
        shift = _excess(attention, readers) / _excess(attention, pooled)
        for names, factor in ((pooled, shift), (readers, 1 / shift)):
            parts |= {name: parts[name] * factor for name in names if name in parts}
    return attention.updated({name: one.clamp(-_LARGEST, _LARGEST) for name, one in parts.items()})


def _excess(attention: Attention, names: tuple[str, ...]) -> float:
    parts = [attention[name] for name in names if name in attention.parts]
    extremes = torch.stack([end for one in parts for end in one.aminmax()])
    return max(float(extremes.abs().max()) / _LARGEST, 1)
