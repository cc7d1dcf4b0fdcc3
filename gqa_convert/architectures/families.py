"""Every model type that has a KV-head setting and is known by name."""

from typing import Any

from gqa_convert.architectures.family import Family
from gqa_convert.checkpoint.tensors import Config

GROUPED_BIGCODE = "gpt_bigcode_gqa"

_READS = "should load it"
ENGINES = ("vLLM", "SGLang", "llama.cpp")
_TIED = {"tie_word_embeddings": True}


def _sizes(hidden: int, heads: int, layers: int, positions: int, **more: Any) -> Config:
    """A text model nested in a multimodal config often omits these."""
    return {
        "hidden_size": hidden,
        "num_attention_heads": heads,
        "num_hidden_layers": layers,
        "max_position_embeddings": positions,
        **more,
    }


def _kv(heads: int, **more: Any) -> Config:
    return {"num_key_value_heads": heads, **more}


def _falcon(config: Config) -> Config:
    new = config.get("new_decoder_architecture")
    return {
        "kv_key": "num_kv_heads" if new else "multi_query",
        "join": "parallel" if new or config.get("parallel_attn", True) else "plain",
        **({"rotary": "none", "ordered": True} if config.get("alibi") else {}),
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
        defaults=_TIED,
        llama_cpp=llama_cpp,
    )


_RECORDS = (
    Family("llama", defaults=_sizes(4096, 32, 32, 2048), llama_cpp="runs it", wide_engines=ENGINES),
    Family(
        "mistral",
        defaults=_sizes(4096, 32, 32, 131072, **_kv(8)),
        llama_cpp=_READS,
        wide_engines=ENGINES,
    ),
    Family("mixtral", defaults=_kv(8), wide_engines=ENGINES),
    Family("granite", join="scaled", wide_engines=ENGINES),
    Family("starcoder2", defaults=_kv(2, **_TIED), llama_cpp=_READS),
    Family("qwen2", defaults=_sizes(4096, 32, 32, 32768, **_kv(32)), llama_cpp=_READS),
    Family("qwen2_moe", defaults=_kv(16)),
    Family(
        "qwen3",
        norm="shared",
        defaults=_kv(32, head_dim=128),
        llama_cpp=_READS,
        wide_engines=ENGINES,
    ),
    Family(
        "gemma", defaults=_kv(16, head_dim=256, **_TIED), llama_cpp=_READS, wide_engines=ENGINES
    ),
    Family("gemma2", join="normed", defaults=_kv(4, head_dim=256, **_TIED)),
    Family(
        "gemma3_text",
        norm="shared",
        join="normed",
        defaults=_sizes(2304, 8, 26, 131072, **_kv(4, head_dim=256, **_TIED)),
    ),
    Family(
        "phi",
        output="dense",
        rotary_share=0.5,
        join="parallel",
        varies=lambda config: {"norm": "shared" if config.get("qk_layernorm") else "none"},
        llama_cpp="writes the wrong number of KV heads",
        wide_engines=(),
    ),
    Family("phi3", fused="qkv_proj", llama_cpp=_READS),
    Family("olmo", llama_cpp=_READS),
    Family("olmo2", norm="flat", join="normed", llama_cpp=_READS),
    Family("olmo3", norm="flat", join="normed"),
    Family("olmoe", norm="flat", llama_cpp="rejects grouped heads"),
    Family(
        "stablelm",
        rotary_share=0.25,
        defaults=_kv(32),
        varies=lambda config: {
            "norm": "separate" if config.get("qk_layernorm") else "none",
            "join": "parallel" if config.get("use_parallel_residual") else "plain",
        },
        llama_cpp=_READS,
    ),
    Family(
        "cohere",
        rotary="interleaved",
        join="parallel",
        defaults=_TIED,
        varies=lambda config: {"norm": "rows" if config.get("use_qk_norm") else "none"},
        llama_cpp=_READS,
    ),
    Family(
        "glm",
        rotary="interleaved",
        rotary_share=0.5,
        defaults=_kv(2, head_dim=128),
        wide_engines=(),
    ),
    Family("nemotron", rotary_share=0.5, llama_cpp="assumes the relu2 activation"),
    Family(
        "falcon",
        blocks="transformer.h",
        embedding="transformer.word_embeddings",
        attention="self_attention",
        output="dense",
        fused="query_key_value",
        fusion="grouped",
        defaults=_TIED,
        varies=_falcon,
    ),
    _bigcode("gpt_bigcode", "multi_query", "assumes the GELU activation"),
    _bigcode(GROUPED_BIGCODE, "num_key_value_heads", "does not know the type"),
)

FAMILIES = {record.model_type: record for record in _RECORDS}
