"""Grouped heads on a GPU, in memory that is linear in the length.

Of CUDA's fused kernels only FlashAttention reads grouped heads, and it needs 16 bits and Ampere.
Elsewhere torch would hold a score for every pair of tokens: 22 GiB for one layer of a 7B model.
"""

from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from gqa_convert.architectures.stock import quiet
from gqa_convert.library_internals import attention_implementation
from gqa_convert.runtime.hardware import has_flash_attention
from gqa_convert.runtime.unpadded import sdpa_mask

_NAME = "sdpa_grouped"


def use_fused_kernels(model: Any, device: torch.device) -> None:
    if device.type == "cuda":
        AttentionInterface.register(_NAME, attention)
        AttentionMaskInterface.register(_NAME, sdpa_mask)
        if attention_implementation(model.config) == "sdpa":
            with quiet():
                model.set_attn_implementation(_NAME)


def attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **more: Any
) -> Any:
    """transformers' SDPA, given equal numbers of heads wherever a fused kernel needs that."""
    sdpa, group = AttentionInterface()["sdpa"], query.shape[1] // key.shape[1]
    # With a mask, transformers repeats the heads itself.
    served = attention_mask is not None or group == 1 or not query.is_cuda
    if served or has_flash_attention(query.device, value.dtype):
        return sdpa(module, query, key, value, attention_mask, **more)
    if query.shape[2] == 1:
        # One token's heads can pose as positions, which spares a copy of the whole cache.
        output = nn.functional.scaled_dot_product_attention(
            query.reshape(*key.shape[:2], group, -1), key, value, scale=more.get("scaling")
        )
        return output.reshape(len(query), 1, query.shape[1], -1), None
    key, value = (one.repeat_interleave(group, 1) for one in (key, value))
    ungrouped = SimpleNamespace(is_causal=getattr(module, "is_causal", True))
    return sdpa(ungrouped, query, key, value, None, **more)
