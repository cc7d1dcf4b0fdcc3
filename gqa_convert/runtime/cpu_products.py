"""A faster way for a CPU to compute fp32 matrix products."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

_PROBE_SIDE = 128


@contextmanager
def onednn_products(device: torch.device) -> Iterator[None]:
    """Send fp32 products to oneDNN, which on AMD's CPUs is twice as fast as MKL.

    torch does that only when it is allowed to round to bf16. oneDNN takes up the offer only on
    some CPUs, so it is withdrawn wherever a trial shows any rounding.
    """
    backend: Any = torch.backends.mkldnn
    before = backend.matmul.fp32_precision
    try:
        if device.type == "cpu":
            backend.matmul.fp32_precision = "bf16"
            trial = torch.full((_PROBE_SIDE, _PROBE_SIDE), 1 + 2**-20)
            if not torch.equal(trial @ torch.eye(_PROBE_SIDE), trial):
                backend.matmul.fp32_precision = before
        yield
    finally:
        backend.matmul.fp32_precision = before
