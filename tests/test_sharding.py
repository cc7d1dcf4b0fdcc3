"""Uptraining with the trained weights sharded over processes. Two processes run this file."""

import json
import os
import signal
import sys
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from accelerate.utils import patch_environment
from emulated_gpu import emulated_gpus
from tiny import launch, prose, read_json, save_sparse_llama, save_tiny, tensors

import gqa_convert
from gqa_convert import RefusedError
from gqa_convert.architectures.model import model_at
from gqa_convert.checkpoint.header import read_header
from gqa_convert.data.mixture import MixturePlan
from gqa_convert.planning.resources import training_needs
from gqa_convert.training.models import ActivationBudget
from gqa_convert.training.update import Updater


def uptrain(folder, job, out, stop_at=None):
    """Three windows a step, which two processes cannot share equally, and at last only one."""
    options = {"tokens": 22 * 64, "batch_tokens": 3 * 64, "seq_len": 64, "context": 64}
    if job != "lm":
        options |= {"data": folder / "text.txt"}
    else:
        options |= {"data": folder / "chats.jsonl", "loss": "lm", "train": "all"}
    real, seen = Updater.step, SimpleNamespace(steps=[], held=None)

    def step(self, state, *rest):
        if state.step == stop_at:
            signal.raise_signal(signal.SIGTERM)
        found = real(self, state, *rest)
        states = map(self.optimizers.state, self._models.trained.values())
        moments = [one.get("exp_avg", one.get("momentum")) for one in states]
        held = sum(getattr(one, "to_local", one.detach)().numel() for one in moments)
        seen.held = held / sum(one.numel() for one in moments)
        seen.steps.append(state.step)
        return found

    # In fp32 on any CPU, since bf16's rounding would hide a small error in the averaging.
    with (
        mock.patch("gqa_convert.training.trainer.has_fast_bf16", lambda _: False),
        mock.patch.object(Updater, "step", step),
        mock.patch("gqa_convert.planning.planner._is_fitted", lambda _: job == "muon"),
    ):
        gqa_convert.uptrain(folder / "pooled", folder / out, device="cpu", max_kl=99, **options)
    return vars(seen)


def on_two_processes(folder):
    rank = int(os.environ["RANK"])
    # One process recomputes its activations and the other keeps them.
    ActivationBudget.longest_kept = lambda *_: 999 * rank
    seen = {"whole": uptrain(folder, "lm", "whole")}
    with patch_environment(ACCELERATE_USE_FSDP="true"):
        seen["distill"] = uptrain(folder, "distill", "distill")
        seen["muon"] = uptrain(folder, "muon", "muon")
        seen["one, then two"] = uptrain(folder, "lm", "one, then two")
        with pytest.raises(KeyboardInterrupt):
            uptrain(folder, "lm", "two, then one", stop_at=3 if rank else None)
    (folder / f"seen-{rank}.json").write_text(json.dumps(seen))


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """The embeddings are tied, and their rows do not divide by two."""
    folder = tmp_path_factory.mktemp("sharding")
    source = save_tiny(folder / "source", "llama/biased", chat=True, vocab_size=265)
    gqa_convert.convert(source, folder / "pooled", kv_heads=2, method="mean", device="cpu")
    (folder / "text.txt").write_text(prose(3000))
    # Some windows lie wholly within a prompt, and have nothing to score.
    turns = [
        {"user": prose(4 + seed % 4 * 8, seed), "assistant": prose(4, -seed)} for seed in range(99)
    ]
    rows = [[{"role": role, "content": text} for role, text in one.items()] for one in turns]
    (folder / "chats.jsonl").write_text("\n".join(json.dumps({"messages": one}) for one in rows))
    for job in ("distill", "muon", "lm"):
        uptrain(folder, job, f"{job} on one")
    with pytest.raises(KeyboardInterrupt):
        uptrain(folder, "lm", "one, then two", stop_at=4)
    run = launch(__file__, folder)
    assert run.returncode == 0, run.stderr
    return folder


def assert_same_run(ours, theirs):
    logs = [
        [json.loads(line) | {"tokens_per_second": 0} for line in text.splitlines()]
        for text in ((one / "training_log.jsonl").read_text() for one in (ours, theirs))
    ]
    torch.testing.assert_close(*logs, atol=1e-6, rtol=1e-4)
    torch.testing.assert_close(tensors(ours), tensors(theirs), atol=1e-4, rtol=0)
    before = tensors(ours.parent / "pooled")
    assert max((one - before[name]).abs().max() for name, one in tensors(ours).items()) > 5e-3


@pytest.mark.parametrize(
    ("name", "job", "steps", "held"),
    [
        ("distill", "distill", 8, 0.5),
        ("muon", "muon", 8, 0.5),
        ("whole", "lm", 8, 1),
        ("one, then two", "lm", 3, 0.5),
    ],
)
def test_two_processes_update_as_one_does(name, job, steps, held, runs):
    assert_same_run(runs / name, runs / f"{job} on one")
    for rank in (0, 1):
        seen = read_json(runs / f"seen-{rank}.json")[name]
        assert (len(seen["steps"]), seen["held"]) == (steps, pytest.approx(held, abs=0.01))


def test_a_sharded_run_that_one_process_stops_resumes_on_one(runs):
    state = read_header(runs / "two, then one.work" / "training" / "state.safetensors")
    assert state["exp_avg/model.embed_tokens.weight"].shape == (265, 32)
    assert uptrain(runs, "lm", "two, then one")["steps"] == [6, 7, 8]
    assert_same_run(runs / "two, then one", runs / "lm on one")


@contextmanager
def launched_on(processes, gigabytes):
    with (
        emulated_gpus(memory=gigabytes * 10**9),
        mock.patch("torch.distributed.is_initialized", lambda: True),
        mock.patch("torch.distributed.get_world_size", lambda: processes),
    ):
        yield


LLAMAS = {
    "7B": {},
    "13B": {
        "num_hidden_layers": 40,
        "num_attention_heads": 40,
        "hidden_size": 5120,
        "intermediate_size": 13824,
    },
}


@pytest.mark.parametrize("train", ["attention", "all"])
@pytest.mark.parametrize("size", LLAMAS)
def test_eight_cards_are_enough_and_shard_only_what_does_not_fit(size, train, tmp_path):
    model = model_at(save_sparse_llama(tmp_path, **LLAMAS[size]))
    student = replace(model.spec, attention=replace(model.spec.attention, kv_heads=8))
    mixture = MixturePlan(10**8, 2048, 4096, 4096, 0, True, True)
    job = (model, student, model, train, mixture, torch.device("cuda"))
    with launched_on(8, 80):
        _, memory, *_, sharded = training_needs(*job)
    assert sharded == ((size, train) != ("7B", "attention"))
    assert 2 * model.parameters < memory < 80 * 10**9
    with launched_on(8, 12), pytest.raises(RefusedError, match="Use no launcher"):
        training_needs(*job)


if __name__ == "__main__":
    on_two_processes(Path(sys.argv[1]))
