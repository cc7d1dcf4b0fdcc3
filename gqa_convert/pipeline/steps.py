"""Runs a plan's stages in the work folder, and writes and measures what they make."""

import shutil
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from gqa_convert import progress
from gqa_convert.architectures.model import Model, model_at
from gqa_convert.architectures.spec import ModelSpec
from gqa_convert.checkpoint.cache import remember_path
from gqa_convert.checkpoint.manifest import (
    Ancestor,
    Manifest,
    begin_manifest,
    manifest_of,
    origin_of,
)
from gqa_convert.checkpoint.work import CONVERTED, MODEL, TRAINING, WorkFolder
from gqa_convert.plan import CheckPlan, DistillPlan, FitPlan, Plan, PoolPlan
from gqa_convert.stages.pool import MergedHeads, pool_heads


def resume(plan: Plan, work: WorkFolder) -> None:
    """Keep each stage of an earlier run whose own settings are unchanged."""
    if plan.finished:
        work.clear()
        return
    plan.destination.check_free()  # another run may have finished since the plan was made
    if plan.fingerprint.check_work(work):
        progress.note("Only the uptraining has changed, so the merged heads are reused.")
        if work.path(MODEL).exists() and not work.path(CONVERTED).exists():
            work.path(MODEL).rename(work.path(CONVERTED))
        work.discard(TRAINING)
        work.discard(MODEL)
    work.record_job(plan.fingerprint.record, plan.summary)


def run_stages(plan: Plan, work: WorkFolder) -> Manifest:
    """Leaves a complete output as MODEL in the work folder."""
    if plan.distill is None:
        return save_merged(plan, merge_heads(plan, plan.targets, work)[0], work, MODEL)
    if plan.merge and not work.path(CONVERTED).exists():
        save_merged(plan, merge_heads(plan, plan.targets, work)[0], work, CONVERTED)
    student = model_at(work.path(CONVERTED)) if plan.merge else plan.model.fetched()
    return _uptrained(plan, plan.distill, student, work)


def merge_heads(plan: Plan, targets: Sequence[ModelSpec], work: WorkFolder) -> list[MergedHeads]:
    """One lazy checkpoint for each target. A fit makes them all in one pass over the source."""
    model, merge, fitted = plan.model.fetched(), plan.merge, {}
    if isinstance(merge, FitPlan) and (changed := [one for one in targets if one != model.spec]):
        from gqa_convert.stages.layerwise_fit import fit_layerwise

        fitted = {one.target.attention: one for one in fit_layerwise(model, changed, merge, work)}
    pool = merge if isinstance(merge, PoolPlan) else PoolPlan("mean", 0)
    return [fitted.get(one.attention) or pool_heads(model, one, pool) for one in targets]


def save_merged(plan: Plan, merged: MergedHeads, work: WorkFolder, name: str) -> Manifest:
    model = plan.model.fetched()
    if not model.source.store.repo:
        remember_path(model.source.identity, model.source.store.folder)
    tokens = plan.calibration_tokens(merged.target)
    records = []
    if isinstance(fit := plan.merge, FitPlan) and tokens:
        records = fit.check.text.record_learned(
            fit.check.text.train_tokens(fit.mixture.text_tokens)
        )
    step = plan.fingerprint.step(tokens_learned=tokens, plan=plan.summary, text_records=records)
    manifest = replace(_new_manifest(model, merged.target), steps=[step], head_groups=merged.groups)
    with work.staging(name) as folder:
        model.save(merged.checkpoint, folder, plan.max_shard_size)
        return manifest.complete(folder)


def _uptrained(plan: Plan, stage: DistillPlan, student: Model, work: WorkFolder) -> Manifest:
    from gqa_convert.stages.distill import distill
    from gqa_convert.training.checkpoints import LOG

    manifest = manifest_of(student.source) or _new_manifest(student, student.spec)
    learned = sum(step.tokens_learned for step in manifest.steps)
    checkpoint, summary, records = distill(student, stage, learned, work)
    # The merge and the uptraining of one `convert` are one step.
    earlier, calibrated = ([], learned) if plan.merge else (manifest.steps, 0)
    records += manifest.steps[-1].learned_records if plan.merge else []
    step = plan.fingerprint.step(
        tokens_learned=calibrated + stage.mixture.total,
        plan=plan.summary,
        teacher=origin_of(stage.teacher.source) if stage.teacher and not plan.merge else None,
        training=summary,
        text_records=records,
    )
    with work.staging(MODEL) as folder:
        student.save(checkpoint, folder, plan.max_shard_size)
        shutil.copyfile(work.path(TRAINING) / LOG, folder / LOG)
        unmeasured = replace(manifest, quality=None, weights_hash=None, reference=None)
        return replace(unmeasured, steps=[*earlier, step]).complete(folder)


def _new_manifest(model: Model, target: ModelSpec) -> Manifest:
    return begin_manifest(
        model.source,
        source_kv_heads=model.spec.kv_heads,
        kv_heads=target.kv_heads,
        source_head_dim=model.spec.head_dim,
        head_dim=target.head_dim,
        cache_bytes_per_token=target.cache_bytes_per_token(model.checkpoint.itemsize),
    )


def measured(plan: Plan, outputs: Mapping[Path, Manifest], work: WorkFolder) -> list[Manifest]:
    """The manifests, with figures only of the weights that are in their folders now.

    The reference runs once, and only if some output has to be measured.
    """
    manifests, check = dict(outputs), plan.check
    for folder, manifest in outputs.items():
        if manifest.quality and manifest.weights_hash != model_at(folder).source.weights_hash:
            manifests[folder] = replace(manifest, quality=None)
            progress.note(f"The figures stored in {folder} cannot be shown to be of its weights.")
    lacking = [folder for folder, manifest in manifests.items() if manifest.quality is None]
    if lacking and check:
        from gqa_convert.evaluation.evaluator import evaluating

        with evaluating(check, work.scratch) as measure:
            for folder in lacking:
                model, manifest = model_at(folder), _with_reference(outputs[folder], check)
                weights_hash = model.source.weights_hash
                manifests[folder] = replace(
                    manifest, quality=measure(model), weights_hash=weights_hash
                )
                manifests[folder].write(folder)
    return list(manifests.values())


def _with_reference(manifest: Manifest, check: CheckPlan) -> Manifest:
    if check.reference is None:
        return manifest
    origin, spec = origin_of(check.reference.source), check.reference.spec
    # The line of descent may go further back than an earlier manifest recorded.
    further = origin.identity != manifest.original.origin.identity and not check.missing_original
    if manifest.merged and further:
        cache = spec.cache_bytes_per_token(check.reference.checkpoint.itemsize)
        shape = {"kv_heads": spec.kv_heads, "head_dim": spec.head_dim}
        manifest = replace(
            manifest, ancestor=Ancestor(origin=origin, cache_bytes_per_token=cache, **shape)
        )
    return replace(manifest, reference=origin)
