"""`convert`, `inspect` and `verify` on checkpoints as people have them."""

import json
import os
import pickle
import resource
import shutil
import subprocess
import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file
from tiny import cli, command, edit_json, load, process, read_json, same_weights, save_tiny, tensors

import gqa_convert
from gqa_convert.checkpoint.averaging import AveragedTensor
from gqa_convert.checkpoint.header import read_header
from gqa_convert.checkpoint.tensors import held
from gqa_convert.checkpoint.writer import write_file

K = "model.layers.1.self_attn.k_proj."
WEIGHTS = "model.safetensors"


@pytest.fixture
def source(llama, tmp_path):
    return shutil.copytree(llama, tmp_path / "my 模型 [v1]")


def resave(folder, change):
    weights = change({name: one.clone() for name, one in tensors(folder).items()})
    (folder / WEIGHTS).unlink()
    save_file(weights, folder / WEIGHTS, {"format": "pt"})


def as_pickle(folder, change=lambda weights: weights, **options):
    torch.save(change(tensors(folder)), folder / "pytorch_model.bin", **options)
    (folder / WEIGHTS).unlink()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize(("before", "after"), [(4, 2), (4, 1), (2, 1)])
def test_mean_is_exact_and_touches_only_keys_and_values(dtype, before, after, tmp_path, out):
    source = save_tiny(
        tmp_path / "source", "llama/biased", dtype, shard="20KB", num_key_value_heads=before
    )
    gqa_convert.convert(source, out, kv_heads=after, method="mean", max_shard_size=30_000)
    old, new = tensors(source), tensors(out)
    assert old.keys() == new.keys()
    for name, tensor in old.items():
        expected = tensor
        if "k_proj" in name or "v_proj" in name:
            heads = tensor.float().unflatten(0, (after, -1, 12)).unbind(1)
            expected = (sum(heads) / len(heads)).flatten(0, 1).to(dtype)
        torch.testing.assert_close(new[name], expected, atol=0, rtol=0)
    assert read_json(out / "config.json") == read_json(source / "config.json") | {
        "num_key_value_heads": after,
        "rope_theta": 10000.0,
    }
    load(out)


def test_first_keeps_first_heads_and_random_follows_the_seed(llama, tmp_path):
    def keys(name, **options):
        gqa_convert.convert(llama, tmp_path / name, kv_heads=2, **options)
        return tensors(tmp_path / name)[K + "weight"]

    assert torch.equal(
        keys("first", method="first"),
        tensors(llama)[K + "weight"].view(4, 8, 32)[::2].flatten(0, 1),
    )
    drawn = keys("a", method="random")
    assert torch.equal(drawn, keys("b", method="random"))
    assert not torch.equal(drawn, keys("c", method="random", seed=1))
    assert drawn.std() == pytest.approx(0.02, rel=0.15)


def _linked(folder):
    (folder.parent / "blobs").mkdir()
    for file in list(folder.iterdir()):
        file.symlink_to(file.rename(folder.parent / "blobs" / file.name))


AS_PEOPLE_HAVE_THEM = {
    "pickle": as_pickle,
    "strided pickle": lambda f: as_pickle(
        f, lambda w: {n: t.t().contiguous().t() for n, t in w.items()}
    ),
    "no prefix": lambda f: resave(f, lambda w: {n.removeprefix("model."): t for n, t in w.items()}),
    "links": _linked,
    "read-only": lambda f: [
        path.chmod(0o555 if path == f else 0o444) for path in (f, *f.iterdir())
    ],
    "stale index": lambda f: (f / f"{WEIGHTS}.index.json").write_text(
        '{"weight_map": {"a": "gone"}}'
    ),
    "no tokenizer": lambda f: [path.unlink() for path in f.glob("tokenizer*")],
    "config with a BOM": lambda f: (f / "config.json").write_text(
        (f / "config.json").read_text(), "utf-8-sig", newline="\r\n"
    ),
    "no KV-head key": lambda f: edit_json(f / "config.json", num_key_value_heads=None),
}


@pytest.mark.parametrize("form", AS_PEOPLE_HAVE_THEM)
def test_other_forms_give_the_same_model(form, source, pooled, out):
    AS_PEOPLE_HAVE_THEM[form](source)
    assert gqa_convert.inspect(source).kv_heads == 4
    gqa_convert.convert(source, out, kv_heads=2, method="mean")
    assert same_weights(out, pooled)
    assert gqa_convert.verify(out).ok
    assert all(not path.is_symlink() and path.stat().st_mode & 0o200 for path in out.iterdir())


