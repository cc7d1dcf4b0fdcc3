"""Distilling a fitted model: Muon, and the loss on hidden states."""

import shutil

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file
from test_training import pair_of
from test_work import Interrupter
from tiny import same_weights, save_tiny, some_tokens, tensors

import gqa_convert
from gqa_convert.runtime.activations import Batch
from gqa_convert.solver.muon import orthogonalised
from gqa_convert.training import trainer
from gqa_convert.training.loss import TrainingLoss
from gqa_convert.training.muon import BlockMuon, step_unit


def uneven_inputs(seed, width=24):
    torch.manual_seed(seed)
    return torch.randn(2000, width) * torch.logspace(-0.5, 0.5, width) @ torch.randn(width, width)


def stepped(layer, inputs, targets, rate):
    unit = step_unit(inputs.var(0), layer(inputs).detach().var(0))
    muon = BlockMuon({layer.weight: unit}, rate, torch.float32)
    muon.param_groups[0]["lr"] = rate
    (layer(inputs) - targets).square().sum().backward()
    muon.step()
    return layer(inputs).detach()


@given(st.integers(0, 99), st.sampled_from([1e-3, 1, 1e3]), st.sampled_from([1e-3, 1, 1e3]))
def test_a_step_moves_the_outputs_downhill_by_its_rate_at_any_scale(seed, of_inputs, of_weights):
    inputs, layer = uneven_inputs(seed) * of_inputs, torch.nn.Linear(24, 40, bias=False)
    layer.weight.data *= of_weights
    before = layer(inputs).detach()
    targets = before + before.std() * torch.randn_like(before)
    after = stepped(layer, inputs, targets, 1e-3)
    assert 0.5e-3 < (after - before).std() / before.std() < 2e-3
    assert (after - targets).norm() < (before - targets).norm()


def test_weights_that_no_input_reaches_do_not_enlarge_a_step():
    inputs, moves = uneven_inputs(0), []
    inputs[:, 0] = 0
    for size in (0, 1000):
        torch.manual_seed(0)
        layer = torch.nn.Linear(24, 40)
        layer.weight.data[:, 0] = size
        moves.append(stepped(layer, inputs, 0, 0.01))
    torch.testing.assert_close(*moves)


def test_a_layer_without_variance_stays_as_it_is():
    layer, inputs = torch.nn.Linear(24, 40), torch.zeros(9, 24)
    assert torch.equal(layer(inputs), stepped(layer, inputs, 1, 0.01))


@pytest.mark.parametrize("exponent", range(-44, -10, 3))
def test_a_vanishing_gradient_makes_no_larger_step(exponent):
    torch.manual_seed(0)
    direction = orthogonalised(torch.randn(2, 128, 256) * 10.0**exponent, torch.float32)
    assert torch.linalg.matrix_norm(direction, 2).max() < 1.3


def test_a_teacher_with_another_basis_teaches_by_its_predictions(llama, fitted, text, tmp_path):
    """Its residual stream has the opposite sign, which leaves its logits as they were."""
    teacher = shutil.copytree(llama, tmp_path / "teacher")
    turned = ("embed_tokens", "o_proj", "down_proj", "norm")
    weights = {n: -x if any(one in n for one in turned) else x for n, x in tensors(llama).items()}
    save_file(weights, teacher / "model.safetensors")
    run = gqa_convert.uptrain(fitted, tmp_path / "out", tokens=16384, data=text, teacher=teacher)
    assert run.training.held_out_before < 0.1
    assert run.training.held_out_after < 0.95 * run.training.held_out_before


@pytest.mark.parametrize("recompute_above", [0, 999])
def test_hidden_states_add_the_gradient_of_their_relative_error(recompute_above, tmp_path, out):
    source, tokens = save_tiny(tmp_path / "source", "llama/biased"), some_tokens(2, 30)
    gqa_convert.convert(source, out, kv_heads=2, method="mean")
    pair = pair_of(out, source, "attention")
    weights = list(pair.trained.values())
    (both, loss), (plain, kl) = (
        TrainingLoss(pair, recompute_above, matches_states=one)(Batch(tokens), 3)
        for one in (True, False)
    )
    assert loss == kl
    (both - plain).backward()

    def states(network):
        found = []
        for block in network.blocks:
            block.register_forward_hook(lambda *args: found.append(args[2]), prepend=True)
        network.final_hidden(tokens, None)
        return torch.stack(found)

    ours, theirs = states(pair.student), states(pair.teacher)
    spread = (theirs - theirs[:, :, 1:].mean(2, keepdim=True)).square() + 1e-3 * theirs.square()
    errors = (ours - theirs).square().sum(-1) / spread.sum(-1)
    expected = torch.autograd.grad(3 * 10 * errors.mean(0).sum(), weights)
    torch.testing.assert_close([one.grad for one in weights], list(expected), atol=1e-2, rtol=1e-3)


def test_only_the_distillation_of_a_fitted_model_at_the_default_rate_uses_them(
    llama, pooled, fitted, text, out, monkeypatch
):
    class StartedError(Exception):
        pass

    def stop(self, job):
        raise StartedError(job.config.after_fit)

    def after_fit(job, model, **options):
        with pytest.raises(StartedError) as started:
            job(model, out, data=text, restart=True, **options)
        return started.value.args[0]

    monkeypatch.setattr(trainer.Trainer, "__init__", stop)
    assert after_fit(gqa_convert.uptrain, fitted, tokens=1024)
    assert not after_fit(gqa_convert.uptrain, pooled, tokens=1024)
    assert not after_fit(gqa_convert.uptrain, fitted, tokens=1024, loss="lm")
    assert not after_fit(gqa_convert.uptrain, fitted, tokens=1024, learning_rate=1e-4)
    both = {"kv_heads": 2, "uptrain_tokens": 1024}
    assert after_fit(gqa_convert.convert, llama, calibration_tokens=2048, **both)
    assert not after_fit(gqa_convert.convert, llama, method="mean", **both)


@pytest.mark.parametrize("train", ["attention", "all"])
def test_a_run_gains_and_resumes_to_the_same_weights(train, fitted, text, out, tmp_path):
    options = {"tokens": 8192, "data": text, "train": train}
    whole = gqa_convert.uptrain(fitted, tmp_path / "whole", **options).training
    assert whole.best_step == whole.steps
    with pytest.raises(KeyboardInterrupt), gqa_convert.listening(Interrupter("Uptraining", 0.7)):
        gqa_convert.uptrain(fitted, out, **options)
    gqa_convert.uptrain(fitted, out, **options)
    assert same_weights(out, tmp_path / "whole")
