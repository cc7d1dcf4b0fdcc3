"""The emulator refuses what CUDA refuses, and counts what a GPU would be asked to do."""

import pytest
import torch
from emulated_gpu import emulated_gpus
from torch.utils.checkpoint import checkpoint


def ones(device, **options):
    return torch.ones(2, 2, device=device, **options)


MISTAKES = {
    "host and GPU": (lambda: ones("cuda") + ones("cpu"), "same device"),
    "two GPUs": (lambda: ones(0) @ ones(1), "cuda:0 and cuda:1"),
    "a sum on the host": (lambda: torch.zeros(()).add_(ones(0).sum()), "same device"),
    "a GPU's index": (lambda: ones("cpu")[ones(0).long()], "same device"),
    "lists": (lambda: torch._foreach_add_([ones(0)], [ones(1)]), "same device"),
    "numpy": (lambda: ones(0).numpy(), "to numpy"),
    "generator": (lambda: torch.randn(2, device=0, generator=torch.Generator()), "generator"),
    "a third GPU": (lambda: ones("cpu").to("cuda:2"), "ordinal"),
    "bf16": (lambda: ones(0).bfloat16() @ ones(0).bfloat16(), "bf16"),
}


@pytest.mark.parametrize(("mistake", "message"), MISTAKES.values(), ids=MISTAKES)
def test_what_cuda_refuses_is_refused(mistake, message):
    with emulated_gpus(2, bf16=False), pytest.raises((RuntimeError, TypeError), match=message):
        mistake()


def test_launches_copies_syncs_and_memory_are_counted():
    with emulated_gpus(2) as counts:
        first = torch.arange(4.0).to("cuda")
        second = (first.view(2, 2) * torch.tensor(2.0)).to(1)
        assert (torch.cuda.memory_allocated(0), torch.cuda.max_memory_allocated(0)) == (16, 32)
        start = counts.snapshot()
        assert second.sum().item() == 12
        assert second.cpu().numpy().shape == (2, 2)
    assert (counts.launches, counts.uploads, counts.peer_copies) == (2, 1, 1)
    assert ((counts - start).launches, counts.downloads, counts.syncs) == (1, 1, 2)


def test_clipping_and_fused_adam_over_two_gpus_wait_for_nothing():
    with emulated_gpus(2) as counts:
        weights = [ones(gpu, requires_grad=True) for gpu in (0, 1, 1)]
        sum(one.sum().to(0) for one in weights).backward()
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        torch.optim.Adam(weights, fused=True).step()
    assert (counts.syncs, counts.operators["_fused_adam_"]) == (0, 2)


def test_gradients_return_to_their_gpu_through_recomputation_and_autocast():
    with emulated_gpus(2):
        weight = ones(0, requires_grad=True)

        def block(rows):
            return (rows @ weight).to(1)[0] * torch.full((2,), 3, device=1)

        with torch.autocast("cuda", torch.bfloat16):
            output = checkpoint(block, ones(0), use_reentrant=False)
        output.sum().backward()
        assert (output.dtype, weight.grad.device) == (torch.bfloat16, torch.device("cuda", 0))
        assert weight.grad.tolist() == [[3, 3], [3, 3]]
    assert weight.device.type == "cpu"
