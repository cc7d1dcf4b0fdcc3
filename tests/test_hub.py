"""Sources and pushes, with the real client against a Hub on loopback."""

import json
import shutil
import subprocess
import sys

import pytest
import yaml
from tiny import edit_json, process, same_weights

import gqa_convert
from gqa_convert.report.blocks import Table, markdown

REPO = "me/model"
OLD = {
    "model-00001-of-00002.safetensors": b"x",
    "pytorch_model.bin": b"x",
    "chat_template.jinja": b"x",
    "NOTES.md": b"mine",
    "LICENSE": b"mine",
    "lora/adapter_model.safetensors": b"mine",
    "training_args.bin": b"mine",
}


def pool_and_push(source, out, env):
    words = ("convert", source, out, "--kv-heads", 2, "--method", "mean")
    return process(*words, "--allow-poor", "--push", REPO, env=env)


def files_of(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_a_hub_source_downloads_only_what_it_needs_and_works_offline(
    hub, llama, pooled, out, tmp_path
):
    hub.add("me/source", files_of(llama) | {"pytorch_model.bin": b"x", "onnx/model.onnx": b"x"})

    def downloads():
        return {
            path.rpartition("/")[2]
            for verb, path, part in hub.requests
            if verb == "GET" and "/resolve/" in path and not part
        }

    words = ("convert", "me/source", out, "--kv-heads", 2, "--method", "mean", "--revision", "main")
    assert (
        json.loads(process("inspect", "me/source", "--json", env=hub.env).stdout)["parameters"] > 0
    )
    assert process(*words, "--dry-run", env=hub.env).returncode == 0
    assert downloads() == {"config.json"}
    assert process(*words, env=hub.env).returncode == 0
    assert downloads() == files_of(llama).keys()
    hub.requests.clear()
    assert process(*words, "--overwrite", env=hub.env | {"HF_HUB_OFFLINE": "1"}).returncode == 0
    assert not hub.requests
    assert same_weights(out, pooled)


@pytest.mark.parametrize(
    ("words", "why"),
    [
        (["me/none"], "neither a folder nor"),
        (["me/gated"], "is gated"),
        (["me/gguf"], "GGUF"),
        (["me/gguf", "--revision", "v9"], "no such revision"),
    ],
)
def test_unusable_repos_are_refused(words, why, hub):
    hub.add("me/gated", {"config.json": b"{}"}, gated=True)
    hub.add("me/gguf", {"a.gguf": b""})
    result = process("inspect", *words, env=hub.env)
    assert (result.returncode, why in result.stderr) == (2, True), result.stderr


def test_a_push_never_replaces_the_source(hub, llama, out):
    hub.add("me/source", files_of(llama))
    convert = ("convert", "me/source", out, "--kv-heads", 2, "--method", "mean")
    assert process(*convert, env=hub.env).returncode == 0
    for words in ((*convert, "--push", "me/Source"), ("push", out, "me/source")):
        result = process(*words, "--overwrite", "--allow-poor", env=hub.env)
        assert (result.returncode, "is the source" in result.stderr, hub.commits) == (2, True, 0)


def test_a_push_is_private_and_holds_only_the_model(hub, fitted, out, tmp_path):
    shutil.copytree(fitted, out)
    for name in ("training_log.jsonl", ".env", "secret.txt"):
        (out / name).write_text("private")
    edit_json(out / "tokenizer_config.json", name_or_path="a", token="hf_loopback")
    edit_json(out / "config.json", output_dir=str(tmp_path), note="hf_loopback" + "x" * 30)
    assert process("push", out, REPO, "--dry-run", env=hub.env).returncode == 0
    assert not hub.repos
    result = process("push", out, REPO, env=hub.env)
    assert result.returncode == 0, result.stderr

    files = hub.files(REPO)
    assert (hub.repos[REPO].private, hub.commits) == (True, 1)
    assert files.keys() == {*files_of(fitted), "README.md"}
    assert not any(
        word.encode() in raw
        for raw in files.values()
        for word in (str(tmp_path.parent), "hf_loopback")
    )
    card = files["README.md"].decode()
    assert "base_model" not in yaml.safe_load(card.split("---\n")[1])
    assert all(
        words in card
        for words in ("LoRA", "Verdict", "Cache per token", f'from_pretrained("{REPO}")')
    )


@pytest.mark.parametrize(
    ("existing", "flags", "why"),
    [
        ({"files": {}, "private": False}, [], "Add --public"),
        ({"files": OLD}, [], "Add --overwrite"),
        ({"files": {"README.md": b"---\nlicense: mit\n---\nMy words"}}, [], "has a model card"),
        ({"files": OLD, "private": False}, ["--public"], "Add --overwrite"),
    ],
)
def test_existing_repos_are_protected(existing, flags, why, hub, fitted):
    hub.add(REPO, **existing)
    result = process("push", fitted, REPO, *flags, env=hub.env)
    assert (result.returncode, why in result.stderr, hub.commits) == (2, True, 0)


@pytest.mark.parametrize(
    ("flags", "branch"),
    [([], "main"), (["--revision", "gqa"], "gqa"), (["--create-pr"], "refs/pr/1")],
)
def test_overwriting_removes_stale_files_in_one_commit(flags, branch, hub, fitted):
    hub.add(REPO, OLD)
    assert process("push", fitted, REPO, "--overwrite", *flags, env=hub.env).returncode == 0
    assert hub.files(REPO, branch).keys() == {
        *files_of(fitted),
        "README.md",
        *(name for name, raw in OLD.items() if raw == b"mine"),
    }
    assert (hub.commits, hub.files(REPO) == OLD) == (1, branch != "main")


def test_a_job_that_overwrites_out_replaces_only_its_own_kind_of_repo(hub, llama, out):
    hub.add(REPO, OLD)
    words = ("convert", llama, out, "--method", "mean", "--allow-poor", "--overwrite", "--push")
    result = process(*words, REPO, "--kv-heads", 2, env=hub.env)
    assert (result.returncode, "push --overwrite" in result.stderr, hub.commits) == (2, True, 0)
    hub.add("me/new", {"README.md": b"---\nlicense: mit\n---\n"})
    for count in (2, 1):
        assert process(*words, "me/new", "--kv-heads", count, env=hub.env).returncode == 0
        assert json.loads(hub.files("me/new")["config.json"])["num_key_value_heads"] == count


def test_a_hub_source_is_protected_and_credited_across_conversions(hub, llama, out, tmp_path):
    terms = {"README.md": b"---\nlicense: mit\n---\n", "LICENSE": b"terms"}
    hub.add("me/source", files_of(llama) | terms)
    code = "import huggingface_hub as h; h.snapshot_download('me/source', ignore_patterns='[LR]*')"
    subprocess.run([sys.executable, "-c", code], env=hub.env, check=True)
    offline, mean = hub.env | {"HF_HUB_OFFLINE": "1"}, ("--method", "mean", "--kv-heads")
    assert process("convert", "me/source", out, *mean, 2, env=offline).returncode == 0
    assert process("push", out, REPO, "--allow-poor", env=hub.env).returncode == 0
    assert hub.files(REPO)["LICENSE"] == b"terms"
    assert b"license: mit" in hub.files(REPO)["README.md"]

    gqa_convert.convert(out, tmp_path / "again", kv_heads=1, method="mean")
    result = process("push", tmp_path / "again", "me/source", "--overwrite", env=hub.env)
    assert "is the source" in result.stderr


@pytest.mark.parametrize(
    ("token", "role", "why"),
    [("", "write", "no Hub token"), ("hf_wrong", "write", "(401)"), (None, "read", "only read")],
)
def test_credentials_are_checked_before_the_work(token, role, why, hub, llama, out):
    hub.role = role
    env = hub.env | ({} if token is None else {"HF_TOKEN": token})
    result = pool_and_push(llama, out, env)
    assert (result.returncode, why in result.stderr, out.exists()) == (2, True, False), (
        result.stderr
    )


def test_a_forbidden_push_keeps_the_local_model(hub, llama, pooled, out):
    hub.faults.append(("/commit", 403))
    result = pool_and_push(llama, out, hub.env)
    assert (result.returncode, "(403)" in result.stderr, "is safe in" in result.stderr) == (
        2,
        True,
        True,
    )
    assert same_weights(out, pooled)
    again = pool_and_push(llama, out, hub.env)
    assert (again.returncode, "already finished" in again.stderr, hub.commits) == (0, True, 1)


def test_a_recipe_goes_from_the_hub_through_its_gates_to_the_hub(hub, llama, text, tmp_path):
    hub.add(
        "me/source",
        files_of(llama)
        | {"README.md": b"---\nlicense: other\nlicense_name: ours\n---\nScores 99 on MMLU."},
    )
    recipe = (
        f"model: me/source\nout: out\nkv_heads: 2\ndata: {text}\ncalibration_tokens: "
        f"2k\nuptrain_tokens: 2k\npush: {REPO}\n"
    )
    (path := tmp_path / "recipe.yaml").write_text(recipe + "max_kl: 1e-9")
    assert process("run", path, env=hub.env).returncode == 3
    assert REPO not in hub.repos

    path.write_text(recipe + "max_kl: 9")
    for _ in range(2):
        result = process("run", path, env=hub.env)
        assert (result.returncode, hub.commits) == (0, 1), result.stderr
    card = hub.files(REPO)["README.md"].decode()
    assert (
        yaml.safe_load(card.split("---\n")[1]).items()
        >= {"base_model": "me/source", "license": "other", "license_name": "ours"}.items()
    )
    assert "MMLU" not in card
    code = (
        "import transformers as t; "
        f"print(t.AutoModelForCausalLM.from_pretrained('{REPO}').config.num_key_value_heads)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], env=hub.env, text=True) == "2\n"


def test_names_stay_text_in_markdown():
    from markdown_it import MarkdownIt

    name = "<img src=x> [a](http://b) *c* | `d` @e\n# f"
    html = (
        MarkdownIt("commonmark")
        .enable("table")
        .render(markdown([name, "- g", Table([name], [[name]])]))
    )
    assert not any(tag in html for tag in ("<img", "<a ", "<em", "<code", "<h1", "<li", "@e"))
    assert html.count("&lt;img src=x&gt; [a](http://b) *c* | `d`") == 3
