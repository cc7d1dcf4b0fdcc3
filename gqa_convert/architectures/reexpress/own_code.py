"""Models that ship their own code, as the stock class that computes the same.

The facts are from their published modelling files, and from vLLM's loader for Baichuan.
"""

lazy import torch
lazy from torch import Tensor

from gqa_convert.architectures.family import number, size
from gqa_convert.architectures.reexpress.rewrite import Rewrite, derived, new_config
from gqa_convert.architectures.tensor_checks import require_tensor
from gqa_convert.checkpoint.tensors import Config, joined, split_rows
from gqa_convert.errors import RefusedError

CLASSES = {
    "BaichuanForCausalLM": "baichuan",
    "BaiChuanForCausalLM": "baichuan",
    "InternLMForCausalLM": "internlm",
    "MiniCPMForCausalLM": "minicpm",
    "QWenLMHeadModel": "qwen",
}
_BAICHUAN_1, _BAICHUAN_2 = 64_000, 125_696  # only the vocabulary tells their configs apart
_HEAD_ROWS = 8192  # normalised at a time


def refusal(config: Config, why: str, next_step: str | None = None) -> RefusedError:
    return RefusedError(
        f"This {config['model_type']} model runs its own code, and {why}.",
        next_step or "Convert a copy that was ported to a class of transformers, such as llama.",
    )


def qwen_refusal(config: Config) -> RefusedError:
    return refusal(
        config,
        "no stock class scales its queries and RoPE with the length as it does; its tokenizer is "
        "defined in that code too",
        "Convert its successor Qwen1.5, which is a stock qwen2 model, or a copy ported to llama.",
    )


def _decoder(old: Config, name: str, tied: bool, theta: float) -> Config:
    own = old.get("auto_map")
    named = own.get("AutoModelForCausalLM") if isinstance(own, dict) else None
    if named and CLASSES.get(str(named).rpartition(".")[2]) != old["model_type"]:
        raise refusal(old, f"its class {named} is not the published one")
    if old.get("hidden_act", "silu") != "silu" or old.get("rope_scaling"):
        raise refusal(old, "its activation or its scaled RoPE is not the published one")
    sizes = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
    return {
        "model_type": name.lower(),
        **new_config(old, f"{name}ForCausalLM", bos=1, eos=2, tied=tied),
        **{key: size(old, key) for key in sizes},
        "num_key_value_heads": size(old, "num_key_value_heads", old["num_attention_heads"]),
        "max_position_embeddings": size(old, "max_position_embeddings", 2048),
        "hidden_act": "silu",
        "rms_norm_eps": number(old, "rms_norm_eps", 1e-6),
        "rope_theta": float(theta),
    }


def keep_tensors(rewrite: Rewrite) -> None:
    """Some of them save RoPE's frequencies, which a stock class computes."""
    rewrite.keep_all()
    rewrite.new = {name: one for name, one in rewrite.new.items() if not name.endswith("inv_freq")}


def minicpm_config(old: Config) -> Config:
    if old.get("num_experts") or old.get("sparse_config") or old.get("pretraining_tp", 1) != 1:
        raise refusal(old, "no stock class is known to match its experts or its sparse layers")
    new = _decoder(old, "Granite", tied=True, theta=number(old, "rope_theta", 10000))
    hidden = new["hidden_size"]
    return new | {
        "attention_bias": bool(old.get("attention_bias")),
        "attention_multiplier": (hidden / new["num_attention_heads"]) ** -0.5,
        "embedding_multiplier": float(number(old, "scale_emb", 1)),
        "residual_multiplier": number(old, "scale_depth", 1) / new["num_hidden_layers"] ** 0.5,
        "logits_scaling": hidden / number(old, "dim_model_base", 1),
    }


def internlm_config(old: Config) -> Config:
    rotary = old.get("rotary", {"type": "dynamic"})
    if not isinstance(rotary, dict) or rotary.get("type") not in ("origin", "dynamic"):
        raise refusal(old, "its rotary setting is not a published one")
    new = _decoder(old, "Llama", tied=False, theta=number(rotary, "base", 10000))
    if rotary["type"] == "dynamic":
        factor = float(number(rotary, "scaling_factor", 1))
        new["rope_scaling"] = {"rope_type": "dynamic", "factor": factor}
    return new | {"attention_bias": bool(old.get("bias", True))}


def baichuan_config(old: Config) -> Config:
    if "max_position_embeddings" not in old or size(old, "hidden_size") == 5120:
        why = "Baichuan's 13B models use ALiBi, which no stock class with a gated MLP has"
        raise refusal(old, why, "Convert the 7B model, which uses RoPE.")
    if size(old, "vocab_size") not in (_BAICHUAN_1, _BAICHUAN_2) or old.get("tie_word_embeddings"):
        raise refusal(old, "its config does not show whether that code normalises its head")
    if old.get("rope_theta", 10000) != 10000:
        raise refusal(old, "its RoPE base is not the published one")
    return _decoder(old, "Llama", tied=False, theta=10000)


def baichuan_tensors(rewrite: Rewrite) -> None:
    keep_tensors(rewrite)
    hidden, vocabulary = rewrite.hidden, rewrite.config["vocab_size"]
    for index in rewrite.layers("layers"):
        rows = {f"{part}_proj": hidden for part in "qkv"}
        rewrite.split(f"model.layers.{index}.self_attn", "W_pack", rows)
    if vocabulary == _BAICHUAN_2:
        head = require_tensor(rewrite.new, "lm_head.weight", (vocabulary, hidden))
        counts = [min(_HEAD_ROWS, vocabulary - row) for row in range(0, vocabulary, _HEAD_ROWS)]
        parts = [derived(one.shape, _unit_rows, one) for one in split_rows(head, counts)]
        rewrite.new["lm_head.weight"] = joined(parts)


def _unit_rows(rows: Tensor) -> Tensor:
    return torch.nn.functional.normalize(rows, dim=1)
