"""Sliding-window attention in memory that is linear in the length.

transformers hands SDPA a mask with an entry for every pair of tokens: 17 GB at 131,072 tokens.
"""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from gqa_convert.architectures.stock import quiet
from gqa_convert.runtime import grouped_attention
from gqa_convert.runtime.unpadded import padding_of, sdpa_mask

_NAME = "sdpa_sliding_window"
QUERY_BLOCK = 512


@dataclass(frozen=True)
class _Window:
    """Stands for the mask in which each token sees this many, itself included."""

    size: int


def use_blockwise_windows(model: Any) -> None:
    """Only for a model that runs on SDPA, which cannot cap its scores."""
    config = model.config
    if getattr(config, "sliding_window", None) and not getattr(config, "attn_logit_softcapping", 0):
        AttentionInterface.register(_NAME, _attention)
        AttentionMaskInterface.register(_NAME, _mask)
        with quiet(), suppress(ValueError):
            model.set_attn_implementation(_NAME)


def _mask(**request: Any) -> Any:
    size, length, padding = (
        request.get("local_size"),
        request["kv_length"],
        padding_of(request["attention_mask"]),
    )
    if (
        size
        and size == request["config"].sliding_window
        and request["allow_is_causal_skip"]  # nothing else is laid over the window
        and request["q_length"] == length > QUERY_BLOCK
        and (padding is None or padding.all())
    ):
        return _Window(size) if size < length else None
    return sdpa_mask(**request)


def _attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **more: Any
) -> Any:
    if not isinstance(attention_mask, _Window):
        return grouped_attention.attention(module, query, key, value, attention_mask, **more)
    group, back = query.shape[1] // key.shape[1], attention_mask.size - 1
    key, value = (one.repeat_interleave(group, 1) if group > 1 else one for one in (key, value))
    # Every block of queries has the same band, over its own keys and the `back` before them.
    band = query.new_ones(QUERY_BLOCK, back + QUERY_BLOCK).triu_().tril_(back).log_()
    blocks = []
    for start in range(0, query.shape[2], QUERY_BLOCK):
        first, end = max(start - back, 0), min(start + QUERY_BLOCK, query.shape[2])
        output = nn.functional.scaled_dot_product_attention(
            query[:, :, start:end],
            key[:, :, first:end],
            value[:, :, first:end],
            band[: end - start, back - (start - first) : back + end - start],
            dropout_p=more.get("dropout", 0.0),
            scale=more.get("scaling"),
        )
        blocks.append(output.transpose(1, 2))
    return torch.cat(blocks, dim=1), None
