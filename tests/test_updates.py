"""What goes into an update of uptraining, and how a run is extended."""

from random import Random

import pytest
import torch
from emulated_gpu import emulated_gpus
from test_conversations import talk, write_rows
from test_training import pair_of
from tiny import prose, same_weights, save_tiny, some_tokens

import gqa_convert
from gqa_convert.architectures.model import model_at
from gqa_convert.data.mixture import MixtureDataset, MixturePlan
from gqa_convert.data.roles import MarkedText
from gqa_convert.data.text_source import TextSource
from gqa_convert.planning.budgets import windows_per_step
from gqa_convert.runtime.activations import Batch, stacked
from gqa_convert.training import trainer
from gqa_convert.training.loss import TrainingLoss
from gqa_convert.training.token_clipping import clipped_modules, clipping_tokens
from gqa_convert.training.update import Updater


def test_a_plan_counts_its_windows_without_listing_them():
    random = Random(0)
    for _ in range(500):
        length, context = random.choice([32, 64]), random.choice([64, 128, 200, 512])
        flags = (random.random() < 0.5, random.random() < 0.8)
        plan = MixturePlan(random.randint(64, 9000), length, context, context, 0, *flags)
        assert plan.windows == len(MixtureDataset(torch.zeros(1), None, plan)), plan


def test_one_token_cannot_outweigh_its_window():
    layer, states = torch.nn.Identity(), torch.zeros(3, 100, 4, requires_grad=True)
    gradient = torch.ones_like(states)
    gradient[0, 7], gradient[2] = 101, 0
    with clipping_tokens([layer]):
        output = layer(states * 1)
    output.backward(gradient)
    gradient[0, 7] = 2  # the mean of its window
    torch.testing.assert_close(states.grad, gradient)


@pytest.mark.parametrize("row", ["llama", "phi3", "gpt_bigcode", "falcon"])
def test_clipped_gradients_depend_on_neither_batching_nor_recomputing(row, tmp_path, out):
    source = save_tiny(tmp_path / "source", row)
    gqa_convert.convert(source, out, kv_heads=1, method="mean")
    pair, tokens = pair_of(out, source, "attention"), some_tokens(2, 30)
    modules = clipped_modules(pair.student.blocks, model_at(out).spec.family)
    assert len(modules) > len(pair.student.blocks)
    windows = [Batch(tokens[:1]), Batch(tokens[1:], torch.arange(30)[None] * 2)]

    def gradient(batches, recompute_above, clipped):
        pair.student.module.zero_grad()
        for batch in batches:
            TrainingLoss(pair, recompute_above, clipped)(batch, 1)[0].backward()
        return torch.cat([one.grad.flatten() for one in pair.trained.values()])

    clipped = gradient(windows, 999, modules)
    torch.testing.assert_close(gradient([stacked(windows)], 0, modules), clipped, atol=1e-4, rtol=0)
    assert clipped.norm() < 0.9 * gradient(windows, 999, []).norm()


def test_stacked_windows_keep_their_masks():
    tokens = some_tokens(2, 9)
    windows = [Batch(tokens[:1]), Batch(tokens[1:], mask=torch.arange(9)[None] > 5)]
    assert stacked(windows).scored == 8 + 3


def test_a_step_that_overflows_fp16_is_taken_again(text, tmp_path, out, monkeypatch):
    source, pooled = save_tiny(tmp_path / "source", "llama", torch.float16), tmp_path / "pooled"
    gqa_convert.convert(source, pooled, kv_heads=2, method="mean")
    real, scales, steps = TrainingLoss.forward, [], []

    def overflowing(self, batch, scale):
        scales.append(scale)
        return real(self, batch, scale if scale < 2 else torch.inf)

    monkeypatch.setattr(TrainingLoss, "forward", overflowing)
    monkeypatch.setattr(torch.optim.Adam, "step", lambda _: steps.append(scales[-1]))
    with emulated_gpus(bf16=False):
        result = gqa_convert.uptrain(pooled, out, tokens=192, seq_len=64, context=64, data=text)
    assert (scales, steps, result.training.stopped_early) == ([16, 4, 1, 1, 1], [1, 1, 1], None)


AFTER_FIT = {"train": "attention"}


