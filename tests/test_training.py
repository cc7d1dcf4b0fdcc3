"""`uptrain`."""

import json
import shutil
import signal
import subprocess
import time
from dataclasses import replace

import pytest
import torch
from safetensors.torch import save_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tiny import (
    TEMPLATE,
    cli,
    command,
    launch,
    load,
    prose,
    read_json,
    same_weights,
    save_tiny,
    some_tokens,
    tensors,
)

import gqa_convert
from gqa_convert import RefusedError
from gqa_convert.architectures.model import open_model
from gqa_convert.checkpoint.source import open_source
from gqa_convert.runtime.activations import Batch
from gqa_convert.training import checkpoints
from gqa_convert.training.checkpoints import ValidationMetrics, no_regression
from gqa_convert.training.loss import TrainingLoss
from gqa_convert.training.models import load_models
from gqa_convert.training.precision import use_bf16_matmuls
from gqa_convert.training.trainer import Trainer


def pair_of(student, teacher, train):
    return load_models(
        *(open_model(open_source(one)) for one in (student, teacher)), train, torch.device("cpu")
    )


@pytest.mark.parametrize("distill", [True, False])
@pytest.mark.parametrize("recompute_above", [0, 999])
def test_the_chunked_loss_has_the_plain_gradient(
    distill, recompute_above, tmp_path, out, monkeypatch
):
    monkeypatch.setattr("gqa_convert.evaluation.scores._CHUNK_LOGITS", 1)
    source, tokens = save_tiny(tmp_path / "source", "llama/biased"), some_tokens(2, 50)
    gqa_convert.convert(source, out, kv_heads=2, method="mean")
    pair = pair_of(out, source, "all")
    surrogate, loss = TrainingLoss(
        pair if distill else replace(pair, teacher=None), recompute_above
    )(Batch(tokens), 1 / 98)
    surrogate.backward()

    student = load(out).requires_grad_()
    output, teacher_output = (
        student(tokens, labels=tokens),
        load(source)(tokens).logits[:, :-1].log_softmax(-1),
    )
    kl = (
        (teacher_output.exp() * (teacher_output - output.logits[:, :-1].log_softmax(-1)))
        .sum(-1)
        .mean()
    )
    (expected := kl if distill else output.loss).backward()
    assert loss / 98 == pytest.approx(expected.item(), rel=1e-3)
    for name, weight in student.named_parameters():
        torch.testing.assert_close(pair.trained[name].grad, weight.grad)


def test_frozen_weights_are_shared_and_trained_ones_are_fp32(tmp_path, out):
    source = save_tiny(tmp_path / "source", "gpt_neox", torch.float16)
    gqa_convert.convert(source, out, kv_heads=2, method="mean")
    pair = pair_of(out, source, "attention")
    theirs = dict(pair.teacher.module.named_parameters())
    for name, weight in pair.student.module.named_parameters():
        assert (
            (weight.data_ptr() == theirs[name].data_ptr())
            == ("self_attn" not in name)
            == (name not in pair.trained)
        )
    assert {weight.dtype for weight in pair.trained.values()} == {torch.float32}


@pytest.mark.parametrize(("row", "survives"), [("phi", True), ("gemma2", False)])
def test_bf16_is_used_only_where_predictions_survive_it(row, survives, tmp_path, out):
    """A large shift of all logits is harmless once removed, unless a cap acts on it."""
    source = save_tiny(tmp_path / "source", row, tie_word_embeddings=False)
    weights = tensors(source)
    weights["lm_head.weight"] += 10
    save_file(weights, source / "model.safetensors")
    gqa_convert.convert(source, out, kv_heads=2, method="mean")
    pair, batch = pair_of(out, source, "attention"), Batch(some_tokens(2, 50))
    exact = TrainingLoss(pair, 999)(batch, 1)[1].item()
    assert use_bf16_matmuls(pair, batch.tokens) == survives
    assert TrainingLoss(pair, 999)(batch, 1)[1].item() == pytest.approx(exact, rel=0.02)
    ours, theirs = (next(one.blocks[0].mlp.parameters()) for one in (pair.student, pair.teacher))
    assert ours.data_ptr() == theirs.data_ptr()
    assert ours.dtype == (torch.bfloat16 if survives else torch.float32)


