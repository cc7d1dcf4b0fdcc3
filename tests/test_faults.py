"""Kills, full disks and rival runs, at seeded points of every command that writes."""

import errno
import itertools
import os
import random
import shutil
import signal
import sys

import pytest
from test_work import contents
from tiny import cli, same_weights

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork")
KILLS = 25
FULL_DISKS = 5


def words_for(command, llama, pooled, text, folder):
    out, fit = folder / "out", ("--data", text, "--context", 64, "--calibration-tokens", 1024)
    folder.mkdir()
    (folder / "r.yaml").write_text(
        f"model: {llama}\nout: out\nkv_heads: 2\nmethod: mean\ndata: {text}\nuptrain_tokens: 256"
    )
    return {
        "convert": ("convert", llama, out, "--kv-heads", 2, *fit),
        "uptrain": ("uptrain", pooled, out, "--tokens", 2048, "--data", text),
        "sweep": ("sweep", llama, out, "--effort", "quick", *fit),
        "run": ("run", folder / "r.yaml"),
    }[command]


def start(words, folder, at_step):
    """Fork the command, which spares each run its imports. `at_step` hears of each file access."""
    if child := os.fork():
        return child
    steps, status = itertools.count(), 99

    def hook(event, args):
        if event.startswith(("open", "os.", "shutil.")) and str(folder / "out") in str(args[:2]):
            at_step(next(steps), event == "os.mkdir" or (event == "open" and args[2] & os.O_CREAT))

    try:
        sys.addaudithook(hook)
        status = cli(*words).exit_code
    finally:
        os._exit(status)


def status_of(child):
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def model_in(folder):
    return next(folder.glob("out/**/config.json")).parent


@pytest.mark.parametrize("command", ["convert", "uptrain", "sweep", "run"])
def test_a_rerun_mends_any_fault(command, llama, pooled, text, tmp_path):
    before = contents(llama), contents(pooled)
    whole, counted, log = tmp_path / "whole", tmp_path / "counted", tmp_path / "steps"
    assert cli(*words_for(command, llama, pooled, text, whole)).exit_code == 0

    def note(_, creates):
        with log.open("a") as file:
            file.write("w" if creates else "r")

    assert status_of(start(words_for(command, llama, pooled, text, counted), counted, note)) == 0
    steps, pick = log.read_text(), random.Random(command)
    writes = [index for index, kind in enumerate(steps) if kind == "w"]
    faults = [(point, True) for point in pick.sample(range(len(steps)), KILLS)]
    faults += [(point, False) for point in pick.sample(writes, FULL_DISKS)]

    for point, kill in faults:
        folder = tmp_path / "faulty"
        words = words_for(command, llama, pooled, text, folder)

        def fault(step, creates, point=point, kill=kill):
            if step == point and kill:
                os.kill(os.getpid(), signal.SIGKILL)
            if step >= point and creates:
                raise OSError(errno.ENOSPC, "No space left on device")

        assert status_of(start(words, folder, fault)) == (-9 if kill else 1), point
        done = (folder / "out").exists()
        assert not done or same_weights(model_in(folder), model_in(whole)), point
        if not done or (folder / "out.work").exists():
            assert (result := cli(*words)).exit_code == 0, (point, result.output)
        assert same_weights(model_in(folder), model_in(whole)), point
        assert {path.name for path in folder.iterdir()} == {"out", "r.yaml"}, point
        shutil.rmtree(folder)
    assert (contents(llama), contents(pooled)) == before


@pytest.mark.parametrize("command", ["convert", "uptrain", "sweep"])
def test_of_two_runs_at_once_one_is_refused(command, llama, pooled, text, tmp_path):
    whole, folder = tmp_path / "whole", tmp_path / "both"
    assert cli(*words_for(command, llama, pooled, text, whole)).exit_code == 0
    words = words_for(command, llama, pooled, text, folder)
    rivals = [start(words, folder, lambda *_: None) for _ in range(2)]
    assert sorted(map(status_of, rivals)) == [0, 2]
    assert same_weights(model_in(folder), model_in(whole))
