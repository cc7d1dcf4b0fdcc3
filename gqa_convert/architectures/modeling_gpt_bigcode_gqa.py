"""GPT-BigCode with any number of KV heads.

gqa-convert copies this file into gpt2 and opt outputs that no stock class can express.
It needs only torch and transformers (4.57 or later). Licensed under Apache-2.0.
"""

from typing import Any

import torch
from torch import nn
from transformers import GPTBigCodeConfig, GPTBigCodeForCausalLM


class GroupedBigCodeConfig(GPTBigCodeConfig):
    model_type = "gpt_bigcode_gqa"

    def __init__(self, num_key_value_heads: int = 1, **settings: Any) -> None:
        super().__init__(**settings)
        self.num_key_value_heads = num_key_value_heads


def _flash_serves(query: torch.Tensor, mask: torch.Tensor | None) -> bool:
    """CUDA's other fused kernel takes no grouped heads, and the unfused one holds every score."""
    ampere = torch.cuda.get_device_capability(query.device) >= (8, 0)
    return ampere and mask is None and query.dtype != torch.float32


class GroupedAttention(nn.Module):
    """`c_attn` holds, for each KV head, its queries, then its key and its value."""

    def __init__(self, config: Any, layer_idx: int) -> None:
        super().__init__()
        self.layer_idx = layer_idx
        self.kv_heads = config.num_key_value_heads
        self.head_dim = config.n_embd // config.n_head
        self.scale = None if config.scale_attn_weights else 1.0
        self.c_attn = nn.Linear(config.n_embd, config.n_embd + 2 * self.kv_heads * self.head_dim)
        self.c_proj = nn.Linear(config.n_embd, config.n_embd)
        self.attn_dropout = config.attn_pdrop
        self.resid_dropout = nn.Dropout(config.resid_pdrop)

    def forward(
        self,
        hidden_states: torch.Tensor,
        layer_past: Any = None,
        attention_mask: torch.Tensor | None = None,
        **_: Any,
    ) -> tuple[torch.Tensor, None]:
        batch, length = hidden_states.shape[:2]
        fused = self.c_attn(hidden_states).view(batch, length, self.kv_heads, -1, self.head_dim)
        query = fused[:, :, :, :-2].flatten(2, 3).transpose(1, 2)
        key, value = fused[:, :, :, -2].transpose(1, 2), fused[:, :, :, -1].transpose(1, 2)
        if layer_past is not None:
            # transformers 4.57 wraps this class's cache for cross-attention.
            cache = getattr(layer_past, "self_attention_cache", layer_past)
            key, value = cache.update(key, value, self.layer_idx)
        if query.is_cuda and not _flash_serves(query, attention_mask):
            group = query.shape[1] // self.kv_heads
            key, value = key.repeat_interleave(group, 1), value.repeat_interleave(group, 1)
        heads = nn.functional.scaled_dot_product_attention(
            query,
            key,
            value,
            attn_mask=attention_mask,
            dropout_p=self.attn_dropout if self.training else 0.0,
            is_causal=attention_mask is None and length > 1,
            scale=self.scale,
            enable_gqa=True,
        )
        return self.resid_dropout(self.c_proj(heads.transpose(1, 2).flatten(2))), None


class GroupedBigCodeForCausalLM(GPTBigCodeForCausalLM):
    config_class = GroupedBigCodeConfig
    _supports_flash_attn = False

    def __init__(self, config: GroupedBigCodeConfig) -> None:
        super().__init__(config)
        for index, block in enumerate(self.transformer.h):
            block.attn = GroupedAttention(config, index)
        self.post_init()  # type: ignore[no-untyped-call]
