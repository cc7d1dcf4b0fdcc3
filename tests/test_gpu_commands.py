"""Every command on emulated GPUs. Each meets one and two devices, and each kind of arithmetic."""

import json
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from emulated_gpu import emulated_gpus
from tiny import load, prose, read_json, save_tiny, tiny_tokenizer

import gqa_convert
from gqa_convert.runtime import placement
from gqa_convert.runtime.lazy_model import LazyModel
from gqa_convert.training import models

SHORT = {"windows": 1, "context": 64}


@dataclass(frozen=True)
class Setup:
    devices: int
    bf16: bool
    source: Path
    pooled: Path

    @contextmanager
    def gpus(self, whole=False):
        """With two GPUs, a model that is loaded `whole` has to be spread over both."""
        with (
            emulated_gpus(self.devices, bf16=self.bf16) as counts,
            pytest.MonkeyPatch.context() as patch,
        ):
            for module in (placement, models) if self.devices > 1 else ():
                patch.setattr(module, "place", spread)
            yield counts
        assert set(range(self.devices if whole else 1)) <= set(counts.devices)
        assert not counts.attention["cudnn"]


def spread(network, *_, **__):
    pieces = range(-1, len(network.blocks))
    return {piece: torch.device("cuda", max(piece, 0) % 2) for piece in pieces}


SETUPS = {
    "one H100, bf16": (1, True, torch.bfloat16),
    "two T4s, fp16": (2, False, torch.float16),
    "two H100s, fp32": (2, True, torch.float32),
    "one T4, bf16": (1, False, torch.bfloat16),
}
H100, T4S, H100S, T4 = SETUPS


@pytest.fixture(scope="module")
def setups(tmp_path_factory):
    made = {}
    for name, (devices, bf16, dtype) in SETUPS.items():
        folder = tmp_path_factory.mktemp("gpu")
        source = save_tiny(folder / "source", "llama", dtype, max_position_embeddings=64)
        gqa_convert.convert(source, folder / "pooled", kv_heads=2, method="mean", device="cpu")
        made[name] = Setup(devices, bf16, source, folder / "pooled")
    return made


@pytest.fixture
def setup(request, setups):
    return setups[request.param]


def on(*names):
    return pytest.mark.parametrize("setup", names, indirect=True)


@pytest.mark.parametrize(
    ("setup", "shape"),
    [(H100, {"kv_heads": 2}), (T4S, {"kv_heads": 1, "head_dim": 16})],
    indirect=["setup"],
)
def test_a_fit_is_as_good_as_the_cpus(setup, shape, text, tmp_path):
    options = {"data": text, "calibration_tokens": 1024, "effort": "quick", "max_kl": 9}
    options |= shape | SHORT
    with setup.gpus() as counts:
        found = gqa_convert.convert(setup.source, tmp_path / "gpu", **options)
    wanted = gqa_convert.convert(setup.source, tmp_path / "cpu", device="cpu", **options)
    assert found.quality.kl == pytest.approx(wanted.quality.kl, rel=0.1)
    assert not counts.attention["math"]


@on(T4)
def test_a_fit_samples_its_own_text(setup, out):
    options = {"calibration_tokens": 1024, "effort": "quick", "max_kl": 9}
    with setup.gpus() as counts:
        result = gqa_convert.convert(setup.source, out, kv_heads=2, **options, **SHORT)
    assert 0 < result.quality.kl < 9
    assert counts.operators["searchsorted"]


@pytest.mark.parametrize(
    ("setup", "options"),
    [(H100, {}), (T4S, {}), (H100S, {"train": "all", "loss": "lm"})],
    indirect=["setup"],
)
def test_uptraining_learns(setup, options, text, out):
    budget = {"tokens": 2048, "seq_len": 64, "batch_tokens": 256, "learning_rate": 0.01}
    with setup.gpus(whole=True) as counts:
        gqa_convert.uptrain(setup.pooled, out, data=text, max_kl=99, **budget, **options, **SHORT)
    log = [json.loads(line) for line in (out / "training_log.jsonl").read_text().splitlines()]
    figure = "held_out_perplexity" if options else "held_out_kl"
    first, *_, last = (line[figure] for line in log if figure in line)
    assert last < first
    assert not counts.attention["math"]


