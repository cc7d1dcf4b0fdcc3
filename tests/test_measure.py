"""`eval`, the gates and `bench`."""

import itertools
import json
import math
import shutil
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from safetensors.torch import save_file
from tiny import cli, load, process, save_tiny, tensors, tiny_tokenizer

import gqa_convert
from gqa_convert.architectures.model import open_model
from gqa_convert.checkpoint.source import open_source
from gqa_convert.data.files import find_data
from gqa_convert.data.text_source import corpus_source, sampled_source
from gqa_convert.data.tokenizer import Tokenizer
from gqa_convert.evaluation.conversations import COMPLETE_REPLIES
from gqa_convert.evaluation.gates import apply_gates
from gqa_convert.evaluation.scores import TokenScores
from gqa_convert.evaluation.suite import build_suite
from gqa_convert.evaluation.summary import SuiteScores, summarise
from gqa_convert.evaluation.verdict import verdict_of
from gqa_convert.plan import EvalLengths
from gqa_convert.report.quality import quality_table, verdict_line
from gqa_convert.results import PositionKL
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


@pytest.fixture(scope="module")
def chat(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("models") / "chat", "llama", chat=True)


@pytest.fixture(scope="module")
def chat_text(chat, text):
    return corpus_source([find_data(text)], None, Tokenizer(open_source(chat)))


@pytest.fixture(scope="module")
def suite(chat_text):
    return build_suite(chat_text, EvalLengths(8192, 256, 2), 512, 0)


def needle_rows(suite):
    items = [item for item in suite.items if item.kind in ("long", "needles")]
    return [row for item in items for row in item.batch.tokens]


@pytest.mark.parametrize(("context", "windows"), [(8192, 1), (4096, 1), (2048, 2), (512, 8)])
def test_dozens_of_distinct_needles_stand_before_their_questions(context, windows, chat_text):
    """The tiny tokenizer spells words out, so a real one needs fewer windows."""
    suite = build_suite(chat_text, EvalLengths(context, 256, 2), 512, 0)
    decode = chat_text.tokenizer.decode
    full = [one for row in suite.questions for one in row if one.length == context]
    assert len(full) >= 48
    assert len(suite.questions) <= windows
    assert min(one.depth for one in full) < 0.1 < 0.5 < max(one.depth for one in full)
    for window, questions in zip(needle_rows(suite), suite.questions, strict=True):
        for question in questions:
            before, _, asked = decode(window[: question.answer.stop]).rpartition("\n")
            cue, _, code = asked.partition("-")
            assert 0.7 * question.length < question.answer.start
            assert question.answer.stop <= question.length
            assert (before.count(asked), decode(window).count(cue)) == (1, 2)
            assert (decode(window[question.answer]), len(code)) == (f"-{code}", 5)
    assert not any(suite.long_text[one.answer].any() for one in suite.questions[0])


def test_needles_cost_no_held_out_text_and_the_last_positions_are_scored(suite, chat_text):
    assert {one.length for one in suite.questions[0]} == {512, 2048, 8192}
    assert torch.equal(needle_rows(suite)[0][suite.long_text], chat_text.validation_tokens(512)[1:])
    assert suite.long_text[-256:].all()


def test_no_seed_changes_the_probes(chat_text):
    digests = [
        build_suite(chat_text, EvalLengths(context, 256, 2), 512, seed).digest
        for context, seed in ((512, 0), (512, 1), (1024, 0))
    ]
    assert digests[0] == digests[1] != digests[2]


@pytest.mark.parametrize("seq_len", [128, 512])
def test_sampled_text_does_not_change_what_surrounds_the_needles(seq_len, llama):
    model, rows = open_model(open_source(llama)), []
    for seed in (0, 1):
        samples = sampled_source(model, Tokenizer(model.source), seed, torch.device("cpu"))
        suite = build_suite(samples, EvalLengths(512, seq_len, 1), 512, seed)
        pairs = zip(needle_rows(suite), suite.questions, strict=True)
        rows.append((suite.digest, [row.tolist() for row, questions in pairs if questions]))
    assert rows[0][0] != rows[1][0]
    assert rows[0][1] == rows[1][1] != []