@pytest.mark.parametrize(
    "loss", [{"long_score": 0.31}, {"copy": 0.86}, {"needles": 0.7}, {"stop": 0.5}]
)
def test_a_lower_kl_does_not_excuse_another_loss(loss):
    first = ValidationMetrics(score=0.2, long_score=0.3, copy=0.9, needles=1.0, stop=0.7)
    better = replace(first, score=0.1, copy=0.88, stop=0.66)
    assert no_regression(better, first, needles=18)
    assert not no_regression(replace(better, **loss), first, needles=18)


@pytest.mark.parametrize(
    ("stops", "teacher", "best"),
    [
        ((0.7, 0.7, 0.68), 0.8, 2),
        ((0.7, 0.7, 0.3), 0.8, 1),
        ((0.7, 0.3, 0.3), 0.8, 0),
        ((0.7, 0.3, 0.3), None, 0),
        ((0.3, 0.7, 0.3), 0.8, 1),
        ((0.7, 0.3, 0.3), 0.3, 2),
    ],
)
def test_the_best_state_still_stops(stops, teacher, best, pooled, text, out, monkeypatch):
    """Three validations at falling KL, with these chances of stopping."""
    real, chances, steps = Trainer.measure, iter(stops), []

    def measure(self):
        steps.append(self.state.step)
        stop = next(chances)
        return replace(
            real(self),
            stop_probability=stop,
            reference_stop_probability=teacher,
            stopping=teacher and stop / teacher,
        )

    monkeypatch.setattr(Trainer, "measure", measure)
    result = gqa_convert.uptrain(pooled, out, tokens=4096, data=[text])
    assert result.training.best_step == steps[best]


@pytest.mark.parametrize("digest", [None, "another suite"])
@pytest.mark.parametrize("saves", [1, 2])
def test_figures_from_another_suite_are_measured_again(
    digest, saves, pooled, text, out, tmp_path, monkeypatch
):
    options, save = {"tokens": 4096, "data": [text]}, checkpoints.save_state
    straight = gqa_convert.uptrain(pooled, tmp_path / "straight", **options).training
    count = iter(range(1, 9))

    def save_unbeatable_figures(folder, state, *rest):
        if next(count) == saves:
            first = ValidationMetrics(score=1e-9, copy=1.0)
            save(folder, replace(state, first=first, best_score=1e-10, suite=digest), *rest)
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(checkpoints, "save_state", save_unbeatable_figures)
        gqa_convert.uptrain(pooled, out, **options)
    resumed = gqa_convert.uptrain(pooled, out, **options).training
    assert straight.best_step == straight.steps
    assert resumed == straight
    assert same_weights(out, tmp_path / "straight")


def test_it_finds_its_teacher_and_keeps_type_history_and_frozen_weights(tmp_path, out):
    source = save_tiny(tmp_path / "source", "llama", torch.bfloat16, rms_norm_eps=2e-6)
    gqa_convert.convert(source, tmp_path / "mean", kv_heads=2, method="mean")
    result = gqa_convert.uptrain(tmp_path / "mean", out, tokens=4000)
    assert result.training.held_out_after < 0.9 * result.training.held_out_before
    before, after = tensors(tmp_path / "mean"), tensors(out)
    assert {one.dtype for one in after.values()} == {torch.bfloat16}
    assert all(
        torch.equal(before[name], one) == ("self_attn" not in name) for name, one in after.items()
    )
    assert [step["command"] for step in read_json(out / "gqa_convert.json")["steps"]] == [
        "convert",
        "uptrain",
    ]
    log = [json.loads(line) for line in (out / "training_log.jsonl").read_text().splitlines()]
    assert sum("loss" in line for line in log) == result.training.steps
    assert log[0]["held_out_kl"] == result.training.held_out_before

    shutil.rmtree(source)
    with pytest.raises(RefusedError, match="Add --teacher"):
        gqa_convert.uptrain(out, tmp_path / "more", tokens=4000)


