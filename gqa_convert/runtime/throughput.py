"""How fast a device does each kind of work, from under a second of measurement."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
lazy from statistics import median

lazy import torch
lazy from torch.nn import functional

lazy from gqa_convert.runtime.cpu_attention import attention_by_products
lazy from gqa_convert.runtime.cpu_products import onednn_products
lazy from gqa_convert.runtime.hardware import synchronize

_SIDE = {"cpu": 2048, "cuda": 4096}
_ROUNDS, _SECONDS = 5, 0.02  # each kind of work is timed for so long in every round


@dataclass(frozen=True)
class Throughput:
    """Each is for one second."""

    itemsize: int
    flops: float  # of a linear layer
    attention_flops: float
    values: float  # that an elementwise operation writes
    bytes: float  # read from memory
    calls: float  # of an operation on almost no data


@cache
def measured_throughput(device: torch.device, dtype: torch.dtype, head_dim: int) -> Throughput:
    def per_second(operation: Callable[[], object]) -> float:
        """The mean, not the best: a job shares the machine with whatever else is running."""
        synchronize(device)
        count, start = 0, time.perf_counter()
        while True:
            for _ in range(more := count // 2 + 1):
                operation()
            synchronize(device)
            count, elapsed = count + more, time.perf_counter() - start
            if elapsed >= _SECONDS:
                return count / elapsed

    def filled(*shape: int) -> torch.Tensor:
        return torch.full(shape, 0.01, dtype=dtype, device=device)

    side = _SIDE[device.type]
    weight, rows, one = filled(side, side), filled(side // 4, side), filled(1)
    gate = filled(side, side)  # reused, as the cost of fresh memory can vary tenfold
    heads = filled(1, 2 if device.type == "cpu" else 16, side, head_dim)
    large = torch.ones(4 * side**2, dtype=torch.int64, device=device)  # more than a cache holds

    def one_round() -> dict[str, float]:
        with attention_by_products(device, dtype):
            attended = per_second(
                lambda: functional.scaled_dot_product_attention(heads, heads, heads, is_causal=True)
            )
        with onednn_products(device):
            multiplied = per_second(lambda: functional.linear(rows, weight))
        gated = per_second(lambda: torch.sigmoid(weight, out=gate).mul_(weight))
        return {
            "flops": 2 * side * rows.numel() * multiplied,
            "attention_flops": 2 * side * heads.numel() * attended,
            "values": 2 * weight.numel() * gated,
            "bytes": large.nbytes * per_second(large.sum),
            "calls": per_second(lambda: one + one),
        }

    # The median leaves out the warm-up, and a stall that a long job would not notice.
    rounds = [one_round() for _ in range(_ROUNDS)]
    medians = {name: median(found[name] for found in rounds) for name in rounds[0]}
    return Throughput(itemsize=dtype.itemsize, **medians)
