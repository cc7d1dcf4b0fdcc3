"""Every model type that has a KV-head setting and is known by name."""

from typing import Any

from gqa_convert.architectures.family import Family
from gqa_convert.checkpoint.tensors import Config

GROUPED_BIGCODE = "gpt_bigcode_gqa"

_READS = "should load it"
ENGINES = ("vLLM", "SGLang", "llama.cpp")
_TIED = {"tie_word_embeddings": True}
_NO_BIAS: Config = {"qkv_bias": False, "output_bias": False}
_GEMMA_NORMS = (*Family.block_norms, "pre_feedforward_layernorm", "post_feedforward_layernorm")
_OLMO_NORMS = ("post_attention_layernorm", "post_feedforward_layernorm")
_SIZE_KEYS = (
    "hidden_size",
    "num_attention_heads",
    "num_hidden_layers",
    "max_position_embeddings",
    "intermediate_size",
    "vocab_size",
)


def _sizes(*sizes: int, kv: int | None = None, **more: Any) -> Config:
    """In the order of `_SIZE_KEYS`. A text model in a multimodal config often omits these."""
    heads = {"num_key_value_heads": kv} if kv else {}
    return dict(zip(_SIZE_KEYS, sizes, strict=True)) | heads | more


def _biases(switch: str | bool) -> Config:
    return dict.fromkeys(("qkv_bias", "output_bias", "mlp_bias"), switch)


def _falcon(config: Config) -> Config:
    new, parallel = config.get("new_decoder_architecture"), config.get("parallel_attn", True)
    two_norms = (config.get("num_ln_in_parallel_attn") or (2 if new else 1)) == 2
    norms = ("ln_attn", "ln_mlp") if two_norms else ("input_layernorm",)
    return {
        "kv_key": "num_kv_heads" if new else "multi_query",
        "join": "parallel" if new or parallel else "plain",
        "block_norms": norms if parallel else Family.block_norms,
        **({"rotary": "none", "ordered": True} if config.get("alibi") else {}),
    }


def _stablelm(config: Config) -> Config:
    parallel = {"join": "parallel", "block_norms": ("input_layernorm",)}
    return {
        "norm": "separate" if config.get("qk_layernorm") else "none",
        **(parallel if config.get("use_parallel_residual") else {}),
    }


def _bigcode(model_type: str, kv_key: str, llama_cpp: str) -> Family:
    return Family(
        model_type,
        blocks="transformer.h",
        embedding="transformer.wte",
        attention="attn",
        output="c_proj",
        fused="c_attn",
        fusion="grouped",
        kv_key=kv_key,
        rotary="none",
        block_norms=("ln_1", "ln_2"),
        final_norm="transformer.ln_f",
        position_table="transformer.wpe",
        mlp=("c_fc", "c_proj"),
        inner_key="n_inner",
        norm_bias=True,
        **_biases(True),
        defaults={"vocab_size": 50257, "max_position_embeddings": 1024, **_TIED},
        llama_cpp=llama_cpp,
    )


