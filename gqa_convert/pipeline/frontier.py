"""Fewer heads, fewer bits and both, on one curve of cache size against quality."""

import math
from collections.abc import Sequence
from dataclasses import replace

from pydantic import TypeAdapter

from gqa_convert.architectures.cache_types import CACHE_TYPES, unquantised
from gqa_convert.architectures.model import Model
from gqa_convert.checkpoint.documents import digest, read_object, write_object
from gqa_convert.checkpoint.manifest import strict_json
from gqa_convert.checkpoint.work import WorkFolder
from gqa_convert.evaluation.gates import apply_gates
from gqa_convert.pipeline.measurement import ClosingCheck
from gqa_convert.plan import Plan
from gqa_convert.results import FrontierPoint, Quality

_SMALLEST_SHARE = 1 / 8


def frontier(
    plan: Plan,
    outputs: Sequence[tuple[Model, Quality]],
    cache_dtypes: Sequence[str],
    check: ClosingCheck,
    work: WorkFolder,
) -> list[FrontierPoint]:
    """From the largest cache to the smallest. The source is measured with every type of cache."""
    source, own = plan.model.fetched(), unquantised(plan.model.checkpoint.dtype)
    whole = own.bytes_per_token(source.spec)

    def point(model: Model, cache_dtype: str, quality: Quality) -> FrontierPoint:
        size = CACHE_TYPES[cache_dtype].bytes_per_token(model.spec)
        return FrontierPoint(
            kv_heads=model.spec.kv_heads,
            head_dim=model.spec.head_dim,
            cache_dtype=cache_dtype,
            cache_bytes_per_token=size,
            cache_ratio=size / whole,
            quality=quality,
            gates=apply_gates(plan.gates, quality, reject_collapse=True),
        )

    points = [point(model, own.name, quality) for model, quality in outputs]
    for model in [source, *(model for model, x in outputs if x.verdict != "collapsed")]:
        for cache in map(CACHE_TYPES.__getitem__, dict.fromkeys(cache_dtypes)):
            large = cache.bytes_per_token(model.spec) >= _SMALLEST_SHARE * whole
            if cache.takes(model.spec) and (large or model is source):
                quality = _quantised(plan, model, cache.name, check, work)
                points.append(point(model, cache.name, quality))
    return _marked(points)


def _quantised(
    plan: Plan, model: Model, cache_dtype: str, check: ClosingCheck, work: WorkFolder
) -> Quality:
    """Kept in the work folder, so that other gates cost no second measurement."""
    key = digest(model.source.stamp, cache_dtype, plan.check and plan.check.measurement)
    if not (saved := work.path(f"quantised-{key}.json")).exists():
        write_object(saved, strict_json(check.measure(model, cache_dtype)))
    return TypeAdapter(Quality).validate_python(read_object(saved))


def _marked(points: list[FrontierPoint]) -> list[FrontierPoint]:
    """By KL, which unlike the perplexity ratio cannot improve by chance."""

    def loss(point: FrontierPoint) -> float:
        kl = point.quality.kl
        return math.inf if kl is None or math.isnan(kl) else kl

    marked, lowest = [], math.inf
    for point in sorted(points, key=lambda one: (one.cache_bytes_per_token, loss(one))):
        usable = point.quality.verdict != "collapsed" and loss(point) < lowest
        marked.append(replace(point, on_frontier=usable))
        lowest = loss(point) if usable else lowest
    return marked[::-1]
