"""Student and teacher in memory: which weights they share, and which activations are kept."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.distributed import get_world_size
from torch.distributed.device_mesh import init_device_mesh

from gqa_convert.architectures.family import Family
from gqa_convert.architectures.model import Model
from gqa_convert.runtime.activations import MOST_BATCH_TOKENS
from gqa_convert.runtime.lazy_model import OUTER, LazyModel
from gqa_convert.runtime.placement import dispatch, place
from gqa_convert.training.sharding import FunctionModule, shard_block, shard_rest


@dataclass(frozen=True)
class StudentTeacher:
    student: LazyModel
    teacher: LazyModel | None
    trained: dict[str, nn.Parameter]
    root: nn.Module  # calls the function that it is given. A sharded student runs only in there


def load_models(
    student: Model,
    teacher: Model | None,
    train: str,
    device: torch.device,
    weight_share: float = 1.0,
    sharded: bool = False,
) -> StudentTeacher:
    """`weight_share` is the part of the job's memory that the student's own weights take."""
    ours = LazyModel(student.checkpoint, device)
    theirs = LazyModel(teacher.checkpoint, device, ours.dtype) if teacher else None
    placement = place(ours, weight_share)
    attention = f".{student.spec.family.attention}."
    mesh = init_device_mesh(device.type, (get_world_size(),)) if sharded else None
    units = []
    for piece, target in placement.items():
        ours.load(piece, target)
        for name, weight in ours.weights(piece):
            if train == "all" or (piece != OUTER and attention in name):
                # The master copy. Autocast rounds it for each matmul.
                weight.data = weight.data.float()
                weight.requires_grad_(True)
        if mesh and piece != OUTER:  # at once, since all the masters would not fit
            units.append(shard_block(ours.blocks[piece], mesh, ours.dtype))
        if theirs and piece < len(theirs.blocks):
            theirs.load(piece, target)
            _share(dict(ours.weights(piece)), theirs.weights(piece))
    dispatch(ours, placement)
    if theirs:
        dispatch(theirs, placement)
    root = FunctionModule(lambda function: function(), [*units, ours.module])
    if mesh:
        shard_rest(root, mesh)
    trained = {name: one for name, one in ours.module.named_parameters() if one.requires_grad}
    return StudentTeacher(ours, theirs, trained, root)


def projections(blocks: nn.ModuleList, family: Family) -> list[tuple[str, nn.Linear]]:
    """Attention's linear layers, by their names within it."""
    modules = (block.get_submodule(family.attention) for block in blocks)
    children = (child for module in modules for child in module.named_children())
    return [(name, layer) for name, layer in children if isinstance(layer, nn.Linear)]


def _share(ours: dict[str, nn.Parameter], theirs: Iterator[tuple[str, nn.Parameter]]) -> None:
    for name, weight in theirs:
        own = ours.get(name)
        if own is not None and not own.requires_grad and torch.equal(own, weight):
            weight.data = own.data


_PROBE_TOKENS = 16


@dataclass(frozen=True)
class ActivationBudget:
    free: int  # bytes that activations can take
    modest: int  # bytes that a window longer than `usual` may take
    usual: int  # the length of most windows
    scores: int  # bytes a token for attention's scores, of which a short probe sees few

    def longest_kept(self, bytes_per_token: int) -> int:
        """Long windows are rare, so recomputing them costs little and they do not set the peak."""
        cost = bytes_per_token + self.scores
        return min(self.free // cost, max(self.modest // cost, self.usual))

    def batch_tokens(self, bytes_per_token: int) -> int:
        return min(self.free // (bytes_per_token + self.scores), MOST_BATCH_TOKENS)


def kept_per_token(network: LazyModel, text: Tensor) -> int:
    """Measured, since it varies sixfold with the MLP, the experts and what is trained.

    One more copy of the same window adds its activations, and no weights.
    """
    window = text[:1, :_PROBE_TOKENS]
    fewer, more = (_kept(network, window.repeat(copies, 1)) for copies in (2, 3))
    return (more - fewer) // window.numel()


def _kept(network: LazyModel, tokens: Tensor) -> int:
    storages = {}

    def note(tensor: Tensor) -> None:
        storage = tensor.untyped_storage()
        storages[storage.device, storage.data_ptr()] = storage

    with torch.autograd.graph.saved_tensors_hooks(note, lambda packed: packed):
        network.final_hidden(tokens, None)
    return sum(storage.nbytes() for storage in storages.values())
