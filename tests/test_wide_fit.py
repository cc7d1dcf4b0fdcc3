"""The contract of fewer, wider KV heads, for every family that can have them."""

import itertools
from dataclasses import replace

import pytest
import torch
from oracle import fitting_a_width
from test_families import SHORT, assert_decodes, with_equal_heads
from test_work import Interrupter
from tiny import load, logits, read_json, same_weights, save_tiny
from torch.testing import assert_close
from transformers import AutoConfig, AutoModelForCausalLM

import gqa_convert
from gqa_convert.architectures.families import FAMILIES
from gqa_convert.architectures.model import open_model
from gqa_convert.architectures.reexpress import WIDE_REEXPRESSIONS
from gqa_convert.architectures.translate import read_attention, regrouped
from gqa_convert.checkpoint.source import open_source
from gqa_convert.solver.fit import fit


def scaled(kind, **settings):
    rope = {"rope_type": kind, "rope_theta": 10_000.0, "factor": 4.0, **settings}
    return {"rope_parameters": rope}


ORIGINAL = {"original_max_position_embeddings": 32}
# A row of tiny models, its changes, and the target's KV heads and width.
CASES = {
    "llama": ("llama", {}, 1, 16),
    "biases": ("llama/biased", {}, 1, 24),
    "linear": ("llama", scaled("linear"), 1, 16),
    "llama3": ("llama", scaled("llama3", low_freq_factor=1, high_freq_factor=4, **ORIGINAL), 1, 16),
    "yarn": ("llama", scaled("yarn", **ORIGINAL), 1, 16),
    "dynamic": ("llama", scaled("dynamic"), 1, 16),
    "two-groups": ("llama", {"num_attention_heads": 8, "num_key_value_heads": 8}, 2, 8),
    "grouped-source": ("llama", {"num_attention_heads": 8, "head_dim": 8}, 1, 16),
    "no-multiple": ("llama", {}, 1, 12),
    "mistral": ("mistral", {}, 1, 16),
    "mixtral": ("mixtral", {}, 1, 16),
    "granite": ("granite", {}, 1, 16),
    "gemma": ("gemma", {"head_dim": 8}, 1, 16),
    "qwen3": ("qwen3", {"head_dim": 8}, 1, 16),
    "phi": ("phi", {}, 1, 16),
    "gpt_neox": ("gpt_neox", {}, 1, 16),
    "phi3": ("phi3", {}, 1, 16),
    "qwen2": ("qwen2", {}, 1, 16),
    "interleaved": ("glm", {}, 1, 16),
}


def saved(case, folder):
    row, changes, kv_heads, width = CASES[case]
    return save_tiny(folder / "source", row, **changes), kv_heads, width


def frequencies(config, width):
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**config | {"head_dim": width}))
    return model.model.rotary_emb.inv_freq


def with_heads_that_fit(source, kv_heads, width, folder):
    model = open_model(open_source(source))
    spec, config = model.spec, model.checkpoint.config
    old, new = frequencies(config, spec.head_dim), frequencies(config, width)
    matching = torch.isclose(old[:, None], new, atol=0).any(1)
    target = spec.with_shape(kv_heads, width).attention

    def rebuilt(layer):
        torch.manual_seed(layer)
        return fitting_a_width(read_attention(model.checkpoint, spec, layer), target, matching)

    folder.mkdir()
    model.save(regrouped(model.checkpoint, spec, spec.attention, rebuilt), folder, 10**9)
    return folder


def test_every_family_that_can_be_widened_has_a_case():
    wide = {name for name, family in FAMILIES.items() if family.wide_engines is not None}
    covered = {row.partition("/")[0] for row, *_ in CASES.values()}
    assert wide | WIDE_REEXPRESSIONS.keys() <= covered


@pytest.mark.parametrize("case", [one for one in CASES if one != "qwen3"])
def test_heads_that_fit_the_wider_shape_convert_without_loss(case, text, out, tmp_path):
    source, kv_heads, width = saved(case, tmp_path)
    exact = with_heads_that_fit(source, kv_heads, width, tmp_path / "exact")
    gqa_convert.convert(exact, out, kv_heads=kv_heads, head_dim=width, data=[text], **SHORT)
    assert_close(logits(out), logits(exact), atol=3e-3, rtol=1e-3)


@pytest.mark.parametrize("case", CASES)
def test_a_wide_model_decodes_and_beats_as_many_narrow_heads(case, text, tmp_path):
    source, kv_heads, width = saved(case, tmp_path)
    options = {"kv_heads": kv_heads, "data": [text], "max_kl": 1e9, **SHORT}
    narrow = gqa_convert.convert(source, tmp_path / "narrow", **options)
    wide = gqa_convert.convert(source, tmp_path / "wide", head_dim=width, **options)
    assert wide.quality.kl < 0.9 * narrow.quality.kl
    assert read_json(tmp_path / "wide/config.json")["head_dim"] == width
    assert_decodes(tmp_path / "wide", kv_heads)


def test_the_gains_of_q_and_k_norms_follow_the_width(text, out, tmp_path):
    """Equal heads, whose keys fill only half of the new width, and whose norms then differ."""
    source, kv_heads, width = saved("qwen3", tmp_path)
    equal = with_equal_heads(source, kv_heads, tmp_path / "equal")
    result = gqa_convert.convert(
        equal, out, kv_heads=kv_heads, head_dim=width, data=[text], effort="quick", **SHORT
    )
    assert load(out).model.layers[0].self_attn.q_norm.weight.shape == (width,)
    assert result.quality.kl < 1e-5


@pytest.mark.parametrize("case", ["llama", "qwen3"])
def test_an_interrupted_wide_fit_ends_with_the_same_weights(case, text, out, tmp_path):
    source, kv_heads, width = saved(case, tmp_path)
    options = {"kv_heads": kv_heads, "head_dim": width, "data": [text], **SHORT}
    gqa_convert.convert(source, tmp_path / "whole", **options)
    with pytest.raises(KeyboardInterrupt), gqa_convert.listening(Interrupter("Fitting", 0.7)):
        gqa_convert.convert(source, out, **options)
    assert [path.name[:7] for path in tmp_path.glob("out.work/blocks/*")] == ["block-0"]
    gqa_convert.convert(source, out, **options)
    assert same_weights(out, tmp_path / "whole")


def test_a_layer_repairs_the_drift_that_the_one_before_it_left(text, tmp_path, monkeypatch):
    source, kv_heads, width = saved("biases", tmp_path)
    exact = with_heads_that_fit(source, kv_heads, width, tmp_path / "exact")
    options = {"kv_heads": kv_heads, "head_dim": width, "data": [text], "max_kl": 1e9, **SHORT}
    errors = itertools.cycle([0.05, 0])  # of the two layers

    def faulty(*arguments):
        result = fit(*arguments)
        bias = result.attention["o_bias"]
        bias = bias + next(errors) * torch.linspace(-1, 1, 32, device=bias.device)
        return replace(result, attention=result.attention.updated({"o_bias": bias}))

    monkeypatch.setattr("gqa_convert.stages.layerwise_fit.fit", faulty)
    repaired = gqa_convert.convert(exact, tmp_path / "repaired", **options).quality.kl
    monkeypatch.setattr("gqa_convert.stages.reconstruction._TOKENS_FOR_HALF", 1e12)
    assert repaired < 0.8 * gqa_convert.convert(exact, tmp_path / "left", **options).quality.kl
