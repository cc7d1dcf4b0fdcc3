"""Denormal numbers count as zero while a model runs, and the caller gets its own setting back."""

import pytest
import torch

import gqa_convert
from gqa_convert.runtime.denormals import without_denormals
from gqa_convert.stages import layerwise_fit

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


def denormal_share():
    """Of a product that is large enough to be split among threads."""
    small = torch.full((2**18,), 1e-20)
    return float((small * small).view(torch.int32).ne(0).float().mean())


def test_threads_that_already_run_follow_the_switch_both_ways():
    assert denormal_share() == 1
    with without_denormals(CPU):
        assert denormal_share() == 0
    assert denormal_share() == 1


def test_an_outer_choice_is_kept():
    with without_denormals(CPU):
        with without_denormals(CPU):
            pass
        assert denormal_share() == 0


def test_a_fit_runs_without_them_and_restores_them_when_it_fails(llama, out, monkeypatch):
    seen = []

    def fit(*_):
        seen.append(denormal_share())
        raise KeyboardInterrupt

    monkeypatch.setattr(layerwise_fit, "fit", fit)
    with pytest.raises(KeyboardInterrupt):
        gqa_convert.convert(llama, out, kv_heads=2, effort="quick", device="cpu")
    assert seen == [0]
    assert denormal_share() == 1
