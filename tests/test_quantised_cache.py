"""`--cache-dtype`, against plain transcriptions of each scheme and a cache that really rounds."""

import inspect

import pytest
import torch
from tiny import load, save_tiny, some_tokens
from tiny_models import ROWS
from torch.testing import assert_close
from transformers import DynamicCache

import gqa_convert
from gqa_convert.architectures.model import model_at
from gqa_convert.runtime.lazy_model import LazyModel
from gqa_convert.runtime.placement import whole
from gqa_convert.runtime.quantised_cache import quantise_cache, round_trip


def states(width):
    return torch.randn(3, width, generator=torch.Generator().manual_seed(0)) * 4


def half(value):
    return float(torch.tensor(value).half())


def block_by_hand(values, name):
    if name == "int8":
        step = max(map(abs, values)) / 127
        return [round(one / step) * half(step) for one in values]
    if name == "int4":
        step = max(values, key=abs) / -8
        return [(min(15, int(one / step + 8.5)) - 8) * half(step) for one in values]
    low, step = min(values), (max(values) - min(values)) / 3
    return [round((one - low) / step) * half(step) + half(low) for one in values]


@pytest.mark.parametrize(
    ("name", "width", "keys", "rotation", "block"),
    [
        ("int8", 96, True, 1, 32),
        ("int4", 96, False, 1, 32),
        ("int4", 128, True, 128, 32),
        ("int4", 192, True, 64, 32),
        ("int8", 128, False, 64, 32),
        ("int2", 128, True, 1, 64),
    ],
)
def test_blocks_are_rounded_as_their_engine_does(name, width, keys, rotation, block):
    signs = [[(-1) ** (i & j).bit_count() for j in range(rotation)] for i in range(rotation)]
    turn = torch.block_diag(*[torch.tensor(signs) / rotation**0.5] * (width // rotation))
    blocks = (states(width) @ turn).view(-1, block).tolist()
    expected = torch.tensor([block_by_hand(one, name) for one in blocks]).view(3, width) @ turn
    assert_close(round_trip(states(width), name, keys), expected)
    assert not round_trip(torch.zeros(1, width), name, keys).any()


def test_fp8_has_three_bits_of_mantissa_and_saturates():
    values = torch.tensor([1.07, -1.05, 0.0009, 1e4])
    assert round_trip(values, "fp8", True).tolist() == [1.125, -1.0, 0.0, 448.0]


class Rounding(DynamicCache):
    def update(self, keys, values, *args, **kwargs):
        rounded = round_trip(keys, "int2", True), round_trip(values, "int2", False)
        return super().update(*rounded, *args, **kwargs)


@pytest.mark.parametrize("row", [row for row in ROWS if "vision_config" not in ROWS[row]])
def test_one_pass_equals_a_cache_that_rounds(row, tmp_path):
    stock, tokens = load(save_tiny(tmp_path, row)), some_tokens(1, 6)
    name = "cache" if "cache" in inspect.signature(stock.forward).parameters else "past_key_values"
    expected = stock(tokens, use_cache=True, **{name: Rounding(config=stock.config)}).logits
    network = LazyModel(model_at(tmp_path).as_saved, torch.device("cpu"))
    ours = whole(quantise_cache(network, "int2"))
    assert_close(ours(tokens, use_cache=False).logits, expected, atol=1e-4, rtol=1e-4)
    assert not torch.allclose(stock(tokens).logits, expected, atol=1e-3)


def test_fewer_bits_cost_more_against_the_unquantised_model(text, tmp_path):
    source = save_tiny(tmp_path, "llama", head_dim=64)
    options = {"data": text, "windows": 2}
    plain = gqa_convert.evaluate(source, **options)
    found = [
        gqa_convert.evaluate(source, cache_dtype=name, **options)
        for name in ("int8", "fp8", "int4", "int2")
    ]
    assert 0 < found[0].kl < found[1].kl < found[2].kl < found[3].kl
    assert {one.reference_perplexity for one in found} == {plain.perplexity}
    assert "q4_0" in str(found[2]) and found[2].cache_dtype == "int4"
    with pytest.raises(gqa_convert.GateError, match="more bits"):
        gqa_convert.evaluate(source, cache_dtype="int2", max_kl=found[2].kl, **options)
