"""The `fit` method for one layer: four steps, each kept only if it helps on held-out batches."""

from dataclasses import dataclass

import torch
from torch import Tensor

from gqa_convert.heads import pool
from gqa_convert.heads.attention import Attention
from gqa_convert.heads.closed_form import ClosedForm
from gqa_convert.heads.grouping import best_groups
from gqa_convert.heads.lesson import Lesson, held_out_error, input_moments, sensitivity
from gqa_convert.heads.refine import refine
from gqa_convert.heads.refit import refit_output


@dataclass(frozen=True)
class Steps:
    """Which steps run. The switches exist for ablations."""

    epochs: int = 1
    grouping: bool = True
    refit: bool = True


@dataclass(frozen=True)
class Fitted:
    attention: Attention
    groups: Tensor  # (G, n): the source's KV heads in each group
    errors: dict[str, float]  # held-out error after each step that was kept, in order


@torch.no_grad()
def fit(
    source: Attention, kv_heads: int, lesson: Lesson, steps: Steps, generator: torch.Generator
) -> Fitted:
    """`source` is in fp32."""
    size = source.kv_heads // kv_heads
    groups = torch.arange(source.kv_heads).view(kv_heads, size)
    if size == 1:
        return Fitted(source, groups, {})
    ordinary, attended = input_moments(lesson)
    closed = ClosedForm(source, attended, sensitivity(lesson, source, generator))
    if steps.grouping and not source.form.ordered:
        groups = best_groups(closed.cost, source.kv_heads, size)
    best = closed.merged(groups)
    del closed, attended
    errors = {"closed form": held_out_error(lesson, best)}

    def consider(name: str, candidate: Attention) -> Attention:
        error = held_out_error(lesson, candidate)
        if not error < min(errors.values()):
            return best
        errors[name] = error
        return candidate

    source = source.reordered(groups.flatten().to(source["k"].device))
    if not source.form.linear:  # the closed form is then only approximate
        best = consider("mean", pool.mean(source, kv_heads))
    if steps.epochs:
        shuffles = [
            torch.randperm(len(lesson.learn), generator=generator) for _ in range(steps.epochs)
        ]
        order = [lesson.learn[i] for i in torch.cat(shuffles).tolist()]
        best = consider("refinement", refine(best, source, lesson, ordinary, order))
    if steps.refit:
        best = consider("output refit", refit_output(best, lesson))
    return Fitted(best, groups, errors)
