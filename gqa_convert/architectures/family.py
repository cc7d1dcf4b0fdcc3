"""`Family`, the record of one model type, and typed reads of its config."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from gqa_convert.checkpoint.tensors import Config
from gqa_convert.errors import RefusedError
from gqa_convert.solver.attention import ResidualJoin

MAX_LAYERS = 2048
MAX_HEADS = 1024
_MAX_SIZE = 2**31
_ALIASES = {
    "hidden_size": ("n_embd", "n_embed"),
    "num_attention_heads": ("n_head",),
    "num_hidden_layers": ("n_layer",),
    "max_position_embeddings": ("n_positions",),
    "num_local_experts": ("num_experts",),
}
_LIMITS = {"num_hidden_layers": MAX_LAYERS, "num_attention_heads": MAX_HEADS}
RESTORE_CONFIG = "Restore the config.json that belongs to these weights."


@dataclass(frozen=True)
class Family:
    """The defaults describe llama."""

    model_type: str
    blocks: str = "model.layers"
    embedding: str = "model.embed_tokens"
    attention: str = "self_attn"
    output: str = "o_proj"
    fused: str | None = None  # the one projection that holds q, k and v
    # stacked: all q, all k, all v. grouped: each KV head's queries, then its k and v.
    fusion: Literal["stacked", "grouped"] = "stacked"
    kv_key: str = "num_key_value_heads"  # or `multi_query`, a switch between 1 and H
    rotary: Literal["half", "interleaved", "none"] = "half"
    rotary_share: float = 1.0
    ordered: bool = False
    # shared: one gain for all heads. Else gains per head, as one flat tensor, as its rows,
    # or as separate tensors.
    norm: Literal["none", "shared", "flat", "rows", "separate"] = "none"
    join: ResidualJoin = "plain"
    output_norm: str = "post_attention_layernorm"  # used when `join` is normed
    # The other tensors, which are checked and then copied. A bias is there always, never, or
    # when the config key of that name is set.
    block_norms: tuple[str, ...] = ("input_layernorm", "post_attention_layernorm")
    shared_norms: tuple[str, ...] = ("q_norm", "k_norm")  # used when `norm` is shared
    final_norm: str | None = "model.norm"
    position_table: str | None = None
    mlp: tuple[str, ...] = ("gate_proj", "up_proj", "down_proj")
    inner_key: str = "intermediate_size"  # four hidden sizes where it has no value
    experts_key: str | None = None
    shared_expert: bool = False
    qkv_bias: str | bool = "attention_bias"
    output_bias: str | bool = "attention_bias"
    mlp_bias: str | bool = False
    norm_bias: bool = False
    head_bias: bool = False
    defaults: Mapping[str, Any] = field(default_factory=dict)  # for keys that a config omits
    # Fields that depend on the config.
    varies: Callable[[Config], Mapping[str, Any]] = lambda _: {}
    llama_cpp: str = "not checked"
    # The serving engines that read its `head_dim`. None where its heads cannot be widened.
    wide_engines: tuple[str, ...] | None = None


def size(config: Config, key: str, default: int | None = None) -> int:
    """A positive whole number from the config, under any of its usual names."""
    found = (config.get(name) for name in (*_ALIASES.get(key, ()), key))
    value = next((one for one in found if one is not None), default)
    if value is None:
        raise RefusedError(f"config.json lacks {key}.", RESTORE_CONFIG)
    limit = _LIMITS.get(key, _MAX_SIZE)
    if type(value) is not int or not 0 < value <= limit:
        raise RefusedError(
            f"{key} in config.json is {value!r}, not a whole number from 1 to {limit:,}.",
            RESTORE_CONFIG,
        )
    return value


def number(config: Config, key: str, default: float) -> float:
    value = config.get(key, default)
    if not isinstance(value, int | float) or not 0 < value < float("inf"):
        raise RefusedError(f"{key} in config.json is {value!r}, not above 0.", RESTORE_CONFIG)
    return value


def rope_setting(config: Config, key: str, default: float) -> float:
    """transformers 5 nests RoPE settings; version 4 kept them at the top."""
    nested = config.get("rope_parameters")
    return number(nested if isinstance(nested, dict) and key in nested else config, key, default)
