"""gpt2 and opt as gpt_bigcode, whose fused projection holds q, k and v head by head."""

from functools import partial

lazy import torch
lazy from torch import Tensor

from gqa_convert.architectures.family import number, size
from gqa_convert.architectures.reexpress.rewrite import (
    Affine,
    Rewrite,
    derived,
    new_config,
    no_stock_class,
)
from gqa_convert.architectures.tensor_checks import require_tensor
from gqa_convert.checkpoint.tensors import Config

_OPT_POSITION_OFFSET = 2


def _config(old: Config, inner: int, activation: str, bos: int, eos: int) -> Config:
    return {
        "model_type": "gpt_bigcode",
        **new_config(old, "GPTBigCodeForCausalLM", bos, eos, tied=True),
        "n_embd": size(old, "hidden_size"),
        "n_inner": inner,
        "n_layer": size(old, "num_hidden_layers"),
        "n_head": size(old, "num_attention_heads"),
        "n_positions": size(old, "max_position_embeddings"),
        "activation_function": old.get("activation_function", activation),
        "layer_norm_epsilon": number(old, "layer_norm_epsilon", 1e-5),
        "multi_query": False,
    }


def _by_head(heads: int, query_scale: float, *thirds: Tensor) -> Tensor:
    q, k, v = torch.cat(thirds).unflatten(0, (3, heads, -1))
    return torch.stack([q * query_scale, k, v], dim=1).flatten(0, 2)


def gpt2_config(old: Config) -> Config:
    if old.get("add_cross_attention"):
        raise no_stock_class(old, "cross-attention")
    inner = size(old, "n_inner", 4 * size(old, "hidden_size"))
    dropouts = {key: old[key] for key in ("attn_pdrop", "embd_pdrop", "resid_pdrop") if key in old}
    return _config(old, inner, "gelu_new", bos=50256, eos=50256) | dropouts


def gpt2_tensors(rewrite: Rewrite) -> None:
    hidden, inner, old_config = rewrite.hidden, rewrite.config["n_inner"], rewrite.old_config
    rewrite.embeddings("wte", "transformer.wte", "lm_head")
    positions = (rewrite.config["n_positions"], hidden)
    rewrite.new["transformer.wpe.weight"] = require_tensor(rewrite.old, "wpe.weight", positions)
    rewrite.put("transformer.ln_f", rewrite.take("ln_f", hidden))
    shapes = {
        "attn.c_proj": (hidden, hidden),
        "mlp.c_fc": (inner, hidden),
        "mlp.c_proj": (hidden, inner),
    }
    for index in rewrite.layers("h"):
        old, new = f"h.{index}.", f"transformer.h.{index}."
        for name in ("ln_1", "ln_2"):
            rewrite.put(new + name, rewrite.take(old + name, hidden))
        for name, shape in shapes.items():
            rewrite.put(new + name, rewrite.take(old + name, *shape, transposed=True))
        scale = (
            1.0 if old_config.get("scale_attn_weights", True) else (hidden / rewrite.heads) ** 0.5
        )
        if old_config.get("scale_attn_by_inverse_layer_idx"):
            scale /= index + 1
        fused = rewrite.take(old + "attn.c_attn", 3 * hidden, hidden, transposed=True)
        rewrite.put(
            new + "attn.c_attn", fused.rows(3 * hidden, partial(_by_head, rewrite.heads, scale))
        )


def opt_config(old: Config) -> Config:
    hidden = size(old, "hidden_size")
    if not old.get("do_layer_norm_before", True) or old.get("_remove_final_layer_norm"):
        raise no_stock_class(old, "its norms after the sublayers, as in opt-350m")
    if size(old, "word_embed_proj_dim", hidden) != hidden:
        raise no_stock_class(old, "projected embeddings")
    dropouts = {"attn_pdrop": old.get("attention_dropout", 0.0), "embd_pdrop": 0.0}
    dropouts["resid_pdrop"] = old.get("dropout", 0.1)
    return _config(old, size(old, "ffn_dim"), "relu", bos=2, eos=2) | dropouts


def opt_tensors(rewrite: Rewrite) -> None:
    hidden, inner = rewrite.hidden, rewrite.config["n_inner"]
    rewrite.embeddings("decoder.embed_tokens", "transformer.wte", "lm_head")
    count = rewrite.config["n_positions"]
    shape = (count + _OPT_POSITION_OFFSET, hidden)
    table = require_tensor(rewrite.old, "decoder.embed_positions.weight", shape)
    rewrite.new["transformer.wpe.weight"] = derived(
        (count, hidden), lambda rows: rows[_OPT_POSITION_OFFSET:], table
    )
    rewrite.put("transformer.ln_f", rewrite.take("decoder.final_layer_norm", hidden))
    fuse = partial(_by_head, rewrite.heads, 1.0)
    linear = partial(rewrite.take, bias=rewrite.old_config.get("enable_bias", True))
    for index in rewrite.layers("decoder.layers"):
        old, new = f"decoder.layers.{index}.", f"transformer.h.{index}."
        thirds = [linear(f"{old}self_attn.{part}_proj", hidden, hidden) for part in "qkv"]
        weight = derived((3 * hidden, hidden), fuse, *(third.weight for third in thirds))
        bias = derived((3 * hidden,), fuse, *(third.bias for third in thirds))
        rewrite.put(new + "attn.c_attn", Affine(weight, bias))
        rewrite.put(new + "attn.c_proj", linear(old + "self_attn.out_proj", hidden, hidden))
        rewrite.put(new + "ln_1", rewrite.take(old + "self_attn_layer_norm", hidden))
        rewrite.put(new + "ln_2", rewrite.take(old + "final_layer_norm", hidden))
        rewrite.put(new + "mlp.c_fc", linear(old + "fc1", inner, hidden))
        rewrite.put(new + "mlp.c_proj", linear(old + "fc2", hidden, inner))