_RECORDS = (
    Family(
        "llama",
        mlp_bias="mlp_bias",
        defaults=_sizes(4096, 32, 32, 2048, 11008, 32000),
        llama_cpp="runs it",
        wide_engines=ENGINES,
    ),
    Family(
        "mistral",
        **_NO_BIAS,
        defaults=_sizes(4096, 32, 32, 131072, 14336, 32000, kv=8),
        llama_cpp=_READS,
        wide_engines=ENGINES,
    ),
    Family(
        "mixtral",
        **_NO_BIAS,
        experts_key="num_local_experts",
        defaults=_sizes(4096, 32, 32, 131072, 14336, 32000, kv=8, num_local_experts=8),
        wide_engines=ENGINES,
    ),
    Family(
        "granite",
        join="scaled",
        mlp_bias="mlp_bias",
        defaults=_sizes(4096, 32, 32, 2048, 11008, 32000),
        wide_engines=ENGINES,
    ),
    Family(
        "starcoder2",
        mlp=("c_fc", "c_proj"),
        norm_bias=True,
        **_biases("use_bias"),
        defaults=_sizes(3072, 24, 30, 4096, 12288, 49152, kv=2, use_bias=True, **_TIED),
        llama_cpp=_READS,
    ),
    Family(
        "qwen2",
        qkv_bias=True,
        output_bias=False,
        defaults=_sizes(4096, 32, 32, 32768, 22016, 151936, kv=32),
        llama_cpp=_READS,
    ),
    Family(
        "qwen2_moe",
        qkv_bias="qkv_bias",
        output_bias=False,
        experts_key="num_experts",
        shared_expert=True,
        defaults=_sizes(2048, 16, 24, 32768, 5632, 151936, kv=16, qkv_bias=True, num_experts=60)
        | {"moe_intermediate_size": 1408, "shared_expert_intermediate_size": 5632},
    ),
    Family(
        "qwen3",
        norm="shared",
        defaults=_sizes(4096, 32, 32, 32768, 22016, 151936, kv=32, head_dim=128),
        llama_cpp=_READS,
        wide_engines=ENGINES,
    ),
    Family(
        "gemma",
        defaults=_sizes(3072, 16, 28, 8192, 24576, 256000, kv=16, head_dim=256, **_TIED),
        llama_cpp=_READS,
        wide_engines=ENGINES,
    ),
    Family(
        "gemma2",
        join="normed",
        block_norms=_GEMMA_NORMS,
        defaults=_sizes(2304, 8, 26, 8192, 9216, 256000, kv=4, head_dim=256, **_TIED),
    ),
    Family(
        "gemma3_text",
        norm="shared",
        join="normed",
        block_norms=_GEMMA_NORMS,
        defaults=_sizes(2304, 8, 26, 131072, 9216, 262208, kv=4, head_dim=256, **_TIED),
    ),
    Family(
        "phi",
        output="dense",
        rotary_share=0.5,
        join="parallel",
        block_norms=("input_layernorm",),
        shared_norms=("q_layernorm", "k_layernorm"),
        final_norm="model.final_layernorm",
        mlp=("fc1", "fc2"),
        norm_bias=True,
        head_bias=True,
        **_biases(True),
        defaults=_sizes(2048, 32, 24, 2048, 8192, 51200),
        varies=lambda config: {"norm": "shared" if config.get("qk_layernorm") else "none"},
        llama_cpp="plain shapes, with one setting corrected",
        wide_engines=(),
    ),
    Family(
        "phi3",
        fused="qkv_proj",
        mlp=("gate_up_proj", "down_proj"),
        **_NO_BIAS,
        defaults=_sizes(3072, 32, 32, 4096, 8192, 32064),
        llama_cpp=_READS,
    ),
    Family(
        "olmo",
        block_norms=(),
        final_norm=None,
        defaults=_sizes(4096, 32, 32, 2048, 11008, 50304),
        llama_cpp=_READS,
    ),
    Family(
        "olmo2",
        norm="flat",
        join="normed",
        block_norms=_OLMO_NORMS,
        defaults=_sizes(4096, 32, 32, 2048, 11008, 50304),
        llama_cpp=_READS,
    ),
    Family(
        "olmo3",
        norm="flat",
        join="normed",
        block_norms=_OLMO_NORMS,
        defaults=_sizes(4096, 32, 32, 2048, 11008, 50304),
    ),
    Family(
        "olmoe",
        norm="flat",
        experts_key="num_experts",
        defaults=_sizes(2048, 16, 16, 4096, 2048, 50304, num_experts=64),
        llama_cpp="rejects grouped heads",
    ),
    Family(
        "stablelm",
        rotary_share=0.25,
        qkv_bias="use_qkv_bias",
        output_bias=False,
        norm_bias=True,
        defaults=_sizes(2560, 32, 32, 4096, 6912, 50304, kv=32),
        varies=_stablelm,
        llama_cpp=_READS,
    ),
    Family(
        "cohere",
        rotary="interleaved",
        join="parallel",
        block_norms=("input_layernorm",),
        defaults=_sizes(8192, 64, 40, 8192, 22528, 256000, **_TIED),
        varies=lambda config: {"norm": "rows" if config.get("use_qk_norm") else "none"},
        llama_cpp=_READS,
    ),
    Family(
        "glm",
        rotary="interleaved",
        rotary_share=0.5,
        mlp=("gate_up_proj", "down_proj"),
        output_bias=False,
        defaults=_sizes(4096, 32, 40, 131072, 13696, 151552, kv=2, head_dim=128)
        | {"attention_bias": True},
        wide_engines=(),
    ),
    Family(
        "nemotron",
        rotary_share=0.5,
        mlp=("up_proj", "down_proj"),
        mlp_bias="mlp_bias",
        norm_bias=True,
        defaults=_sizes(6144, 48, 32, 4096, 24576, 256000),
        llama_cpp="assumes the relu2 activation",
    ),
    Family(
        "falcon",
        blocks="transformer.h",
        embedding="transformer.word_embeddings",
        attention="self_attention",
        output="dense",
        fused="query_key_value",
        fusion="grouped",
        final_norm="transformer.ln_f",
        mlp=("dense_h_to_4h", "dense_4h_to_h"),
        inner_key="ffn_hidden_size",
        norm_bias=True,
        **_biases("bias"),
        defaults={"vocab_size": 65024, **_TIED},
        varies=_falcon,
    ),
    _bigcode("gpt_bigcode", "multi_query", "assumes the GELU activation"),
    _bigcode(GROUPED_BIGCODE, "num_key_value_heads", "does not know the type"),
)

FAMILIES = {record.model_type: record for record in _RECORDS}
