"""`sweep`: several shapes from one pass over the source, and which to pick."""

import csv
import math
import os
import shutil
import time
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import TextIO

from gqa_convert.architectures.engines import engine_limits
from gqa_convert.architectures.model import Model, model_at
from gqa_convert.checkpoint.documents import read_object, write_object
from gqa_convert.checkpoint.manifest import (
    MANIFEST,
    SWEEP_FRONTIER,
    SWEEP_MODELS,
    SWEEP_PLOT,
    SWEEP_SUMMARY,
    SWEEP_TABLE,
    read_manifest,
)
from gqa_convert.checkpoint.work import WorkFolder, locked_work
from gqa_convert.errors import GateError
from gqa_convert.evaluation.gates import apply_gates
from gqa_convert.evaluation.speed import time_model
from gqa_convert.options import Sweep
from gqa_convert.pipeline import advice
from gqa_convert.pipeline.frontier import frontier
from gqa_convert.pipeline.measurement import ClosingCheck
from gqa_convert.pipeline.steps import merge_heads, resume, save_merged
from gqa_convert.plan import Plan
from gqa_convert.planning.job_time import announce, timed_needs
from gqa_convert.planning.planner import as_convert, first_rows, plan_sweep
from gqa_convert.planning.resources import decoding_bytes, require_space
from gqa_convert.results import FrontierPoint, SweepPoint, SweepResult
from gqa_convert.runtime.hardware import free_memory
from gqa_convert.validation import user_path
lazy from gqa_convert.pipeline.plot import draw

_FINISHED = "finished"
_SPEED = "decode_tokens_per_second"
_CSV_QUALITY = (
    "perplexity",
    "reference_perplexity",
    "perplexity_ratio",
    "kl",
    "top1_agreement",
    "copy_accuracy",
    "needle_accuracy",
    "retrieval",
    "verdict",
)


def sweep(options: Sweep) -> SweepResult:
    start, plan = time.monotonic(), plan_sweep(options)
    model, width = plan.model, plan.model.spec.head_dim
    cache_dtypes = [one for one in options.cache_dtype if one != "none"]
    result = SweepResult(
        model=model.source.name,
        out=str(options.out),
        method=options.method,
        kv_heads=[one.kv_heads for one in plan.targets if not one.is_wider_than(model.spec)],
        wide_shapes=[(x.kv_heads, x.head_dim) for x in plan.targets if x.is_wider_than(model.spec)],
        source_kv_heads=model.spec.kv_heads,
        source_head_dim=width,
        source_cache_bytes_per_token=model.spec.cache_bytes_per_token(model.checkpoint.itemsize),
        needs=timed_needs(plan, options.restart, len(cache_dtypes)),
        dry_run=options.dry_run,
        points=[],
    )
    require_space(plan)
    if options.dry_run:
        return replace(result, notes=first_rows(plan, options))
    announce(result.needs, plan.check)

    with locked_work(plan.destination, options.restart) as work:
        resume(plan, work)
        result = _recommending(_measured(result, plan, cache_dtypes, work), bool(plan.gates))
        result = replace(result, seconds=time.monotonic() - start)
        _write(result, work)
        if result.recommended is None:
            raise _failure(result, bool(plan.gates), work)
        work.publish(_FINISHED)
    folder = Path(options.out, SWEEP_MODELS[bool(result.recommended_wide_kv_heads)])
    manifest, places = read_manifest(user_path(folder) / MANIFEST), (folder, options.out)
    step = advice.after_measuring(
        options, model, manifest, manifest.quality, plan.check, places, True
    )
    return replace(result, notes=[*_limits(result, model), *result.notes], next_command=step)


def _limits(result: SweepResult, source: Model) -> list[str]:
    """Of the models that were kept. A limit that both have is given once."""
    kept = {name: user_path(result.out) / name for name in SWEEP_MODELS}
    found = {
        name: engine_limits(model_at(folder).spec, source.spec)
        for name, folder in kept.items()
        if folder.exists()
    }
    return [
        f"For {' and '.join(name for name in found if limit in found[name])}: {limit}"
        for limit in dict.fromkeys(chain(*found.values()))
    ]


