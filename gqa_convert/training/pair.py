"""Student and teacher in memory together, sharing every frozen weight that is equal."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import nn

from gqa_convert.families.model import Model
from gqa_convert.runner.network import OUTER, Network
from gqa_convert.runner.placement import dispatch, place


@dataclass(frozen=True)
class Pair:
    student: Network
    teacher: Network | None
    trained: dict[str, nn.Parameter]


def load_pair(
    student: Model,
    teacher: Model | None,
    train: str,
    device: torch.device,
    weight_share: float = 1.0,
) -> Pair:
    """`weight_share` is the part of the job's memory that the student's own weights take."""
    ours = Network(student.checkpoint, device)
    theirs = Network(teacher.checkpoint, device, ours.dtype) if teacher else None
    placement = place(ours, weight_share)
    attention = f".{student.layout.family.attention}."
    for piece, target in placement.items():
        ours.load(piece, target)
        for name, weight in ours.weights(piece):
            if train == "all" or (piece != OUTER and attention in name):
                # The master copy. Autocast rounds it for each matmul.
                weight.data = weight.data.float()
                weight.requires_grad_(True)
        if theirs and piece < len(theirs.blocks):
            theirs.load(piece, target)
            _share(dict(ours.weights(piece)), theirs.weights(piece))
    dispatch(ours, placement)
    if theirs:
        dispatch(theirs, placement)
    trained = {name: one for name, one in ours.module.named_parameters() if one.requires_grad}
    return Pair(ours, theirs, trained)


def _share(ours: dict[str, nn.Parameter], theirs: Iterator[tuple[str, nn.Parameter]]) -> None:
    for name, weight in theirs:
        twin = ours.get(name)
        if twin is not None and not twin.requires_grad and torch.equal(twin, weight):
            weight.data = twin.data
