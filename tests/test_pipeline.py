"""`sweep` and recipes."""

import csv
import json
import shutil
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import save_file
from test_work import Interrupter
from tiny import cli, edit_json, prose, read_json, same_weights, save_tiny, tensors

import gqa_convert
from gqa_convert import RefusedError
from gqa_convert.options import Convert
from gqa_convert.pipeline.recipes import read_recipe
from gqa_convert.pipeline.sweep import recommend
from gqa_convert.results import SweepPoint
from gqa_convert.runtime.lazy_model import LazyModel

RECIPE = "model: me/source\nout: out\nkv_heads: 2\n"


def test_a_sweep_resumes_and_keeps_what_convert_would_make(llama, fitted, text, out, tmp_path):
    options = {"data": [text], "calibration_tokens": 4096}
    with pytest.raises(KeyboardInterrupt), gqa_convert.listening(Interrupter("Fitting", 0.9)):
        gqa_convert.sweep(llama, out, **options)
    with pytest.raises(gqa_convert.GateError) as failure:
        gqa_convert.sweep(llama, out, max_kl=0, **options)
    two, one = failure.value.result.points
    assert (two.kv_heads, one.kv_heads, out.exists()) == (2, 1, False)

    limit = (two.quality.kl + one.quality.kl) / 2
    result = cli(
        "sweep", llama, out, "--data", text, "--calibration-tokens", 4096, "--max-kl", limit
    )
    assert "Recommended: 2 KV heads" in result.stdout
    assert same_weights(out / "model", fitted)
    assert [
        float(row["kl"]) for row in csv.DictReader((out / "sweep.csv").read_text().splitlines())
    ] == [two.quality.kl, one.quality.kl]
    assert read_json(out / "gqa_sweep.json")["recommended"] == 2
    assert (out / "sweep.png").read_bytes().startswith(b"\x89PNG")
    gqa_convert.run(out / "model" / "gqa_convert.json", out=tmp_path / "again")
    assert same_weights(tmp_path / "again", fitted)


def test_a_sweep_runs_the_source_once_for_any_number_of_counts(llama, text, tmp_path, monkeypatch):
    real, loads = LazyModel.load, []

    def counting(self, piece, *args):
        loads[-1] += piece == 0 and self.module.config.num_key_value_heads == 4
        real(self, piece, *args)

    monkeypatch.setattr(LazyModel, "load", counting)
    for counts in ([2], [2, 1]):
        loads.append(0)
        monkeypatch.setenv("GQA_CONVERT_CACHE", str(tmp_path / f"cache{len(counts)}"))
        gqa_convert.sweep(
            llama, tmp_path / str(counts), kv_heads=counts, data=[text], calibration_tokens=1024
        )
    assert loads[0] == loads[1] > 0


@pytest.mark.parametrize(
    ("ratios", "expected", "why"),
    [
        ([1.02, 1.08, 2], 8, "stays close"),
        ([1.2, 1.3, 9], 8, "knee"),
        ([1.2, 4, 9], 16, "knee"),
        ([2, 50, 90], 16, "knee"),
        ([20, 50, 90], 16, "none is usable"),
    ],
)
def test_recommendations(ratios, expected, why, llama, text):
    quality = gqa_convert.evaluate(llama, data=[text], windows=1)
    points = [
        SweepPoint(
            kv_heads=count,
            cache_bytes_per_token=count,
            decode_tokens_per_second=None,
            quality=replace(
                quality,
                perplexity_ratio=ratio,
                verdict="close" if ratio <= 1.1 else "degraded" if ratio <= 10 else "collapsed",
            ),
            gates=[],
        )
        for count, ratio in zip((16, 8, 4), ratios, strict=True)
    ]
    point, reason = recommend(points, 32, gated=False)
    assert (point.kv_heads, why in reason) == (expected, True)