def test_an_old_pickle_is_read_if_torch_can_do_so_safely(source, pooled, out):
    as_pickle(source, _use_new_zipfile_serialization=False)
    result = cli("convert", source, out, "--kv-heads", 2, "--method", "mean")
    try:
        torch.load(source / "pytorch_model.bin", weights_only=True)
    except pickle.UnpicklingError:
        assert (result.exit_code, "before torch 1.6" in result.stderr) == (2, True)
    else:
        assert same_weights(out, pooled)


def test_mixed_types_are_kept(source, out):
    resave(source, lambda w: {n: t if "norm" in n else t.bfloat16() for n, t in w.items()})
    gqa_convert.convert(source, out, kv_heads=2, method="mean")
    assert {n: t.dtype for n, t in tensors(out).items()} == {
        n: t.dtype for n, t in tensors(source).items()
    }


def test_the_output_is_complete_and_holds_nothing_stale(source, out, tmp_path):
    kept = [
        "LICENSE",
        "Notice.txt",
        "USE_POLICY.md",
        "chat_template.jinja",
        "additional_chat_templates/tools.jinja",
    ]
    left = [
        "consolidated.safetensors",
        "pytorch_model.bin",
        "optimizer.pt",
        "trainer_state.json",
        "a.gguf",
        "onnx/model.onnx",
        "adapter_config.json",
        "modeling.py",
        "README.md",
    ]
    for name in kept + left:
        (source / name).parent.mkdir(exist_ok=True)
        (source / name).write_text(f"---\nlicense: mit\n---\n{name}")
    edit_json(
        source / "config.json",
        auto_map={"AutoModel": "modeling.Own"},
        transformers_weights=WEIGHTS,
        own=[1],
    )
    gqa_convert.convert(source, out, kv_heads=2, method="mean")

    kept += ["tokenizer.json", "tokenizer_config.json", "generation_config.json"]
    found = {str(path.relative_to(out)) for path in out.rglob("*") if path.is_file()}
    assert found == {*kept, WEIGHTS, "config.json", "gqa_convert.json"}
    assert all((out / name).read_bytes() == (source / name).read_bytes() for name in kept)
    config, manifest = read_json(out / "config.json"), read_json(out / "gqa_convert.json")
    assert config["own"] == [1]
    assert not {"auto_map", "transformers_weights"} & config.keys()
    assert manifest["head_groups"] == [[[0, 1], [2, 3]]] * 2
    assert manifest["licence"] == {"license": "mit"}
    assert str(tmp_path) not in json.dumps(manifest)


class _Payload:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def _index(folder, shard):
    (folder / WEIGHTS).rename(folder.parent / "elsewhere.safetensors")
    (folder / f"{WEIGHTS}.index.json").write_text(json.dumps({"weight_map": {K + "weight": shard}}))


def _only(name):
    return lambda f: [(f / WEIGHTS).unlink(), (f / name).write_text("{}")]


def _config(**changes):
    return lambda f: edit_json(f / "config.json", **changes)


REFUSALS = {
    "is quantised": _config(quantization_config={"bits": 4}),
    "k_proj.weight is I8": lambda f: resave(
        f, lambda w: w | {K + "weight": w[K + "weight"].char()}
    ),
    "GGUF": _only("model.Q4.gguf"),
    "only an adapter": _only("adapter_config.json"),
    "cut short": lambda f: os.truncate(f / WEIGHTS, 9000),
    "LFS pointer": lambda f: (f / WEIGHTS).write_text(
        "version https://git-lfs.github.com/spec/v1\n"
    ),
    "is missing from": lambda f: _index(f, "model-00002-of-00002.safetensors"),
    "points outside": lambda f: _index(f, "../elsewhere.safetensors"),
    "not safe": lambda f: as_pickle(f, lambda w: w | {"x": _Payload(f.parent / "ran")}),
    "implies the shape (16, 32)": _config(num_key_value_heads=2),
    "implies the shape (64, 32) for model.layers.0.mlp.gate_proj": _config(intermediate_size=64),
    "has 3 layers": _config(num_hidden_layers=3),
    "from 1 to 2,048": _config(num_hidden_layers=10**9),
    "not a whole number": _config(num_attention_heads="4"),
    "up_proj.weight, which is missing": lambda f: resave(
        f, lambda w: {n: t for n, t in w.items() if "1.mlp.up" not in n}
    ),
    "does not generate text": _config(architectures=["LlamaForSequenceClassification"]),
    "its own class X": _config(auto_map={"AutoModelForCausalLM": "own.X"}),
    "not valid JSON": lambda f: (f / "config.json").write_text("[" * 10**7),
    "at most 100,000,000": lambda f: [
        (f / WEIGHTS).write_bytes((2**32).to_bytes(8, "little")),
        os.truncate(f / WEIGHTS, 2**33),
    ],
    "does not exist": shutil.rmtree,
}


