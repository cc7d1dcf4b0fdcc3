"""A faster way for a CPU to compute fp32 matrix products."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

_PROBE_SIDE = 128


def has_bf16_without_amx() -> bool:
    features = torch.cpu.get_capabilities()
    return bool(features.get("avx512_bf16") and not features.get("amx_bf16"))


@contextmanager
def onednn_products(device: torch.device) -> Iterator[None]:
    """Send fp32 products to oneDNN, which on AMD's CPUs is twice as fast as MKL.

    torch does that only when it is allowed to round to bf16. With AMX, oneDNN takes up the offer
    for some sizes, which no trial could all cover. Elsewhere a trial confirms that it does not.
    """
    backend: Any = torch.backends.mkldnn
    before = backend.matmul.fp32_precision
    try:
        if device.type == "cpu" and has_bf16_without_amx():
            backend.matmul.fp32_precision = "bf16"
            trial = torch.full((_PROBE_SIDE, _PROBE_SIDE), 1 + 2**-20)
            if not torch.equal(trial @ torch.eye(_PROBE_SIDE), trial):
                backend.matmul.fp32_precision = before
        yield
    finally:
        backend.matmul.fp32_precision = before