def made_up(suite, reach=9999, stop=0.9, early=0.0):
    """Scores of a model that is right up to position `reach`, and stops with these chances."""
    scores = []
    for item in suite.items:
        tokens = item.batch.tokens
        guess = torch.where(torch.arange(tokens.shape[1]) < reach, tokens, 0)
        ends = item.scored & (tokens == 1)
        if stop < 0.5:
            guess[ends] = 0
        stops = torch.where(ends, stop, early)
        scores.append(TokenScores(torch.ones(guess.shape), guess, torch.zeros(guess.shape), stops))
    return SuiteScores(suite, scores)


@pytest.fixture(scope="module")
def perfect(suite):
    return summarise(made_up(suite), made_up(suite))


def test_losing_retrieval_shows_in_the_verdict(suite, perfect):
    short, none = (summarise(made_up(suite, reach), made_up(suite)) for reach in (2048, 130))
    assert (perfect.verdict, perfect.retrieval, perfect.reply_end_agreement) == ("close", 1, 1)
    assert (short.verdict, short.copy_accuracy, short.perplexity_ratio) == ("degraded", 1, 1)
    assert [one.found for one in short.needles] == [one.length < 8192 for one in short.needles]
    assert short.retrieval == short.needle_accuracy < 0.25
    assert short.kl_by_position[-1].end == 8192
    assert (none.verdict, none.copy_accuracy, none.perplexity_ratio) == ("collapsed", 2 / 128, 1)


def test_needles_are_printed_as_counts_with_an_interval(perfect):
    needles = [replace(perfect.needles[0], found=index < 12) for index in range(48)]
    rows = quality_table(replace(perfect, needles=needles)).rows
    assert ["12 of 48 (15% to 39%)", "48 of 48 (93% to 100%)"] in [row[1:] for row in rows]


@pytest.mark.parametrize(
    ("ours", "theirs", "expected"),
    [
        ({"stop": 0.8}, {}, "close"),
        ({"stop": 0.3}, {}, "degraded"),
        ({"early": 0.02}, {}, "degraded"),
        ({"stop": 0.05}, {}, "collapsed"),
        ({"stop": 0.0}, {"stop": 0.1}, "close"),
    ],
)
def test_stopping_counts_unless_the_reference_fails_too(ours, theirs, expected, suite):
    quality = summarise(made_up(suite, **ours), made_up(suite, **theirs))
    assert quality.verdict == expected
    assert quality.probes_left_out == ["stopping"] * bool(theirs)
    assert quality.reply_end_agreement == (None if theirs else ours.get("stop", 1) > 0.5)


def test_the_stop_probability_agrees_with_a_plain_loop(chat, text):
    model, tokenizer, chances = load(chat), tiny_tokenizer(chat=True), []
    for question, reply in COMPLETE_REPLIES:
        prompt, row = (tokenizer(f"[u]{question}</s>[a]{end}").input_ids for end in ("", reply))
        if len(row) < 128:
            stop = model(torch.tensor([row])).logits[0, len(prompt) - 1 :].softmax(-1)[:, 1]
            chances.append((1 - stop[:-1]).prod() * stop[-1])
    result = gqa_convert.evaluate(chat, data=[text], windows=1)
    assert result.stop_probability == pytest.approx(torch.stack(chances).mean().item(), rel=1e-4)


NO_RETRIEVAL = {"copy_accuracy": 0.01, "needle_accuracy": 0.0, "retrieval": 0.0}
OLDER = {"stop_probability": None, "reference_stop_probability": None, "stopping": None}


