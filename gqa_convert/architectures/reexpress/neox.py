"""gpt_neox as phi (parallel blocks), starcoder2 (sequential) or nemotron (also partial RoPE)."""

from functools import partial

from gqa_convert.architectures.family import number, rope_setting, size
from gqa_convert.architectures.reexpress.rewrite import (
    Affine,
    Rewrite,
    constant,
    derived,
    new_config,
    no_stock_class,
    rotary_decoder,
)
from gqa_convert.checkpoint.tensors import Config

# The target's names for the output projection, the two MLP layers and the final norm.
_NAMES = {
    "phi": ("dense", "fc1", "fc2", "final_layernorm"),
    "starcoder2": ("o_proj", "c_fc", "c_proj", "norm"),
    "nemotron": ("o_proj", "up_proj", "down_proj", "norm"),
}


def config(old: Config) -> Config:
    scaling = old.get("rope_parameters") or old.get("rope_scaling") or {}
    if not isinstance(scaling, dict):
        raise no_stock_class(old, "unreadable RoPE settings")
    kind = scaling.get("rope_type", scaling.get("type", "default"))
    head_dim = size(old, "hidden_size") // size(old, "num_attention_heads")
    share = rope_setting(old, "partial_rotary_factor", number(old, "rotary_pct", 0.25))
    theta = rope_setting(old, "rope_theta", number(old, "rotary_emb_base", 10000))
    dims, epsilon = int(head_dim * share), number(old, "layer_norm_eps", 1e-5)
    own: Config
    if old.get("use_parallel_residual", True):
        name, own = "Phi", {"layer_norm_eps": epsilon}
    elif dims == head_dim:
        name, own = "Starcoder2", {"norm_epsilon": epsilon, "use_bias": True}
    else:
        name, own = "Nemotron", {"norm_eps": epsilon, "attention_bias": True, "mlp_bias": True}
    if kind != "default":
        if name == "Nemotron":
            raise no_stock_class(old, "sequential blocks and scaled, partial RoPE")
        stated = ("rope_theta", "partial_rotary_factor")
        own["rope_scaling"] = {key: value for key, value in scaling.items() if key not in stated}
    inner, activation = size(old, "intermediate_size"), old.get("hidden_act", "gelu")
    return {
        "model_type": name.lower(),
        **new_config(old, f"{name}ForCausalLM", bos=0, eos=2, tied=False),
        **rotary_decoder(old, inner, activation, dims, theta),
        **own,
    }


def tensors(rewrite: Rewrite) -> None:
    target, hidden = rewrite.config["model_type"], rewrite.hidden
    inner = rewrite.config["intermediate_size"]
    output, up, down, final_norm = _NAMES[target]

    def norm(name: str) -> Affine:
        layer = rewrite.take(name, hidden)
        if target != "nemotron":
            return layer
        return Affine(derived((hidden,), lambda gain: gain - 1, layer.weight), layer.bias)

    attention = partial(rewrite.take, bias=rewrite.old_config.get("attention_bias", True))
    embedding = rewrite.embeddings("embed_in", "model.embed_tokens", "embed_out")
    if target == "phi":
        rewrite.new["lm_head.bias"] = constant(embedding.dtype, embedding.shape[0], 0.0)
    rewrite.put(f"model.{final_norm}", norm("final_layer_norm"))
    for index in rewrite.layers("layers"):
        old, new = f"layers.{index}.", f"model.layers.{index}."
        norms = {name: norm(old + name) for name in ("input_layernorm", "post_attention_layernorm")}
        fused = attention(old + "attention.query_key_value", 3 * hidden, hidden)
        inputs = {
            f"self_attn.{p}_proj": _third(fused, rewrite.heads, i) for i, p in enumerate("qkv")
        }
        mlp = rewrite.take(old + "mlp.dense_h_to_4h", inner, hidden)
        if target == "phi":
            # phi has one norm where NeoX has two, so both gains move into the layers they feed.
            inputs = {name: _fold(norms["input_layernorm"], one) for name, one in inputs.items()}
            mlp = _fold(norms["post_attention_layernorm"], mlp)
            dtype = fused.weight.dtype
            plain = Affine(constant(dtype, hidden, 1.0), constant(dtype, hidden, 0.0))
            norms = {"input_layernorm": plain}
        for name, layer in (norms | inputs | {f"mlp.{up}": mlp}).items():
            rewrite.put(new + name, layer)
        rewrite.put(f"{new}self_attn.{output}", attention(old + "attention.dense", hidden, hidden))
        rewrite.put(f"{new}mlp.{down}", rewrite.take(old + "mlp.dense_4h_to_h", hidden, inner))


def _third(fused: Affine, heads: int, which: int) -> Affine:
    count = fused.weight.shape[0] // 3
    return fused.rows(count, lambda rows: rows.unflatten(0, (heads, 3, -1))[:, which].flatten(0, 1))


def _fold(norm: Affine, layer: Affine) -> Affine:
    weight = derived(layer.weight.shape, lambda w, gain: w * gain, layer.weight, norm.weight)
    bias = derived(layer.bias.shape, lambda b, w, s: b + w @ s, layer.bias, layer.weight, norm.bias)
    return Affine(weight, bias)