@pytest.mark.parametrize(
    ("setup", "cache_dtype"), [(H100, "int4"), (T4S, "fp8"), (T4, "int2")], indirect=["setup"]
)
def test_eval_runs_tasks_and_quantised_caches(setup, cache_dtype, text, tmp_path):
    choice = {"prompt": "the cat", "choices": [" sees", " takes a"], "label": 0}
    (choices := tmp_path / "choices.jsonl").write_text(json.dumps(choice))
    (answers := tmp_path / "answers.jsonl").write_text('{"prompt": "the", "answer": "cat"}')
    options = {"reference": setup.source, "data": text, "cache_dtype": cache_dtype, **SHORT}
    with setup.gpus(whole=True):
        found = gqa_convert.evaluate(setup.pooled, task=[choices, answers], **options)
    wanted = gqa_convert.evaluate(setup.pooled, device="cpu", **options)
    assert found.kl == pytest.approx(wanted.kl, rel=0.1)
    assert len(found.tasks) == 2


@on(H100, T4S)
def test_verify_passes_without_fetching_a_kernel(setup, monkeypatch):
    monkeypatch.setattr("transformers.modeling_utils.kernelize", None, raising=False)
    with setup.gpus():
        result = gqa_convert.verify(setup.source, reference=setup.source)
    assert (result.ok, result.logit_error) == (True, 0)


@on(H100, T4S)
def test_bench_reports_the_gpus_memory(setup):
    with setup.gpus(whole=True):
        (timing,) = gqa_convert.bench(setup.pooled, context=[32]).timings
    assert timing.weight_bytes + timing.cache_bytes <= timing.peak_memory_bytes < 2**24


@on(H100S, T4)
def test_chat_replies_as_on_the_cpu(setup, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", dict)  # so that the CPU uses fp32 too
    options = {"reference": setup.source, "prompt": ["the cat"], "max_tokens": 6, "temperature": 1}
    with setup.gpus(whole=True):
        found = gqa_convert.chat(setup.pooled, **options)
    assert found.turns == gqa_convert.chat(setup.pooled, device="cpu", **options).turns


@on(T4S)
def test_a_sweep_keeps_to_the_gpu_that_is_named(setup, text, out):
    options = {"calibration_tokens": 1024, "effort": "quick", "cache_dtype": ["int8"], **SHORT}
    with emulated_gpus(2, bf16=False) as counts:
        gqa_convert.sweep(setup.source, out, kv_heads=[2, 1], data=text, device="cuda:1", **options)
    assert set(counts.devices) == {1}
    assert (out / "sweep.csv").read_text().count("\n") >= 3


@on(T4S)
def test_a_recipe_pools_and_uptrains_on_the_gpu_that_is_named(setup, text, out, tmp_path):
    recipe = {"model": setup.source, "out": out, "data": text, "kv_heads": 2, "method": "mean"}
    recipe |= {"uptrain_tokens": 256, "seq_len": 64, "max_kl": 99, "device": "cuda:1", **SHORT}
    (path := tmp_path / "recipe.yaml").write_text(json.dumps(recipe, default=str))
    with emulated_gpus(2, bf16=False) as counts:
        gqa_convert.run(path)
    assert set(counts.devices) == {1}
    assert read_json(out / "config.json")["num_key_value_heads"] == 2


@on(H100)
def test_a_model_in_gpu_memory_is_converted_and_stays_there(setup, out):
    model, texts = load(setup.source), [prose(400, seed) for seed in range(8)]
    with setup.gpus():
        options = {"tokenizer": tiny_tokenizer(), "data": texts, "max_kl": 99, **SHORT}
        result = gqa_convert.convert(model.to("cuda"), out, kv_heads=2, method="mean", **options)
        assert model.device == torch.device("cuda", 0)
    assert result.quality.kl > 0


@on(H100)
def test_a_planted_mistake_passes_on_the_cpu_and_fails_on_a_gpu(setup, text, monkeypatch):
    def left_on_the_host(_, tokens, positions):
        return {"input_ids": tokens.long(), "use_cache": False}

    monkeypatch.setattr(LazyModel, "inputs", left_on_the_host)
    gqa_convert.evaluate(setup.pooled, data=text, device="cpu", **SHORT)
    with pytest.raises(RuntimeError, match="same device"), setup.gpus():
        gqa_convert.evaluate(setup.pooled, data=text, **SHORT)
