"""Devices, the types to compute in, and how much memory there is."""

import ctypes
import gc
from contextlib import suppress
from pathlib import Path

import psutil
import torch

from gqa_convert.architectures.model import Model
from gqa_convert.checkpoint.tensors import torch_dtype
from gqa_convert.errors import RefusedError
from gqa_convert.runtime import cuda_settings

_AMPERE = (8, 0)


def pick_device(name: str) -> torch.device:
    """Choosing a GPU also sets CUDA up for the rest of the command."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    kind, _, index = name.partition(":")
    if name == "cpu":
        return torch.device(name)
    if kind != "cuda" or (index and not index.isdecimal()):
        raise RefusedError(f"--device cannot be {name}.", "Use cpu, cuda, cuda:N or auto.")
    if int(index or 0) >= torch.cuda.device_count():
        raise RefusedError(f"torch sees no device {name}.", "Use --device cpu or auto.")
    cuda_settings.apply(int(index) if index else None)
    return torch.device(name)


def has_fast_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return all(torch.cuda.get_device_capability(index) >= _AMPERE for index in gpus(device))
    features = torch.cpu.get_capabilities()
    return any(features.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))


def compute_dtype(stored: str, device: torch.device) -> torch.dtype:
    """The stored type where the device is good at it, else fp32.

    fp16 never becomes bf16: models trained in fp16, such as Pythia, need its precision.
    """
    native = has_fast_bf16(device) if stored == "BF16" else device.type == "cuda"
    return torch_dtype(stored) if native else torch.float32


def measuring_dtype(stored: str, device: torch.device) -> torch.dtype:
    """A GPU measures in fp32, so that a figure tells of the weights and not of the device.

    In fp16, Pythia's queries and logits round so coarsely that an exact copy has a KL of 0.05.
    """
    return torch.float32 if device.type == "cuda" else compute_dtype(stored, device)


def has_flash_attention(device: torch.device, dtype: torch.dtype) -> bool:
    return device.type == "cuda" and dtype != torch.float32 and has_fast_bf16(device)


def attention_matrix_bytes(model: Model, tokens: int, device: torch.device) -> int:
    """What one layer's scores take where no fused kernel serves it, and otherwise nothing.

    On a GPU, fused kernels need a head's width to be a multiple of 4, or of 8 before Ampere.
    """
    unfused = device.type == "cuda" and model.spec.head_dim % (4 if has_fast_bf16(device) else 8)
    capped = model.spec.family.model_type == "gemma2"
    return 10 * model.spec.heads * tokens**2 if unfused or capped else 0


def gpus(device: torch.device) -> list[int]:
    """The GPUs that a whole model may spread over: all, unless one was named."""
    if device.type != "cuda":
        return []
    return list(range(torch.cuda.device_count())) if device.index is None else [device.index]


def free_memory(device: torch.device, spread: bool = False) -> int:
    if device.type == "cuda":
        alone = torch.cuda.current_device() if device.index is None else device.index
        indices = gpus(device) if spread else [alone]
        return sum(
            torch.cuda.mem_get_info(i)[0]
            + torch.cuda.memory_reserved(i)
            - torch.cuda.memory_allocated(i)
            for i in indices
        )
    free = int(psutil.virtual_memory().available)
    # A container's limit does not show in the machine's figures.
    with suppress(OSError, ValueError):
        limit = int(Path("/sys/fs/cgroup/memory.max").read_text())
        free = min(free, limit - int(psutil.Process().memory_info().rss))
    return free


def release_memory() -> None:
    """Call after dropping a whole model, so that the next stage does not pile on top of it."""
    gc.collect()  # accelerate's hooks and wrappers hold a model in reference cycles
    with suppress(AttributeError):  # glibc keeps what was freed; other C libraries lack this
        ctypes.CDLL(None).malloc_trim(0)


def require_memory(needed: int, device: torch.device, job: str, remedy: str, spread: bool) -> None:
    free = free_memory(device, spread)
    if needed > free:
        raise RefusedError(
            f"{job} needs about {needed / 2**30:.1f} GiB on {device}, "
            f"and {free / 2**30:.1f} GiB are free.",
            remedy,
        )


def upload(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """`tensor.to(device)`, without waiting for the work that a GPU still has queued."""
    if tensor.is_cpu and device.type == "cuda":
        return tensor.contiguous().pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def synchronize(device: torch.device) -> None:
    for index in gpus(device):
        torch.cuda.synchronize(index)