def test_lm_needs_no_teacher_and_short_text_is_repeated(llama, text, out, tmp_path):
    (tmp_path / "short.txt").write_text(text.read_text()[:3000])
    result = cli(
        "uptrain",
        llama,
        out,
        "--tokens",
        "6k",
        "--loss",
        "lm",
        "--train",
        "all",
        "--data",
        tmp_path / "short.txt",
        "--json",
    )
    training = json.loads(result.stdout)["training"]
    assert training["measure"] == "loss"
    assert training["held_out_after"] < training["held_out_before"]
    assert f"used {training['data_repeats']:.1f} times" in result.stderr


def test_a_base_model_learns_chats_through_a_template_put_in_its_folder(pooled, out, tmp_path):
    student = shutil.copytree(pooled, tmp_path / "student")
    rows = [{"messages": [{"role": "user", "content": prose(40, seed)}]} for seed in range(40)]
    (chats := tmp_path / "chats.jsonl").write_text("\n".join(map(json.dumps, rows)))
    with pytest.raises(RefusedError, match=r"put a chat_template\.jinja"):
        gqa_convert.uptrain(student, out, tokens=2000, data=[chats])
    (student / "chat_template.jinja").write_text(TEMPLATE)
    assert gqa_convert.uptrain(student, out, tokens=2000, data=[chats]).training.best_step
    assert (out / "chat_template.jinja").read_text() == TEMPLATE


def test_a_tracker_gets_the_log(pooled, text, out):
    result = gqa_convert.uptrain(pooled, out, tokens=999, data=[text], tracker="tensorboard")
    events = EventAccumulator(f"{out}.logs/gqa-convert").Reload()
    assert len(events.Scalars("loss")) == result.training.steps


def test_a_diverging_run_returns_its_input(fitted, text, out):
    result = gqa_convert.uptrain(fitted, out, tokens=4000, data=[text], learning_rate=10)
    assert result.training.best_step == 0
    assert same_weights(out, fitted)


def test_a_nan_stops_the_run_with_the_best_state(pooled, text, out, monkeypatch):
    real, calls = TrainingLoss.forward, iter(range(999))
    monkeypatch.setattr(
        TrainingLoss,
        "forward",
        lambda self, batch, scale: real(self, batch, scale if next(calls) < 20 else torch.nan),
    )
    result = gqa_convert.uptrain(pooled, out, tokens=4096, data=[text])
    assert (result.training.best_step, result.training.stopped_early) == (
        16,
        "the loss was not finite",
    )
    assert result.quality.kl == pytest.approx(result.training.held_out_after, rel=5e-3)


@pytest.mark.parametrize(
    ("number", "status"), [(signal.SIGTERM, 130), (signal.SIGINT, 130), (signal.SIGKILL, -9)]
)
def test_a_stopped_run_resumes_to_the_same_weights(number, status, pooled, text, out, tmp_path):
    flags = ("--tokens", "40k", "--data", text)
    folder = tmp_path / "out.work" / "training"
    awaited = folder / ("state.safetensors" if number == signal.SIGKILL else "training_log.jsonl")
    with subprocess.Popen(
        command("uptrain", pooled, out, *flags),
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # noqa: PLW1509
    ) as run:
        while run.poll() is None and not (awaited.exists() and awaited.stat().st_size):
            time.sleep(0.01)
        run.send_signal(number)
    assert (run.returncode, out.exists(), (folder / "state.safetensors").exists()) == (
        status,
        False,
        True,
    )
    for target in (out, tmp_path / "straight"):
        assert cli("uptrain", pooled, target, *flags).exit_code == 0
    assert same_weights(out, tmp_path / "straight")
    assert (
        len(
            {
                (one / "training_log.jsonl").read_text().count("\n")
                for one in (out, tmp_path / "straight")
            }
        )
        == 1
    )


