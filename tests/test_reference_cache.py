"""A reference's hidden states are computed once, and only ever stand in for the same numbers."""

import os
import shutil
import stat
from contextlib import contextmanager

import pytest
import torch
from safetensors.torch import load_file, save_file
from tiny import edit_json

import gqa_convert
from gqa_convert import RefusedError
from gqa_convert.checkpoint.tensor_cache import SIZE_VARIABLE, TensorCache
from gqa_convert.checkpoint.tensors import held
from gqa_convert.evaluation import reference_cache

REFERENCE = "Running the reference"


class Stages(gqa_convert.Listener):
    def __init__(self):
        self.names = []

    @contextmanager
    def task(self, name, total, done):
        self.names.append(name)
        yield lambda *_, **__: None


def watched(job, *places, **options):
    with gqa_convert.listening(stages := Stages()):
        return job(*places, **options), stages.names


@pytest.fixture(autouse=True)
def scores(tmp_path, monkeypatch):
    monkeypatch.setenv("GQA_CONVERT_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache" / "scores"


@pytest.fixture
def measure(llama, pooled, text):
    def measure(**changes):
        options = {"reference": llama, "data": text, "windows": 2, "context": 64} | changes
        result, stages = watched(gqa_convert.evaluate, pooled, **options)
        return result, REFERENCE in stages

    return measure


def test_a_second_conversion_neither_samples_nor_runs_the_source(llama, tmp_path):
    options = {"calibration_tokens": 1024, "effort": "quick", "context": 64, "max_ppl_ratio": 1e9}
    first, second = (
        watched(gqa_convert.convert, llama, tmp_path / str(count), kv_heads=count, **options)[1]
        for count in (2, 1)
    )
    assert set(first) - set(second) == {"Sampling text", REFERENCE}


def test_cached_states_give_the_same_figures_and_damaged_ones_are_replaced(measure, scores):
    first, ran = measure()
    assert ran and first.kl > 0 and measure() == (first, False)
    [file] = scores.iterdir()
    assert [stat.S_IMODE(one.stat().st_mode) for one in (scores, file)] == [0o700, 0o600]
    assert load_file(file)
    whole = file.read_bytes()
    for damaged in (whole[:-1] + bytes([whole[-1] ^ 1]), whole[:100]):
        file.write_bytes(damaged)
        assert measure() == (first, True) and file.read_bytes() == whole
    shutil.rmtree(scores)
    scores.write_text("in the way")
    assert measure() == (first, True)


def test_whatever_changes_the_numbers_changes_the_key(measure, llama, tmp_path, monkeypatch):
    copy = shutil.copytree(llama, tmp_path / "copy")
    assert measure()[1] and not measure(reference=copy, cache_dtype="fp8")[1]
    assert measure(windows=3)[1]
    edit_json(copy / "config.json", rms_norm_eps=0.1)
    assert measure(reference=copy)[1]
    weights = load_file(copy / "model.safetensors")
    weights["model.layers.0.mlp.up_proj.weight"][0, 0] += 1
    save_file(weights, copy / "model.safetensors")
    assert measure(reference=copy)[1]
    monkeypatch.setattr(reference_cache, "versions", lambda *_: {"torch": "0"})
    assert measure()[1]
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "other")
    assert measure()[1]


def test_the_least_recently_used_entries_make_room(scores, monkeypatch):
    monkeypatch.setenv(SIZE_VARIABLE, "10kB")
    scores.mkdir(0o755, parents=True)
    cache, entry = TensorCache(), {"x": held(torch.ones(1000))}
    cache.put("a", entry), cache.put("b", entry)
    for age, key in enumerate("ab"):
        [file] = scores.glob(f"{key}-*")
        os.utime(file, (age, age))
    assert cache.get("a")["x"].load().sum() == 1000
    cache.put("c", entry), cache.put("large", {"x": held(torch.ones(3000))})
    assert sorted(one.name.partition("-")[0] for one in scores.iterdir()) == ["a", "c"]
    assert stat.S_IMODE(scores.stat().st_mode) == 0o700
    monkeypatch.setenv(SIZE_VARIABLE, "0")
    TensorCache().put("d", entry)
    assert not list(scores.iterdir())
    monkeypatch.setenv(SIZE_VARIABLE, "much")
    with pytest.raises(RefusedError, match=SIZE_VARIABLE):
        TensorCache()
