"""`sweep`: several numbers of KV heads from one pass over the source, and which to pick."""

import csv
import math
import os
import shutil
import time
from dataclasses import replace
from pathlib import Path

from gqa_convert.architectures.model import Model, model_at
from gqa_convert.checkpoint.documents import read_object, write_object
from gqa_convert.checkpoint.manifest import (
    MANIFEST,
    SWEEP_PLOT,
    SWEEP_SUMMARY,
    SWEEP_TABLE,
    read_manifest,
)
from gqa_convert.checkpoint.work import MODEL, WorkFolder, locked_work
from gqa_convert.errors import GateError
from gqa_convert.evaluation.gates import apply_gates
from gqa_convert.evaluation.speed import time_model
from gqa_convert.options import Sweep
from gqa_convert.pipeline.steps import measured, merge_heads, resume, save_merged
from gqa_convert.plan import CheckPlan, Plan
from gqa_convert.planning.planner import as_convert, plan_sweep
from gqa_convert.planning.resources import decoding_bytes, require_space
from gqa_convert.results import SweepPoint, SweepResult
from gqa_convert.runtime.hardware import free_memory

_FINISHED = "finished"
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
    model = plan.model
    result = SweepResult(
        model=model.source.name,
        out=str(options.out),
        method=options.method,
        kv_heads=[one.kv_heads for one in plan.targets],
        source_kv_heads=model.spec.kv_heads,
        source_cache_bytes_per_token=model.spec.cache_bytes_per_token(model.checkpoint.itemsize),
        needs=plan.needs,
        dry_run=options.dry_run,
        points=[],
    )
    require_space(plan)
    if options.dry_run:
        return result

    with locked_work(plan.destination, options.restart) as work:
        resume(plan, work)
        points = _points(plan, work)
        chosen, reason = recommend(points, result.source_cache_bytes_per_token, bool(plan.gates))
        passed = all(gate.passed for gate in chosen.gates)
        result = replace(
            result,
            source_decode_tokens_per_second=_speed(model.fetched(), plan.check, work),
            points=points,
            recommended=chosen.kv_heads if passed else None,
            reason=reason,
            seconds=time.monotonic() - start,
        )
        _write(result, work)
        if not passed:
            kept = f"The tables are in {work.path(_FINISHED)}; other gates reuse the models."
            cause = "No number of KV heads passes the gates."
            raise GateError(
                cause if plan.gates else "The model collapses at every number of KV heads.",
                kept,
                result,
            )
        work.publish(_FINISHED)
    return result


def _name(count: int) -> str:
    return f"kv-heads-{count}"


def _points(plan: Plan, work: WorkFolder) -> list[SweepPoint]:
    folders = {work.path(_name(one.kv_heads)): one for one in plan.targets}
    missing = [target for folder, target in folders.items() if not folder.exists()]
    for merged in merge_heads(plan, missing, work):
        save_merged(as_convert(plan, merged.target), merged, work, _name(merged.target.kv_heads))
    manifests = measured(plan, {one: read_manifest(one / MANIFEST) for one in folders}, work)
    return [
        SweepPoint(
            kv_heads=manifest.kv_heads,
            cache_bytes_per_token=manifest.cache_bytes_per_token,
            decode_tokens_per_second=_speed(model_at(folder), plan.check, work),
            quality=manifest.quality,
            gates=apply_gates(plan.gates, manifest.quality, reject_collapse=True),
        )
        for folder, manifest in zip(folders, manifests, strict=True)
        if manifest.quality
    ]


def _speed(model: Model, check: CheckPlan | None, work: WorkFolder) -> float | None:
    assert check is not None
    device, context = check.device, check.lengths.context
    saved = work.path(f"speed-{model.spec.kv_heads}-{device.type}.json")
    if not saved.exists():
        if decoding_bytes(model, context, device) > free_memory(device, spread=True):
            return None
        [timing] = time_model(model, [(context, 1)], device)
        write_object(saved, {"decode": timing.decode_tokens_per_second})
    return float(read_object(saved)["decode"])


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
    from gqa_convert.pipeline.plot import draw

    work.discard(_FINISHED)
    with work.staging(_FINISHED) as folder:
        write_object(folder / SWEEP_SUMMARY, replace(result, out=Path(result.out).name).to_json())
        with (folder / SWEEP_TABLE).open("w", newline="", encoding="utf-8") as file:
            own = ("kv_heads", "cache_bytes_per_token", "decode_tokens_per_second")
            table = csv.writer(file)
            table.writerow([*own, *_CSV_QUALITY])
            for point in result.points:
                figures = [getattr(point.quality, name) for name in _CSV_QUALITY]
                table.writerow([*(getattr(point, name) for name in own), *figures])
        draw(result, folder / SWEEP_PLOT)
        # Linked, not moved, so that a kill before the last rename loses no model.
        if result.recommended:
            shutil.copytree(
                work.path(_name(result.recommended)), folder / MODEL, copy_function=_link
            )


def _link(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:
        shutil.copyfile(source, target)
