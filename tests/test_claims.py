"""Figures belong to the weights that were measured, and to a comparison with the original."""

import json
import os
import shutil
import tarfile
from pathlib import Path

import pytest
from tiny import (
    cli,
    edit_json,
    load,
    process,
    prose,
    read_json,
    same_weights,
    save_tiny,
    tiny_tokenizer,
)

import gqa_convert
from gqa_convert import GateError, RefusedError
from gqa_convert.checkpoint.source import open_source
from gqa_convert.hub.card import model_card
from gqa_convert.hub.claims import manifest_to_publish, require_usable

REPO, WEIGHTS, MANIFEST = "me/model", "model.safetensors", "gqa_convert.json"


def card_of(folder):
    return model_card(manifest_to_publish(open_source(folder)), REPO, "AutoModel", False)


def check_push(folder):
    require_usable(manifest_to_publish(open_source(folder)))


@pytest.fixture(scope="module")
def noise(llama, tmp_path_factory):
    out = tmp_path_factory.mktemp("models") / "noise"
    gqa_convert.convert(llama, out, kv_heads=2, method="random")
    return out


@pytest.fixture
def recipe(llama, fitted, text, tmp_path):
    """It has run, and its gate is one that only a fit passes."""
    limit = 1.2 * read_json(fitted / MANIFEST)["quality"]["kl"]
    keys = f"kv_heads: 2\ndata: {text}\ncalibration_tokens: 4096\nmax_kl: {limit}\n"
    (path := tmp_path / "r.yaml").write_text(f"model: {llama}\nout: out\n{keys}")
    gqa_convert.run(path)
    return path


def test_swapped_weights_are_measured_again_and_not_published(recipe, noise, fitted, out):
    check_push(out)
    times = (out / WEIGHTS).stat()
    shutil.copyfile(noise / WEIGHTS, out / WEIGHTS)
    os.utime(out / WEIGHTS, ns=(times.st_atime_ns, times.st_mtime_ns))
    with pytest.raises(RefusedError, match="have changed since"):
        check_push(out)
    assert "Perplexity" not in card_of(out)
    with pytest.raises(GateError):
        gqa_convert.run(recipe)


@pytest.mark.parametrize(
    "harm",
    [lambda path: path.unlink(), lambda path: path.write_bytes(path.read_bytes()[:-4] + bytes(4))],
)
def test_overwrite_makes_harmed_weights_again(harm, recipe, fitted, out):
    harm(out / WEIGHTS)
    if not (out / WEIGHTS).exists():
        with pytest.raises(RefusedError, match=r"has no model\.safetensors"):
            gqa_convert.run(recipe)
    gqa_convert.run(recipe, overwrite=True)
    assert same_weights(out, fitted)


def test_only_config_entries_that_compute_void_the_figures(fitted, out):
    edit_json(shutil.copytree(fitted, out) / "config.json", note={"lr": 1}, eos_token_id=3)
    check_push(out)
    edit_json(out / "config.json", rope_scaling={"rope_type": "linear", "factor": 4})
    with pytest.raises(RefusedError, match="have changed since"):
        check_push(out)