@pytest.mark.parametrize("why", REFUSALS)
def test_bad_sources_are_refused_with_the_cause(why, source, out, tmp_path):
    REFUSALS[why](source)
    result = cli("convert", source, out, "--kv-heads", 1, "--method", "mean", "--json")
    assert result.exit_code == 2
    assert why in json.loads(result.stdout)["error"]
    assert not list(tmp_path.glob("out*"))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "why",
    ["at most 100,000,000", "not valid JSON", "from 1 to 2,048", "points outside", "not safe"],
)
def test_limits_hold_under_a_memory_cap(why, source, out):
    REFUSALS[why](source)
    result = process(
        "convert",
        source,
        out,
        "--kv-heads",
        1,
        "--method",
        "mean",
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (2**30,) * 2),
    )
    assert (result.returncode, why in result.stderr) == (2, True), result.stderr


@pytest.mark.parametrize(
    ("flags", "why"),
    [
        (["--kv-heads", 3], "Use one of 4, 2, 1"),
        (["--kv-heads", 0], "Use one of 4, 2, 1"),
        (["--kv-heads", "two"], "not a whole number"),
        (["--kv-heads", 2, "--method", "median"], "Use fit, mean, first, random"),
        (["--kv-heads", 2, "--context", "1k"], "longer than the model's 128"),
        (["--kv-heads", 2, "--device", "cuda:99"], "no device cuda:99"),
        (["--kv-heads", 2, "--max-kl", "nan"], "--max-kl cannot be nan"),
        (["--kv-heads", 2, "--data", "missing.txt"], "does not exist"),
    ],
)
def test_bad_flags_are_refused(flags, why, llama, out):
    result = cli("convert", llama, out, *flags)
    assert (result.exit_code, result.stdout) == (2, "")
    assert why in result.stderr


@pytest.mark.parametrize("method", ["mean", "fit"])
def test_a_nan_is_reported_not_spread(method, source, text, out):
    resave(source, lambda w: w | {K + "weight": w[K + "weight"] * torch.nan})
    with pytest.raises(gqa_convert.GqaError, match="not finite"):
        gqa_convert.convert(
            source, out, kv_heads=2, method=method, data=[text], calibration_tokens=1024
        )
    assert not out.exists()
    result = cli("verify", source)
    assert result.exit_code == 1
    assert K + "weight" in result.stderr


@pytest.mark.parametrize("layer", [0, 1])
def test_a_nan_anywhere_is_named_by_jobs_and_collapses_in_eval(layer, source, text, out):
    name = f"model.layers.{layer}.mlp.down_proj.weight"
    resave(source, lambda w: w | {name: w[name].fill_diagonal_(torch.nan)})
    for words in (("convert", "--kv-heads", 2), ("uptrain", "--tokens", 999, "--loss", "lm")):
        result = cli(*words, source, out, "--data", text, "--restart")
        assert (result.exit_code, f"{name} is not finite" in result.stderr) == (2, True)
    assert "Verdict: collapsed" in cli("eval", source, "--data", text).stdout


@given(
    index=st.dictionaries(
        st.sampled_from([K + "weight", "x"]),
        st.sampled_from(["a.safetensors", "config.json", "..", "", "/etc/hosts", 1, None, [], {}]),
    )
    | st.lists(st.integers())
)
def test_any_index_is_read_or_refused(index, llama, tmp_path_factory):
    folder = shutil.copytree(llama, tmp_path_factory.mktemp("index") / "source")
    (folder / WEIGHTS).rename(folder / "a.safetensors")
    (folder / f"{WEIGHTS}.index.json").write_text(json.dumps({"weight_map": index}))
    result = cli("convert", folder, folder.with_name("out"), "--kv-heads", 2, "--method", "mean")
    assert result.exit_code == (0 if index == {K + "weight": "a.safetensors"} else 2), result.output


