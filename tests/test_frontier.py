"""`sweep` with wide shapes and quantised caches."""

import pytest
from safetensors.torch import save_file
from test_work import Interrupter
from tiny import read_json, same_weights, save_tiny, tensors

import gqa_convert
from gqa_convert.planning import shapes

# Wide shapes need widths that the fast kernels take, and few added weights.
SIZES = {"hidden_size": 256, "intermediate_size": 1600, "num_hidden_layers": 2}


def suited_to_widening(folder, row):
    """Attention is uniform, and all values lie in 128 dimensions: one wide head holds them."""
    weights = tensors(save_tiny(folder, row, **SIZES))
    for name, weight in weights.items():
        if "q_proj" in name:
            weight.zero_()
        elif name.endswith("v_proj.weight"):
            weight[:, 128:] = 0
    save_file(weights, folder / "model.safetensors")
    return folder


@pytest.fixture
def options(text):
    return {"data": text, "effort": "quick", "calibration_tokens": 1024, "context": 64}


@pytest.mark.parametrize("row", ["llama", "qwen2"])
def test_a_wide_shape_is_what_convert_makes_even_in_a_resumed_sweep(row, options, out, tmp_path):
    source, real = suited_to_widening(tmp_path / row, row), shapes.sweep_shapes
    swept = {"kv_heads": [2], "cache_dtype": "none", **options}
    if row == "llama":  # it was begun without wide shapes
        with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(shapes, "sweep_shapes", lambda *args: real(*args)[:1])
            with gqa_convert.listening(Interrupter("Fitting", 0.9)):
                gqa_convert.sweep(source, out, **swept)
    with pytest.raises(gqa_convert.GateError) as failure:
        gqa_convert.sweep(source, out, max_kl=0, **swept)
    result = failure.value.result
    [plain], [wide] = result.points, result.wide_points
    assert (result.kv_heads, result.wide_shapes) == ([2], [(1, 128)])
    assert plain.cache_bytes_per_token == wide.cache_bytes_per_token
    gqa_convert.convert(source, alone := tmp_path / "alone", cache_ratio=0.5, max_kl=99, **options)
    assert same_weights(tmp_path / "out.work" / "kv-heads-1x128", alone)
    assert wide.quality.kl < plain.quality.kl
    with pytest.raises(gqa_convert.GateError, match="--kv-heads 1 --head-dim 128 passes"):
        gqa_convert.sweep(source, out, max_kl=(wide.quality.kl + plain.quality.kl) / 2, **swept)
    assert gqa_convert.sweep(source, out, max_kl=99, **swept).recommended == 2
    assert same_weights(out / "wide_model", alone)
    assert read_json(out / "model" / "config.json")["model_type"] == row


def test_bits_and_heads_are_on_one_curve(text, out, tmp_path):
    source = save_tiny(tmp_path / "source", "llama", head_dim=64)
    options = {"data": text, "method": "mean", "max_kl": 99, "kv_heads": 2}
    result = gqa_convert.sweep(source, out, **options)
    points = {(one.kv_heads, one.cache_dtype): one for one in result.frontier}
    assert {key: one.cache_ratio for key, one in points.items()} == {
        (2, "fp32"): 1 / 2,
        (4, "fp8"): 1 / 4,
        (4, "int4"): 4.5 / 32,
        (2, "fp8"): 1 / 8,
        (4, "int2"): 2.5 / 32,
    }
    direct = gqa_convert.evaluate(source, data=text, cache_dtype="int4", windows=4)
    assert points[4, "int4"].quality.kl == pytest.approx(direct.kl)
    assert points[4, "fp8"].on_frontier and not points[2, "fp32"].on_frontier
    assert "You need not convert" in result.notes[0]
    assert (out / "frontier.csv").read_text().count("\n") == 6
    assert str(tmp_path) not in (out / "gqa_sweep.json").read_text()
    gqa_convert.sweep(source, out, overwrite=True, cache_dtype="none", **options)


def test_a_sweep_names_the_limits_of_the_model_that_it_keeps(text, out, tmp_path):
    source = save_tiny(tmp_path / "source", "olmo")
    options = {"method": "mean", "cache_dtype": "none", "max_kl": 99}
    notes = gqa_convert.sweep(source, out, data=text, **options).notes
    assert notes[1] == "For model: SGLang 0.5.23 cannot load olmo with grouped heads."
