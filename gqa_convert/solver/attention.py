"""`Attention`: one layer's weights, head-major, and what may be done to them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Literal

lazy import torch
lazy from torch import Tensor

ResidualJoin = Literal["plain", "scaled", "normed", "parallel"]
type _Parts = Mapping[str, Tensor]  # as an alias, it imports no torch when the dataclass is made

QUERY_PARTS = ("q", "q_bias", "q_gain", "o")
KV_PARTS = ("k", "k_bias", "k_gain", "v", "v_bias")


@dataclass(frozen=True)
class AttentionSpec:
    """An attention layer's shape, and what its weights do not say about it."""

    heads: int
    kv_heads: int
    head_dim: int
    rotary_dims: int = 0  # the leading dimensions of a head that RoPE turns
    interleaved: bool = False  # RoPE pairs 2i with 2i+1, not i with i + rotary_dims/2
    linear: bool = True  # no norm or clip follows the projections
    ordered: bool = False  # a head's position has a meaning, as with ALiBi
    join: ResidualJoin = "plain"
    multiplier: float = 1.0

    def rotary_pairs(self) -> tuple[slice, slice]:
        """The dimensions that are the real and the imaginary part of each frequency."""
        end = self.rotary_dims
        if self.interleaved:
            return slice(0, end, 2), slice(1, end, 2)
        return slice(0, end // 2), slice(end // 2, end)


@dataclass(frozen=True)
class Attention:
    """Query head h reads KV head h // (H/K).

    `parts` holds those of these that the layer has and the caller asked for:
    q, o (H, d, D); k, v (K, d, D); q_bias, q_gain (H, d); k_bias, v_bias, k_gain (K, d);
    o_bias (D); q_common_gain, k_common_gain (d). A gain is the weight of a q/k norm, and a common
    one serves all heads.
    """

    parts: _Parts
    spec: AttentionSpec

    def __getitem__(self, name: str) -> Tensor:
        return self.parts[name]

    @property
    def kv_heads(self) -> int:
        return self.spec.kv_heads

    def updated(self, parts: Mapping[str, Tensor], spec: AttentionSpec | None = None) -> Attention:
        return Attention({**self.parts, **parts}, spec or self.spec)

    def map(self, change: Callable[[Tensor], Tensor]) -> Attention:
        return Attention({name: change(part) for name, part in self.parts.items()}, self.spec)

    def to(self, dtype: torch.dtype) -> Attention:
        return self.map(lambda part: part.to(dtype))

    def reordered(self, order: Tensor) -> Attention:
        """The same function, with KV head `order[i]` and its queries at place i."""
        return self.updated(
            {
                name: part.unflatten(0, (self.kv_heads, -1))[order].flatten(0, 1)
                for name, part in self.parts.items()
                if name in QUERY_PARTS + KV_PARTS
            }
        )
