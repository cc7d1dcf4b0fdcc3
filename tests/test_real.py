"""Small real checkpoints, by their Hub ids."""

import pytest
import torch
from tiny import cli, load, prose
from transformers import AutoModelForCausalLM, AutoTokenizer

import gqa_convert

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


def test_a_gate_stops_mean_pooling_and_fit_is_far_better(tmp_path):
    words = (
        "--kv-heads",
        1,
        "--effort",
        "quick",
        "--context",
        256,
        "--calibration-tokens",
        2048,
        "--max-kl",
        3,
    )
    mean, fit = (
        cli("convert", CHAT, tmp_path / method, "--method", method, *words)
        for method in ("mean", "fit")
    )
    assert (mean.exit_code, "collapsed" in mean.stdout) == (3, True)
    assert fit.exit_code == 0, fit.output
    assert (
        AutoTokenizer.from_pretrained(tmp_path / "fit").chat_template
        == AutoTokenizer.from_pretrained(CHAT).chat_template
    )