def _label(kv_heads: int, head_dim: int | None, source_head_dim: int) -> str:
    return f"{kv_heads}" if head_dim == source_head_dim else f"{kv_heads}x{head_dim}"


def _folder(result: SweepResult, kv_heads: int, head_dim: int | None) -> str:
    return f"kv-heads-{_label(kv_heads, head_dim, result.source_head_dim)}"


def _measured(
    result: SweepResult, plan: Plan, cache_dtypes: Sequence[str], work: WorkFolder
) -> SweepResult:
    folders = {work.path(_folder(result, x.kv_heads, x.head_dim)): x for x in plan.targets}
    missing = {folder: target for folder, target in folders.items() if not folder.exists()}
    for folder, merged in zip(missing, merge_heads(plan, [*missing.values()], work), strict=True):
        save_merged(as_convert(plan, merged.target), merged, work, folder.name)
    manifests = {one: read_manifest(one / MANIFEST) for one in folders}
    with ClosingCheck(plan.check, manifests, work) as check:
        outputs = [
            (model_at(x), quality) for x in folders if (quality := check.manifest(x).quality)
        ]
        curve = frontier(plan, outputs, cache_dtypes, check, work)
    points = [
        SweepPoint(
            kv_heads=model.spec.kv_heads,
            head_dim=model.spec.head_dim,
            cache_bytes_per_token=model.spec.cache_bytes_per_token(model.checkpoint.itemsize),
            decode_tokens_per_second=_speed(model, plan, work),
            quality=quality,
            gates=apply_gates(plan.gates, quality, reject_collapse=True),
        )
        for model, quality in outputs
    ]
    return replace(
        result,
        source_decode_tokens_per_second=_speed(plan.model.fetched(), plan, work),
        points=[one for one in points if one.head_dim == result.source_head_dim],
        wide_points=[one for one in points if one.head_dim != result.source_head_dim],
        frontier=curve,
    )


def _speed(model: Model, plan: Plan, work: WorkFolder) -> float | None:
    assert plan.check is not None
    device, context = plan.check.device, plan.check.lengths.context
    label = _label(model.spec.kv_heads, model.spec.head_dim, plan.model.spec.head_dim)
    saved = work.path(f"speed-{label}-{device.type}.json")
    if not saved.exists():
        if decoding_bytes(model, context, device) > free_memory(device, spread=True):
            return None
        [timing] = time_model(model, [(context, 1)], device)
        write_object(saved, {"decode": timing.decode_tokens_per_second})
    return float(read_object(saved)["decode"])


def _passes(point: SweepPoint | FrontierPoint) -> bool:
    return all(gate.passed for gate in point.gates)


def _recommending(result: SweepResult, gated: bool) -> SweepResult:
    """A wide shape is recommended only where it beats the plain one in size or in quality."""
    source_bytes = result.source_cache_bytes_per_token
    plain, reason = recommend(result.points, source_bytes, gated)
    result = replace(result, recommended=plain.kv_heads if _passes(plain) else None, reason=reason)
    chosen = [plain] * _passes(plain)
    if result.wide_points:
        wide, why = recommend(result.wide_points, source_bytes, gated)
        if _passes(wide) and not (chosen and _is_no_worse(plain, wide)):
            chosen.append(wide)
            result = replace(
                result,
                recommended_wide_kv_heads=wide.kv_heads,
                recommended_wide_head_dim=wide.head_dim,
                wide_reason=why,
            )
    rivals = [
        one
        for one in result.frontier
        if one.kv_heads == result.source_kv_heads and one.quality.cache_dtype and _passes(one)
        if all(_is_no_worse(one, other) for other in chosen)
    ]
    notes = [
        f"You need not convert: the source with its cache in {one.cache_dtype} takes "
        f"{one.cache_ratio:.0%} of the memory, and "
        + ("loses less quality." if chosen else "passes where no conversion does.")
        for one in rivals[:1]
    ]
    return replace(result, notes=notes)


