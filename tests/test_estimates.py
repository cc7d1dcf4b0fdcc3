"""Estimates of time follow the plan, the cache and the machine. Their accuracy is a benchmark."""

from dataclasses import replace

import pytest
import torch
from tiny import cli

import gqa_convert
from gqa_convert.architectures.model import model_at
from gqa_convert.data.text_source import sampled_source
from gqa_convert.data.tokenizer import Tokenizer
from gqa_convert.evaluation.suite import build_suite, text_needed
from gqa_convert.plan import EvalLengths
from gqa_convert.planning import durations
from gqa_convert.report.blocks import duration
from gqa_convert.runtime import throughput

CPU = torch.device("cpu")
QUICK = {"kv_heads": 2, "effort": "quick", "calibration_tokens": 1024, "max_ppl_ratio": 1e9}


class Notes(gqa_convert.Listener):
    def __init__(self):
        self.said = []

    def note(self, message):
        self.said.append(message)


@pytest.fixture
def flops(tmp_path, monkeypatch):
    """A machine so slow at products that nothing else counts. Set item 0 to change its speed."""
    speed, rest = [1e5], throughput.Throughput(4, *[1e30] * 5)
    monkeypatch.setenv("GQA_CONVERT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(durations, "_WORTH_MEASURING", 0)
    monkeypatch.setattr(durations, "measured_throughput", lambda *_: replace(rest, flops=speed[0]))
    return speed


def said(job, *places, **options):
    return job(*places, dry_run=True, **options).needs.seconds


def test_a_dry_run_leaves_out_what_is_cached(llama, out, tmp_path, flops):
    first = said(gqa_convert.convert, llama, out, **QUICK)
    assert not (tmp_path / "cache" / "samples").exists()
    with gqa_convert.listening(notes := Notes()):
        gqa_convert.convert(llama, tmp_path / "first", **QUICK)
    assert f"The whole job takes about {duration(first)} on this CPU." in notes.said
    cached = said(gqa_convert.convert, llama, out, **QUICK)
    for file in (tmp_path / "cache" / "scores").iterdir():
        file.unlink()
    assert cached < said(gqa_convert.convert, llama, out, **QUICK) < first


def test_uptraining_costs_its_passes_at_the_measured_speed(llama, pooled, text, out, flops):
    options = {"data": text, "loss": "lm", "teacher": llama}
    short, long = (
        said(gqa_convert.uptrain, pooled, out, tokens=n, **options) for n in (9000, 16_000)
    )
    forward = 2 * (model_at(pooled).parameters - 264 * 32) / flops[0]  # an embedding is free
    assert (long - short) / 7000 == pytest.approx(3.7 * forward, rel=0.3)
    flops[0] *= 2
    faster = said(gqa_convert.uptrain, pooled, out, tokens=16_000, **options)
    assert faster == pytest.approx(long / 2, rel=0.01)


def test_a_sweep_and_an_eval_say_their_time(llama, pooled, text, out, flops):
    one, two = (said(gqa_convert.sweep, llama, out, kv_heads=x, data=text) for x in ([2], [2, 1]))
    assert one < two < 2 * one
    assert "It would take about" in cli("sweep", llama, out, "--data", text, "--dry-run").output
    with gqa_convert.listening(notes := Notes()):
        for _ in range(2):
            gqa_convert.evaluate(pooled, reference=llama, data=text, windows=1)
    assert len(set(notes.said)) == 2 and all("whole job takes" in one for one in notes.said)


@pytest.mark.parametrize("long_scored", [16, 128])
def test_the_text_that_a_suite_needs_is_known_beforehand(llama, long_scored):
    model, lengths, asked = model_at(llama), EvalLengths(128, 32, 1), ([0], [0])
    text = sampled_source(model, Tokenizer(model.source), 0, CPU)
    readers = [
        [lambda count, read=read, seen=seen: seen.append(count) or read(count)]
        for [read], seen in zip((text.validation, text.train), asked, strict=True)
    ]
    build_suite(replace(text, validation=readers[0], train=readers[1]), lengths, long_scored, 0)
    assert text_needed(text, lengths, long_scored) == tuple(map(max, asked))


def test_throughput_is_work_over_time(monkeypatch):
    monkeypatch.setitem(throughput._SIDE, "cpu", 64)
    monkeypatch.setattr("time.perf_counter", iter(range(0, 100, 2)).__next__)
    found = throughput.measured_throughput.__wrapped__(CPU, torch.float32, 8)
    assert (found.flops, found.bytes, found.calls) == (16 * 64 * 64, 16 * 64 * 64, 0.5)


def test_a_stall_does_not_change_the_throughput(monkeypatch):
    monkeypatch.setitem(throughput._SIDE, "cpu", 64)
    clock = (2 * tick + 500 * min(tick, 12) for tick in range(100))
    monkeypatch.setattr("time.perf_counter", clock.__next__)
    found = throughput.measured_throughput.__wrapped__(CPU, torch.float32, 8)
    assert (found.flops, found.bytes, found.calls) == (16 * 64 * 64, 16 * 64 * 64, 0.5)


def test_a_time_is_not_rounded_by_more_than_a_quarter():
    found = [duration(one) for one in (1, 149, 14.9 * 60, 3 * 86_400)]
    assert found == ["1 second", "2 minutes", "15 minutes", "3 days"]