@pytest.mark.parametrize(
    ("row", "bf16", "options"),
    [
        ("llama", True, {}),
        ("mistral", False, {}),
        ("llama", True, {"loss": "lm", "train": "all"}),
        ("llama", True, AFTER_FIT),
        ("mistral", False, AFTER_FIT),
    ],
)
def test_a_step_waits_for_the_gpu_once(row, bf16, options, tmp_path, out, monkeypatch):
    """Over several passes and chunks of logits, with jumps in the positions or a mask."""
    monkeypatch.setattr("gqa_convert.evaluation.scores._CHUNK_LOGITS", 1)
    source = save_tiny(tmp_path / "source", row, torch.bfloat16, chat=True)
    gqa_convert.convert(source, pooled := tmp_path / "pooled", kv_heads=2, method="mean")
    rows = [{"messages": talk(prose(9, seed), prose(9, -seed))} for seed in range(60)]
    if options is AFTER_FIT:
        monkeypatch.setattr("gqa_convert.planning.planner._is_fitted", lambda _: True)
    options = options | {
        "data": write_rows(tmp_path, rows),
        "seq_len": 32,
        "context": 128,
        "max_kl": 99,
    }
    real, steps = Updater.step, []

    def counted(*args):
        before, result = counts.snapshot(), real(*args)
        steps.append(counts - before)
        return result

    monkeypatch.setattr(Updater, "step", counted)
    with emulated_gpus(bf16=bf16) as counts:
        gqa_convert.uptrain(pooled, out, tokens=1024, batch_tokens=512, **options)
    assert {one.syncs + one.blocking_uploads for one in steps} == {1}


def test_lm_keeps_what_it_learned_although_that_leaves_the_teacher(llama, text, out):
    options = {"teacher": llama, "data": text, "loss": "lm", "max_kl": 99}
    result = gqa_convert.uptrain(llama, out, tokens=4096, **options)
    assert result.training.measure == "loss"
    assert result.training.held_out_after < result.training.held_out_before
    assert result.quality.kl > 0.001


def test_an_extension_learns_new_text_at_a_lower_rate_and_is_never_worse(
    pooled, out, tmp_path, monkeypatch
):
    jobs, real = [], trainer.Trainer.__init__
    monkeypatch.setattr(
        trainer.Trainer, "__init__", lambda self, job: (jobs.append(job), real(self, job))[1]
    )
    first = gqa_convert.uptrain(pooled, out, tokens=3072)
    more = gqa_convert.uptrain(out, tmp_path / "more", tokens=1024)
    assert [job.config.rate_share for job in jobs] == [1, 0.25]
    early, late = (
        {tuple(row.tolist()) for batch in job.dataset for row in batch.tokens if len(row) > 8}
        for job in jobs
    )
    assert late and not early & late
    assert more.training.held_out_before == pytest.approx(first.training.held_out_after, rel=1e-2)
    assert more.quality.kl < first.quality.kl

    gqa_convert.uptrain(out, tmp_path / "wrecked", tokens=1024, learning_rate=10, max_kl=99)
    assert same_weights(tmp_path / "wrecked", out)


def test_runs_on_one_file_each_start_where_the_last_stopped(llama, text, tmp_path, monkeypatch):
    read, real = [], TextSource.unseen_text

    def unseen_text(self, count, *rest):
        found = real(self, count, *rest)
        if not self.sampled:
            read.append((found.tokens, self))
        return found

    monkeypatch.setattr(TextSource, "unseen_text", unseen_text)
    # These tokens are samples, so they take nothing from the file.
    gqa_convert.convert(llama, tmp_path / "0", kv_heads=2, calibration_tokens=2048)
    for run in range(2):
        gqa_convert.uptrain(tmp_path / f"{run}", tmp_path / f"{run + 1}", tokens=1024, data=text)
    tokens = torch.cat([one for one, _ in read])
    assert len(tokens) > 1024
    assert torch.equal(tokens, read[0][1].train_tokens(len(tokens)))


def test_text_starts_over_at_its_end():
    whole = MarkedText.plain(torch.arange(10))
    source = TextSource(None, "ten", [], [lambda count: whole[:count]])
    runs = [source.unseen_text(4, used, 0).tokens.tolist() for used in (4, 8, 12)]
    assert runs == [[4, 5, 6, 7], [8, 9, 0, 1], [2, 3, 4, 5]]


def test_a_state_is_judged_as_it_will_be_saved(text, tmp_path, monkeypatch):
    """Without bf16 instructions the run computes in fp32, which keeps more than the file does."""
    monkeypatch.setattr(torch.cpu, "get_capabilities", dict)
    source = save_tiny(tmp_path / "source", "llama", torch.bfloat16)
    gqa_convert.convert(source, tmp_path / "0", kv_heads=2, method="mean")
    options = {"tokens": 1024, "data": text, "max_kl": 99, "device": "cpu", "learning_rate": 3e-5}
    first, second = (
        gqa_convert.uptrain(tmp_path / f"{run}", tmp_path / f"{run + 1}", **options).training
        for run in range(2)
    )
    assert first.held_out_after < first.held_out_before
    assert second.held_out_before == pytest.approx(first.held_out_after, rel=1e-5)


def test_a_batch_that_is_shorter_than_a_window_is_one_window():
    plan = MixturePlan(20_000_000, 2048, 2048, 2048, 0, rotary=True)
    assert [windows_per_step(plan, tokens, 1) for tokens in (1024, 4096, None)] == [1, 2, 4]