def test_a_process_that_cannot_see_the_work_folder_stops_the_run(pooled, text, out, tmp_path):
    (script := tmp_path / "elsewhere.py").write_text(
        "import os, gqa_convert.training.distributed as task, gqa_convert.cli.app as app\n"
        "if os.environ['RANK'] == '1': task.TEXT = 'absent'\n"
        "app.main()"
    )
    run = launch(script, "uptrain", pooled, out, "--tokens", "999", "--data", text, "--device=cpu")
    assert (run.returncode, "Some machines cannot see" in run.stderr) == (1, True), run.stderr


def test_two_processes_train_as_one_does(llama, text, out, tmp_path, monkeypatch):
    # In fp32 on any CPU, since bf16's rounding would hide a small error in the averaging.
    monkeypatch.setattr("gqa_convert.training.trainer.has_fast_bf16", lambda _: False)
    (script := tmp_path / "fp32.py").write_text(
        "import gqa_convert.training.trainer as trainer, gqa_convert.cli.app as app\n"
        "trainer.has_fast_bf16 = lambda _: False\n"
        "app.main()"
    )
    flags = [
        "--kv-heads",
        2,
        "--method",
        "mean",
        "--uptrain-tokens",
        2432,
        "--batch-tokens",
        384,
        "--data",
        text,
        "--train",
        "all",
        "--device=cpu",  # two processes cannot share a machine's only GPU
        "--json",
    ]
    two = launch(script, *map(str, ("convert", llama, out, *flags)))
    assert two.returncode == 0, two.stderr
    one = cli("convert", llama, tmp_path / "one", *flags)
    assert json.loads(two.stdout)["quality"]["kl"] == pytest.approx(
        json.loads(one.stdout)["quality"]["kl"], rel=1e-3
    )
    assert json.loads(two.stdout)["training"]["best_step"]
    torch.testing.assert_close(tensors(out), tensors(tmp_path / "one"), atol=1e-4, rtol=0)


def test_what_cannot_work_is_refused_first(pooled, text, out, monkeypatch):
    with pytest.raises(RefusedError, match="tracker nope is not installed"):
        gqa_convert.uptrain(pooled, out, tokens=999, tracker="nope")
    monkeypatch.setattr("gqa_convert.runtime.hardware.free_memory", lambda *_, **__: 10**6)
    with pytest.raises(RefusedError, match=r"Uptraining needs.*--train attention"):
        gqa_convert.uptrain(pooled, out, tokens=999, data=[text], train="all")


@pytest.mark.parametrize("name", ["Megatron-LM", "DeepSpeed"])
def test_a_launcher_that_splits_weights_is_refused_first(name, llama, text, out, monkeypatch):
    monkeypatch.setenv(f"ACCELERATE_USE_{name.upper().replace('-', '_')}", "true")
    with pytest.raises(RefusedError, match=name):
        gqa_convert.convert(llama, out, kv_heads=2, uptrain_tokens=999, data=text)
    assert not list(out.parent.iterdir())


def test_the_launchers_precision_and_accumulation_change_nothing(
    pooled, text, out, tmp_path, monkeypatch
):
    gqa_convert.uptrain(pooled, tmp_path / "plain", tokens=999, data=text)
    monkeypatch.setenv("ACCELERATE_GRADIENT_ACCUMULATION_STEPS", "3")
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "fp16")
    gqa_convert.uptrain(pooled, out, tokens=999, data=text)
    assert same_weights(out, tmp_path / "plain")
