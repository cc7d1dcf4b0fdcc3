"""`inspect --memory`, and what the screen and the card say."""

import shlex

import pytest
import typer
import yaml
from test_claims import card_of
from test_shapes import config_only
from tiny import cli, save_tiny

import gqa_convert
from gqa_convert.architectures.engines import engine_limits
from gqa_convert.architectures.model import model_at
from gqa_convert.checkpoint.manifest import read_manifest
from gqa_convert.cli.app import app
from gqa_convert.planning import budgets

LOAD = {"context": 8192, "batch": 32}
CACHE = 2 * 24 * 2048 * 2 * 8192 * 32


@pytest.fixture
def smol(tmp_path):
    return config_only(tmp_path, "llama", 2048, 32, 24, max_position_embeddings=8192)


def parsed(command):
    _, name, *words = shlex.split(command)
    return name, typer.main.get_command(app).commands[name].make_context(name, words).params


@pytest.mark.parametrize(
    ("memory", "expected", "words", "command"),
    [
        ("80GB", (32, 64, "bf16"), "Do not convert", None),
        ("40GB", (32, 64, "fp8"), "Do not convert", "eval"),
        ("24GB", (32, 64, "int4"), "for them, convert to 8 KV heads of 128", "eval"),
        ("16GB", (8, 128, "fp8"), "Convert to", "convert"),
        ("2.6GB", None, "Lower the batch", None),
        ("1.5GiB", None, "the weights alone", None),
    ],
)
def test_the_mildest_change_that_fits_is_recommended(memory, expected, words, command, smol):
    result = gqa_convert.inspect(smol, memory=memory, **LOAD)
    best = result.recommendation
    assert (best and (best.kv_heads, best.head_dim, best.cache_dtype)) == expected
    assert best is None or best.total_bytes <= result.memory
    assert words in result.reason
    assert all(one.fits for one in result.choices if one.recommended)
    assert (result.next_command and parsed(result.next_command.command)[0]) == command


def test_sizes_count_the_scales_and_the_added_weights(smol):
    result = gqa_convert.inspect(smol, memory="24GB", **LOAD)
    uses = {(one.kv_heads, one.head_dim, one.cache_dtype): one for one in result.budget}
    bits = {name: 16 * uses[32, 64, name].cache_bytes / CACHE for _, _, name in uses}
    assert bits == {"bf16": 16, "int8": 8.5, "fp8": 8, "int4": 4.5, "int2": 2.5}
    assert uses[8, 128, "bf16"].weight_bytes - uses[32, 64, "bf16"].weight_bytes == 48 * 2048**2
    assert [one.fits for one in result.choices[:3]] == [False, False, True]
    largest = result.choices[0].max_batch
    for batch in (largest, largest + 1):
        [own, *_] = gqa_convert.inspect(smol, memory="24GB", batch=batch).choices
        assert own.fits == own.recommended == (batch == largest)


def test_a_given_cache_type_is_kept(smol):
    best = gqa_convert.inspect(smol, memory="24GB", cache_dtype="bf16", **LOAD).recommendation
    assert (best.kv_heads, best.head_dim, best.cache_dtype) == (4, 128, "bf16")


@pytest.mark.parametrize("row", ["gpt2", "opt"])
def test_only_what_convert_accepts_is_recommended(row, tmp_path, out):
    result = gqa_convert.inspect(source := save_tiny(tmp_path / row, row))
    assert [one.kv_heads for one in result.choices if one.recommended] == [1]
    memory = result.weight_bytes + result.choices[1].cache_bytes
    assert (
        gqa_convert.inspect(source, memory=memory, cache_dtype="fp32").recommendation.kv_heads == 1
    )
    gqa_convert.convert(source, out, kv_heads=1, method="mean")
    assert [one.recommended for one in gqa_convert.inspect(out).choices] == [True]


