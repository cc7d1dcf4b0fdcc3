"""Attention by plain products computes what torch's fused kernel does."""

import pytest
import torch
from tiny import some_tokens
from tiny_models import tiny_model
from torch.nn.functional import scaled_dot_product_attention as sdpa

from gqa_convert.runtime import cpu_attention, decoding

CPU = torch.device("cpu")


@pytest.fixture
def uses(monkeypatch):
    """Takes the route on any CPU and in any type, and counts the calls that it serves."""
    served = []
    for module in (cpu_attention, decoding):
        monkeypatch.setattr(module, "products_are_faster", lambda *_: True)
    for name in ("_causal", "_causal_all_heads", "_last_token"):
        real = getattr(cpu_attention, name)
        monkeypatch.setattr(cpu_attention, name, lambda *x, f=real: served.append(f) or f(*x))
    return served


@pytest.mark.parametrize("kv_heads", [4, 2])
def test_a_long_window_equals_the_fused_kernel(kv_heads, uses):
    torch.manual_seed(0)
    q, k, v = (torch.randn(2, heads, 1100, 8) for heads in (4, kv_heads, kv_heads))
    hidden = torch.rand(1100, 1100) > 0.5
    calls = [{"is_causal": True}, {"is_causal": True, "scale": 0.1}, {}, {"attn_mask": hidden}]
    expected = [sdpa(q, k, v, enable_gqa=True, **one) for one in calls]
    with cpu_attention.attention_by_products(CPU, q.dtype):
        found = [sdpa(q, k, v, enable_gqa=True, **one) for one in calls]
    torch.testing.assert_close(found, expected)
    assert len(uses) == 2


@pytest.mark.parametrize("scale", [None, 0.1])
@pytest.mark.parametrize(("kv_heads", "length"), [(2, 300), (4, 300), (1, 1030)])
def test_gradients_equal_those_of_the_fused_kernel(kv_heads, length, scale, uses):
    states = [torch.randn(2, n, length, 8, requires_grad=True) for n in (4, kv_heads, kv_heads)]

    def run():
        output = sdpa(*states, is_causal=True, scale=scale, enable_gqa=True)
        return output, *torch.autograd.grad(output.square().sum(), states)

    expected = run()
    with cpu_attention.attention_by_products(CPU, torch.float32):
        torch.testing.assert_close(run(), expected, rtol=1e-4, atol=1e-4)
    assert uses


@pytest.mark.parametrize("length", [512, 1024])
def test_large_scores_are_not_blurred_in_bf16(length, uses):
    """A bias on queries and keys, as in Qwen2, gives scores near 800, where bf16 steps by 4."""
    torch.manual_seed(0)
    q, k, v = (torch.randn(1, 1, length, 64).bfloat16() for _ in range(3))
    q[..., 0] = k[..., 0] = 80
    expected = sdpa(q.float(), k.float(), v.float(), is_causal=True)
    with cpu_attention.attention_by_products(CPU, q.dtype):
        found = sdpa(q, k, v, is_causal=True)
    assert uses and (found - expected).norm() < 0.02 * expected.norm()


@pytest.mark.parametrize("changes", [{}, {"num_key_value_heads": 2}])
def test_decoding_equals_a_whole_pass_while_the_cache_grows(changes, uses):
    model, tokens, seen = tiny_model("llama", **changes).eval(), some_tokens(3, 70), []

    def choose(logits, position):
        seen.append(logits)
        return tokens[:, position]

    decoding.continue_prompts(model, tokens[:, :5].tolist(), 70, choose, lambda _: None)
    expected = model(tokens).logits[:, 4:-1].detach()
    torch.testing.assert_close(torch.stack(seen, 1), expected, atol=1e-4, rtol=1e-4)
    assert len(uses) == 64 * model.config.num_hidden_layers
