"""Runs the plan of `convert` or `uptrain`: stages, check, gates, publication."""

import time
from dataclasses import replace
from pathlib import Path

from gqa_convert import progress
from gqa_convert.architectures.engines import engine_limits, engine_notes
from gqa_convert.checkpoint.manifest import MANIFEST, Manifest, read_manifest
from gqa_convert.checkpoint.work import MODEL, locked_work
from gqa_convert.errors import GqaError
from gqa_convert.evaluation.gates import apply_gates, enforce
from gqa_convert.options import Convert, Uptrain
from gqa_convert.pipeline import advice
from gqa_convert.pipeline.measurement import ClosingCheck
from gqa_convert.pipeline.steps import resume, run_stages
from gqa_convert.plan import FitPlan, Plan, PushPlan
from gqa_convert.planning.job_time import announce, timed_needs
from gqa_convert.planning.planner import Role, first_rows, plan_convert, plan_uptrain
from gqa_convert.planning.resources import added_parameters, require_space
from gqa_convert.results import Output
lazy from gqa_convert.hub.upload import check_before_work, push


def make_model(
    options: Convert | Uptrain, role: Role = "command", replayed: Manifest | None = None
) -> Output:
    start = time.monotonic()
    if isinstance(options, Convert):
        plan = plan_convert(options, role, replayed)
    else:
        plan = plan_uptrain(options, role)
    result = _preflight(plan, options)
    if options.dry_run:
        return replace(result, notes=[*result.notes, *first_rows(plan, options)])
    announce(result.needs, plan.check)
    if isinstance(plan.merge, FitPlan) and not plan.finished:
        # There is still time to choose another shape.
        for limit in engine_limits(plan.targets[0], plan.model.spec):
            progress.note(limit)

    with locked_work(plan.destination, options.restart) as work:
        resume(plan, work)
        folder = plan.destination.out if plan.finished else work.path(MODEL)
        if plan.finished:
            progress.note(f"{folder} is already finished.")
        manifest = read_manifest(folder / MANIFEST) if folder.exists() else run_stages(plan, work)
        with ClosingCheck(plan.check, {folder: manifest}, work) as check:
            manifest = check.manifest(folder)
        gates = apply_gates(plan.gates, manifest.quality, plan.rejects_collapse)
        passed = all(gate.passed for gate in gates)
        places = (options.out if passed else folder, options.out)
        result = replace(
            result,
            quality=manifest.quality,
            training=manifest.steps[-1].training,
            gates=gates,
            seconds=time.monotonic() - start,
            notes=result.notes + advice.output_notes(manifest, options, passed),
            next_command=advice.after_measuring(
                options, plan.model, manifest, manifest.quality, plan.check, places, passed
            ),
            publication=None,
        )
        enforce(
            gates,
            result,
            f"It is kept in {folder}, and the same command with another gate reuses it.",
        )
        if not plan.finished:
            work.publish(MODEL)
    return _pushed(plan.push, result) if plan.push else result


def _preflight(plan: Plan, options: Convert | Uptrain) -> Output:
    """Checks the disk and the Hub, and returns the result as far as the plan tells it."""
    model, [target], publication = plan.model, plan.targets, None
    teacher = plan.distill.teacher if plan.distill else None
    source = (teacher or model).spec
    if not plan.finished:
        require_space(plan)
    if plan.push:
        repos = [one.store.repo for one in plan.fingerprint.sources if one.store.repo]
        publication = check_before_work(plan.push, repos, plan.unjudged, plan.finished)
    config, size = target.configured(model.checkpoint.config), model.checkpoint.itemsize
    return Output(
        model=model.source.name,
        out=str(Path(options.out)),
        method=options.method if isinstance(options, Convert) else None,
        output_type=model.whole(replace(model.checkpoint, config=config)).config["model_type"],
        heads=target.heads,
        source_kv_heads=source.kv_heads,
        kv_heads=target.kv_heads,
        source_head_dim=source.head_dim,
        head_dim=target.head_dim,
        parameters_added=added_parameters(source, target),
        source_cache_bytes_per_token=source.cache_bytes_per_token(size),
        cache_bytes_per_token=target.cache_bytes_per_token(size),
        calibration_tokens=plan.calibration_tokens(target) or None,
        plan=plan.summary,
        needs=timed_needs(plan, options.restart),
        dry_run=options.dry_run,
        notes=[*plan.notes, *engine_notes(target, model)],
        gates=[],
        publication=publication,
    )


def _pushed(plan: PushPlan, result: Output) -> Output:
    try:
        return replace(result, publication=push(plan, in_passing=True))
    except GqaError as error:
        step = f"{error.next_step} The model is safe in {plan.folder}; `gqa-convert push` sends it."
        raise type(error)(error.cause, step, result) from error