@pytest.mark.parametrize(
    ("figures", "expected"),
    [
        ({"perplexity_ratio": 1.1, "retrieval": 0.9, "stopping": 0.8}, "close"),
        ({"perplexity_ratio": 1.11}, "degraded"),
        ({"retrieval": 0.89}, "degraded"),
        ({"perplexity_ratio": 10}, "degraded"),
        ({"perplexity_ratio": 10.1}, "collapsed"),
        ({"perplexity_ratio": math.nan}, "collapsed"),
        ({"perplexity_ratio": math.inf, "retrieval": None}, "collapsed"),
        (NO_RETRIEVAL | {"verdict": "degraded"}, "collapsed"),
        (NO_RETRIEVAL | {"needle_accuracy": 0.3}, "collapsed"),
        (NO_RETRIEVAL | {"copy_accuracy": 0.4}, "degraded"),
        (NO_RETRIEVAL | {"needle_accuracy": 0.4, "reference_needle_accuracy": 0.4}, "collapsed"),
        (OLDER | {"reply_end_agreement": 0.29}, "degraded"),
        (OLDER | {"reply_end_agreement": None}, "close"),
    ],
)
def test_verdicts(figures, expected, perfect):
    assert verdict_of(replace(perfect, **figures)) == expected


def test_a_process_ends_with_its_result_and_its_status(llama, pooled, text):
    words = ("--data", text, "--windows", 1, "--reference", llama, "--max-kl", 1e-9, "--json")
    run = process("eval", pooled, *words)
    assert run.returncode == 3
    assert json.loads(run.stdout)
    assert "leaked" not in run.stderr


def test_the_verdict_needs_no_heavy_library():
    code = (
        "import sys, gqa_convert.evaluation.verdict; print({'torch', 'numpy'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


@pytest.mark.parametrize(
    ("share", "ending"),
    [
        (0.0, "100% as often."),
        (0.41, "learned 41% of the scored text, so the figures are too kind."),
        (0.001, "learned under 1% of the scored text, so the figures are too kind."),
        (None, "could not be checked whether the model learned this text."),
    ],
)
def test_the_verdict_says_if_the_text_was_learned(share, ending, perfect):
    assert verdict_line(replace(perfect, learned_share=share)).endswith(ending)


def test_gates(perfect):
    gates = {"max_kl": 0.1, "max_ppl_ratio": 1.1, "min_retrieval": 0.9}

    def passed(gates=gates, **changes):
        return [
            gate.passed
            for gate in apply_gates(gates, replace(perfect, **changes), reject_collapse=True)
        ]

    assert passed() == [True] * 3
    assert passed(kl=0.2, retrieval=0.5) == [False, True, False]
    assert passed(retrieval=None) == [True, True, False]
    assert passed(kl=math.nan) == [False] * 3
    assert passed(kl_by_position=[PositionKL(start=512, end=999, kl=math.nan)]) == [False] * 3
    assert passed({}, perplexity_ratio=50.0) == [False]
    assert passed({"max_ppl_ratio": 60}, perplexity_ratio=50.0, **NO_RETRIEVAL) == [True]
    for lost in (NO_RETRIEVAL, {"stopping": 0.05}):
        assert passed({}, **lost) == [False]
        assert passed({"max_kl": 1}, **lost) == [True, False]
        assert passed({"max_kl": 99}, **lost) == [True]
    assert passed({"min_retrieval": 0}, **NO_RETRIEVAL) == [True]


@pytest.mark.parametrize("broken_from", [512, 2000])
def test_max_kl_fails_a_model_that_is_broken_only_far_on(broken_from, text, tmp_path, out):
    source = save_tiny(tmp_path / "source", "gpt_bigcode", n_positions=2048)
    broken = shutil.copytree(source, tmp_path / "broken")
    weights = tensors(source)
    weights["transformer.wpe.weight"][broken_from:] *= -50
    save_file(weights, broken / "model.safetensors", {"format": "pt"})
    options = {"data": [text], "max_kl": 0.001}
    with pytest.raises(gqa_convert.GateError, match="--max-kl") as alone:
        gqa_convert.evaluate(broken, reference=source, windows=2, **options)
    with pytest.raises(gqa_convert.GateError, match="--max-kl") as closing:
        gqa_convert.uptrain(broken, out, teacher=source, tokens=512, learning_rate=1e-9, **options)
    result = closing.value.result
    for quality, [gate] in (
        (alone.value.result, alone.value.result.gates),
        (result.quality, result.gates),
    ):
        assert quality.kl < 1e-6
        assert gate.value == max(one.kl for one in quality.kl_by_position)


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
    assert suite.questions[0]
    assert ("</s>" in windows, "</s>" in long) == (True, False)