def test_a_recipe_as_people_save_it_has_the_flags_names_and_defaults(tmp_path):
    text = (
        "# 配方\nmodel: me/source\n\nout: 输出 1\nkv-heads: 2\ndata: [a.txt, "
        "me/corpus]\nuptrain_tokens: 1.5M\nmax_kl: 1e-2\npublic: yes\nrevision: 1.10\ncontext:\n"
    )
    (path := tmp_path / "R.YML").write_text(text, "utf-8-sig", newline="\r\n")
    assert read_recipe(path, {}) == Convert(
        "me/source",
        tmp_path / "输出 1",
        kv_heads=2,
        data=[tmp_path / "a.txt", "me/corpus"],
        uptrain_tokens=1_500_000,
        max_kl=0.01,
        public=True,
        revision="1.10",
    )


@pytest.mark.parametrize(
    ("text", "why"),
    [
        (RECIPE + "max_ppl: 2", "Did you mean max_ppl_ratio"),
        (RECIPE + "kv-heads: 1", "sets kv_heads twice"),
        (RECIPE + "gates:\n  max_kl: 1", "Line 5 .* flat"),
        (RECIPE + "max_kl:", "max_kl in .* has no value"),
        (RECIPE + "method: best", "method in .* is wrong"),
        (RECIPE + "seed: -1", "seed in .* is wrong"),
        (RECIPE + "data: [", "not valid YAML at line"),
        (RECIPE + "data: " + "[" * 9000, "not valid YAML"),
        (RECIPE + "#" * 70_000, "over the limit"),
        (RECIPE + "seed: !!python/object/apply:os.getpid []", "seed in .* is wrong"),
        ("model: a\nout: b", "lacks the key kv_heads"),
        ("", "not a list"),
    ],
    ids=lambda value: value[-20:],
)
def test_bad_recipes_are_refused(text, why, tmp_path):
    (tmp_path / "r.yaml").write_text(text)
    with pytest.raises(RefusedError, match=why):
        gqa_convert.run(tmp_path / "r.yaml")


@given(
    key=st.sampled_from(["data", "seed", "report", "max_kl", "public", "push", ""]),
    value=st.text("ab1.-~*&!:[]{}, \n\"'\0", max_size=8),
)
@settings(max_examples=300)
def test_any_recipe_is_read_or_refused(key, value, tmp_path_factory):
    (path := tmp_path_factory.getbasetemp() / "fuzzed.yaml").write_text(f"{RECIPE}{key}: {value}")
    with suppress(RefusedError):
        assert read_recipe(path, {}).model == "me/source"


