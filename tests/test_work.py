"""Nothing is lost: interruptions, full disks, rival runs and `--overwrite`."""

import os
import resource
import shutil
from collections import namedtuple
from contextlib import contextmanager
from dataclasses import dataclass

import pytest
from filelock import FileLock
from tiny import cli, process, read_json, same_weights

import gqa_convert
from gqa_convert import RefusedError
from gqa_convert.options import Convert
from gqa_convert.planning.planner import plan_convert
from gqa_convert.validation import option

MEAN = {"kv_heads": 2, "method": "mean"}


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


class Interrupter(gqa_convert.Listener):
    """Presses Ctrl-C once a stage has come this far."""

    def __init__(self, stage, share):
        self.stage, self.share, self.notes = stage, share, []

    def note(self, message):
        self.notes.append(message)

    @contextmanager
    def task(self, name, total, done):
        def advance(amount=1, detail=""):
            nonlocal done
            done += amount
            if name == self.stage and done >= self.share * total:
                raise KeyboardInterrupt

        yield advance


def test_an_existing_out_needs_overwrite_and_must_be_ours(llama, pooled, out):
    out.mkdir()
    (out / "thesis.txt").write_text("precious")
    with pytest.raises(RefusedError, match="not an output"):
        gqa_convert.convert(llama, out, overwrite=True, **MEAN)
    assert contents(out) == {"thesis.txt": b"precious"}
    shutil.copytree(pooled, out, dirs_exist_ok=True)
    with pytest.raises(RefusedError, match="--overwrite"):
        gqa_convert.convert(llama, out, **MEAN)
    with pytest.raises(RefusedError, match=r"also holds thesis\.txt"):
        gqa_convert.convert(llama, out, overwrite=True, **MEAN)
    (out / "thesis.txt").rename(out / "chat_template.jinja")
    with pytest.raises(RefusedError, match="also holds chat_template"):
        gqa_convert.convert(llama, out, overwrite=True, **MEAN)
    (out / "chat_template.jinja").unlink()
    gqa_convert.convert(llama, out, kv_heads=1, method="mean", overwrite=True)
    assert read_json(out / "config.json")["num_key_value_heads"] == 1


@pytest.mark.parametrize(
    "relation", ["same", "link", "holds", "inside", "linked files", "holds data"]
)
def test_overwrite_never_reaches_an_input(relation, pooled, out, tmp_path):
    shutil.copytree(pooled, out)
    source, target, data = out, out, []
    if relation == "link":
        (target := tmp_path / "alias").symlink_to(out)
    elif relation == "holds":
        source = shutil.copytree(pooled, out / "inner")
    elif relation == "inside":
        target = out / "inner"
    elif relation == "linked files":
        source = shutil.copytree(out, tmp_path / "links", copy_function=os.symlink)
    elif relation == "holds data":
        source, data = pooled, [out / "config.json"]
    with pytest.raises(RefusedError, match=r"replace the input|inside the source"):
        gqa_convert.convert(source, target, kv_heads=1, method="mean", overwrite=True, data=data)
    assert same_weights(out, pooled)


@pytest.mark.parametrize("finished", [False, True])
def test_a_strangers_work_folder_is_left_alone(finished, llama, out, tmp_path):
    if finished:
        gqa_convert.convert(llama, out, **MEAN)
    (tmp_path / "out.work").mkdir()
    (tmp_path / "out.work" / "notes").write_text("mine")
    with pytest.raises(RefusedError, match="not this program's"):
        gqa_convert.convert(llama, out, restart=not finished, **MEAN)
    assert contents(tmp_path / "out.work") == {"notes": b"mine"}


def test_an_empty_out_is_used_but_not_the_current_folder_or_a_file(llama, out, monkeypatch):
    out.mkdir()
    with monkeypatch.context() as patch, pytest.raises(RefusedError, match="current folder"):
        patch.chdir(out)
        gqa_convert.convert(llama, ".", **MEAN)
    gqa_convert.convert(llama, out, **MEAN)
    with pytest.raises(RefusedError, match="not a folder that you can write"):
        gqa_convert.convert(llama, out / "config.json" / "x", dry_run=True, **MEAN)


def test_a_second_run_on_the_same_out_is_refused(llama, out, tmp_path):
    with FileLock(tmp_path / "out.work" / "gqa-convert.lock", preserve_lock_file=True):
        result = process("convert", llama, out, "--kv-heads", 2, "--method", "mean")
    assert (result.returncode, "Another run" in result.stderr) == (2, True)
    gqa_convert.convert(llama, out, **MEAN)
    assert [path.name for path in tmp_path.iterdir()] == ["out"]


def test_too_little_disk_is_refused(llama, out, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: namedtuple("Usage", "free")(1000))
    with pytest.raises(RefusedError, match="MB are free"):
        gqa_convert.convert(llama, out, **MEAN)


def test_a_disk_that_fills_keeps_the_earlier_output(llama, pooled, out):
    shutil.copytree(pooled, out)
    words = ("convert", llama, out, "--kv-heads", 1, "--method", "mean", "--overwrite")
    result = process(
        *words, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (20_000,) * 2)
    )
    assert (result.returncode, "disk is full" in result.stderr) == (1, True)
    assert contents(out) == contents(pooled)
    assert cli(*words).exit_code == 0


