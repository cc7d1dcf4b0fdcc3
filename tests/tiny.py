"""Tiny random models of every family, and text to run them on."""

import json
import random
import subprocess
import sys

import torch
from safetensors.torch import load_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedTokenizerFast,
)
from typer.testing import CliRunner

from gqa_convert.cli.app import app

VOCABULARY = 264
TEMPLATE = (
    "{% for m in messages %}[{{ m.role[0] }}]{{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}[a]{% endif %}"
)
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
    "granite": {**KV, "residual_multiplier": 0.4, "logits_scaling": 2.0, "attention_multiplier": 0.3},
    "starcoder2": KV,
    "qwen2": KV,
    "qwen2_moe": {**KV, **EXPERTS, "moe_intermediate_size": 8, "shared_expert_intermediate_size": 8},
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
    "falcon/alibi": {**FALCON, "multi_query": False, "alibi": True, "parallel_attn": False, "bias": True},
    "gpt_bigcode": {**GPT, "multi_query": False},
    "llava": {"text_config": {**KV, "model_type": "llama"}, "vision_config": {**VISION, "model_type": "clip_vision_model"}, "image_token_index": VOCABULARY - 1},
    "gemma3": {"text_config": {**KV, **WINDOWED, "head_dim": 16}, "vision_config": VISION, "mm_tokens_per_image": 4},
    "gpt_neox": {**USUAL, "rotary_pct": 0.5},
    "gpt_neox/sequential": {**USUAL, "use_parallel_residual": False, "rotary_pct": 1.0},
    "gpt_neox/partial": {**USUAL, "use_parallel_residual": False, "rotary_pct": 0.5, "rotary_emb_base": 500},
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
    config = AutoConfig.for_model(row.partition("/")[0], **json.loads(json.dumps(ROWS.get(row, {}) | changes)))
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


def tiny_tokenizer(bos=False, chat=False, extra=()):
    symbols = ["<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet()), "Ġt", "ĠĊ", *extra]
    core = Tokenizer(models.BPE({one: i for i, one in enumerate(symbols)}, [("Ġ", "t"), ("Ġ", "Ċ")]))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    if bos:
        core.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    template = TEMPLATE if chat else None
    return PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token="</s>", chat_template=template)


def save_tiny(folder, row, dtype=torch.float32, bos=False, chat=False, shard="5GB", **changes):
    tiny_model(row, **changes).to(dtype).save_pretrained(folder, max_shard_size=shard)
    tiny_tokenizer(bos, chat).save_pretrained(folder)
    return folder


def load(folder, **options):
    config = read_json(folder / "config.json")
    auto = AutoModelForImageTextToText if "vision_config" in config else AutoModelForCausalLM
    model, info = auto.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True, trust_remote_code="auto_map" in config, **options
    )
    assert not any(info.values()), info
    return model.requires_grad_(False)


def some_tokens(*shape):
    return torch.randint(2, 258, shape, generator=torch.Generator().manual_seed(1))


def logits(folder):
    return load(folder)(some_tokens(2, 24)).logits


def tensors(folder):
    return {k: v for file in folder.glob("model*.safetensors") for k, v in load_file(file).items()}


def same_weights(a, b):
    ours, theirs = tensors(a), tensors(b)
    return bool(ours) and ours.keys() == theirs.keys() and all(torch.equal(ours[k], theirs[k]) for k in ours)


def read_json(path):
    return json.loads(path.read_text())


def edit_json(path, **changes):
    path.write_text(json.dumps(read_json(path) | changes))


def prose(words, seed=0):
    pick = random.Random(seed)
    known = "the a cat dog sees finds takes river stone tall green and then naïve 42".split()  # noqa: SIM905
    return "".join(pick.choice(known) + pick.choice([" "] * 9 + [" \n", ".\n"]) for _ in range(words))


def cli(*words):
    return CliRunner().invoke(app, list(map(str, words)))


def command(*words):
    return [sys.executable, "-m", "gqa_convert", *map(str, words)]


def process(*words, env=None, **options):
    return subprocess.run(command(*words), capture_output=True, text=True, env=env, check=False, **options)