def _is_no_worse(point: SweepPoint | FrontierPoint, other: SweepPoint) -> bool:
    smaller = point.cache_bytes_per_token <= other.cache_bytes_per_token
    return smaller and (point.quality.kl or 0) <= (other.quality.kl or 0)


def _failure(result: SweepResult, gated: bool, work: WorkFolder) -> GateError:
    cause = "The model collapses at every number of KV heads."
    cause = "No number of KV heads passes the gates." if gated else cause
    if count := result.recommended_wide_kv_heads:
        width = result.recommended_wide_head_dim
        cause += (
            f" The wider shape --kv-heads {count} --head-dim {width} passes, and is in "
            f"{work.path(_FINISHED) / SWEEP_MODELS[1]}."
        )
    kept = f"The tables are in {work.path(_FINISHED)}; other gates reuse the models."
    return GateError(cause, kept, result)


def recommend(points: list[SweepPoint], source_bytes: int, gated: bool) -> tuple[SweepPoint, str]:
    """`points` run from the most KV heads to the fewest."""
    passing = [one for one in points if all(gate.passed for gate in one.gates)]
    if gated and passing:
        return passing[-1], "It is the smallest that passes the gates."
    close = [one for one in points if one.quality.verdict == "close"]
    if close and not gated:
        return close[-1], "It is the smallest that stays close to the source."
    warning = (
        f"None {'passes the gates' if gated else 'is close to the source'} without uptraining."
    )
    alive = [one for one in points if one.quality.verdict != "collapsed"]
    if not alive:
        return points[0], f"{warning} All collapsed, so none is usable."

    def loss(point: SweepPoint) -> float:
        return max(math.log(point.quality.perplexity_ratio or 1), 0)

    def saving(point: SweepPoint) -> float:
        return 1 - point.cache_bytes_per_token / source_bytes

    # The knee lies farthest below the line from the source to the smallest usable model.
    slope = loss(alive[-1]) / max(saving(alive[-1]), 1e-9)
    knee = max(alive, key=lambda one: round(slope * saving(one) - loss(one), 9))
    return knee, f"{warning} This is the knee: past it, quality falls faster than the cache."


def _write(result: SweepResult, work: WorkFolder) -> None:
    work.discard(_FINISHED)
    with work.staging(_FINISHED) as folder:
        write_object(folder / SWEEP_SUMMARY, replace(result, out=Path(result.out).name).to_json())
        with (folder / SWEEP_TABLE).open("w", newline="", encoding="utf-8") as file:
            _write_table(file, ("kv_heads", "cache_bytes_per_token", _SPEED), result.points)
        with (folder / SWEEP_FRONTIER).open("w", newline="", encoding="utf-8") as file:
            own = ("kv_heads", "head_dim", "cache_dtype", "cache_bytes_per_token", "on_frontier")
            _write_table(file, own, result.frontier)
        draw(result, folder / SWEEP_PLOT)
        shapes = (
            (result.recommended, result.source_head_dim),
            (result.recommended_wide_kv_heads, result.recommended_wide_head_dim),
        )
        for name, (count, width) in zip(SWEEP_MODELS, shapes, strict=True):
            if count:
                # Linked, not moved, so that a kill before the last rename loses no model.
                saved = work.path(_folder(result, count, width))
                shutil.copytree(saved, folder / name, copy_function=_link)


def _write_table(
    file: TextIO, own: Sequence[str], points: Sequence[SweepPoint | FrontierPoint]
) -> None:
    table = csv.writer(file)
    table.writerow([*own, *_CSV_QUALITY])
    for point in points:
        figures = [getattr(point.quality, name) for name in _CSV_QUALITY]
        table.writerow([*(getattr(point, name) for name in own), *figures])


def _link(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:
        shutil.copyfile(source, target)
