"""Long windows give transformers' own results, in memory that is linear in their length."""

import pytest
import torch
from tiny import load, save_tiny, some_tokens
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from gqa_convert.architectures.model import model_at
from gqa_convert.runtime.lazy_model import OUTER, LazyModel
from gqa_convert.runtime.sliding_window import QUERY_BLOCK

LENGTH = 2 * QUERY_BLOCK + 76


def loaded(folder):
    network = LazyModel(model_at(folder).checkpoint, torch.device("cpu"))
    for piece in (OUTER, *range(len(network.blocks))):
        network.load(piece)
    return network


@pytest.mark.parametrize(
    ("row", "window"),
    [
        *(("mistral", size) for size in (1, 8, QUERY_BLOCK + 9, LENGTH - 1, LENGTH)),
        *((row, 8) for row in ("gemma2", "gemma3_text", "olmo3", "phi3", "starcoder2", "exaone4")),
    ],
)
def test_the_logits_are_those_of_the_full_mask(row, window, tmp_path):
    sizes = {"sliding_window": window, "max_position_embeddings": 4096, "num_key_value_heads": 2}
    network, tokens = loaded(save_tiny(tmp_path, row, **sizes)), some_tokens(2, LENGTH)
    stock, padded = load(tmp_path), torch.ones_like(tokens)
    padded[0, :20] = 0
    for mask in (None, padded):
        found, expected = (
            one(tokens, attention_mask=mask).logits for one in (network.module, stock)
        )
        assert_close(found[:, 20:], expected[:, 20:], atol=1e-4, rtol=1e-4)


class LargestTensor(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if isinstance(result, torch.Tensor):
            self.elements = max(self.elements, result.numel())
        return result


@pytest.mark.parametrize("row", ["mistral", "gemma3_text"])
@pytest.mark.parametrize("positions", [None, torch.arange(4096)[None] * 2])
def test_no_tensor_is_square_in_the_length(row, positions, tmp_path):
    network = loaded(save_tiny(tmp_path, row, max_position_embeddings=8192))
    with LargestTensor() as largest:
        network.final_hidden(some_tokens(1, 4096), positions)
    assert 0 < largest.elements <= 4096 * 128
