"""Grouped-query attention, written as plainly as possible."""

import torch


def rotated(states, spec, theta=10_000.0):
    """`states` is (B, heads, T, d)."""
    re, im = spec.rotary_pairs()
    frequencies = theta ** -(torch.arange(0, spec.rotary_dims, 2) / max(spec.rotary_dims, 1))
    angles = torch.arange(states.shape[2])[:, None] * frequencies
    turned = states.clone()
    turned[..., re] = states[..., re] * angles.cos() - states[..., im] * angles.sin()
    turned[..., im] = states[..., im] * angles.cos() + states[..., re] * angles.sin()
    return turned


def project(attention, part, x):
    states = torch.einsum("btD,hdD->bhtd", x, attention[part])
    bias = attention.parts.get(f"{part}_bias")
    return states if bias is None else states + bias[:, None]


def heads(attention, x, keys=None):
    q, v = project(attention, "q", x), project(attention, "v", x)
    k = project(attention, "k", x) if keys is None else keys
    k, v = (one.repeat_interleave(q.shape[1] // k.shape[1], dim=1) for one in (k, v))
    scores = rotated(q, attention.spec) @ rotated(k, attention.spec).mT / q.shape[-1] ** 0.5
    future = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool).triu(1)
    return scores.masked_fill(future, -torch.inf).softmax(-1) @ v


def attend(attention, x, keys=None):
    mixed = torch.einsum("bhtd,hdD->btD", heads(attention, x, keys), attention["o"])
    return mixed + attention.parts.get("o_bias", 0)