def test_figures_of_the_first_release_are_unverified_until_measured_again(tmp_path):
    with tarfile.open(Path(__file__).parent / "released" / "c84815f.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    check_push(tmp_path / "fit")
    assert "unverified" in card_of(tmp_path / "fit")
    assert "stayed close" not in card_of(tmp_path / "fit")
    gqa_convert.run(tmp_path / "fit.yaml")
    assert "unverified" not in card_of(tmp_path / "fit")


@pytest.mark.parametrize("gate", ["", "max_kl: 0"])
def test_an_edit_anywhere_in_a_large_corpus_is_seen(gate, llama, tmp_path):
    (corpus := tmp_path / "big.txt").write_text(prose(500_000))
    keys = f"kv_heads: 2\ndata: big.txt\ncalibration_tokens: 1024\n{gate}"
    (path := tmp_path / "r.yaml").write_text(f"model: {llama}\nout: out\n{keys}")
    assert cli("run", path).exit_code == (3 if gate else 0)
    with corpus.open("r+b") as file:
        file.seek(5000)  # between the pieces that identify the file
        file.write(b"XXXX")
    result = cli("run", path)
    assert (result.exit_code, ("its text" if gate else "--overwrite") in result.stderr) == (2, True)


@pytest.mark.parametrize("sampled", [False, True])
def test_converting_again_is_judged_against_the_original(sampled, llama, noise, text, out):
    data = [] if sampled else [text]
    result = gqa_convert.convert(noise, out, kv_heads=2, data=data)
    direct = gqa_convert.evaluate(noise, reference=llama, data=data, windows=4)
    assert result.quality.kl == pytest.approx(direct.kl) and direct.kl > 0.1
    assert result.quality.verdict == direct.verdict
    card = card_of(out)
    if sampled:  # on prose, one untrained model is as perplexed as another
        assert "measurably worse" in card
    assert "| KV heads | 4 | 2 |" in card and "The reference is llama." in card


def test_a_poor_teacher_is_not_the_reference(noise, text, out):
    result = gqa_convert.uptrain(noise, out, tokens=999, teacher=noise, data=[text])
    assert result.training.held_out_before < 0.01 < result.quality.kl
    assert "The reference is llama." in card_of(out)


def test_an_unmeasured_copy_of_a_poor_model_is_not_published(noise, out):
    gqa_convert.convert(noise, out, kv_heads=2, method="mean")
    with pytest.raises(RefusedError, match="--allow-poor"):
        check_push(out)


@pytest.mark.parametrize("command", ["convert", "uptrain"])
def test_without_its_original_a_model_has_no_verdict(command, text, out, tmp_path):
    source = save_tiny(tmp_path / "gone", "llama", rms_norm_eps=3e-6)
    gqa_convert.convert(source, poor := tmp_path / "poor", kv_heads=2, method="random")
    shutil.rmtree(source)
    if command == "convert":
        result = gqa_convert.convert(poor, out, kv_heads=2, data=text)
    else:
        result = gqa_convert.uptrain(poor, out, tokens=999, loss="lm", data=text)
    assert result.quality.verdict is None
    assert any("its original, gone, was not found" in note for note in result.notes)
    assert "not measured against its source" in card_of(out)
    with pytest.raises(RefusedError, match="--allow-poor"):
        check_push(out)


def test_poor_models_need_a_flag(hub, llama, pooled, fitted, out, tmp_path):
    manifest = shutil.copytree(fitted, tmp_path / "collapsed") / MANIFEST
    figures = {"verdict": "collapsed", "perplexity": "inf", "perplexity_ratio": "inf"}
    edit_json(manifest, quality=read_json(manifest)["quality"] | figures)
    flags = ("--kv-heads", 2, "--method", "mean", "--push", REPO)
    early, again = (("convert", source, out, *flags) for source in (llama, pooled))
    for words in (("push", pooled, REPO), ("push", manifest.parent, REPO), early, again):
        result = process(*words, env=hub.env)
        assert (result.returncode, "--allow-poor" in result.stderr) == (2, True)
    assert not hub.repos
    assert not out.exists()
    assert process(*early, "--allow-poor", "--public", env=hub.env).returncode == 0
    assert not hub.repos[REPO].private
    assert b"was not measured" in hub.files(REPO)["README.md"]


def test_a_published_manifest_has_no_hash_of_the_text(fitted, text, out):
    gqa_convert.convert(fitted, out, kv_heads=1, data=text, calibration_tokens=1024, max_kl=99)
    [step] = read_json(out / MANIFEST)["steps"]
    published = json.dumps(manifest_to_publish(open_source(out)).to_json())
    hashes = (step["fingerprint"], step["data"][0]["identity"][:12], step["data"][0]["contents"])
    assert not any(one in published for one in hashes)


def test_a_stored_verdict_is_judged_by_todays_rule(fitted, out):
    manifest = shutil.copytree(fitted, out) / MANIFEST
    figures = {"verdict": "degraded", "copy_accuracy": 0.01, "reference_copy_accuracy": 0.9}
    edit_json(manifest, quality=read_json(manifest)["quality"] | figures)
    with pytest.raises(RefusedError, match="has collapsed"):
        check_push(out)


def test_a_loaded_model_keeps_its_original(noise, text, out):
    result = gqa_convert.convert(
        load(noise), out, kv_heads=2, tokenizer=tiny_tokenizer(), data=text
    )
    assert result.quality.kl > 0.1
    assert manifest_to_publish(open_source(out)).original.origin.name == "llama"


def test_an_original_that_is_found_again_is_measured_against(text, tmp_path):
    source = save_tiny(tmp_path / "source", "llama", rms_norm_eps=4e-6)
    gqa_convert.convert(source, tmp_path / "poor", kv_heads=2, method="random")
    keys = f"out: out\nkv_heads: 2\ndata: {text}\nmax_kl: 0.01"
    (path := tmp_path / "r.yaml").write_text(f"model: {tmp_path / 'poor'}\n{keys}")
    moved = source.rename(tmp_path / "moved")
    assert gqa_convert.run(path).quality.verdict is None
    moved.rename(source)
    with pytest.raises(GateError):
        gqa_convert.run(path)