def test_a_kill_at_any_rename_or_removal_loses_nothing(llama, pooled, fitted, text, tmp_path):
    """A copy of the folder taken just before a call is what a kill there would leave."""
    live, snapshots, busy = tmp_path / "live", [], False
    shutil.copytree(pooled, live / "out")
    options = {"kv_heads": 2, "data": [text], "calibration_tokens": 4096, "overwrite": True}

    def snapshotting(call):
        def wrapped(*args, **kwargs):
            nonlocal busy
            if not busy:
                busy = True
                snapshots.append(shutil.copytree(live, tmp_path / str(len(snapshots))))
                busy = False
            return call(*args, **kwargs)

        return wrapped

    with pytest.MonkeyPatch.context() as patch:
        for name in ("rename", "replace", "rmdir"):
            patch.setattr(os, name, snapshotting(getattr(os, name)))
        gqa_convert.convert(llama, live / "out", **options)
    assert len(snapshots) > 15
    for folder in snapshots:
        out = folder / "out"
        assert not out.exists() or same_weights(out, pooled) or same_weights(out, fitted)
        gqa_convert.convert(llama, out, **options)
        assert same_weights(out, fitted)
        assert [path.name for path in folder.iterdir()] == ["out"]


def test_fit_continues_from_its_last_block(llama, fitted, text, out, tmp_path):
    options = {"kv_heads": 2, "data": [text], "calibration_tokens": 4096}
    with pytest.raises(KeyboardInterrupt), gqa_convert.listening(Interrupter("Fitting", 0.7)):
        gqa_convert.convert(llama, out, **options)
    assert not out.exists()
    with pytest.raises(RefusedError, match="differs in --effort, --seed"):
        gqa_convert.convert(llama, out, seed=1, effort="quick", dry_run=True, **options)
    # A restarted machine has a fresh copy of the source.
    copy = shutil.copytree(llama, tmp_path / "copy", copy_function=shutil.copyfile)
    with gqa_convert.listening(listener := Interrupter("", 0)):
        gqa_convert.convert(copy, out, **options)
    assert listener.notes == ["Continuing after block 1 of 2."]
    assert same_weights(out, fitted)


def test_a_failed_gate_keeps_the_model_for_another_gate(llama, pooled, text, out, tmp_path):
    words = ("convert", llama, out, "--kv-heads", 2, "--method", "mean", "--data", text)
    failed = cli(*words, "--max-kl", 1e-6, "--report", tmp_path / "report.md")
    assert failed.exit_code == 3
    assert "Perplexity" in failed.stdout
    assert "failed --max-kl by" in failed.stderr
    assert "FAILED" in (tmp_path / "report.md").read_text()
    assert not out.exists()
    kept = (tmp_path / "out.work" / "model" / "model.safetensors").stat().st_ino
    assert cli(*words, "--seed", 5, "--max-kl", 99).exit_code == 2
    assert cli(*words, "--max-kl", 99).exit_code == 0
    assert (out / "model.safetensors").stat().st_ino == kept
    assert same_weights(out, pooled)


def test_restart_discards_work(llama, text, out):
    with pytest.raises(gqa_convert.GateError):
        gqa_convert.convert(llama, out, data=[text], max_kl=0, **MEAN)
    assert gqa_convert.convert(llama, out, kv_heads=1, method="first", restart=True).kv_heads == 1
    assert read_json(out / "config.json")["num_key_value_heads"] == 1


@pytest.mark.parametrize(("method", "before"), [("fit", 0), ("fit", 512), ("mean", 0)])
def test_more_uptraining_after_a_failed_gate_reuses_the_merge(
    method, before, llama, text, out, tmp_path
):
    options = {"kv_heads": 2, "method": method, "data": text, "calibration_tokens": 1024}
    with pytest.raises(gqa_convert.GateError):
        gqa_convert.convert(llama, out, uptrain_tokens=before, max_kl=0, **options)
    with gqa_convert.listening(Interrupter("Fitting", 0)):
        gqa_convert.convert(llama, out, uptrain_tokens=2048, **options)
    gqa_convert.convert(llama, tmp_path / "straight", uptrain_tokens=2048, **options)
    assert same_weights(out, tmp_path / "straight")


def test_unfinished_uptraining_is_not_dropped_for_other_settings(llama, text, out):
    with pytest.raises(KeyboardInterrupt), gqa_convert.listening(Interrupter("Uptraining", 0.9)):
        gqa_convert.convert(llama, out, data=text, uptrain_tokens=2048, **MEAN)
    with pytest.raises(RefusedError, match="differs in --uptrain-tokens"):
        gqa_convert.convert(llama, out, data=text, uptrain_tokens=4096, **MEAN)


def test_an_option_that_a_later_release_adds_orphans_nothing(llama, text, out):
    @dataclass(frozen=True)
    class Later(Convert):
        novelty: int = option(7, "A new option.")

    with pytest.raises(gqa_convert.GateError):
        gqa_convert.convert(llama, out, data=text, max_kl=0, **MEAN)
    with pytest.raises(RefusedError, match="differs in --novelty"):
        plan_convert(Later(llama, out, 8, data=text, **MEAN))
    assert not plan_convert(Later(llama, out, data=text, **MEAN)).finished
    gqa_convert.convert(llama, out, data=text, **MEAN)
    assert plan_convert(Later(llama, out, data=text, **MEAN), "recipe").finished


def test_overwrite_spares_a_file_added_in_a_subfolder(llama, out, tmp_path):
    templates = shutil.copytree(llama, tmp_path / "source") / "additional_chat_templates"
    templates.mkdir()
    (templates / "tools.jinja").write_text("theirs")
    for _ in range(2):
        gqa_convert.convert(templates.parent, out, overwrite=True, **MEAN)
    (out / templates.name / "mine.jinja").write_text("mine")
    with pytest.raises(RefusedError, match=r"also holds additional_chat_templates/mine\.jinja,"):
        gqa_convert.convert(templates.parent, out, overwrite=True, **MEAN)
