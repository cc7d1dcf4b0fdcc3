"""Small real checkpoints, by their Hub ids."""

import json
from functools import partial
from pydoc_data.topics import topics

import pytest
import torch
from tiny import cli, load, prose
from transformers import AutoModelForCausalLM, AutoTokenizer

import gqa_convert
from gqa_convert.solver.fit import FitSteps

pytestmark = pytest.mark.real
PYTHIA = "EleutherAI/pythia-160m"
CHAT = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.mark.parametrize("name", [PYTHIA, "openai-community/gpt2"])
def test_a_new_class_keeps_the_sources_predictions_and_tokens(name, out):
    gqa_convert.convert(name, out, kv_heads=12, method="mean")
    assert gqa_convert.verify(out, reference=name).first_different_layer is None
    ours, theirs = (
        AutoTokenizer.from_pretrained(one)(prose(60), return_tensors="pt").input_ids
        for one in (out, name)
    )
    assert torch.equal(ours, theirs)
    source = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).requires_grad_(False)
    a, b = (model(ours).logits.log_softmax(-1) for model in (load(out), source))
    assert (b.exp() * (b - a)).sum(-1).mean() < 2e-3


@pytest.fixture
def convert(tmp_path):
    """A quick conversion on Python's own manual, which is real text that every machine has."""
    manual = tmp_path / "manual.txt"
    manual.write_text("\n".join(topics[name] for name in sorted(topics)), encoding="utf-8")

    def run(model, *flags, tokens=2048):
        quick = ("--effort", "quick", "--context", 512, "--calibration-tokens", tokens)
        result = cli("convert", model, tmp_path / "out", *quick, "--data", manual, "--json", *flags)
        return result.exit_code, json.loads(result.stdout)

    return run


def test_half_of_the_cache_keeps_most_of_a_model(convert, out):
    gates = ("--max-kl", 0.2, "--max-ppl-ratio", 1.2, "--min-retrieval", 0.8)
    status, result = convert(PYTHIA, "--cache-ratio", 0.5, *gates, tokens=8192)
    assert (status, [gate["passed"] for gate in result["gates"]]) == (0, [True] * 3)
    quality = result["quality"]
    assert quality["top1_agreement"] > 0.7
    assert quality["copy_accuracy"] > 0.7
    assert quality["reference_needle_accuracy"] > 0.9
    # Those figures are from fp32, and a server runs the model in the type that it is stored in.
    tokens = AutoTokenizer.from_pretrained(out)(prose(60), return_tensors="pt").input_ids
    exact, served = load(out), AutoModelForCausalLM.from_pretrained(out).requires_grad_(False)
    assert served.dtype == torch.float16
    a, b = (
        exact.lm_head(one.model(tokens).last_hidden_state.float()).log_softmax(-1)
        for one in (exact, served)
    )
    assert (a.exp() * (a - b)).sum(-1).mean() < 0.003


def test_a_chat_model_that_loses_retrieval_collapses(convert, out, tmp_path, monkeypatch):
    # One KV head keeps some retrieval only if its frequencies share their keys.
    steps = partial(FitSteps, sharing=False)
    monkeypatch.setattr("gqa_convert.stages.layerwise_fit.FitSteps", steps)
    status, result = convert(CHAT, "--kv-heads", 1)
    quality = result["quality"]
    assert (status, quality["verdict"], out.exists()) == (3, "collapsed", False)
    assert "retrieves" in [gate["name"] for gate in result["gates"]]
    # Its perplexity alone would not have shown that.
    assert quality["kl"] < 1.5
    assert quality["perplexity_ratio"] < 3.7
    assert quality["reference_needle_accuracy"] > 0.9
    assert quality["reference_stop_probability"] == pytest.approx(0.69, abs=0.03)
    assert (
        AutoTokenizer.from_pretrained(tmp_path / "out.work" / "model").chat_template
        == AutoTokenizer.from_pretrained(CHAT).chat_template
    )


def test_a_gate_stops_mean_pooling(convert):
    status, result = convert(CHAT, "--kv-heads", 1, "--method", "mean", "--max-kl", 3)
    assert (status, result["quality"]["verdict"]) == (3, "collapsed")
    assert result["quality"]["perplexity_ratio"] > 100
