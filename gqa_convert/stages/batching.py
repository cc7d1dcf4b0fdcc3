"""Joins a calibration's windows into larger batches, for a device that one window leaves idle."""

from collections import defaultdict
from collections.abc import Container
from dataclasses import replace

from gqa_convert.data.calibration import CalibrationSet
from gqa_convert.runtime.activations import like_batches, stacked


def batched(data: CalibrationSet, tokens: int) -> CalibrationSet:
    """Only windows with the same role are joined, so each is still used for what it was."""
    roles: dict[object, list[int]] = defaultdict(list)
    for index in range(len(data.batches)):
        depth = sum(index < count for count in data.counts)
        uses = (index in one for one in (data.held_out, data.natural, data.probed))
        roles[depth, *uses].append(index)
    groups = sorted(
        [members[place] for place in group]
        for members in roles.values()
        for group in like_batches([data.batches[one] for one in members], lambda _: tokens)
    )

    def renumbered(old: Container[int]) -> list[int]:
        return [new for new, group in enumerate(groups) if group[0] in old]

    return replace(
        data,
        batches=[stacked([data.batches[one] for one in group]) for group in groups],
        held_out=renumbered(data.held_out),
        counts=[len(renumbered(range(count))) for count in data.counts],
        natural=frozenset(renumbered(data.natural)),
        probed=renumbered(data.probed),
    )
