"""A fit stays sound where a projection is all zeros, or at the edge of fp16's range."""

import pytest
import torch
from emulated_gpu import emulated_gpus
from tiny import tensors, tiny_tokenizer
from tiny_models import tiny_model

import gqa_convert

SHORT = {"context": 64, "calibration_tokens": 1024, "max_kl": 1e9}
SHAPES = {"plain": {"kv_heads": 2}, "wide": {"kv_heads": 1, "head_dim": 16}}
# The factor for each projection of the first layer, or for the first half of its heads.
SCALINGS = {
    "zero v": {"v": 0},
    "zero k": {"k": 0},
    "zero q": {"q": 0},
    "zero o": {"o": 0},
    "all zero": dict.fromkeys("qkvo", 0),
    "half of v zero": {"v/2": 0},
    "half of k zero": {"k/2": 0},
    "huge v": {"v": 1e5, "o": 1e-5},
    "huge k": {"k": 1e5, "q": 1e-5},
    "huge o": {"o": 1e5, "v": 1e-5},
    "half of v huge": {"v/2": 1e5},
    "all huge": dict.fromkeys("qkvo", 1e5),
    "all tiny": dict.fromkeys("qkvo", 1e-6),
}


def attention_weights(folder):
    return [one.float() for name, one in tensors(folder).items() if "0.self_attn" in name]


def save_scaled(source, row, case):
    model = tiny_model(row)
    attention = model.model.layers[0].self_attn
    for part, factor in SCALINGS[case].items():
        layer = getattr(attention, f"{part[0]}_proj", None) or attention.dense
        # qwen2 keeps its biases, which are then all that a projection of zeros gives.
        for weight in [layer.weight] if row == "qwen2" else layer.parameters():
            weight[: 16 if "/" in part else None].mul_(factor).clamp_(-65504, 65504)
    model.to(torch.float16).save_pretrained(source)
    tiny_tokenizer().save_pretrained(source)
    return source


@pytest.mark.parametrize(
    ("row", "shape"), [("llama", "wide"), ("phi", "plain"), ("qwen2", "plain")]
)
@pytest.mark.parametrize("case", SCALINGS)
def test_the_fit_is_sound(case, shape, row, text, tmp_path, out):
    source = save_scaled(tmp_path / "source", row, case)
    # A GPU runs these in fp16, in which the huge sources overflow before any conversion.
    options = {"data": [text], "device": "cpu" if "huge" in case else "auto", **SHORT}
    fitted = gqa_convert.convert(source, out, **SHAPES[shape], **options)
    pooled = gqa_convert.convert(source, tmp_path / "mean", kv_heads=2, method="mean", **options)
    assert fitted.quality.kl < pooled.quality.kl
    before, after = (max(one.abs().max() for one in attention_weights(f)) for f in (source, out))
    assert after <= 30 * before + 0.1


def test_an_overflow_of_fp16_on_a_gpu_names_the_way_out(text, tmp_path, out):
    source = save_scaled(tmp_path / "source", "llama", "all huge")
    with emulated_gpus(), pytest.raises(gqa_convert.GqaError, match=r"in fp16.*--device cpu"):
        gqa_convert.convert(source, out, kv_heads=2, data=[text], **SHORT)