def test_inspect_gives_the_known_cache_sizes(tmp_path):
    sizes = {"hidden_size": 4096, "num_attention_heads": 32, "num_hidden_layers": 32}
    (tmp_path / "config.json").write_text(
        json.dumps({"model_type": "llama", "torch_dtype": "float16", **sizes})
    )
    (tmp_path / "pytorch_model.bin").write_text("never read")
    choices = {one.kv_heads: one for one in gqa_convert.inspect(tmp_path, context=8192).choices}
    assert [round(choices[n].cache_bytes_per_layer / 1e6, 1) for n in (32, 8, 1)] == [
        134.2,
        33.6,
        4.2,
    ]
    assert [n for n, one in choices.items() if one.recommended] == [16]
    assert choices[8].parameters_saved == 32 * 2 * 24 * 128 * 4096
    assert choices[4].tensor_parallel == [1, 2, 4]
    other = gqa_convert.inspect(tmp_path, context=8192, batch=3, cache_dtype="fp8").choices[0]
    assert other.cache_bytes == other.cache_bytes_8bit == 3 * choices[32].cache_bytes // 2


def test_planning_needs_neither_torch_nor_transformers(llama, out):
    code = (
        "import sys, gqa_convert.cli.app, gqa_convert as g; g.inspect(sys.argv[1]);"
        "g.convert(*sys.argv[1:], kv_heads=2, method='mean', dry_run=True);"
        "print(sorted({'torch', 'transformers', 'numpy'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", code, llama, out], text=True) == "[]\n"
    assert not list(out.parent.iterdir())


def test_the_mean_of_stored_heads_needs_no_torch(llama, out):
    code = (
        "import sys, gqa_convert as g; g.convert(*sys.argv[1:], kv_heads=2, method='mean');"
        "print('torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code, llama, out], text=True) == "False\n"


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("size", [2, 3, 7])
def test_the_mean_of_stored_rows_rounds_as_torch_does(dtype, size, tmp_path):
    torch.manual_seed(0)
    scales = 10.0 ** torch.linspace(-42, 3, 2000)  # from below the subnormal numbers of each type
    heads = (torch.randn(2, size, 4, 2000) * scales).to(dtype)
    write_file(tmp_path / "file", {"k": held(heads.flatten(0, 2))})
    [stored] = read_header(tmp_path / "file").values()
    mean = AveragedTensor(stored.dtype, (8, 2000), stored, 2)
    expected = (sum(heads.float().unbind(1)) / size).to(dtype).flatten(0, 1)
    for start, count in ((0, 8), (4, 4), (1, 2)):
        assert torch.equal(mean.rows(start, count).load(), expected[start : start + count])


def test_verify_finds_the_first_layer_that_differs(source, llama):
    resave(source, lambda w: w | {K + "weight": w[K + "weight"].roll(8, 0)})
    assert gqa_convert.verify(source, reference=llama).first_different_layer == 1


def test_verify_fails_on_a_tensor_that_transformers_ignores(source):
    resave(source, lambda w: w | {"model.extra": torch.ones(1)})
    result = cli("verify", source, "--json")
    assert result.exit_code == 1
    assert [one["name"] for one in json.loads(result.stdout)["checks"] if not one["passed"]] == [
        "no unexpected tensor"
    ]


def test_a_config_cannot_name_code_to_run(source, text):
    edit_json(
        source / "config.json",
        _attn_implementation="some/kernel",
        auto_map={"AutoConfig": "own.Own", "AutoModelForCausalLM": "own.LlamaForCausalLM"},
    )
    (source / "own.py").write_text("raise SystemExit('the checkpoint ran')")
    assert gqa_convert.verify(source).ok
    assert gqa_convert.evaluate(source, data=[text]).perplexity > 1


def test_names_stay_text_on_the_screen(source, out):
    odd = source.rename(source.parent / "[red]a\x1b[2Jb")
    result = cli("convert", odd, out, "--kv-heads", 2, "--method", "mean")
    assert "[red]a\\x1b[2Jb" in result.stdout
    assert "nonsense" in result.stdout
    assert "gqa-convert uptrain" in result.stdout


@pytest.mark.parametrize("flags", [["--json"], []])
def test_a_result_that_cannot_be_printed_is_a_failure(flags, llama, tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    with (tmp_path / "result").open("w") as file:
        result = subprocess.run(
            command("inspect", llama, *flags),
            stdout=file,
            stderr=subprocess.PIPE,
            text=True,
            check=False,
            preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100)),
        )
    assert result.returncode == 1
    assert result.stderr.startswith("Error: The result could not be printed")
