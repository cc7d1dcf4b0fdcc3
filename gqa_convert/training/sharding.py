"""FSDP2 over the trained weights, whose masters, gradients and moments are most of the memory.

Frozen weights stay whole in every process, where the teacher shares them. Every process has to
run the student, and to read a sharded tensor, whenever one of them does.
"""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from accelerate import PartialState
from accelerate.utils import broadcast_object_list
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor

from gqa_convert.checkpoint.tensors import ComputedTensor, LazyTensor
from gqa_convert.checkpoint.writer import write_file


class FunctionModule(nn.Module):
    """A function as a module with the weights that it uses, for FSDP or DDP to wrap."""

    def __init__(self, function: Callable[..., Any], modules: Iterable[nn.Module]) -> None:
        super().__init__()
        self.function, self.used = function, nn.ModuleList(modules)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)


def shard_block(block: nn.Module, mesh: DeviceMesh, dtype: torch.dtype) -> nn.Module:
    """Shard the trained matrices, and gather them in `dtype`, to which autocast would round them.

    FSDP wraps the block's `forward` and not the block, which each chunk of logits passes through
    with that replaced.
    """
    unit = FunctionModule(block.forward, [block])
    policy = MixedPrecisionPolicy(dtype, torch.float32, cast_forward_inputs=False)
    others = {one for one in block.parameters() if not one.requires_grad or one.ndim < 2}
    fully_shard(unit, mesh=mesh, mp_policy=policy, ignored_params=others)
    vars(block)["forward"] = unit
    return unit


def shard_rest(root: nn.Module, mesh: DeviceMesh) -> None:
    """Shard embeddings, gains and biases. They are whole, in fp32, throughout a call of `root`."""
    others = {one for one in root.parameters() if not one.requires_grad or isinstance(one, DTensor)}
    fully_shard(root, mesh=mesh, reshard_after_forward=True, ignored_params=others)


def gathered(tensor: Tensor) -> Tensor:
    tensor = tensor.detach()
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def placed_like(weight: Tensor, whole: Tensor) -> Tensor:
    """`whole` on the weight's device, or this process's part of it."""
    if isinstance(weight, DTensor) and whole.ndim:
        return distribute_tensor(whole, weight.device_mesh, weight.placements, src_data_rank=None)
    return whole.to(weight.device)


def write_gathering(path: Path, tensors: Mapping[str, LazyTensor]) -> None:
    """The first process writes the file, and the others load each tensor when it does."""
    if not PartialState().is_main_process:
        while name := broadcast_object_list([None])[0]:
            tensors[name].load()
        return

    def load(name: str) -> Tensor:
        broadcast_object_list([name])
        return tensors[name].load()

    write_file(
        path, {n: ComputedTensor(x.dtype, x.shape, partial(load, n)) for n, x in tensors.items()}
    )
    broadcast_object_list([None])
