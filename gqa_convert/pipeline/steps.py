"""Runs a plan's stages in the work folder, and writes and measures what they make."""

import shutil
from collections.abc import Sequence
from dataclasses import replace

from gqa_convert import progress
from gqa_convert.architectures.model import Model, model_at
from gqa_convert.architectures.spec import ModelSpec
from gqa_convert.checkpoint.cache import remember_path
from gqa_convert.checkpoint.manifest import (
    Manifest,
    begin_manifest,
    manifest_of,
    origin_of,
    tokens_learned,
)
from gqa_convert.checkpoint.work import CONVERTED, MODEL, TRAINING, WorkFolder
from gqa_convert.plan import DistillPlan, FitPlan, Plan, PoolPlan
from gqa_convert.planning.fingerprint import TEXT_RECORDS
from gqa_convert.stages.pool import MergedHeads, pool_heads
lazy from gqa_convert.stages.distill import distill
lazy from gqa_convert.stages.layerwise_fit import fit_layerwise
lazy from gqa_convert.training.checkpoints import LOG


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
    records = {TEXT_RECORDS: _text_records(plan, work)}
    work.record_job(plan.fingerprint.record | records, plan.summary)


def _text_records(plan: Plan, work: WorkFolder) -> dict[str, list[str]]:
    """What the fit learns in each run so far. Other --eval-data leaves out other text."""
    fit, check, saved = plan.merge, plan.check, work.job()
    if not (isinstance(fit, FitPlan) and check):
        return {}
    # An empty name stands for text that an earlier release did not record.
    unknown = {"earlier": [""]} if check.eval_text and not fit.check.text.sampled else {}
    records: dict[str, list[str]] = saved.get(TEXT_RECORDS, unknown) if saved else {}
    key, text = str(check.eval_text and check.measurement), fit.check.text
    if key not in records and not text.sampled and not work.path(MODEL).exists():
        records[key] = text.record_learned(text.train_tokens(fit.mixture.text_tokens))
    return records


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
        fitted = {one.target.attention: one for one in fit_layerwise(model, changed, merge, work)}
    pool = merge if isinstance(merge, PoolPlan) else PoolPlan("mean", 0)
    return [fitted.get(one.attention) or pool_heads(model, one, pool) for one in targets]


def save_merged(plan: Plan, merged: MergedHeads, work: WorkFolder, name: str) -> Manifest:
    model = plan.model.fetched()
    if not model.source.store.repo:
        remember_path(model.source.identity, model.source.store.folder)
    tokens = plan.calibration_tokens(merged.target)
    runs = (work.job() or {}).get(TEXT_RECORDS, {}).values() if tokens else []
    records = [name for names in runs for name in names]
    read = plan.merge.mixture.text_tokens if tokens and isinstance(plan.merge, FitPlan) else 0
    step = plan.fingerprint.step(
        data_tokens=read, tokens_learned=tokens, plan=plan.summary, text_records=records
    )
    manifest = replace(_new_manifest(model, merged.target), steps=[step], head_groups=merged.groups)
    with work.staging(name) as folder:
        model.save(merged.checkpoint, folder, plan.max_shard_size)
        return manifest.complete(folder)


def _uptrained(plan: Plan, stage: DistillPlan, student: Model, work: WorkFolder) -> Manifest:
    manifest = manifest_of(student.source) or _new_manifest(student, student.spec)
    learned, read = tokens_learned(manifest.steps), plan.fingerprint.tokens_read(manifest.steps)
    checkpoint, summary, records = distill(student, stage, learned, read, work)
    # The merge and the uptraining of one `convert` are one step.
    earlier, calibrated = ([], learned) if plan.merge else (manifest.steps, 0)
    records += manifest.steps[-1].learned_records if plan.merge else []
    step = plan.fingerprint.step(
        data_tokens=(read if plan.merge else 0) + stage.own_tokens,
        tokens_learned=calibrated + stage.mixture.total,
        plan=plan.summary,
        teacher=origin_of(stage.teacher.source) if stage.teacher and not plan.merge else None,
        training=summary,
        text_records=records,
    )
    with work.staging(MODEL) as folder:
        student.save(checkpoint, folder, plan.max_shard_size)
        shutil.copyfile(work.path(TRAINING) / LOG, folder / LOG)
        unmeasured = replace(
            manifest, quality=None, weights_hash=None, reference=None, measurement=None
        )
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
