"""gptj and codegen as phi."""

lazy from torch import Tensor

from gqa_convert.architectures.family import number, size
from gqa_convert.architectures.reexpress.rewrite import (
    Affine,
    Rewrite,
    new_config,
    no_stock_class,
    rotary_decoder,
)
from gqa_convert.architectures.tensor_checks import require_tensor
from gqa_convert.checkpoint.tensors import Config

_CODEGEN_BLOCKS = 4


def _rotary_dims(old: Config) -> int:
    dims = old.get("rotary_dim", 64)
    head_dim = size(old, "hidden_size") // size(old, "num_attention_heads")
    if not isinstance(dims, int) or dims % 2 or not 0 < dims <= head_dim:
        raise no_stock_class(old, f"a rotary_dim of {dims}")
    return dims


def config(old: Config) -> Config:
    # CodeGen2 keeps this type but its own code splits the fused projection differently.
    if old["model_type"] == "codegen" and old.get("auto_map"):
        raise no_stock_class(old, "its own modelling code")
    inner = size(old, "n_inner", 4 * size(old, "hidden_size"))
    activation = old.get("activation_function", "gelu_new")
    return {
        "model_type": "phi",
        **new_config(old, "PhiForCausalLM", bos=50256, eos=50256, tied=False),
        **rotary_decoder(old, inner, activation, _rotary_dims(old), 10000),
        "layer_norm_eps": number(old, "layer_norm_epsilon", 1e-5),
    }


def tensors(rewrite: Rewrite) -> None:
    hidden, inner = rewrite.hidden, rewrite.config["intermediate_size"]
    dims = _rotary_dims(rewrite.old_config)
    # These models pair neighbouring dimensions; phi pairs the two halves.
    order = [*range(0, dims, 2), *range(1, dims, 2), *range(dims, hidden // rewrite.heads)]

    def halved(rows: Tensor) -> Tensor:
        heads: Tensor = rows.unflatten(0, (rewrite.heads, -1))
        return heads[:, order].flatten(0, 1)

    rewrite.embeddings("wte", "model.embed_tokens", "lm_head")
    rewrite.new["lm_head.bias"] = require_tensor(rewrite.old, "lm_head.bias")
    rewrite.put("model.final_layernorm", rewrite.take("ln_f", hidden))
    for index in rewrite.layers("h"):
        old, new = f"h.{index}.", f"model.layers.{index}."
        for part in "qkv":
            layer = _projection(rewrite, old, part)
            layer = layer if part == "v" else layer.rows(hidden, halved)
            rewrite.put(f"{new}self_attn.{part}_proj", layer)
        output = rewrite.take(old + "attn.out_proj", hidden, hidden, bias=False)
        rewrite.put(new + "self_attn.dense", output)
        rewrite.put(new + "input_layernorm", rewrite.take(old + "ln_1", hidden))
        rewrite.put(new + "mlp.fc1", rewrite.take(old + "mlp.fc_in", inner, hidden))
        rewrite.put(new + "mlp.fc2", rewrite.take(old + "mlp.fc_out", hidden, inner))


def _projection(rewrite: Rewrite, block: str, part: str) -> Affine:
    hidden = rewrite.hidden
    if rewrite.old_config["model_type"] == "gptj":
        return rewrite.take(f"{block}attn.{part}_proj", hidden, hidden, bias=False)
    which = "qvk".index(part)
    return rewrite.take(block + "attn.qkv_proj", 3 * hidden, hidden, bias=False).rows(
        hidden, lambda rows: rows.unflatten(0, (_CODEGEN_BLOCKS, 3, -1))[:, which].flatten(0, 1)
    )
