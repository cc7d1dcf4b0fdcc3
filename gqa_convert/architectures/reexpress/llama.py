"""qwen2 and phi3 as llama or mistral, whose `head_dim` every serving engine reads."""

from gqa_convert.architectures.family import size
from gqa_convert.architectures.reexpress.rewrite import Rewrite, constant
from gqa_convert.architectures.tensor_checks import require_tensor
from gqa_convert.checkpoint.tensors import Config

# What the old class assumes and the new one does not.
_QWEN2_DEFAULTS = {
    "num_key_value_heads": 32,
    "max_position_embeddings": 32768,
    "bos_token_id": None,
    "eos_token_id": None,
}
_PHI3_DEFAULTS = {
    "max_position_embeddings": 4096,
    "rms_norm_eps": 1e-5,
    "eos_token_id": 32000,
    "pad_token_id": 32000,
}
# Engines act on some of these for any class, and llama has no use for them.
_DROPPED = {
    *("use_sliding_window", "sliding_window", "max_window_layers", "layer_types", "use_mrope"),
    *("original_max_position_embeddings", "resid_pdrop", "embd_pdrop", "attention_bias"),
}


def _config(old: Config, name: str, own: Config) -> Config:
    kept = {key: value for key, value in old.items() if key not in _DROPPED}
    return kept | {"model_type": name.lower(), "architectures": [f"{name}ForCausalLM"], **own}


def qwen2_config(old: Config) -> Config:
    return _config(_QWEN2_DEFAULTS | old, "Llama", {"attention_bias": True})


def qwen2_tensors(rewrite: Rewrite) -> None:
    rewrite.keep_all()
    for index in rewrite.layers("layers"):
        name = f"model.layers.{index}.self_attn.o_proj"
        dtype = require_tensor(rewrite.new, f"{name}.weight").dtype
        rewrite.new[f"{name}.bias"] = constant(dtype, rewrite.hidden, 0.0)


def phi3_config(old: Config) -> Config:
    own = {"num_key_value_heads": size(old, "num_key_value_heads", old["num_attention_heads"])}
    if window := old.get("sliding_window"):
        return _config(_PHI3_DEFAULTS | old, "Mistral", own | {"sliding_window": window})
    return _config(_PHI3_DEFAULTS | old, "Llama", own)


def phi3_tensors(rewrite: Rewrite) -> None:
    rewrite.keep_all()
    width = size(rewrite.config, "head_dim", rewrite.hidden // rewrite.heads)
    keys = size(rewrite.config, "num_key_value_heads") * width
    inner = size(rewrite.config, "intermediate_size")
    attention = {"q_proj": rewrite.heads * width, "k_proj": keys, "v_proj": keys}
    for index in rewrite.layers("layers"):
        block = f"model.layers.{index}"
        rewrite.split(f"{block}.self_attn", "qkv_proj", attention)
        rewrite.split(f"{block}.mlp", "gate_up_proj", {"gate_proj": inner, "up_proj": inner})
