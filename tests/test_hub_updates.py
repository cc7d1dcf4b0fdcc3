"""Pushing to a repo again: edits made on the Hub, and open pull requests."""

import shutil
from types import SimpleNamespace

import pytest
from hf_xet import hash_files
from huggingface_hub import RepoFile
from loopback_hub import Pull
from tiny import edit_json

import gqa_convert
from gqa_convert.checkpoint import hub_calls
from gqa_convert.errors import RefusedError
from gqa_convert.hub.remote import Snapshot

REPO, PULL = "me/model", "refs/pr/1"
SETTINGS, TEMPLATE, WEIGHTS = "generation_config.json", "chat_template.jinja", "model.safetensors"
RELEASED_TITLE = "Add a grouped-query model made by gqa-convert"


@pytest.fixture(autouse=True)
def push(hub, pooled, out, monkeypatch):
    hub.serve_this_process(monkeypatch)
    monkeypatch.setattr(hub_calls, "time", SimpleNamespace(sleep=lambda _: None))
    shutil.copytree(pooled, out)
    return lambda folder=out, **options: gqa_convert.push(folder, REPO, allow_poor=True, **options)


@pytest.fixture
def other(llama, tmp_path):
    gqa_convert.convert(llama, tmp_path / "other", kv_heads=2, method="first")
    return tmp_path / "other"


def test_edits_outlive_every_later_push_and_local_changes_are_sent(push, hub, out):
    push()
    files, edits = hub.files(REPO), {"README.md": b"card", SETTINGS: b"{}", "NOTES.md": b"mine"}
    files |= edits
    del files["tokenizer_config.json"]
    for version in ("one", "two", "three"):
        (out / TEMPLATE).write_text(version)
        result = push()
        assert files.items() >= (edits | {TEMPLATE: version.encode()}).items()
        assert "tokenizer_config.json" not in files
        assert SETTINGS not in result.files
        edit_json(out / SETTINGS, note=version)
    files["additional_chat_templates/mine.jinja"] = b"mine"
    push(overwrite=True)
    assert files[SETTINGS] == (out / SETTINGS).read_bytes()
    assert files["additional_chat_templates/mine.jinja"] == b"mine"


def test_a_file_added_on_the_hub_is_not_replaced_by_a_later_local_one(push, hub, out):
    push()
    hub.files(REPO)[TEMPLATE] = b"theirs"
    edit_json(out / SETTINGS, top_k=3)
    push()
    (out / TEMPLATE).write_text("ours")
    push()
    assert hub.files(REPO)[TEMPLATE] == b"theirs"
    assert hub.files(REPO)[SETTINGS] == (out / SETTINGS).read_bytes()


def test_an_edit_made_during_a_push_is_kept(push, hub, out):
    push()
    edit_json(out / SETTINGS, top_k=3)
    hub.faults.append(("/commit/", lambda: hub.files(REPO).update({SETTINGS: b"{}"})))
    push()
    assert (hub.files(REPO)[SETTINGS], hub.faults) == (b"{}", [])


def test_a_jobs_overwrite_keeps_edits_to_the_same_model(push, hub, llama, out):
    push()
    hub.files(REPO)[SETTINGS] = b"{}"
    options = {"kv_heads": 2, "method": "mean", "allow_poor": True, "overwrite": True}
    gqa_convert.convert(llama, out, push=REPO, **options)
    assert hub.files(REPO)[SETTINGS] == b"{}"


@pytest.mark.parametrize("card_edited", [False, True])
def test_a_repo_from_the_first_release_is_known_by_its_weights(card_edited, push, hub, out):
    files = {path.name: path.read_bytes() for path in out.iterdir()}
    hub.add(REPO, files | {"gqa_convert.json": b"{}", "README.md": b"old"})
    hub.repos[REPO].record("main", RELEASED_TITLE)
    files = hub.files(REPO)
    if card_edited:
        files["README.md"] = b"edited"
        hub.repos[REPO].record("main", "Update README.md")
        files[TEMPLATE] = b"new"
        hub.repos[REPO].record("main", RELEASED_TITLE)
    files[SETTINGS] = b"{}"
    push()
    assert (b"kv_heads" in files["gqa_convert.json"], files[SETTINGS]) == (True, b"{}")
    assert files["README.md"].startswith(b"edited" if card_edited else b"---")


def test_other_weights_under_the_same_manifest_are_another_model(push, hub, other):
    push()
    hub.files(REPO)[WEIGHTS] = (other / WEIGHTS).read_bytes()
    with pytest.raises(RefusedError, match="already holds a model"):
        push()


def test_weights_are_recognised_by_their_xet_hash(out, other):
    [found] = hash_files([str(out / WEIGHTS)])
    file = RepoFile(path=WEIGHTS, size=found.file_size, oid="0" * 64, xetHash=found.hash)
    there = Snapshot(REPO, None, {WEIGHTS: file})
    assert [there.holds(WEIGHTS, one / WEIGHTS) for one in (out, other)] == [True, False]


def test_a_lost_answer_and_a_rerun_use_the_one_pull_request(push, hub):
    hub.faults.append(("/commit/", "drop after"))
    urls = {push(create_pr=True).url for _ in range(2)}
    assert (urls, hub.commits) == ({f"{hub.url}/{REPO}/discussions/1"}, 1)
    assert not hub.files(REPO)


def test_a_pull_request_is_updated_and_keeps_its_review_even_once_merged(push, hub, out):
    hub.add(REPO, {WEIGHTS: b"old"})
    push(create_pr=True, overwrite=True)
    repo = hub.repos[REPO]
    hub.files(REPO, PULL)[SETTINGS] = b"{}"
    repo.pulls[1].title = "Renamed"
    (out / TEMPLATE).write_text("one")
    push(create_pr=True, overwrite=True)
    assert hub.files(REPO, PULL).items() >= {SETTINGS: b"{}", TEMPLATE: b"one"}.items()

    hub.files(REPO, PULL)["README.md"] = b"reviewed"
    repo.pulls[1].title = RELEASED_TITLE
    repo.merge(1)
    assert push(create_pr=True).url == f"{hub.url}/{REPO}"
    (out / TEMPLATE).write_text("two")
    push()
    expected = {SETTINGS: b"{}", "README.md": b"reviewed", TEMPLATE: b"two"}
    assert (hub.files(REPO).items() >= expected.items(), len(repo.pulls)) == (True, 1)


def test_new_weights_go_to_the_open_pull_request_unless_it_was_edited(push, hub, other):
    push(create_pr=True)
    push(other, create_pr=True)
    assert hub.files(REPO, PULL)[WEIGHTS] == (other / WEIGHTS).read_bytes()
    hub.files(REPO, PULL)[SETTINGS] = b"{}"
    with pytest.raises(RefusedError, match=f"edits to {SETTINGS}"):
        push(create_pr=True)
    assert len(hub.repos[REPO].pulls) == 1


@pytest.mark.parametrize(
    "pull",
    [
        Pull(RELEASED_TITLE, "someone", "main"),
        Pull(RELEASED_TITLE, "me", "main", "closed"),
        Pull(RELEASED_TITLE, "me", "dev"),
        Pull("Mend the card", "me", "main"),
    ],
)
def test_other_pull_requests_are_left_alone(pull, push, hub):
    hub.add(REPO, {}, pulls={1: pull})
    for branch in ("dev", PULL):
        hub.repos[REPO].fork(branch, "main")
    assert push(create_pr=True).url.endswith("/discussions/2")
    assert not hub.files(REPO, PULL)