@pytest.mark.parametrize(
    ("source", "shape", "expected"),
    [
        (("llama", 2048, 32), (16, None), []),
        (("llama", 2048, 32), (1, None), []),
        (("llama", 768, 12), (6, None), ["over 4 GPUs"]),
        (("olmo2", 2048, 32), (2, None), ["over 4 or 8 GPUs"]),
        (("olmo", 2048, 32), (16, None), ["vLLM up to 0.24", "SGLang"]),
        (("phi", 2048, 32), (8, None), ["vLLM up to 0.30", "SGLang", "head_count_kv=int:8"]),
        (("phi", 2048, 32), (8, 128), ["vLLM up to 0.30", "SGLang", "cannot load phi with wider"]),
        (("olmoe", 2048, 32), (16, None), ["SGLang", "llama.cpp cannot"]),
        (("olmoe", 2048, 32), (32, None), []),
        (("phi", 2048, 32), (32, None), []),
    ],
)
def test_a_limit_is_shown_only_where_it_applies(source, shape, expected, tmp_path):
    spec = model_at(config_only(tmp_path, *source, 2)).spec
    limits = engine_limits(spec.with_shape(*shape), spec)
    assert all(words in limit for words, limit in zip(expected, limits, strict=True))


def test_the_verdict_and_the_gate_come_last_before_one_command(llama, text, out):
    flags = ("--kv-heads", 2, "--method", "mean", "--data", text, "--max-kl", 0)
    lines = cli("convert", llama, out, *flags).output.splitlines()
    starts = ("Verdict", "max_kl", "Error", "Next, recover quality (roughly", "gqa-convert")
    places = [[n for n, x in enumerate(lines) if x.strip().startswith(one)] for one in starts]
    assert sorted(places) == places and places[-2:] == [[len(lines) - 2], [len(lines) - 1]]
    assert not any(word in line for line in lines for word in ("vLLM", "llama.cpp", "LoRA"))
    assert cli(*shlex.split(lines[-1])[1:], "--dry-run").exit_code == 0


@pytest.mark.parametrize(
    ("tokens", "command", "flag", "more"),
    [(1024, "convert", "calibration_tokens", "2048"), (1152, "uptrain", "tokens", "100k")],
)
def test_a_short_fit_is_told_to_fit_longer_before_it_uptrains(
    tokens, command, flag, more, llama, text, out, monkeypatch
):
    monkeypatch.setitem(budgets._BUDGETS, "normal", ((2048, 3),) * 2)
    with pytest.raises(gqa_convert.GateError) as failure:
        gqa_convert.convert(llama, out, kv_heads=2, data=text, calibration_tokens=tokens, max_kl=0)
    words = shlex.split(failure.value.result.next_command.command)[1:]
    assert (words[0], words[words.index("--" + flag.replace("_", "-")) + 1]) == (command, more)
    assert cli(*words, "--dry-run").exit_code == 0


def test_the_text_of_eval_is_not_suggested_for_training(llama, pooled, text):
    with pytest.raises(gqa_convert.GateError) as failure:
        gqa_convert.evaluate(pooled, reference=llama, data=text, max_kl=0)
    _, flags = parsed(failure.value.result.next_command.command)
    assert (list(flags["eval_data"]), flags["data"] or None) == ([str(text)], None)


def test_the_card_is_written_for_a_stranger(fitted):
    card = card_of(fitted)
    assert yaml.safe_load(card.split("---\n")[1])["pipeline_tag"] == "text-generation"
    assert all(
        x in card for x in ("grouped-query", "50% of the", "Perplexity is how", "vllm serve")
    )
    assert card.count("| Source | This model |") == 2
    quality = read_manifest(fitted / "gqa_convert.json").quality
    row = next(line for line in card.splitlines() if line.startswith("| Perplexity"))
    assert row.index(f"{quality.reference_perplexity:,.2f}") < row.index(
        f"{quality.perplexity:,.2f}"
    )
