"""Choosing and refusing shapes, and the classes that wide outputs have."""

import json

import pytest
from tiny import cli, edit_json, logits, read_json, save_tiny
from torch.testing import assert_close

import gqa_convert
from gqa_convert import RefusedError
from gqa_convert.architectures.model import model_at
from gqa_convert.planning.shapes import best_shape

LONGROPE = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [1.0] * 4}


def config_only(folder, model_type, hidden, heads, layers, **more):
    """A source whose weights are never read, so its parameters are estimated."""
    sizes = {"hidden_size": hidden, "num_attention_heads": heads, "num_hidden_layers": layers}
    rest = {"num_key_value_heads": heads, "torch_dtype": "bfloat16", "vocab_size": 32_000}
    (folder / "config.json").write_text(
        json.dumps({"model_type": model_type} | sizes | rest | more)
    )
    (folder / "pytorch_model.bin").write_text("never read")
    return folder


@pytest.mark.parametrize(
    ("source", "ratio", "shape", "why"),
    [
        (("llama", 2048, 32, 24), 0.5, (8, 128), "loses less quality"),
        (("llama", 2048, 32, 24), 0.7, (8, 128), "50% of the source's cache"),
        (("llama", 2048, 32, 24), 0.25, (4, 128), "loses less quality"),
        (("llama", 2048, 32, 24), 0.125, (4, 64), "FlashInfer"),
        (("llama", 2048, 32, 24), 1, (32, 64), "own shape"),
        (("llama", 4096, 32, 32), 0.5, (8, 256), "loses less quality"),
        (("gemma", 3072, 16, 28), 0.5, (8, 256), "No wider shape"),
        (("qwen2", 2048, 16, 24), 0.5, (4, 256), "loses less quality"),
        (("phi", 768, 12, 12), 0.5, (3, 128), "loses less quality"),
        (("phi3", 3072, 32, 32), 0.5, (16, 96), "FlashAttention|llama.cpp|No wider"),
        (("phi3", 3072, 32, 32), 0.34, (8, 128), "loses less quality"),
        (("olmo2", 4096, 32, 32), 0.5, (16, 128), "cannot be widened"),
    ],
)
def test_a_cache_ratio_chooses_the_best_shape(source, ratio, shape, why, tmp_path):
    model = model_at(config_only(tmp_path, *source, intermediate_size=8))
    target, reason = best_shape(model, ratio, "fit", custom_code=False)
    assert (target.kv_heads, target.head_dim) == shape
    assert any(words in reason for words in why.split("|")), reason


def test_pooling_at_a_cache_ratio_is_plain_and_replays(llama, out, tmp_path):
    result = gqa_convert.convert(llama, out, cache_ratio=0.3, method="mean")
    assert (result.kv_heads, result.head_dim) == (1, 8)
    assert "Only --method fit" in result.notes[0]
    assert read_json(out / "config.json") == read_json(llama / "config.json") | {
        "num_key_value_heads": 1,
        "rope_theta": 10000.0,
    }
    assert gqa_convert.run(out / "gqa_convert.json", out=tmp_path / "again").kv_heads == 1


def test_inspect_says_when_a_wide_shape_saves_memory(tmp_path):
    result = gqa_convert.inspect(config_only(tmp_path, "llama", 2048, 32, 24))
    wide = {(one.kv_heads, one.head_dim): one for one in result.wide_choices}
    assert [one.kv_heads for one in result.choices if one.recommended] == [16]
    assert wide[8, 128].cache_bytes == result.choices[1].cache_bytes
    assert wide[8, 128].parameters_added == 24 * 2048 * 2048
    assert (wide[8, 128].break_even_tokens, wide[8, 128].drawback) == (2048, None)
    assert "to the weights" in wide[4, 256].drawback


@pytest.mark.parametrize(
    ("row", "changes", "flags", "why"),
    [
        ("stablelm", {}, [], "plain shape: --kv-heads 2"),
        ("gpt2", {}, [], "plain shape: --kv-heads 1"),
        ("gpt_neox/sequential", {}, [], "for starcoder2"),
        ("phi/normed", {}, [], "q/k norms"),
        ("phi3", {"rope_parameters": LONGROPE}, [], "table of factors"),
        ("phi3", {"rope_parameters": {"partial_rotary_factor": 0.5}}, [], "no partial RoPE"),
        ("qwen2", {"use_sliding_window": True}, [], "no sliding window"),
        ("llama", {}, ["--method", "mean"], "only fit can"),
        ("llama", {}, ["--kv-heads", 4], "a larger cache"),
        ("llama", {}, ["--kv-heads", 3], "does not divide"),
        ("llama", {}, ["--head-dim", 4], "narrower"),
        ("phi", {}, ["--head-dim", 10], "in pairs"),
        ("llama", {}, ["--cache-ratio", 0.5], "chooses --kv-heads and --head-dim itself"),
    ],
)
def test_what_cannot_be_widened_is_refused_first(row, changes, flags, why, tmp_path, out):
    edit_json(save_tiny(tmp_path / "source", row) / "config.json", **changes)
    result = cli("convert", tmp_path / "source", out, "--kv-heads", 1, "--head-dim", 16, *flags)
    assert (result.exit_code, why in result.stderr) == (2, True), result.stderr
    assert not list(tmp_path.glob("out*"))


def test_a_shape_is_needed_and_must_exist(llama, out):
    with pytest.raises(RefusedError, match="Neither --kv-heads nor --cache-ratio"):
        gqa_convert.convert(llama, out, head_dim=16)
    with pytest.raises(RefusedError, match=r"One KV head has 0\.25 of it"):
        gqa_convert.convert(llama, out, cache_ratio=0.1)


@pytest.mark.parametrize(
    ("row", "changes", "becomes"),
    [
        ("qwen2", {"num_key_value_heads": 2}, "llama"),
        ("qwen2", {"tie_word_embeddings": True}, "llama"),
        ("phi3", {"num_key_value_heads": 2}, "llama"),
        ("phi3", {"sliding_window": 8}, "mistral"),
    ],
)
def test_the_class_of_a_wide_output_computes_the_same(row, changes, becomes, tmp_path, out):
    source = save_tiny(tmp_path / "source", row, **changes)
    model = model_at(source).widenable
    out.mkdir()
    model.save(model.checkpoint, out, 10**9)
    assert read_json(out / "config.json")["model_type"] == becomes
    assert_close(logits(out), logits(source), atol=1e-5, rtol=1e-5)
