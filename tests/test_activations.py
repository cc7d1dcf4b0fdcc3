"""When `uptrain` recomputes activations."""

from dataclasses import replace

import pytest
from tiny import same_weights, save_tiny

import gqa_convert
from gqa_convert.runtime import lazy_model as network
from gqa_convert.training.models import ActivationBudget


@pytest.fixture
def recomputes(text, monkeypatch):
    """Whether a run does, given `free` bytes for its activations."""
    calls, original = [], network._recomputed
    monkeypatch.setattr(network, "_recomputed", lambda *args: calls.append(1) or original(*args))

    def run(source, out, free):
        calls.clear()
        monkeypatch.setattr(
            "gqa_convert.planning.resources.ActivationBudget",
            lambda *args: replace(ActivationBudget(*args), free=free),
        )
        settings = {"kv_heads": 2, "method": "mean", "uptrain_tokens": 512, "seq_len": 64}
        result = gqa_convert.convert(source, out, data=text, **settings)
        assert result.training.best_step
        return bool(calls)

    return run


def test_the_width_of_the_mlp_counts(recomputes, llama, tmp_path):
    wide = save_tiny(tmp_path / "wide", "llama", intermediate_size=4096)
    assert not recomputes(llama, tmp_path / "narrow-out", 2**21)
    assert recomputes(wide, tmp_path / "wide-out", 2**21)


def test_free_memory_does_not_change_the_weights(recomputes, llama, tmp_path):
    assert recomputes(llama, tmp_path / "tight", 0)
    assert not recomputes(llama, tmp_path / "roomy", 2**40)
    assert same_weights(tmp_path / "tight", tmp_path / "roomy")


@pytest.mark.parametrize(
    ("free", "modest", "longest"), [(10**9, 0, 512), (10**9, 40_000, 4000), (1000, 40_000, 100)]
)
def test_long_windows_get_only_a_modest_share(free, modest, longest):
    assert ActivationBudget(free, modest, usual=512, scores=2).longest_kept(8) == longest
