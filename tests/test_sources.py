"""Incomplete checkpoints, multimodal wrappers, and configs that two versions must read alike."""

import copy
import re
from dataclasses import replace

import pytest
import torch
import transformers
import yaml
from safetensors.torch import save_file
from tiny import edit_json, logits, read_json, save_tiny, some_tokens, tensors, tiny_tokenizer
from tiny_models import EXPERTS, KV, ROWS, VISION, tiny_model
from torch.testing import assert_close
from transformers import AutoConfig

import gqa_convert
from gqa_convert import RefusedError
from gqa_convert.architectures.model import model_at, open_model
from gqa_convert.architectures.multimodal import auto_class
from gqa_convert.checkpoint.manifest import read_manifest
from gqa_convert.checkpoint.source import open_source
from gqa_convert.checkpoint.tensors import LazyTensor
from gqa_convert.hub.card import model_card

OTHER_FORMS = [
    ("llama", {"mlp_bias": True}),
    ("starcoder2", {"use_bias": False}),
    ("qwen2_moe", {"mlp_only_layers": [0], "qkv_bias": False}),
    ("qwen2_moe", {"decoder_sparse_step": 2}),
    ("olmoe", {"attention_bias": True}),
    ("glm", {"attention_bias": False}),
    ("falcon", {"num_ln_in_parallel_attn": 1, "ffn_hidden_size": 40}),
    ("gpt_neox", {"attention_bias": False}),
    ("opt", {"enable_bias": False}),
]


def store(folder, weights):
    copies = {name: one.clone() for name, one in weights.items()}
    (folder / "model.safetensors").unlink()
    save_file(copies, folder / "model.safetensors", {"format": "pt"})


def assert_needs_every_tensor(folder):
    source = open_source(folder)
    open_model(source)
    needed = [name for name in source.tensors if not re.search("vision|projector|newline", name)]
    for name in needed:
        others = {key: one for key, one in source.tensors.items() if key != name}
        # Messages leave out the prefix that a model may or may not be saved with.
        tail = re.sub(r"^((language_)?model\.|transformer\.|gpt_neox\.)+", "", name)
        empty = LazyTensor("F32", (0, *source.tensors[name].shape[1:]))
        for broken in (others, others | {name: empty}):
            with pytest.raises(RefusedError, match=re.escape(tail)):
                open_model(replace(source, tensors=broken))


@pytest.mark.parametrize(("row", "changes"), [*((row, {}) for row in ROWS), *OTHER_FORMS])
def test_a_missing_or_empty_tensor_is_named(row, changes, tmp_path):
    tiny_model(row, **changes).save_pretrained(tmp_path)
    assert_needs_every_tensor(tmp_path)


@pytest.mark.parametrize("row", ["mixtral", "qwen2_moe"])
def test_experts_may_be_stacked(row, tmp_path):
    tiny_model(row).save_pretrained(tmp_path, save_original_format=False)
    assert "model.layers.0.mlp.experts.down_proj" in tensors(tmp_path)
    assert_needs_every_tensor(tmp_path)


def test_an_unlisted_type_needs_all_its_experts(tmp_path):
    settings = KV | EXPERTS | {"moe_intermediate_size": 8}
    config = AutoConfig.for_model("qwen3_moe", **settings)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
    assert model_at(tmp_path).spec.kv_heads == 4
    store(tmp_path, {n: t for n, t in tensors(tmp_path).items() if "experts.1.down" not in n})
    with pytest.raises(RefusedError, match=r"experts\.down_proj"):
        model_at(tmp_path)


@pytest.mark.parametrize(
    ("row", "changes", "why"),
    [
        ("llama", {"attention_bias": True}, "o_proj.bias, which is missing"),
        ("llama/biased", {"attention_bias": False}, "o_proj.bias, but config.json rules it out"),
        ("gpt_neox", {"attention_bias": False}, "query_key_value.bias, but"),
        ("gemma2", {"layer_types": ["full_attention"]}, "layer_types"),
        ("llava", {"text_config": None}, "no text_config"),
        ("llama", {"model_type": "llava", "mm_vision_tower": "clip"}, "authors' own layout"),
        ("llama", {"model_type": "llava_llama", "mm_vision_tower": "clip"}, "authors' own layout"),
        ("llava", {"model_type": "made_up"}, "no model of that type"),
        ("llava", {"text_config": ROWS["opt"] | {"model_type": "opt"}}, "on its own"),
    ],
)
def test_a_config_that_is_not_of_the_weights_is_refused(row, changes, why, tmp_path):
    tiny_model(row).save_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", **changes)
    with pytest.raises(RefusedError, match=why):
        gqa_convert.inspect(tmp_path)


def test_a_file_without_tensors_is_refused(tmp_path):
    store(save_tiny(tmp_path, "llama"), {})
    with pytest.raises(RefusedError, match="holds no tensors"):
        gqa_convert.inspect(tmp_path)


