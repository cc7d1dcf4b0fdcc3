"""Loads a whole `LazyModel`, spread over several GPUs where one is not enough."""

from typing import Any

import torch
from accelerate import dispatch_model, infer_auto_device_map
from accelerate.utils import get_balanced_memory

from gqa_convert.errors import RefusedError
from gqa_convert.runtime.hardware import free_memory, gpus, release_memory
from gqa_convert.runtime.lazy_model import OUTER, LazyModel

_FULLEST = 0.8

Placement = dict[int, torch.device]


def whole(network: LazyModel, beside: int = 0) -> Any:
    """The module with all its weights, placed to leave room for `beside` more bytes."""
    release_memory()
    placement = place(network, min(_nbytes(network) / (_nbytes(network) + beside), _FULLEST))
    for piece, device in placement.items():
        network.load(piece, device)
    dispatch(network, placement)
    return network.module


def _nbytes(network: LazyModel) -> int:
    return network.checkpoint.parameters * network.dtype.itemsize


def place(network: LazyModel, share: float) -> Placement:
    """A device for each piece, with the weights in at most `share` of each GPU's memory."""
    device, blocks = network.device, network.blocks
    if len(gpus(device)) < 2 or _nbytes(network) < share * free_memory(device):
        return dict.fromkeys(range(OUTER, len(blocks)), device)
    room = {i: int(share * free_memory(torch.device("cuda", i))) for i in gpus(device)}
    # The outer weights are tied to each other, so they all stay on the first GPU.
    room[0] -= _nbytes(network) - sum(weight.nbytes for weight in blocks.parameters())
    unsplit = [type(blocks[0]).__name__]
    room = get_balanced_memory(blocks, room, no_split_module_classes=unsplit)
    found = infer_auto_device_map(blocks, room, unsplit, clean_result=False)
    if not all(isinstance(index, int) for index in found.values()):
        raise RefusedError("The model does not fit on these GPUs.", "Use more or larger ones.")
    inner = {int(name): torch.device("cuda", index) for name, index in found.items()}
    return {OUTER: torch.device("cuda", 0), **inner}


def dispatch(network: LazyModel, placement: Placement) -> None:
    """Have accelerate move activations between the GPUs of loaded pieces."""
    if len(set(placement.values())) > 1:
        dispatch_model(network.module, device_map(network, placement))


def device_map(network: LazyModel, placement: Placement) -> dict[str, int]:
    module, path = network.module, network.path
    found = {f"{path}.{i}": placement[i].index for i in range(len(network.blocks))}
    for name, _ in (*module.named_parameters(remove_duplicate=False), *module.named_buffers()):
        owner = name.rpartition(".")[0]
        # Naming a module that holds the blocks would tie all their hooks to its GPU.
        if not (name.startswith(f"{path}.") or path.startswith(f"{owner}.")):
            found[owner] = placement[OUTER].index
    return found
