"""GPUs emulated on the CPU: real numbers, under CUDA's rules on devices, with counts of the cost.

    with emulated_gpus(2, bf16=False) as counts:
        gqa_convert.convert(source, out, kv_heads=2)
    counts.launches, counts.syncs, counts.uploads, counts.downloads

Only the calling thread sees the GPUs. Autocast follows the CPU's lists of operators. Memory is
counted but never runs out. Kernels, streams and NCCL are not emulated.
"""

import os
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from unittest import mock

import torch
import torch.utils.checkpoint
from accelerate.state import AcceleratorState

from emulated_gpu.calls import DeviceCalls
from emulated_gpu.machine import UNDECIDED, Counts, Machine, is_gpu
from emulated_gpu.operators import OperatorRules

__all__ = ["Counts", "emulated_gpus"]


@contextmanager
def emulated_gpus(devices=1, *, bf16=True, memory=80 * 2**30):
    """Yields live `Counts`. The GPUs are H100s, or T4s without bf16, of `memory` bytes each."""
    machine = Machine(devices, memory, bf16)
    calls = DeviceCalls(machine)
    with ExitStack() as stack:
        for context in (
            mock.patch.multiple(torch.cuda, **_cuda_functions(machine)),
            mock.patch.multiple(torch.accelerator, **_accelerator_functions(machine)),
            mock.patch.object(torch, "Generator", _generator_class(machine)),
            mock.patch.dict(os.environ, HF_DEACTIVATE_ASYNC_LOAD="1"),  # or threads load weights
            _grouping_by_gpu(machine),
            *_autocast_on_cpu(),
            *_backward_under(calls),
            calls,
            OperatorRules(machine),
        ):
            stack.enter_context(context)
        stack.callback(AcceleratorState._reset_state, True)  # it remembers its device
        yield machine.counts


def _cuda_functions(machine):
    at, capability = machine.named, (9, 0) if machine.bf16 else (7, 5)
    properties = SimpleNamespace(
        name="Emulated GPU",
        major=capability[0],
        minor=capability[1],
        total_memory=machine.memory,
        multi_processor_count=132,
        memory_clock_rate=0,
        memory_bus_width=0,
    )

    def synchronize(device=None):
        machine.counts.syncs += 1

    def set_device(device):
        machine.current = at(device)

    def reset_peak(device=None):
        machine.peak[at(device)] = machine.allocated[at(device)]

    class Selected:
        def __init__(self, device):
            self.device = device

        def __enter__(self):
            self.earlier = machine.current
            if is_gpu(at(self.device)):
                set_device(self.device)

        def __exit__(self, *_):
            set_device(self.earlier)

    def allocated(device=None):
        return machine.allocated[at(device)]

    return {
        "is_available": lambda: True,
        "device_count": lambda: machine.devices,
        "current_device": lambda: machine.current,
        "set_device": set_device,
        "device": Selected,
        "synchronize": synchronize,
        "is_current_stream_capturing": lambda: False,
        "is_bf16_supported": lambda including_emulation=True: machine.bf16 or including_emulation,
        "get_device_capability": lambda device=None: capability,
        "get_device_name": lambda device=None: properties.name,
        "get_device_properties": lambda device=None: properties,
        "mem_get_info": lambda device=None: (machine.memory - allocated(device), machine.memory),
        "memory_allocated": allocated,
        "memory_reserved": allocated,
        "max_memory_allocated": lambda device=None: machine.peak[at(device)],
        "reset_peak_memory_stats": reset_peak,
        "get_rng_state": lambda device=None: torch.get_rng_state(),
        "set_rng_state": lambda state, device=None: torch.set_rng_state(state),
    }


def _accelerator_functions(machine):
    return {
        "current_accelerator": lambda check_available=False: torch.device("cuda"),
        "is_available": lambda: True,
        "device_count": lambda: machine.devices,
        "current_device_index": lambda: machine.current,
        "current_stream": lambda device=None: SimpleNamespace(is_capturing=lambda: False),
    }


def _generator_class(machine):
    class Generator(torch.Generator):
        device = None

        def __new__(cls, device="cpu"):
            generator, place = super().__new__(cls), machine.named(device)
            generator.device = torch.device(f"cuda:{place}" if is_gpu(place) else "cpu")
            return generator

    return Generator


def _grouping_by_gpu(machine):
    """Optimisers and clipping sort their tensors by device in C++, which sees only the CPU."""
    group = torch._C._group_tensors_by_device_and_dtype

    def grouped(lists, with_indices=False):
        places, found = [machine.place(one) for one in lists[0]], {}
        for place in dict.fromkeys(places):
            rows = [row for row, at in enumerate(places) if at == place]
            chosen = [[one[row] for row in rows] if one else one for one in lists]
            for (device, dtype), (tensors, indices) in group(chosen, with_indices).items():
                key = torch.device("cuda", place) if is_gpu(place) else device, dtype
                found[key] = tensors, [rows[index] for index in indices]
        return found

    return mock.patch.object(torch._C, "_group_tensors_by_device_and_dtype", grouped)


def _autocast_on_cpu():
    def redirected(function):
        def call(*args):
            return function(*("cpu" if one == "cuda" else one for one in args))

        return call

    names = (
        "is_autocast_enabled",
        "set_autocast_enabled",
        "get_autocast_dtype",
        "set_autocast_dtype",
    )
    return [mock.patch.object(torch, name, redirected(getattr(torch, name))) for name in names]


def _backward_under(calls):
    """torch leaves a mode while the mode handles `backward`, but recomputed blocks need it."""
    run = torch.autograd._engine_run_backward

    def run_backward(*args, **kwargs):
        with calls, calls.machine.creating(UNDECIDED):
            return run(*args, **kwargs)

    # This check compares devices, and is made once inside an operator and once outside.
    checks = torch.utils.checkpoint._allowed_determinism_checks_to_fns
    return [
        mock.patch.object(torch.autograd, "_engine_run_backward", run_backward),
        mock.patch.dict(checks, default=lambda tensor: (tensor.shape, tensor.dtype)),
    ]