@pytest.mark.parametrize(
    ("row", "head"),
    [("gpt2", "lm_head"), ("opt", "lm_head"), ("gptj", "lm_head"), ("gpt_neox", "embed_out")],
)
def test_a_tied_embedding_may_be_stored_as_the_head(row, head, tmp_path, out):
    source = save_tiny(tmp_path / "source", row, tie_word_embeddings=True)
    expected, weights = logits(source), tensors(source)
    [name] = [one for one in weights if re.search("wte|embed_tokens|embed_in", one)]
    store(source, {f"{head}.weight" if key == name else key: one for key, one in weights.items()})
    gqa_convert.convert(source, out, kv_heads=4, method="mean")
    assert_close(logits(out), expected, atol=3e-4, rtol=1e-3)
    assert gqa_convert.verify(out, reference=source).first_different_layer is None


SIGLIP = {**VISION, "model_type": "siglip_vision_model"}
AUDIO = {"d_model": 16, "encoder_layers": 1, "encoder_attention_heads": 2, "encoder_ffn_dim": 16}
WRAPPERS = {
    "llava_onevision": ("qwen2", {"vision_config": SIGLIP}),
    "vipllava": ("llama", {"vision_config": ROWS["llava"]["vision_config"]}),
    "idefics3": ("llama", {"vision_config": VISION, "pad_token_id": 1}),
    "mistral3": ("mistral", {"vision_config": VISION | {"model_type": "pixtral", "head_dim": 8}}),
    "paligemma": ("gemma", {"vision_config": SIGLIP, "projection_dim": 32, "hidden_size": 32}),
    "qwen2_audio": ("qwen2", {"audio_config": AUDIO}),
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_any_stock_wrapper_converts(wrapper, text, tmp_path, out):
    inner, rest = WRAPPERS[wrapper]
    settings = {"text_config": ROWS[inner] | {"model_type": inner}, **rest}
    config, source = AutoConfig.for_model(wrapper, **copy.deepcopy(settings)), tmp_path / "source"
    auto = getattr(transformers, auto_class(config.to_dict()))
    model = auto.from_config(config).eval().requires_grad_(False)
    for name, weight in model.get_decoder().named_parameters():
        if re.search(r"[kv]_proj", name):
            heads = weight.unflatten(0, (2, 2, -1))
            heads[:] = heads.normal_(std=0.5)[:, :1].clone()
    model.save_pretrained(source)
    tiny_tokenizer().save_pretrained(source)

    result = gqa_convert.convert(source, out, kv_heads=2, method="mean", data=[text], max_kl=1e-6)
    assert result.output_type == wrapper
    assert gqa_convert.verify(out, reference=source).ok
    converted, tokens = auto.from_pretrained(out), some_tokens(1, 12)
    assert converted.config.text_config.num_key_value_heads == 2
    with torch.no_grad():
        assert_close(converted(tokens).logits, model(tokens).logits, atol=1e-4, rtol=1e-3)


YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}
FACTORS = {"short_factor": [1.0, 1.1, 1.2, 1.3], "long_factor": [1.0, 2.0, 3.0, 4.0]}
BY_LAYER = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 700.0},
    "sliding_attention": {"rope_type": "default", "rope_theta": 50.0},
}
ROPES = {
    "base": ("llama", {"rope_parameters": {"rope_theta": 50.0}}),
    "yarn": ("qwen2", {"rope_parameters": YARN | {"rope_theta": 50.0}}),
    "partial": ("phi", {"rope_parameters": {"rope_theta": 50.0, "partial_rotary_factor": 0.75}}),
    "longrope": (
        "phi3",
        {"rope_parameters": FACTORS | {"rope_type": "longrope", "rope_theta": 50.0}}
        | {"original_max_position_embeddings": 16},
    ),
    "by layer": ("gemma3_text", {"rope_parameters": BY_LAYER}),
    "nested": ("llava", {"text_config": KV | {"rope_parameters": YARN | {"rope_theta": 50.0}}}),
}


@pytest.mark.parametrize("case", ROPES)
def test_rope_does_not_depend_on_the_key_that_version_4_ignores(case, tmp_path, out):
    row, changes = ROPES[case]
    source = save_tiny(tmp_path / "source", row, **changes)
    gqa_convert.convert(source, out, kv_heads=4, method="mean")
    assert_close(logits(out), logits(source))
    config = read_json(out / "config.json")
    del config.get("text_config", config)["rope_parameters"]
    (out / "config.json").write_text("{}")
    edit_json(out / "config.json", **config)
    assert_close(logits(out), logits(source))


def test_a_list_of_licences_is_kept(tmp_path, out):
    source = save_tiny(tmp_path / "source", "llama")
    (source / "README.md").write_text("---\nlicense:\n- apache-2.0\n- llama2\n---\n")
    gqa_convert.convert(source, out, kv_heads=2, method="mean")
    card = model_card(read_manifest(out / "gqa_convert.json"), "me/new", "AutoModel", False)
    assert yaml.safe_load(card.split("---")[1])["license"] == ["apache-2.0", "llama2"]
