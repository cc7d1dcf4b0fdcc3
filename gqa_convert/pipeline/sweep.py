"""`sweep`: several numbers of KV heads from one pass over the source, and which to pick."""

import csv
import math
import os
import shutil
import time
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from gqa_convert import conversion, plan
from gqa_convert.checkpoint.documents import read_object, write_object
from gqa_convert.checkpoint.manifest import (
    MANIFEST,
    SWEEP_PLOT,
    SWEEP_SUMMARY,
    SWEEP_TABLE,
    read_manifest,
)
from gqa_convert.checkpoint.source import open_source
from gqa_convert.checkpoint.work import Work, locked_work
from gqa_convert.errors import GateError, RefusedError
from gqa_convert.families.model import Model, open_model
from gqa_convert.measure import speed
from gqa_convert.measure.gates import apply_gates
from gqa_convert.pipeline.delivery import MODEL, Check
from gqa_convert.pipeline.preparation import (
    Identity,
    claim,
    conversion_needs,
    destination_for,
    open_supply,
    require_space,
)
from gqa_convert.recipe import Sweep
from gqa_convert.results import Quality, SweepPoint, SweepResult
from gqa_convert.runner.hardware import free_memory, pick_device
from gqa_convert.text.data import find_data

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


def sweep(settings: Sweep) -> SweepResult:
    start, data = time.monotonic(), [find_data(one) for one in settings.data]
    model = open_model(open_source(settings.model, settings.revision))
    counts = sorted(
        set(settings.kv_heads or _usual_counts(model, settings.custom_code)), reverse=True
    )
    targets = [plan.target_layout(model, count, settings.custom_code) for count in counts]
    destination = destination_for(settings, settings.out, [model.source], data)
    identity = Identity.of("sweep", settings, [model.source], data)
    if destination.work.exists() and _made(destination.out, identity, counts):
        # A kill during the last clean-up left both.
        destination = replace(destination, overwrite=True)
    claim(destination, identity, settings, reuse=False)
    supply, size = open_supply(model, settings, data), plan.element_bytes(model.checkpoint)
    check = Check(
        model, supply, plan.check_lengths(model.layout, settings.context, settings.effort)
    )
    result = SweepResult(
        model=model.source.name,
        out=str(settings.out),
        method=settings.method,
        kv_heads=counts,
        source_kv_heads=model.layout.kv_heads,
        source_cache_bytes_per_token=model.layout.cache_bytes_per_token(size),
        needs=conversion_needs(model, targets, settings, supply),
        dry_run=settings.dry_run,
        points=[],
    )
    require_space(result.needs, destination, model.source)
    if settings.dry_run:
        return result

    with locked_work(destination, identity.record, settings.restart) as work:
        destination.check_free()
        model = model.fetched()
        _convert_all(model, counts, settings, identity, check, work)
        qualities = _measure_all(counts, settings, check, work)
        points = [
            SweepPoint(
                kv_heads=target.kv_heads,
                cache_bytes_per_token=target.cache_bytes_per_token(size),
                decode_tokens_per_second=_speed(
                    _open(work, target.kv_heads), settings, check, work
                ),
                quality=quality,
                gates=apply_gates(settings, quality),
            )
            for target, quality in zip(targets, qualities, strict=True)
        ]
        chosen, reason = recommend(points, result.source_cache_bytes_per_token, settings.gated)
        result = replace(
            result,
            source_decode_tokens_per_second=_speed(model, settings, check, work),
            points=points,
            recommended=chosen.kv_heads,
            reason=reason,
            seconds=time.monotonic() - start,
        )
        _write(result, work)
        if not all(gate.passed for gate in chosen.gates):
            kept = f"The tables are in {work.path(_FINISHED)}; other gates reuse the models."
            raise GateError("No number of KV heads passes the gates.", kept, result)
        work.publish(_FINISHED)
    return result


def _usual_counts(model: Model, custom_code: bool) -> list[int]:
    layout = model.layout
    wanted = [n for n in layout.divisors[1:] if n == 1 or layout.kv_heads // n in (2, 4, 8)]
    targets = [one for one in map(layout.with_kv_heads, wanted) if one.expressible]
    counts = [one.kv_heads for one in targets if custom_code or not one.needs_custom_code]
    if not counts:
        raise RefusedError(f"{model.source.name} has one KV head.", "There is nothing to sweep.")
    return counts


def _name(count: int) -> str:
    return f"kv-heads-{count}"


def _as_convert(identity: Identity, count: int) -> Identity:
    """A model's manifest says how `convert` makes that one model."""
    return replace(identity, command="convert", settings=identity.settings | {"kv_heads": count})


def _made(out: Path, identity: Identity, counts: list[int]) -> bool:
    made = any(_as_convert(identity, count).made(out / MODEL) for count in counts)
    return made and read_object(out / SWEEP_SUMMARY).get("kv_heads") == counts


def _open(work: Work, count: int) -> Model:
    return open_model(open_source(work.path(_name(count))))


def _convert_all(
    model: Model, counts: list[int], settings: Sweep, identity: Identity, check: Check, work: Work
) -> None:
    missing = [count for count in counts if not work.path(_name(count)).exists()]
    for merged in conversion.merge(model, missing, settings, check.supply, work):
        step = _as_convert(identity, merged.kv_heads).step(plan.calibration_tokens(model, settings))
        conversion.save(model, merged, step, work, _name(merged.kv_heads), settings.max_shard_size)


def _measure_all(counts: list[int], settings: Sweep, check: Check, work: Work) -> list[Quality]:
    qualities, measure = [], None
    with ExitStack() as stack:
        for count in counts:
            manifest = read_manifest(work.path(_name(count)) / MANIFEST)
            quality = manifest.quality
            if quality is None:
                measure = measure or stack.enter_context(check.judging(settings, work.scratch))
                quality = measure(_open(work, count))
                replace(manifest, quality=quality).write(work.path(_name(count)))
            qualities.append(quality)
    return qualities


def _speed(model: Model, settings: Sweep, check: Check, work: Work) -> float | None:
    device, context = pick_device(settings.device), check.lengths.context
    saved = work.path(f"speed-{model.layout.kv_heads}-{device.type}.json")
    if not saved.exists():
        if speed.memory_needed(model, context, device) > free_memory(device, spread=True):
            return None
        [timing] = speed.time_model("", model.as_saved, model.layout, [(context, 1)], device)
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
        return points[0], f"{warning} All collapsed, so none is usable; this is the largest."

    def loss(point: SweepPoint) -> float:
        return max(math.log(point.quality.perplexity_ratio or 1), 0)

    def saving(point: SweepPoint) -> float:
        return 1 - point.cache_bytes_per_token / source_bytes

    # The knee lies farthest below the line from the source to the smallest usable model.
    slope = loss(alive[-1]) / max(saving(alive[-1]), 1e-9)
    knee = max(alive, key=lambda one: round(slope * saving(one) - loss(one), 9))
    return knee, f"{warning} This is the knee: past it, quality falls faster than the cache."


def _write(result: SweepResult, work: Work) -> None:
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
        shutil.copytree(
            work.path(_name(result.recommended or 0)), folder / MODEL, copy_function=_link
        )


def _link(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:
        shutil.copyfile(source, target)
