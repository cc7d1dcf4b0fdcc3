"""No secret is pushed, and nothing that the model uses is changed to that end."""

import json
import shutil

import pytest
from tiny import edit_json, read_json

import gqa_convert
from gqa_convert.checkpoint.manifest import read_manifest
from gqa_convert.errors import RefusedError
from gqa_convert.hub.scrubbing import redacted, scrubbed

TOKEN = "hf_" + "aB3" * 11
NOTES = [
    ["a.txt", "/data/SECRET/b.txt"],
    [[{"files": ["~/SECRET"]}]],
    {"hub": {"auth": {"access_token": "SECRET"}}},
    {"env": {"WANDB_API_KEY": "SECRET"}},
    {"credentials": {"user": "SECRET"}},
    {"/mnt/SECRET/a": 0.5},
    {"output_dir": "runs/SECRET"},
    "https://me:SECRET@example.org/repo",
    "https://example.org/a?x=1&token=SECRET",
    "python train.py --hub_token SECRET --fast",
    ["train.py", "--api-key", "SECRET"],
    "HF_TOKEN=SECRET python train.py",
    "train.py --out=/scratch/SECRET/run",
    '{"password": "SECRET"}',
    "Authorization: Bearer SECRET",
    "C:\\Users\\SECRET\\model",
    "/My Drive/SECRET",
    "s3://SECRET/corpus",
    f"made with {TOKEN}SECRET today",
]
USED = {
    "chat_template": "Files are in /mnt/data/ or /home/user/a. Send token={{ t }} as Bearer X.",
    "additional_special_tokens": ["/usr/bin/", "C:\\a\\b", "</s>"],
    "added_tokens_decoder": {"9": {"content": "/a/b/"}},
    "image_token": "/img/start/",
    "stop_strings": ["/end/now", "password:"],
    "split": r"(?i:\s+|'s)|[^\r\n\p{L}]?\w+/\d+/|\\s\\w",
    "vocab_file": "words.tiktoken",
    "homepage": "https://example.org/a/b?page=2",
}


def published(folder, name, content):
    (folder / name).write_text(content if isinstance(content, str) else json.dumps(content))
    result = scrubbed(name, folder / name, folder)
    return result if isinstance(result, bytes) else result.read_bytes()


@pytest.mark.parametrize("name", ["config.json", "tokenizer_config.json", "generation_config.json"])
def test_notes_lose_their_secrets_at_any_depth(name, tmp_path):
    for note in NOTES:
        raw = published(tmp_path, name, {"a": note, "b": [{"c": note, "size": 3}], "d": "x/y"})
        clean = json.loads(raw)
        assert b"SECRET" not in raw, note
        assert (clean["b"][0]["size"], clean["d"]) == (3, "x/y")


def test_text_that_the_model_uses_is_sent_as_it_is(tmp_path):
    vocabulary = {"/home/travis/": 0, "/usr/lib/": 1, "token": 2, "hf_": 3, "://": 4, "a:b@c": 5}
    for name, content in {
        "tokenizer_config.json": json.dumps(USED),
        "tokenizer.json": json.dumps({"model": {"vocab": vocabulary}}),
        "merges.txt": "/home/ travis/\ntoken izer\n",
        "chat_template.jinja": USED["chat_template"],
        "tokenization_x.py": "def load(token=None):\n    return get(token=token)\n",
    }.items():
        assert published(tmp_path, name, content) == content.encode()


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("tokenizer.json", {"added_tokens": [{"content": f"\n{TOKEN}"}]}),
        ("tokenizer_config.json", {"chat_template": "Call https://me:hunter2@example.org"}),
        ("tokenizer_config.json", {"chat_template": "See C:\\Users\\nina\\notes"}),
        ("generation_config.json", {"stop_strings": [TOKEN]}),
        ("chat_template.jinja", "{# from /home/nina/run #}"),
        ("tokenization_x.py", 'API_KEY = "0123456789abcdef0123456789abcdef"'),
        ("NOTICE", "Fetched with a-mirrors-own-word"),
        ("vocab.txt", "FOLDER/corpus.txt"),
    ],
)
def test_a_secret_that_cannot_be_removed_stops_the_push(name, content, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "a-mirrors-own-word")
    if isinstance(content, str):
        content = content.replace("FOLDER", str(tmp_path))
    with pytest.raises(RefusedError, match=f"^{name} holds") as raised:
        published(tmp_path, name, content)
    assert TOKEN not in str(raised.value)


def test_an_ordinary_manifest_is_unchanged(fitted):
    manifest = read_manifest(fitted / "gqa_convert.json")
    assert redacted(manifest) == manifest


def test_the_manifest_the_card_and_nested_files_are_covered(hub, pooled, out, monkeypatch):
    hub.serve_this_process(monkeypatch)
    path = shutil.copytree(pooled, out) / "gqa_convert.json"
    manifest = read_json(path)
    manifest["steps"][0]["settings"]["text_column"] = "/data/SECRET/a"
    source = manifest["source"] | {"name": f"{TOKEN}SECRET"}
    licence = {"license_link": "https://example.org/terms?token=SECRET"}
    edit_json(path, source=source, licence=licence, steps=manifest["steps"])
    (template := out / "additional_chat_templates" / "tools.jinja").parent.mkdir()
    template.write_text(TOKEN)
    with pytest.raises(RefusedError, match=r"additional_chat_templates/tools\.jinja holds"):
        gqa_convert.push(out, "me/model", allow_poor=True)
    assert not hub.repos

    template.unlink()
    gqa_convert.push(out, "me/model", allow_poor=True)
    files = hub.files("me/model")
    assert [name for name, raw in files.items() if b"SECRET" in raw] == []
    path.write_bytes(files[path.name])
    assert read_manifest(path).kv_heads == 2