def test_a_name_that_starts_with_a_tilde_is_a_file(llama, text, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("~draft.txt").write_text(text.read_text())
    gqa_convert.convert(llama, "~merged", kv_heads=2, method="mean", data="~draft.txt", max_kl=99)
    assert Path("~merged/config.json").exists()


def test_the_shipped_recipes_are_valid():
    folder = Path(__file__).parents[1] / "configs"
    paths = set(folder.glob("*.yaml")) - {folder / "accelerate.yaml"}
    assert len(paths) >= 5
    for recipe in (read_recipe(path, {}) for path in paths):
        assert (recipe.kv_heads or recipe.cache_ratio) > 0


def test_a_rerun_skips_finished_work_and_gates_again(llama, text, out, tmp_path):
    recipe = f"model: {llama}\nout: out\nkv_heads: 2\nmethod: mean\ndata: {text}\nreport: r.md\n"
    (path := tmp_path / "r.yaml").write_text(recipe)
    gqa_convert.run(path)
    written = (out / "model.safetensors").stat().st_mtime_ns
    path.write_text(recipe + "max_kl: 0")
    assert cli("run", path).exit_code == 3
    assert "FAILED" in (tmp_path / "r.md").read_text()
    assert (out / "model.safetensors").stat().st_mtime_ns == written
    path.write_text(recipe + "seed: 1")
    assert "--overwrite" in json.loads(cli("run", path, "--json").stdout)["next_step"]


def test_a_manifest_reproduces_a_chain_of_steps(pooled, text, out, tmp_path):
    gqa_convert.uptrain(pooled, out, tokens=2000, data=[text], seed=3)
    gqa_convert.run(out / "gqa_convert.json", out=tmp_path / "again")
    assert same_weights(tmp_path / "again", out)
    assert not same_weights(out, pooled)


def test_a_manifest_cannot_push_and_needs_its_own_source(llama, out, tmp_path):
    source = shutil.copytree(llama, tmp_path / "source")
    edit_json(source / "config.json", rms_norm_eps=0.01)
    gqa_convert.convert(source, out, kv_heads=2, method="mean")
    manifest, again = out / "gqa_convert.json", tmp_path / "again"
    with pytest.raises(RefusedError, match="would change"):
        gqa_convert.run(manifest, out=again, report=source / "README.md")
    edit_json(source / "config.json", rms_norm_eps=0.1)
    with pytest.raises(RefusedError, match="has moved or changed"):
        gqa_convert.run(manifest, out=again)
    [step] = read_json(manifest)["steps"]
    edit_json(manifest, steps=[step | {"settings": step["settings"] | {"push": "me/model"}}])
    with pytest.raises(RefusedError, match="sets push"):
        gqa_convert.run(manifest, out=again, model=llama)


@pytest.mark.parametrize(
    "wrong",
    [{"public": "false"}, {"max_kl": "0.1"}, {"kv_heads": None}, {"device": 0}, {"seed": 0.5}],
)
def test_python_arguments_of_the_wrong_type_are_refused(wrong):
    with pytest.raises(RefusedError, match=next(iter(wrong)).replace("_", "-")):
        Convert("a", "b", **{"kv_heads": 2} | wrong)


def test_python_counts_may_be_written_as_flags_are():
    settings = Convert("a", "b", kv_heads=2.0, uptrain_tokens="2k", max_shard_size=2e9, data=None)
    assert settings == Convert("a", "b", kv_heads=2, uptrain_tokens=2000, max_shard_size=2 * 10**9)


@pytest.mark.parametrize("entry", ["~", "null", ""])
def test_a_blank_entry_in_a_list_is_refused(entry, tmp_path):
    (tmp_path / "r.yaml").write_text(f"{RECIPE}data:\n  - a.txt\n  - {entry}\n")
    with pytest.raises(RefusedError, match="has an empty entry"):
        read_recipe(tmp_path / "r.yaml", {})


def test_a_replay_gives_each_step_its_own_text(fitted, text, out, tmp_path):
    (other := tmp_path / "other.txt").write_text(prose(3000, seed=5))
    gqa_convert.uptrain(fitted, out, tokens=2000, data=other)
    manifest, renamed = out / "gqa_convert.json", other.rename(tmp_path / "renamed.txt")
    gqa_convert.run(manifest, out=tmp_path / "again", data=[renamed, text])
    assert same_weights(tmp_path / "again.step1", fitted)
    assert same_weights(tmp_path / "again", out)
    renamed.write_text(prose(3000, seed=6))
    with pytest.raises(RefusedError, match="steps had different text"):
        gqa_convert.run(manifest, out=tmp_path / "third", data=[renamed, text])


def test_a_replay_keeps_its_token_count_when_the_default_changes(llama, text, out, tmp_path):
    gqa_convert.convert(llama, out, kv_heads=2, data=text, calibration_tokens=1536)
    [step] = read_json(manifest := out / "gqa_convert.json")["steps"]
    edit_json(
        manifest, steps=[step | {"settings": step["settings"] | {"calibration_tokens": None}}]
    )
    assert gqa_convert.run(manifest, out=tmp_path / "again").calibration_tokens == 1536


def test_a_sweep_in_which_all_collapse_fails(text, out, tmp_path):
    source = save_tiny(tmp_path / "source", "llama")
    weights = tensors(source)
    weights["lm_head.weight"] *= 30
    save_file(weights, source / "model.safetensors")
    with pytest.raises(gqa_convert.GateError, match="collapses at every") as failure:
        gqa_convert.sweep(source, out, method="random")
    assert {one.quality.verdict for one in failure.value.result.points} == {"collapsed"}
    assert (failure.value.result.recommended, out.exists()) == (None, False)
