"""Batches, faster kernels and rarer saves change what a fit costs, and not what it computes."""

import pytest
import torch
from emulated_gpu import emulated_gpus
from test_work import Interrupter
from tiny import same_weights, save_tiny, some_tokens
from torch.testing import assert_close

import gqa_convert
from gqa_convert.architectures.model import model_at
from gqa_convert.data.calibration import calibration_set
from gqa_convert.data.mixture import MixtureDataset, MixturePlan
from gqa_convert.runtime.activations import Batch, final_states, like_batches, open_activation_store
from gqa_convert.runtime.cpu_products import onednn_products
from gqa_convert.runtime.lazy_model import LazyModel
from gqa_convert.stages import layerwise_fit
from gqa_convert.stages.batching import batched


def test_every_window_keeps_its_positions_and_its_role(tokens):
    plan = MixturePlan(40_000, 128, 1024, 1024, 0, rotary=True)
    data = calibration_set(MixtureDataset(torch.arange(9999) % 200 + 2, tokens.sampler, plan), 24)
    joined = batched(data, 1024)

    def roles(one):
        return [one.held_out, one.natural, one.probed, *map(range, sorted(set(one.counts)))]

    def rows(one, indices):
        return sorted(
            (row.tolist(), places.tolist())
            for x in (one.batches[index] for index in indices)
            for positions in [
                torch.arange(x.tokens.shape[1]) if x.positions is None else x.positions
            ]
            for row, places in zip(x.tokens, positions.expand_as(x.tokens), strict=True)
        )

    for old, new in zip(roles(data), roles(joined), strict=True):
        assert rows(data, old) == rows(joined, new)
    assert max(one.tokens.numel() for one in joined.batches) == 1024
    assert len(joined.batches) < len(data.batches) / 5


def test_far_positions_do_not_change_the_rope_table_of_near_ones():
    batches = [Batch(some_tokens(1, 8), torch.arange(8)[None] + n) for n in (4088, 4089, 3000)]
    assert like_batches(batches, lambda _: 99) == [[0, 2], [1]]


def test_a_gpu_runs_like_windows_together_with_the_same_results(llama, tmp_path):
    rows = some_tokens(12, 32)
    batches = [Batch(rows[n : n + 1, : 16 if n % 4 else 32]) for n in range(12)]
    batches[1] = Batch(batches[1].tokens, torch.arange(16)[None].clamp_max(9))

    def run(device):
        network, ticks = LazyModel(model_at(llama).checkpoint, torch.device(device)), []
        with open_activation_store(tmp_path, network.device) as store:
            states = final_states(network, batches, store, ticks.append)
            return [states[n].cpu() for n in range(12)], len(ticks) // len(network.blocks)

    with emulated_gpus():
        together, passes = run("cuda")
    alone, single_passes = run("cpu")
    assert (passes, single_passes) == (2, 12)
    assert_close(together, alone, rtol=1e-4, atol=1e-4)


def test_batches_spare_a_gpu_launches_and_fit_as_well(llama, text, tmp_path, monkeypatch):
    def run(fewest_steps):
        monkeypatch.setattr("gqa_convert.planning.gpu_budget._FEWEST_STEPS", fewest_steps)
        options = {"kv_heads": 2, "data": [text], "calibration_tokens": 8192, "effort": "quick"}
        with emulated_gpus() as counts:
            result = gqa_convert.convert(llama, tmp_path / str(fewest_steps), **options)
        return counts.launches, result.quality.kl

    (many, kl), (few, batched_kl) = run(999), run(4)
    assert few < 0.6 * many
    assert batched_kl < 1.05 * kl


@pytest.mark.parametrize(("seconds", "saves"), [(0, True), (60, False)])
def test_a_fit_resumes_exactly_with_or_without_saved_states(
    seconds, saves, text, out, tmp_path, monkeypatch
):
    """fp16 is computed in fp32 here, so the saved weights are not those that the solver gave."""
    source = save_tiny(tmp_path / "source", "llama/biased", torch.float16)
    options = {"kv_heads": 2, "data": [text], "calibration_tokens": 1024}
    gqa_convert.convert(source, tmp_path / "whole", **options)
    monkeypatch.setattr(layerwise_fit, "_SAVE_SECONDS", seconds)
    with pytest.raises(KeyboardInterrupt), gqa_convert.listening(Interrupter("Fitting", 0.7)):
        gqa_convert.convert(source, out, **options)
    assert any(tmp_path.glob("out.work/blocks/streams-1.*")) == saves
    fits, fit = [], layerwise_fit.fit
    monkeypatch.setattr(layerwise_fit, "fit", lambda *args: fits.append(1) or fit(*args))
    gqa_convert.convert(source, out, **options)
    assert len(fits) == 1
    assert same_weights(out, tmp_path / "whole")


def test_products_by_onednn_keep_fp32s_precision_and_the_callers_setting():
    a, before = torch.randn(256, 256), torch.backends.mkldnn.matmul.fp32_precision
    with onednn_products(a.device):
        product = a @ a
    assert_close(product.double(), a.double() @ a.double(), rtol=0, atol=1e-3)
    assert torch.backends.mkldnn.matmul.fp32_precision == before


def test_a_cpu_with_amx_is_never_allowed_to_round_fp32(monkeypatch):
    features = {"avx512_bf16": True, "amx_bf16": True}
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: features)
    with onednn_products(torch.device("cpu")):
        assert torch.backends.mkldnn.matmul.fp32_precision != "bf16"
