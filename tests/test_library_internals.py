"""Each unpublished name that we use. A failure here means that a library has changed it."""

import re
from pathlib import Path

import pytest
import torch
from accelerate import Accelerator
from huggingface_hub import set_client_factory
from safetensors.torch import load_file
from tiny import save_tiny
from tiny_models import tiny_model

from gqa_convert import library_internals
from gqa_convert.library_internals import WeightLoader, reset_accelerate, storage_offset


def test_torch_says_where_a_pickled_storage_lies(tmp_path):
    values = torch.arange(7.0)
    torch.save({"a": values}, path := tmp_path / "a.bin")
    start = storage_offset(torch.load(path, map_location="meta", weights_only=True)["a"])
    assert start is not None, "torch no longer sets _checkpoint_offset"
    assert path.read_bytes()[start:].startswith(values.numpy().tobytes())


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")
def test_a_packed_linear_layer_gives_the_same_product():
    layer, inputs = torch.nn.Linear(24, 40).requires_grad_(False), torch.randn(3, 2, 24)
    packed = library_internals.packed_linear(layer.weight, layer.bias, 3)
    assert packed is not None, "torch no longer has _reorder_linear_weight"
    torch.testing.assert_close(packed(inputs), layer(inputs))


def test_a_config_names_the_attention_that_was_set():
    model = tiny_model("llama")
    for name in ("eager", "sdpa"):
        model.set_attn_implementation(name)
        assert library_internals.attention_implementation(model.config) == name


def test_accelerate_forgets_an_earlier_precision():
    for precision in ("bf16", "no"):
        reset_accelerate(keep_process_group=False)
        assert Accelerator(cpu=True, mixed_precision=precision).mixed_precision == precision


def test_transformers_loader_stacks_experts_and_takes_them_apart_again(tmp_path):
    saved = load_file(save_tiny(tmp_path, "mixtral") / "model.safetensors")
    loader = WeightLoader(module := tiny_model("mixtral", seed=1))
    names = loader.module_names(saved)
    assert names.keys() == saved.keys(), "rename_source_key has changed"
    assert len(set(names.values())) < len(names), "experts are no longer stacked"
    loader.load(saved, "cpu", torch.float32)
    torch.testing.assert_close(module.state_dict(), tiny_model("mixtral").state_dict())
    torch.testing.assert_close(loader.as_saved(module.state_dict()), saved)


def test_the_hub_client_gives_back_its_session_factory():
    earlier = library_internals.hub_client_factory()
    set_client_factory(ours := lambda: earlier())  # noqa: PLW0108
    assert library_internals.hub_client_factory() is ours
    set_client_factory(earlier)


def test_no_other_file_uses_a_private_name():
    own = Path(library_internals.__file__)
    private = re.compile(r"(?<!self)(?<!other)(?<=[\w)])\._[a-z]|core_model_loading|\.models\.auto")
    # Despite its name, os._exit is a documented part of Python.
    texts = {one: one.read_text().replace("os._exit(", "") for one in own.parent.rglob("*.py")}
    assert [one for one, text in texts.items() if private.search(text)] == [own]
