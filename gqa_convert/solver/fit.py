"""The `fit` method for one layer: four steps, each kept only if it helps on held-out batches."""

from dataclasses import dataclass

import torch
from torch import Tensor

from gqa_convert.solver import pool
from gqa_convert.solver.attention import Attention, AttentionSpec
from gqa_convert.solver.closed_form import ClosedForm
from gqa_convert.solver.grouping import best_groups
from gqa_convert.solver.objective import (
    LayerObjective,
    estimate_sensitivity,
    held_out_error,
    input_moments,
)
from gqa_convert.solver.refine import refine
from gqa_convert.solver.refit import refit_output


@dataclass(frozen=True)
class FitSteps:
    """Which steps run. The switches exist for ablations."""

    epochs: int = 1
    grouping: bool = True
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
) -> FitResult:
    """`source` is in fp32."""
    size = source.kv_heads // target.kv_heads
    groups = torch.arange(source.kv_heads).view(target.kv_heads, size)
    if size == 1:
        return FitResult(source, groups, {})
    ordinary, attended = input_moments(objective)
    closed = ClosedForm(source, attended, estimate_sensitivity(objective, source, generator))
    if steps.grouping and not source.spec.ordered:
        groups = best_groups(closed.cost, source.kv_heads, size)
    best = closed.merged(groups, target)
    del closed, attended
    errors = {"closed form": held_out_error(objective, best)}

    def consider(name: str, candidate: Attention) -> Attention:
        error = held_out_error(objective, candidate)
        if not error < min(errors.values()):
            return best
        errors[name] = error
        return candidate

    source = source.reordered(groups.flatten().to(source["k"].device))
    if not source.spec.linear:  # the closed form is then only approximate
        best = consider("mean", pool.mean(source, target))
    if steps.epochs:
        shuffles = [
            torch.randperm(len(objective.learn), generator=generator) for _ in range(steps.epochs)
        ]
        order = [objective.learn[i] for i in torch.cat(shuffles).tolist()]
        best = consider("refinement", refine(best, source, objective, ordinary, order))
    if steps.refit:
        best = consider("output refit", refit_output(best, objective))
    return FitResult(best, groups, errors)
