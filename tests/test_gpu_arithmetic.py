"""What a GPU would compute differently: its attention kernels, fp16 and TF32."""

import pytest
import torch
from emulated_gpu import emulated_gpus
from tiny import save_tiny, some_tokens, tiny_tokenizer
from tiny_models import tiny_model
from torch.testing import assert_close
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

import gqa_convert
from gqa_convert.architectures.model import model_at
from gqa_convert.errors import GateError
from gqa_convert.runtime.decoding import Decoder
from gqa_convert.runtime.hardware import attention_matrix_bytes
from gqa_convert.runtime.lazy_model import OUTER, LazyModel

CUDA, SWITCHES = torch.device("cuda"), torch.backends.cuda


def loaded(folder, device=CUDA, dtype=None):
    network = LazyModel(model_at(folder).as_saved, device, dtype)
    for piece in range(OUTER, len(network.blocks)):
        network.load(piece)
    return network


@pytest.mark.parametrize(
    ("row", "heads"),
    [("llama", 2), ("mistral", 2), ("granite", 2), ("falcon", 2), ("gpt2", 2), ("gpt2", 1)],
)
def test_grouped_heads_reach_a_fused_kernel_without_bf16(row, heads, tmp_path):
    source, out = save_tiny(tmp_path / "source", row), tmp_path / "out"
    gqa_convert.convert(source, out, kv_heads=heads, method="mean", custom_code=True, device="cpu")
    tokens = some_tokens(2, 6)
    wanted = loaded(out, torch.device("cpu")).module(tokens).logits
    with emulated_gpus(bf16=False) as counts:
        decoder = Decoder(loaded(out).module, 6)
        found = [decoder.step(part).cpu() for part in tokens.split(5, dim=1)]
        assert attention_matrix_bytes(model_at(out), 8192, CUDA) == 0
    assert_close(torch.stack(found, dim=1), wanted[:, 4:], atol=1e-4, rtol=1e-4)
    assert set(counts.attention) == {"efficient"}


def test_a_width_that_no_fused_kernel_takes_is_planned_for(tmp_path):
    source = save_tiny(tmp_path, "llama", torch.float16, head_dim=12)
    with emulated_gpus(bf16=False) as counts:
        loaded(source).final_hidden(some_tokens(1, 8), None)
        assert attention_matrix_bytes(model_at(source), 8192, CUDA) > 8192**2
    assert set(counts.attention) == {"math"}


@pytest.fixture(scope="module")
def like_pythia(tmp_path_factory):
    """Large numbers that cancel: in attention's scores, and added to every logit."""
    folder, model = tmp_path_factory.mktemp("pythia"), tiny_model("gpt_neox")
    for block in model.gpt_neox.layers:
        block.attention.query_key_value.bias.view(4, 3, 8)[:, :2, -1] = torch.tensor([30, 1000])
    model.gpt_neox.final_layer_norm.bias[0] = 8
    model.get_output_embeddings().weight[:, 0] += 250
    model.half().save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return folder


def test_figures_in_fp16_are_those_of_the_cpu(like_pythia, text, tmp_path):
    figures = {"data": text, "windows": 1, "context": 64}
    for heads in (4, 2):
        out = tmp_path / str(heads)
        gqa_convert.convert(like_pythia, out, kv_heads=heads, method="mean", device="cpu")
        wanted = gqa_convert.evaluate(out, reference=like_pythia, device="cpu", **figures)
        with emulated_gpus():
            found = gqa_convert.evaluate(out, reference=like_pythia, **figures)
        assert found.kl == pytest.approx(wanted.kl, rel=1e-3, abs=1e-5)
        assert found.perplexity == pytest.approx(wanted.perplexity, rel=1e-3)
        assert (found.kl < 0.001) == (heads == 4)


def test_a_model_that_runs_in_fp16_keeps_the_digits_of_its_logits(like_pythia):
    hidden = torch.randn(16, 32, generator=torch.Generator().manual_seed(0)).half()
    wanted = loaded(like_pythia, torch.device("cpu")).logits(hidden.float()).log_softmax(-1)
    with emulated_gpus(), torch.autocast("cuda", torch.float16):
        found = loaded(like_pythia).logits(hidden).cpu().float().log_softmax(-1)
    assert_close(found, wanted, atol=0.02, rtol=0)


@pytest.fixture
def tf32():
    earlier, SWITCHES.matmul.fp32_precision = SWITCHES.matmul.fp32_precision, "tf32"
    yield
    SWITCHES.matmul.fp32_precision = earlier


def test_tf32_leaves_the_angles_of_far_positions_alone(llama, tf32, monkeypatch):
    def by_matmul(self, hidden, position_ids):  # as in transformers 5.17
        angles = position_ids[..., None].float() @ self.inv_freq[None].repeat(1, 2)
        return angles.cos(), angles.sin()

    monkeypatch.setattr(LlamaRotaryEmbedding, "forward", by_matmul)
    positions = torch.arange(8000, 8008)[None]
    with emulated_gpus():
        _, calls = loaded(llama).enter(some_tokens(1, 8), positions)
        cosines = calls[0].kwargs["position_embeddings"][0].cpu()
    assert_close(cosines[..., 0], positions.float().cos())
    assert SWITCHES.matmul.fp32_precision == "tf32"


def test_a_command_ignores_the_callers_switches_and_puts_them_back(llama, pooled, text, tf32):
    figures = {"reference": llama, "data": text, "windows": 1, "context": 64}
    wanted = gqa_convert.evaluate(pooled, device="cpu", **figures)
    with emulated_gpus(2):
        with pytest.raises(GateError) as failure:
            gqa_convert.evaluate(pooled, device="cuda:1", max_kl=0, **figures)
        assert torch.cuda.current_device() == 0
    assert failure.value.result.kl == pytest.approx(wanted.kl, rel=2e-6)
    assert (SWITCHES.matmul.fp32_precision, SWITCHES.cudnn_sdp_enabled()) == ("tf32", True)
