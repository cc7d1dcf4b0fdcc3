"""What each release stored must open, continue and replay. See tests/released/freeze.py."""

import json
import shutil
import tarfile
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from test_work import Interrupter
from tiny import read_json, same_weights, tensors

import gqa_convert
from gqa_convert.planning import budgets

ARCHIVES = sorted((Path(__file__).parent / "released").glob("*.tar.xz"))
MANIFEST = "gqa_convert.json"


@pytest.fixture(autouse=True, params=ARCHIVES, ids=lambda path: path.name.partition(".")[0])
def stored(request, tmp_path, monkeypatch):
    """The archive's files in the current folder, on a machine whose cache has never seen them."""
    with tarfile.open(request.param) as archive:
        archive.extractall(tmp_path / "stored", filter="data")
    monkeypatch.chdir(tmp_path / "stored")
    monkeypatch.setenv("GQA_CONVERT_CACHE", str(tmp_path / "cache"))


def steps(out):
    return read_json(Path(out, MANIFEST))["steps"]


def is_kept(old, new):
    """Whether every value is still there. A later release may add keys."""
    if isinstance(old, dict):
        return all(is_kept(value, new[key]) for key, value in old.items())
    if isinstance(old, list):
        return len(old) == len(new) and all(map(is_kept, old, new, strict=False))
    return old == new


def log(folder):
    return list(map(json.loads, Path(folder, "training_log.jsonl").read_text().splitlines()))


@pytest.mark.parametrize("name", ["mean", "fit", "uptrain"])
def test_an_output_opens_and_can_be_built_on(name):
    assert gqa_convert.verify(name).ok
    assert gqa_convert.evaluate(name, reference="source", data="prose.txt").kl > 0
    gqa_convert.uptrain(name, "more", tokens=999, teacher="source", data="prose.txt")
    for old, new in zip(steps(name), steps("more")[:-1], strict=True):
        assert is_kept(old, new)


@pytest.mark.parametrize("name", ["mean", "fit", "default-fit"])
def test_a_recipe_still_recognises_its_finished_output(name):
    before = shutil.copytree(name, Path("before"))
    with gqa_convert.listening(listener := Interrupter("", 0)):
        gqa_convert.run(f"{name}.yaml")
    assert any("already finished" in note for note in listener.notes)
    assert same_weights(Path(name), before)


@pytest.mark.parametrize("name", ["mid-fit", "mid-sampled-fit"])
def test_a_fit_continues_and_keeps_its_finished_block(name):
    block = load_file(f"{name}.work/blocks/block-0-kv-2.safetensors")
    del block["groups"]
    result = gqa_convert.run(f"{name}.yaml")
    assert all(torch.equal(tensors(Path(name))[key], one) for key, one in block.items())
    pooled = gqa_convert.evaluate("mean", reference="source", data="prose.txt")
    assert result.quality.kl < 0.5 * pooled.kl


@pytest.mark.parametrize("name", ["mid-uptraining", "mid-sampled-uptraining", "mid-uptrain"])
def test_uptraining_continues_from_its_trained_weights(name, monkeypatch):
    state = load_file(f"{name}.work/training/state.safetensors")
    saved = [one for key, one in state.items() if key.startswith("weight/")]
    before, seen, step = log(f"{name}.work/training"), [], torch.optim.Adam.step

    def watched(self, *args, **kwargs):
        seen.append([one.clone() for group in self.param_groups for one in group["params"]])
        return step(self, *args, **kwargs)

    monkeypatch.setattr(torch.optim.Adam, "step", watched)
    if name == "mid-uptrain":
        result = gqa_convert.uptrain("fit", name, tokens=4096, data="prose.txt", teacher="source")
    else:
        result = gqa_convert.run(f"{name}.yaml")
    assert saved and all(any(torch.equal(a, b) for b in seen[0]) for a in saved)
    assert len(seen) == result.training.steps - before[-1]["step"] > 0
    assert log(name)[: len(before)] == before
    assert result.training.tokens == 4096
    assert result.quality.kl == pytest.approx(result.training.held_out_after, rel=1e-2)


@pytest.mark.parametrize("name", ["failed-fit", "failed-mean"])
def test_a_model_that_failed_its_gate_passes_another(name):
    kept, recipe = shutil.copytree(f"{name}.work/model", Path("kept")), Path(f"{name}.yaml")
    with pytest.raises(gqa_convert.GateError):
        gqa_convert.run(recipe)
    recipe.write_text(recipe.read_text().replace("max_kl: 0", "max_kl: 9"))
    with gqa_convert.listening(Interrupter("Writing", 0)):
        gqa_convert.run(recipe)
    assert same_weights(Path(name), kept)


@pytest.mark.parametrize("name", ["mean", "fit", "default-fit", "uptrain"])
def test_a_manifest_replays_with_its_settings_and_token_counts(name):
    data = ["prose.txt"] * bool(steps(name)[0]["data"])
    gqa_convert.run(f"{name}/{MANIFEST}", out="again", model="source", data=data)
    for old, new in zip(steps(name), steps("again"), strict=True):
        assert old["settings"].items() <= new["settings"].items()
        assert old["tokens_learned"] == new["tokens_learned"]
    assert name != "mean" or same_weights(Path("again"), Path(name))


def test_a_finished_fit_keeps_its_token_count_when_the_default_changes(monkeypatch):
    job, recipe = Path("failed-fit.work/job.json"), Path("failed-fit.yaml")
    job.write_text(
        job.read_text().replace('"calibration_tokens": 2048', '"calibration_tokens": null')
    )
    recipe.write_text(recipe.read_text().replace("calibration_tokens: 2048\n", ""))
    monkeypatch.setitem(budgets._BUDGETS, "quick", ((1024, 0),) * 2)
    for name, made in (("failed-fit", "failed-fit.work/model"), ("default-fit", "default-fit")):
        planned = gqa_convert.run(f"{name}.yaml", dry_run=True).plan["fit"]["tokens"]
        assert planned == steps(made)[0]["tokens_learned"]
