"""`convert` and `uptrain`: each plans its job, refuses what cannot work, and has it delivered."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Literal

from gqa_convert import conversion, plan
from gqa_convert.checkpoint.manifest import Manifest, manifest_of, origin_of
from gqa_convert.checkpoint.source import open_source
from gqa_convert.checkpoint.work import Work
from gqa_convert.errors import RefusedError
from gqa_convert.families.layout import Layout
from gqa_convert.families.model import Model, open_model
from gqa_convert.families.runtimes import runtime_notes
from gqa_convert.pipeline.delivery import MODEL, Check, Order, deliver
from gqa_convert.pipeline.origins import locate_model
from gqa_convert.pipeline.preparation import (
    Identity,
    claim,
    conversion_needs,
    destination_for,
    open_supply,
)
from gqa_convert.recipe import Convert, Uptrain
from gqa_convert.results import Needs, Output
from gqa_convert.text.data import find_data

_CONVERTED = "converted"
# A recipe accepts its own finished output. So does a step on the way, which may also be collapsed.
Role = Literal["command", "recipe", "step"]


def convert(settings: Convert, role: Role = "command") -> Output:
    data = [find_data(one) for one in settings.data]
    model = open_model(open_source(settings.model, settings.revision))
    target = plan.target_layout(model, settings.kv_heads, settings.custom_code)
    destination = destination_for(settings, settings.out, [model.source], data)
    identity = Identity.of("convert", settings, [model.source], data)
    finished = claim(destination, identity, settings, _reuses(settings, role))
    lengths = plan.check_lengths(model.layout, settings.context, settings.effort)
    fits = settings.method == "fit" and target != model.layout
    budget = plan.calibration_tokens(model, settings) if fits else 0
    learns = fits or settings.uptrain_tokens > 0
    measures = learns or settings.gated or settings.method == "fit"
    supply = open_supply(model, settings, data) if measures else None
    needs = conversion_needs(model, [target], settings, supply)
    course = None
    if supply is not None and settings.uptrain_tokens:
        from gqa_convert.training.course import plan_course

        course = plan_course(settings, settings.uptrain_tokens, model, target, model, supply)
        needs = course.after(needs)

    def converted(work: Work, name: str) -> Manifest:
        fetched, step = model.fetched(), identity.step(budget)
        [merged] = conversion.merge(fetched, [target.kv_heads], settings, supply, work)
        return conversion.save(fetched, merged, step, work, name, settings.max_shard_size)

    def build(work: Work) -> Manifest:
        if course is None:
            return converted(work, MODEL)
        if not work.path(_CONVERTED).exists():
            converted(work, _CONVERTED)
        student = open_model(open_source(work.path(_CONVERTED)))
        return course.run(student, identity.step(budget), work, MODEL, continues=True)

    planned = replace(
        _planned(settings, model, model.layout, target, needs),
        method=settings.method,
        calibration_tokens=budget or None,
    )
    check = Check(model, supply, lengths) if supply else None
    strict = learns and role != "step"
    return deliver(Order(settings, identity, destination, planned, finished, build, check, strict))


def uptrain(settings: Uptrain, role: Role = "command") -> Output:
    data = [find_data(one) for one in settings.data]
    model = open_model(open_source(settings.model, settings.revision))
    teacher = _teacher(settings, manifest_of(model.source))
    sources = [one.source for one in (model, teacher) if one]
    destination = destination_for(settings, settings.out, sources, data)
    identity = Identity.of("uptrain", settings, sources, data)
    finished = claim(destination, identity, settings, _reuses(settings, role))
    lengths = plan.check_lengths(model.layout, settings.context, "normal")
    # The user's text goes through the student's chat template, which a teacher need not have.
    supply = open_supply(teacher if teacher and not data else model, settings, data)

    from gqa_convert.training.course import plan_course

    course = plan_course(settings, settings.tokens, model, model.layout, teacher, supply)
    downloads = sum(source.download_bytes for source in sources)
    needs = course.after(Needs(download_bytes=downloads, disk_bytes=0, memory_bytes=0))

    def build(work: Work) -> Manifest:
        step = identity.step(0, teacher=origin_of(teacher.source) if teacher else None)
        return course.run(model.fetched(), step, work, MODEL, continues=False)

    planned = _planned(settings, model, (teacher or model).layout, model.layout, needs)
    check = Check(teacher, supply, lengths)
    strict = role != "step"
    return deliver(Order(settings, identity, destination, planned, finished, build, check, strict))


def _reuses(settings: Convert | Uptrain, role: Role) -> bool:
    """Whether a finished OUT is accepted. After a failed push, only the push is left to do."""
    return role != "command" or bool(settings.push)


def _teacher(settings: Uptrain, manifest: Manifest | None) -> Model | None:
    if settings.teacher is not None:
        return open_model(open_source(settings.teacher))
    if manifest is not None and (source := locate_model(manifest.source)) is not None:
        return open_model(source)
    if settings.loss == "lm" and settings.data and not settings.gated:
        return None
    cause = (
        f"The source {manifest.source.name} has moved or changed, so there is no teacher."
        if manifest
        else f"{settings.model} has no manifest that names a teacher."
    )
    raise RefusedError(cause, "Add --teacher, or use --loss lm with --data and no gate.")


def _planned(
    settings: Convert | Uptrain, model: Model, source: Layout, target: Layout, needs: Needs
) -> Output:
    size = plan.element_bytes(model.checkpoint)
    config = target.configured(model.checkpoint.config)
    return Output(
        model=model.source.name,
        out=str(Path(settings.out)),
        method=None,
        output_type=model.whole(replace(model.checkpoint, config=config)).config["model_type"],
        heads=target.heads,
        source_kv_heads=source.kv_heads,
        kv_heads=target.kv_heads,
        source_cache_bytes_per_token=source.cache_bytes_per_token(size),
        cache_bytes_per_token=target.cache_bytes_per_token(size),
        calibration_tokens=None,
        needs=needs,
        dry_run=settings.dry_run,
        notes=runtime_notes(target, model),
        gates=[],
    )
