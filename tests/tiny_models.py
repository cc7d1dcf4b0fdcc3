"""A tiny random model of every family."""

import copy

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

VOCABULARY = 264
SIZES = {"hidden_size": 32, "num_attention_heads": 4, "num_hidden_layers": 2}
TOKENS = {"vocab_size": VOCABULARY, "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 1}
USUAL = {**SIZES, **TOKENS, "intermediate_size": 48, "max_position_embeddings": 128}
KV = {**USUAL, "num_key_value_heads": 4}
GPT = {**TOKENS, "n_embd": 32, "n_head": 4, "n_layer": 2, "n_positions": 128}
FALCON = {**SIZES, **TOKENS, "max_position_embeddings": 128}
EXPERTS = {"num_experts": 3, "num_experts_per_tok": 2}
WINDOWED = {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
VISION = {**SIZES, "intermediate_size": 16, "image_size": 8, "patch_size": 4}

# One row for each family and for each variant that takes another path: "type/variant".
ROWS = {
    "llama": KV,
    "llama/biased": {**KV, "attention_bias": True, "head_dim": 12, "tie_word_embeddings": True},
    "mistral": {**KV, "sliding_window": 8},
    "mixtral": {**KV, "num_local_experts": 3},
    "granite": {
        **KV,
        "residual_multiplier": 0.4,
        "logits_scaling": 2.0,
        "attention_multiplier": 0.3,
    },
    "starcoder2": KV,
    "qwen2": KV,
    "qwen2_moe": {
        **KV,
        **EXPERTS,
        "moe_intermediate_size": 8,
        "shared_expert_intermediate_size": 8,
    },
    "qwen3": {**KV, "head_dim": 16},
    "gemma": {**KV, "head_dim": 16},
    "gemma2": {**KV, **WINDOWED, "head_dim": 16, "query_pre_attn_scalar": 16},
    "gemma3_text": {**KV, **WINDOWED, "head_dim": 16, "query_pre_attn_scalar": 16},
    "phi": KV,
    "phi/normed": {**KV, "qk_layernorm": True},
    "phi3": KV,
    "olmo": {**KV, "clip_qkv": 1.5},
    "olmo2": KV,
    "olmo3": {**KV, **WINDOWED},
    "olmoe": {**KV, **EXPERTS},
    "stablelm": {**KV, "use_qkv_bias": True},
    "stablelm/normed": {**KV, "qk_layernorm": True, "use_parallel_residual": True},
    "cohere": KV,
    "cohere/normed": {**KV, "use_qk_norm": True},
    "glm": {**KV, "head_dim": 8},
    "nemotron": KV,
    "falcon": {**FALCON, "new_decoder_architecture": True, "num_kv_heads": 4},
    "falcon/old": {**FALCON, "multi_query": False},
    "falcon/alibi": {
        **FALCON,
        "multi_query": False,
        "alibi": True,
        "parallel_attn": False,
        "bias": True,
    },
    "gpt_bigcode": {**GPT, "multi_query": False},
    "llava": {
        "text_config": {**KV, "model_type": "llama"},
        "vision_config": {**VISION, "model_type": "clip_vision_model"},
        "image_token_index": VOCABULARY - 1,
    },
    "llava_next": {
        "text_config": {**KV, "model_type": "mistral"},
        "vision_config": {**VISION, "model_type": "clip_vision_model"},
        "image_token_index": VOCABULARY - 1,
    },
    "gemma3": {
        "text_config": {**KV, **WINDOWED, "head_dim": 16},
        "vision_config": VISION,
        "mm_tokens_per_image": 4,
    },
    "gpt_neox": {**USUAL, "rotary_pct": 0.5},
    "gpt_neox/sequential": {**USUAL, "use_parallel_residual": False, "rotary_pct": 1.0},
    "gpt_neox/partial": {
        **USUAL,
        "use_parallel_residual": False,
        "rotary_pct": 0.5,
        "rotary_emb_base": 500,
    },
    "gptj": {**GPT, "rotary_dim": 4},
    "codegen": {**GPT, "rotary_dim": 4},
    "gpt2": GPT,
    "gpt2/scaled": {**GPT, "scale_attn_by_inverse_layer_idx": True},
    "opt": {**SIZES, **TOKENS, "ffn_dim": 48, "max_position_embeddings": 128},
    # These are not listed in the package, so they take the checked route.
    "smollm3": KV,
    "helium": {**KV, "head_dim": 8},
    "exaone4": {**KV, **WINDOWED},
}


def tiny_model(row, seed=0, **changes):
    config = AutoConfig.for_model(row.partition("/")[0], **copy.deepcopy(ROWS[row] | changes))
    torch.manual_seed(seed)
    auto = AutoModelForImageTextToText if hasattr(config, "vision_config") else AutoModelForCausalLM
    model = auto.from_config(config).eval().requires_grad_(False)
    # Fresh gains and biases are ones and zeros, which would hide a mistake in handling them.
    for name, weight in model.named_parameters():
        if weight.ndim > 1 and "norm" not in name:
            weight.normal_(std=0.15)
        else:
            weight.add_(torch.randn_like(weight) * 0.2)
    return model
