"""`eval`, the gates and `bench`."""

import itertools
import json
import math
from dataclasses import replace

import pytest
import torch
from tiny import cli, load, save_tiny, tiny_tokenizer

import gqa_convert
from gqa_convert.architectures.model import open_model
from gqa_convert.checkpoint.source import open_source
from gqa_convert.data.files import find_data
from gqa_convert.data.text_source import corpus_source
from gqa_convert.data.tokenizer import Tokenizer
from gqa_convert.evaluation.gates import apply_gates
from gqa_convert.evaluation.scores import TokenScores
from gqa_convert.evaluation.suite import build_suite
from gqa_convert.evaluation.summary import SuiteScores, summarise, verdict
from gqa_convert.plan import EvalLengths
from gqa_convert.runtime import placement
from gqa_convert.runtime.lazy_model import LazyModel


@pytest.mark.parametrize("bos", [False, True])
def test_figures_agree_with_a_plain_loop(bos, text, tmp_path, out):
    source = save_tiny(tmp_path / "source", "llama", bos=bos)
    gqa_convert.convert(source, out, kv_heads=2, method="mean")
    result = gqa_convert.evaluate(out, reference=source, data=[text], windows=5, seq_len=48)

    windows = torch.tensor(tiny_tokenizer()(text.read_text())["input_ids"][:240]).view(5, 48)
    if bos:
        windows[:, 0] = 0
    ours, theirs = (load(one)(windows, labels=windows) for one in (out, source))
    a, b = (one.logits[:, :-1].log_softmax(-1) for one in (ours, theirs))
    kl = (b.exp() * (b - a)).sum(-1).mean(1)
    assert result.perplexity == pytest.approx(ours.loss.exp().item(), rel=1e-4)
    assert result.reference_perplexity == pytest.approx(theirs.loss.exp().item(), rel=1e-4)
    assert result.kl == pytest.approx(kl.mean().item(), rel=1e-4)
    assert result.kl_se == pytest.approx(kl.std().item() / 5**0.5, rel=1e-3)
    assert result.top1_agreement == pytest.approx(
        (a.argmax(-1) == b.argmax(-1)).float().mean().item()
    )
    assert result.worst_window.index == kl.argmax()


def test_a_model_against_itself_on_sampled_text(llama):
    result = json.loads(cli("eval", llama, "--reference", llama, "--samples", "--json").stdout)
    assert (result["kl"], result["top1_agreement"], result["verdict"]) == (0, 1, "close")
    assert result["sampled"]
    assert result["probes_left_out"] == ["copy", "needle"]
    assert [one["continuation"] for one in result["samples"]] == [
        one["reference_continuation"] for one in result["samples"]
    ]
    assert "text sampled from llama" in cli("eval", llama, "--samples").stdout


def test_spilling_to_disk_changes_nothing(llama, pooled, fitted, text, out, monkeypatch):
    expected = gqa_convert.evaluate(pooled, reference=llama, data=[text], windows=20)
    monkeypatch.setattr("gqa_convert.runtime.activations.CPU_BUDGET", 20_000)
    assert gqa_convert.evaluate(pooled, reference=llama, data=[text], windows=20) == expected
    gqa_convert.convert(llama, out, kv_heads=2, data=[text], calibration_tokens=4096)
    assert (out / "model.safetensors").read_bytes() == (fitted / "model.safetensors").read_bytes()


@pytest.fixture
def suite(text, tmp_path):
    tokens = Tokenizer(open_source(save_tiny(tmp_path / "chat", "llama", chat=True)))
    return tokens, build_suite(
        corpus_source([find_data(text)], None, tokens), EvalLengths(4096, 256, 2), 512, 0
    )


def test_every_needle_stands_before_its_question(suite):
    tokens, suite = suite
    window = next(item for item in suite.items if item.kind == "long").batch.tokens[0]
    assert {one.length for one in suite.questions} == {256, 1024, 4096}
    depths = [one.depth for one in suite.questions if one.length == 4096]
    assert min(depths) < 0.1 < 0.6 < max(depths)
    for question in suite.questions:
        before, _, asked = tokens.decode(window[: question.answer.stop]).rpartition("\n")
        assert question.answer.stop <= question.length
        assert before.count(asked) == 1
        assert tokens.decode(window[question.answer]).removeprefix("-").isdigit()
        assert not suite.long_text[question.answer].any()


def test_losing_long_range_retrieval_shows_in_the_verdict(suite):
    _, suite = suite

    def sheet(reach):
        scores = []
        for item in suite.items:
            right = torch.arange(item.scored.shape[1]) < (
                reach if item.kind != "chat" else reach // 40
            )
            guess = torch.where(right, item.batch.tokens, 0)
            scores.append(TokenScores(torch.ones(guess.shape), guess, torch.zeros(guess.shape)))
        return SuiteScores(suite, scores)

    whole, short = summarise(sheet(9999), sheet(9999)), summarise(sheet(1024), sheet(9999))
    assert (whole.verdict, whole.retrieval, whole.reply_end_agreement) == ("close", 1, 1)
    assert (short.verdict, short.copy_accuracy, short.perplexity_ratio) == ("degraded", 1, 1)
    assert [one.found for one in short.needles] == [one.length < 4096 for one in short.needles]
    assert short.retrieval == short.needle_accuracy < 0.9
    assert short.reply_end_agreement < 0.5
    assert short.kl_by_position[-1].end == 4096


