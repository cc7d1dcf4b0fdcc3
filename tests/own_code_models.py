"""Tiny checkpoints of the models that ship their own code, and the maths of that code."""

import json

import torch
from safetensors.torch import save_file
from torch.nn.functional import linear, normalize, rms_norm, scaled_dot_product_attention, silu

CLASSES = {"baichuan": "Baichuan", "internlm": "InternLM", "minicpm": "MiniCPM"}
HIDDEN, HEADS, INNER, LAYERS = 32, 4, 48, 2
OWN_CODE_ROWS = [
    ("baichuan", {"vocab_size": 125_696}),
    ("baichuan", {"vocab_size": 64_000}),
    ("internlm", {"max_position_embeddings": 16}),
    ("internlm", {"bias": False, "rotary": {"base": 500, "type": "origin"}}),
    ("minicpm", {"scale_emb": 12, "scale_depth": 1.4, "dim_model_base": 8, "rope_theta": 500}),
]


def save_own_code(folder, kind, **changes):
    name = f"{CLASSES[kind]}ForCausalLM"
    config = {
        "model_type": kind,
        "architectures": [name],
        "auto_map": {"AutoModelForCausalLM": f"modeling_{kind}.{name}"},
        "hidden_size": HIDDEN,
        "intermediate_size": INNER,
        "num_attention_heads": HEADS,
        "num_hidden_layers": LAYERS,
        "max_position_embeddings": 128,
        "rms_norm_eps": 1e-5,
        "vocab_size": 400,
    } | changes
    attention = {f"{part}_proj.weight": (HIDDEN, HIDDEN) for part in "qkvo"}
    if kind == "baichuan":
        attention = {"W_pack.weight": (3 * HIDDEN, HIDDEN), "o_proj.weight": (HIDDEN, HIDDEN)}
    if kind == "internlm" and config.get("bias", True):
        attention |= {f"{part}_proj.bias": (HIDDEN,) for part in "qkvo"}
    block = {f"self_attn.{name}": shape for name, shape in attention.items()} | {
        "self_attn.rotary_emb.inv_freq": (4,),
        "input_layernorm.weight": (HIDDEN,),
        "post_attention_layernorm.weight": (HIDDEN,),
        "mlp.gate_proj.weight": (INNER, HIDDEN),
        "mlp.up_proj.weight": (INNER, HIDDEN),
        "mlp.down_proj.weight": (HIDDEN, INNER),
    }
    shapes = {f"model.layers.{i}.{name}": one for i in range(LAYERS) for name, one in block.items()}
    tables = ["model.embed_tokens.weight"] + ["lm_head.weight"] * (kind != "minicpm")
    shapes |= {"model.norm.weight": (HIDDEN,)} | dict.fromkeys(
        tables, (config["vocab_size"], HIDDEN)
    )
    torch.manual_seed(0)
    weights = {name: torch.randn(one) * 0.2 + ("norm" in name) for name, one in shapes.items()}
    folder.mkdir(exist_ok=True)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config))
    (folder / f"modeling_{kind}.py").write_text("raise SystemExit('the checkpoint ran')")
    return config, weights


def reference_logits(config, weights, tokens):
    kind, length, width = config["model_type"], tokens.shape[1], HIDDEN // HEADS
    base = config.get("rope_theta", 10000)
    if kind == "internlm":
        rotary = config.get("rotary", {"base": 10000, "type": "dynamic"})
        stretch = length / config["max_position_embeddings"] if rotary["type"] == "dynamic" else 1
        base = rotary["base"] * max(stretch, 1) ** (width / (width - 2))
    angles = torch.arange(length)[:, None] * base ** (-torch.arange(0, width, 2) / width)
    depth = config["scale_depth"] / LAYERS**0.5 if kind == "minicpm" else 1

    def turned(x):
        pairs = torch.complex(*x.chunk(2, -1)) * torch.exp(1j * angles)
        return torch.cat([pairs.real, pairs.imag], -1)

    def layer(name, x):
        return linear(x, weights[f"{name}.weight"], weights.get(f"{name}.bias"))

    def norm(name, x):
        return rms_norm(x, (HIDDEN,), weights[f"{name}.weight"], config["rms_norm_eps"])

    x = weights["model.embed_tokens.weight"][tokens] * config.get("scale_emb", 1)
    for at in (f"model.layers.{index}." for index in range(LAYERS)):
        h = norm(at + "input_layernorm", x)
        if kind == "baichuan":
            parts = layer(at + "self_attn.W_pack", h).chunk(3, -1)
        else:
            parts = [layer(f"{at}self_attn.{part}_proj", h) for part in "qkv"]
        q, k, v = (one.unflatten(-1, (HEADS, width)).transpose(1, 2) for one in parts)
        mixed = scaled_dot_product_attention(turned(q), turned(k), v, is_causal=True)
        x = x + depth * layer(at + "self_attn.o_proj", mixed.transpose(1, 2).flatten(2))
        h = norm(at + "post_attention_layernorm", x)
        gated = silu(layer(at + "mlp.gate_proj", h)) * layer(at + "mlp.up_proj", h)
        x = x + depth * layer(at + "mlp.down_proj", gated)
    x = norm("model.norm", x)
    if kind == "minicpm":
        return linear(x * config["dim_model_base"] / HIDDEN, weights["model.embed_tokens.weight"])
    head = weights["lm_head.weight"]
    return linear(x, normalize(head) if config["vocab_size"] == 125_696 else head)
