"""Rough times of the commands that are suggested as a next step."""

import os
import time
from dataclasses import dataclass
from typing import TYPE_CHECKING

from gqa_convert.architectures.model import Model

if TYPE_CHECKING:
    import torch

# What each job costs, in forward passes over one token. These come from docs/figures.md.
CONVERT_PASSES = 125_000
SMALL_CONVERT_PASSES = 600_000  # a small model is calibrated on more tokens
EVAL_PASSES = 35_000
BENCH_PASSES = 4_000
TRAINING_PASSES_PER_TOKEN = 4
SAMPLING_PASSES_PER_TOKEN = 2

_START_SECONDS = 10
_FLOPS_PER_CORE = 10**11
_MATMUL_SHARE = 0.6  # of a pure matrix product's speed that a whole model reaches
_SIDE = {"cpu": 1024, "cuda": 4096}


@dataclass(frozen=True)
class Machine:
    name: str
    flops: float

    def seconds(self, model: Model, passes: int) -> int:
        return round(_START_SECONDS + 2 * model.parameters * passes / self.flops)


def assumed_cpu() -> Machine:
    """For commands that must not wait for torch to look at the hardware."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return Machine(f"{cores or 1} CPU cores", (cores or 1) * _FLOPS_PER_CORE)


def timed_device(model: Model, device: "torch.device") -> Machine:
    import torch

    from gqa_convert.runtime.hardware import compute_dtype, synchronize

    side, times = _SIDE[device.type], []
    dtype = compute_dtype(model.checkpoint.dtype, device)
    matrix = torch.ones(side, side, dtype=dtype, device=device)
    for _ in range(3):
        start = time.perf_counter()
        torch.mm(matrix, matrix)
        synchronize(device)
        times.append(time.perf_counter() - start)
    name = "this CPU" if device.type == "cpu" else "this GPU"
    return Machine(name, _MATMUL_SHARE * 2 * side**3 / min(times))
