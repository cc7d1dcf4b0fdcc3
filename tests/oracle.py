"""Grouped-query attention, written as plainly as possible."""

import torch


def frequencies(spec):
    return 10_000.0 ** -(torch.arange(0, spec.rotary_dims, 2) / max(spec.rotary_dims, 1))


def rotated(states, spec):
    """`states` is (B, heads, T, d)."""
    re, im = spec.rotary_pairs()
    angles = torch.arange(states.shape[2])[:, None] * frequencies(spec)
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


def fitting_a_width(attention, target, matching):
    """`attention` with new keys and values, which the shape `target` can hold without loss.

    Keys use only the `matching` frequencies, which the target has too.
    """
    spec, size = attention.spec, attention.kv_heads // target.kv_heads
    hidden, spread = attention["k"].shape[2], attention["k"].std()

    def mixed(rows, rank, dtype=torch.float32):
        """(K, rows, D + 1), of this rank in each group. The last column is a bias."""
        shared = torch.randn(target.kv_heads, 1, rank, hidden + 1, dtype=dtype)
        mixing = torch.randn(target.kv_heads, size, rows, rank, dtype=dtype)
        return (mixing @ shared).flatten(0, 1) * spread / max(rank, 1) ** 0.5

    keys = torch.zeros(spec.kv_heads, spec.head_dim, hidden + 1)
    re, im = (keys[:, one] for one in spec.rotary_pairs())
    for pair in matching.nonzero()[:, 0]:
        rows = mixed(1, 1, torch.complex64)[:, 0]
        re[:, pair], im[:, pair] = rows.real, rows.imag
    unrotated = spec.head_dim - spec.rotary_dims
    keys[:, spec.rotary_dims :] = mixed(unrotated, target.head_dim - target.rotary_dims)
    parts = {}
    for name, rows in (("k", keys), ("v", mixed(spec.head_dim, target.head_dim))):
        parts |= {name: rows[..., :-1], f"{name}_bias": rows[..., -1]}
    return attention.updated({name: parts[name] for name in parts.keys() & attention.parts.keys()})
