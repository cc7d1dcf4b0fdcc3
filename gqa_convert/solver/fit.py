"""The `fit` method for one layer: its steps in order, and a held-out check on each."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from gqa_convert.solver import pool
from gqa_convert.solver.attention import Attention, AttentionSpec
from gqa_convert.solver.closed_form import ClosedForm
from gqa_convert.solver.grouping import best_groups
from gqa_convert.solver.key_layout import KeyLayout
from gqa_convert.solver.key_use import measure_key_use
from gqa_convert.solver.objective import (
    LayerObjective,
    estimate_sensitivity,
    held_out_error,
    input_moments,
)
from gqa_convert.solver.refine import refine
from gqa_convert.solver.refit import refit_output
from gqa_convert.solver.shared_keys import Rotation, SharedKeys
from gqa_convert.solver.shrinkage import compensated
from gqa_convert.solver.storage_range import fits_fp16, within_fp16


@dataclass(frozen=True)
class FitSteps:
    """Which steps run. The switches exist for ablations."""

    epochs: int = 1
    grouping: bool = True
    sharing: bool = True
    compensation: bool = True
    refit: bool = True


@dataclass(frozen=True)
class FitResult:
    attention: Attention
    groups: Tensor  # (G, n): the source's KV heads in each group
    errors: dict[str, float]  # held-out error after each step that was kept, in order


@torch.no_grad()
def fit(
    source: Attention,
    target: AttentionSpec,
    objective: LayerObjective,
    steps: FitSteps,
    generator: torch.Generator,
    layout: KeyLayout | None = None,
) -> FitResult:
    """`source` is in fp32. Only heads that keep their width can do without a `layout`."""
    size = source.kv_heads // target.kv_heads
    groups = torch.arange(source.kv_heads).view(target.kv_heads, size)
    if target == source.spec:
        return FitResult(source, groups, {})
    layout = layout or KeyLayout.unchanged(source.spec)
    shared_keys = None
    if steps.sharing and source.spec.linear and layout.scores:
        use = measure_key_use(objective, source, layout.scores[0], layout.positions)
        old, new = map(Rotation.of, (source.spec, target), layout.scores, strict=False)
        shared_keys = SharedKeys(use, old, new, layout.positions)
    ordinary, attended = input_moments(objective)
    sensitivity = estimate_sensitivity(objective, source, generator)
    closed = ClosedForm(source, target, attended, sensitivity, layout, shared_keys)
    if steps.grouping and size > 1 and not source.spec.ordered:
        groups = best_groups(closed.cost(), source.kv_heads, size)
    storable = within_fp16 if fits_fp16(source) else lambda attention: attention
    starts = list(map(storable, closed.merged(groups)))
    del closed, attended, shared_keys
    source = source.reordered(groups.flatten().to(source["k"].device))
    if not source.spec.linear and target.head_dim == source.spec.head_dim:
        starts.append(pool.mean(source, target))  # behind a norm the closed form is approximate
    best = min(starts, key=partial(held_out_error, objective))
    del starts
    if steps.compensation and source.spec.join != "normed":
        objective = compensated(objective, source, best)
    errors = {"closed form": held_out_error(objective, best)}

    def consider(name: str, candidate: Attention) -> Attention:
        candidate = storable(candidate)
        error = held_out_error(objective, candidate)
        if not error < min(errors.values()):
            return best
        errors[name] = error
        return candidate

    if steps.epochs:
        shuffles = [
            torch.randperm(len(objective.learn), generator=generator) for _ in range(steps.epochs)
        ]
        order = [objective.learn[i] for i in torch.cat(shuffles).tolist()]
        best = consider("refinement", refine(best, source, objective, ordinary, order))
    if steps.refit:
        best = consider("output refit", refit_output(best, objective))
    return FitResult(best, groups, errors)