@pytest.mark.parametrize(
    ("ratio", "retrieval", "expected"),
    [
        (1.1, 0.9, "close"),
        (1.11, 1, "degraded"),
        (1, 0.89, "degraded"),
        (10, 1, "degraded"),
        (10.1, 1, "collapsed"),
        (math.nan, 1, "collapsed"),
        (math.inf, None, "collapsed"),
    ],
)
def test_verdicts(ratio, retrieval, expected):
    assert verdict(ratio, retrieval) == expected


def test_gates(llama, text):
    good = replace(gqa_convert.evaluate(llama, reference=llama, data=[text]), retrieval=0.95)
    gates = {"max_kl": 0.1, "max_ppl_ratio": 1.1, "min_retrieval": 0.9}

    def passed(gates=gates, **changes):
        return [
            gate.passed
            for gate in apply_gates(gates, replace(good, **changes), reject_collapse=True)
        ]

    assert passed() == [True] * 3
    assert passed(kl=0.2, retrieval=0.5) == [False, True, False]
    assert passed(retrieval=None) == [True, True, False]
    assert passed(kl=math.nan) == [False] * 3
    collapsed = {"verdict": "collapsed", "perplexity_ratio": 50.0}
    assert passed({}, **collapsed) == [False]
    assert passed({"max_ppl_ratio": 60}, **collapsed) == [True]


def test_a_failed_gate_exits_3_with_the_full_result(llama, pooled, text):
    result = cli("eval", pooled, "--reference", llama, "--data", text, "--max-kl", 0.001, "--json")
    found = json.loads(result.stdout)
    assert result.exit_code == 3
    assert found["gates"] == [
        {"name": "max_kl", "limit": 0.001, "value": found["kl"], "passed": False}
    ]
    assert cli("eval", pooled, "--max-kl", 1).exit_code == 2


def test_different_tokenizers_are_refused(llama, tmp_path):
    tiny_tokenizer(extra=["zz"]).save_pretrained(save_tiny(tmp_path / "other", "llama"))
    with pytest.raises(gqa_convert.RefusedError, match="different tokenizers"):
        gqa_convert.evaluate(llama, reference=tmp_path / "other")


def test_bench_measures_the_real_cache(llama, pooled, monkeypatch):
    # With equal times, the choice between the two routes does not depend on this machine.
    monkeypatch.setattr("time.perf_counter", itertools.count().__next__)
    words = (
        "bench",
        pooled,
        "--reference",
        llama,
        "--context",
        "32,128",
        "--batch",
        1,
        "--batch",
        64,
    )
    result = json.loads(cli(*words, "--json").stdout)
    for ours, theirs in zip(result["timings"], result["reference_timings"], strict=True):
        assert (
            theirs["cache_bytes"]
            == 2 * ours["cache_bytes"]
            == 512 * ours["context"] * ours["batch"]
        )
        assert not ours["copies_kv"]
    assert (
        result["timings"][0]["predicted_speedup"]
        < 1.2
        < 1.9
        < result["timings"][-1]["predicted_speedup"]
    )
    assert "the weights are the bottleneck" in cli(*words).stdout


def test_bench_says_when_keys_are_copied(tmp_path):
    eager = save_tiny(tmp_path / "gemma2", "gemma2", num_key_value_heads=2)
    assert "copies K and V" in gqa_convert.bench(eager, context=[32]).notes[-1]


@pytest.mark.parametrize("row", ["llama", "gpt_bigcode"])
def test_a_model_too_large_for_one_gpu_is_spread_by_whole_blocks(row, tmp_path, monkeypatch):
    source = open_model(open_source(save_tiny(tmp_path / "source", row)))
    network = LazyModel(source.checkpoint, torch.device("cuda"), torch.float32)
    monkeypatch.setattr(placement, "gpus", lambda _: [0, 1])
    monkeypatch.setattr(placement, "free_memory", lambda _: source.checkpoint.nbytes)
    monkeypatch.setattr(placement, "get_balanced_memory", lambda _, room, **__: room)
    monkeypatch.setattr(placement, "infer_auto_device_map", lambda *_, **__: {"0": 0, "1": 1})
    found = placement.device_map(network, placement.place(network, 0.8))
    assert found[f"{network.path}.1"] == 1
    assert not any(other.startswith(f"{name}.") for name in found for other in found)
    for name, _ in network.module.named_parameters():
        assert name.startswith(tuple(f"{owner}." for owner in found))


def test_no_document_ends_between_a_needle_and_its_question(llama, tmp_path):
    (rows := tmp_path / "rows.jsonl").write_text('{"text": "A short row."}\n' * 400)
    tokens = Tokenizer(open_source(llama))
    text_source = corpus_source([find_data(rows)], None, tokens)
    suite = build_suite(text_source, EvalLengths(context=512, seq_len=64, windows=1), 256, seed=0)
    windows, long = (tokens.decode(item.batch.tokens[0].tolist()) for item in suite.items[:2])
    assert suite.questions
    assert ("</s>" in windows, "</s>" in long) == (True, False)
