import gc

import pytest
import torch
from hypothesis import settings
from loopback_hub import LoopbackHub
from tiny import prose, save_tiny

import gqa_convert
from gqa_convert.checkpoint.source import open_source
from gqa_convert.data.tokenizer import Tokenizer
from gqa_convert.runtime import throughput

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("quick")
torch.set_num_threads(1)
# The work that times a real GPU would take an emulated one minutes.
throughput._SIDE["cuda"] = 128


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GQA_CONVERT_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("OMP_NUM_THREADS", "1")
        yield


@pytest.fixture(autouse=True)
def short_collections():
    """Jobs collect garbage between their stages, which would walk every library's objects."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    """A source that no test may change."""
    return save_tiny(tmp_path_factory.mktemp("models") / "llama", "llama")


@pytest.fixture(scope="session")
def text(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "prose.txt"
    path.write_text(prose(12_000))
    return path


@pytest.fixture(scope="session")
def pooled(llama, tmp_path_factory):
    out = tmp_path_factory.mktemp("models") / "pooled"
    gqa_convert.convert(llama, out, kv_heads=2, method="mean")
    return out


@pytest.fixture(scope="session")
def fitted(llama, text, tmp_path_factory):
    out = tmp_path_factory.mktemp("models") / "fitted"
    gqa_convert.convert(llama, out, kv_heads=2, data=[text], calibration_tokens=4096)
    return out


@pytest.fixture(scope="module")
def chatty(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("chat") / "model", "llama", chat=True)


@pytest.fixture(scope="module")
def tokens(chatty):
    return Tokenizer(open_source(chatty))


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def hub(tmp_path):
    with LoopbackHub(tmp_path / "hf-home") as server:
        yield server
