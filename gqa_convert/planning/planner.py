"""Resolves the options of `convert`, `uptrain` and `sweep` into a `Plan`."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from gqa_convert.architectures.model import Model, model_at, open_model
from gqa_convert.architectures.spec import ModelSpec
from gqa_convert.checkpoint.cache import cache_folder, is_writable
from gqa_convert.checkpoint.destination import Destination
from gqa_convert.checkpoint.documents import read_object
from gqa_convert.checkpoint.manifest import (
    MANIFEST,
    SWEEP_SUMMARY,
    Manifest,
    Origin,
    manifest_of,
    manifests_of,
    read_manifest,
    steps_of,
)
from gqa_convert.checkpoint.work import CONVERTED, MODEL, WorkFolder
from gqa_convert.data.files import DataFiles, find_data
from gqa_convert.errors import RefusedError
from gqa_convert.options import Convert, Effort, Job, Sweep, Uptrain
from gqa_convert.plan import CheckPlan, DistillPlan, FitPlan, Plan, PoolPlan, PushPlan
from gqa_convert.planning import budgets, gpu_budget, judging, resources, shapes
from gqa_convert.planning.fingerprint import Fingerprint
from gqa_convert.planning.origins import locate_model, locate_original
from gqa_convert.results import Needs
from gqa_convert.validation import user_path
lazy from gqa_convert.data.corpus import first_document
lazy from gqa_convert.data.text_source import corpus_source, sampled_source
lazy from gqa_convert.data.tokenizer import Tokenizer
lazy from gqa_convert.runtime.hardware import pick_device
lazy from gqa_convert.training.job import TrainingConfig, check_launcher, processes

# A recipe accepts its own finished output. So does a step on the way, which may also be collapsed.
Role = Literal["command", "recipe", "step"]


def plan_convert(
    options: Convert, role: Role = "command", replayed: Manifest | None = None
) -> Plan:
    """A replay keeps the shape and the calibration budget that its manifest resolved."""
    data = [find_data(one) for one in options.data]
    model, notes = model_at(options.model, options.revision), []
    kv_heads, head_dim = options.kv_heads, options.head_dim
    if replayed:
        kv_heads, head_dim = (
            replayed.kv_heads,
            replayed.head_dim if options.cache_ratio else head_dim,
        )
    if kv_heads is None:
        ratio = options.cache_ratio or 1
        target, why = shapes.best_shape(model, ratio, options.method, options.custom_code)
        notes.append(why)
    else:
        target = shapes.target_spec(model, kv_heads, head_dim, options.method, options.custom_code)
    model = model.in_class_of(target)
    plan = _claimed(_empty_plan("convert", options, [model], [target], data), options, role)
    learns = (options.method == "fit" and target != model.spec) or options.uptrain_tokens > 0
    judged = (options.gates, options.eval_data, options.windows, options.task)
    measures = learns or options.method == "fit" or any(judged)
    recorded = _recorded_counts(plan, options, replayed)
    plan, check = _with_merge(plan, options, measures, recorded)
    if check and options.uptrain_tokens:
        plan = _with_distill(plan, options, options.uptrain_tokens, model, check)
    plan = _with_device_budget(plan, options, recorded)
    return replace(plan, rejects_collapse=learns and role != "step", notes=[*notes, *plan.notes])


def plan_uptrain(options: Uptrain, role: Role = "command") -> Plan:
    data = [find_data(one) for one in options.data]
    model = model_at(options.model, options.revision)
    teacher = _teacher(options, model)
    # In the student's class, the teacher can share its frozen weights.
    teacher = teacher.in_class_of(model.spec) if teacher else None
    models = [model, teacher] if teacher else [model]
    plan = _claimed(_empty_plan("uptrain", options, models, [model.spec], data), options, role)
    plan, check = _with_check(plan, options, "normal", teacher)
    plan = replace(plan, rejects_collapse=role != "step")
    return _with_distill(plan, options, options.tokens, teacher, check)


def plan_sweep(options: Sweep) -> Plan:
    data = [find_data(one) for one in options.data]
    model = model_at(options.model, options.revision)
    counts = sorted(set(options.kv_heads), reverse=True)
    targets = shapes.sweep_shapes(model, counts, options.method, options.custom_code)
    plan = _empty_plan("sweep", options, [model], targets, data)
    out, counts = (
        plan.destination.out,
        [one.kv_heads for one in targets if not one.is_wider_than(model.spec)],
    )
    if (
        plan.destination.work.exists()
        and any(as_convert(plan, one).fingerprint.made(out / MODEL) for one in targets)
        and read_object(out / SWEEP_SUMMARY).get("kv_heads") == counts
    ):
        # A kill during the last clean-up left both.
        plan = replace(plan, destination=replace(plan.destination, overwrite=True))
    _require_free(plan, options)
    recorded = _recorded_counts(plan, options, None)
    return _with_device_budget(_with_merge(plan, options, True, recorded)[0], options, recorded)


def as_convert(sweep: Plan, target: ModelSpec) -> Plan:
    """The `convert` that makes one of a sweep's models, which that model's manifest records."""
    settings = sweep.fingerprint.settings | {"kv_heads": target.kv_heads}
    if target.is_wider_than(sweep.model.spec):
        settings["head_dim"] = target.head_dim
    fingerprint = replace(sweep.fingerprint, command="convert", settings=settings)
    model = sweep.model.in_class_of(target)
    return replace(sweep, model=model, targets=[target], fingerprint=fingerprint)


def _empty_plan(
    command: str,
    options: Convert | Uptrain | Sweep,
    models: Sequence[Model],
    targets: Sequence[ModelSpec],
    data: Sequence[DataFiles],
) -> Plan:
    sources = [one.source for one in models]
    destination = Destination(user_path(options.out).resolve(), options.overwrite)
    eval_data = [find_data(one, "--eval-data") for one in options.eval_data]
    texts = [file for one in (*data, *eval_data) for file in one.files]
    tasks = [path for one in options.task if (path := user_path(one)).is_file()]
    destination.check_apart_from([one.store.folder for one in sources], [*texts, *tasks])
    download = sum(one.download_bytes for one in sources)
    return Plan(
        model=models[0],
        targets=targets,
        check=None,
        eval_data=eval_data,
        gates=options.gates,
        needs=Needs(download_bytes=download, disk_bytes=0, memory_bytes=0),
        fingerprint=Fingerprint.of(command, options, sources, data),
        destination=destination,
        max_shard_size=options.max_shard_size,
        unjudged=targets[0].kv_heads != models[0].spec.kv_heads
        or any(one.merged for one in manifests_of(sources[:1])),
    )


def _claimed(plan: Plan, options: Convert | Uptrain, role: Role) -> Plan:
    """Recognises OUT as this job's finished output, or refuses unless OUT can be made."""
    out = plan.destination.out
    if options.push:
        flags = (options.public, options.allow_poor, options.create_pr, options.overwrite)
        plan = replace(plan, push=PushPlan(out, options.push, *flags))
    # After a failed push, only the push is left to do. A work folder beside a finished OUT means
    # a kill during the last clean-up.
    reuses = role != "command" or options.push or plan.destination.work.exists()
    if reuses and not options.restart and plan.fingerprint.made(out) and _is_whole(out, options):
        return replace(plan, finished=True)
    _require_free(plan, options)
    return plan


def _is_whole(out: Path, options: Job) -> bool:
    """Weights that have changed are measured again, or made again under --overwrite."""
    try:
        source = model_at(out).source
    except RefusedError as error:
        if options.overwrite:
            return False
        raise RefusedError(error.cause, "Add --overwrite to make this output again.") from None
    measured = read_manifest(out / MANIFEST).weights_hash
    return not (options.overwrite and measured and measured != source.weights_hash)


def _require_free(plan: Plan, options: Job) -> None:
    plan.destination.check_free()
    if not options.restart:
        plan.fingerprint.check_work(WorkFolder(plan.destination))


def _needing(plan: Plan, disk: int, memory: int, **stages: Any) -> Plan:
    """`plan` with more stages. Disk adds up, but stages do not hold memory at the same time."""
    disk, memory = plan.needs.disk_bytes + disk, max(plan.needs.memory_bytes, memory)
    return replace(plan, needs=replace(plan.needs, disk_bytes=disk, memory_bytes=memory), **stages)


def _with_check(
    plan: Plan, options: Job, effort: Effort, reference: Model | None
) -> tuple[Plan, CheckPlan]:
    """Picks the device, the text and what to judge against. Nothing is sampled yet.

    A model that was converted before is judged against its original, in place of `reference`.
    The check that is returned is the stages' own, which the options for judging do not change.
    """
    model, sources, data, missing = (
        plan.model,
        plan.fingerprint.sources,
        plan.fingerprint.data,
        None,
    )
    lengths = budgets.eval_lengths(model.spec, options.context, None, budgets.CHECK_WINDOWS[effort])
    original, device = locate_original(model.source, sources), pick_device(options.device)
    if isinstance(original, Origin):
        missing = original.name
        note = f"It has no verdict, because its original, {missing}, was not found to compare with."
        plan = replace(plan, notes=[*plan.notes, note])
    elif original is not model.source:
        reference = open_model(original)
        download = 0 if original in sources else original.download_bytes
        plan = replace(
            plan, needs=replace(plan.needs, download_bytes=plan.needs.download_bytes + download)
        )
    # The user's text goes through the model's own chat template, which a reference need not have.
    # Samples come from the reference, as a poor model predicts its own nonsense well.
    reader = model if data or reference is None else reference
    tokenizer = Tokenizer(reader.source)
    for other in (model, reference):
        if other and other.source is not reader.source:
            Tokenizer(other.source).require_same_as(tokenizer)
    own = Tokenizer(model.source) if options.eval_data and reader is not model else tokenizer
    eval_text, scored = (
        judging.eval_text(plan.eval_data, options.text_column, own, sources),
        judging.judged_lengths(lengths, options),
    )
    apart = eval_text([]) if eval_text else None
    judged = judging.scored_tokens(apart, scored) if apart else None
    if data:
        manifests = manifests_of(sources)
        text = corpus_source(data, options.text_column, tokenizer, manifests, judged=judged)
    else:
        text = sampled_source(reader, tokenizer, options.seed, device)
    check = CheckPlan(reference, text, lengths, options.seed, device, missing)
    if options.windows and not apart:
        text.require(scored.held_out, 0, scored.seq_len)
    closing = replace(check, text=apart or text, lengths=scored, eval_text=eval_text)
    closing, memory = judging.with_tasks(closing, options, model)
    closing = replace(closing, measurement=judging.measurement_of(closing, plan.eval_data, options))
    return _needing(plan, 0, memory, check=closing, unjudged=missing is not None), check


def first_rows(plan: Plan, options: Job) -> list[str]:
    """How each text is read, for a dry run. It is the user's text, so it is never stored."""
    if plan.check is None:
        return []
    named = {"--data": plan.fingerprint.data, "--eval-data": plan.eval_data}
    return [
        f"{name} starts with {first_document(one, options.text_column, plan.check.text.tokenizer)}"
        for name, corpora in named.items()
        for one in corpora
    ]


def _recorded_counts(
    plan: Plan, options: Convert | Sweep, replayed: Manifest | None
) -> Mapping[str, Any]:
    """The budget of the fit that this job has finished, continues or replays, if any."""
    work = WorkFolder(plan.destination)
    stages: Any = {} if plan.finished or options.restart else work.plan()
    if not stages and (manifest := _made(plan, options.restart) or replayed):
        step = manifest.steps[0]
        trained = options.uptrain_tokens if step.training and isinstance(options, Convert) else 0
        tokens = step.tokens_learned - trained  # all that older manifests say
        stages = step.plan or {"fit": {"tokens": tokens} if tokens > 0 else {}}
    return counts if isinstance(counts := stages.get("fit"), dict) else {}


def _made(plan: Plan, restart: bool) -> Manifest | None:
    """The manifest of the heads that an earlier run of this job merged."""
    kept = [] if restart else [plan.destination.work / one for one in (CONVERTED, MODEL)]
    paths = [one / MANIFEST for one in ([plan.destination.out] if plan.finished else kept)]
    return next((read_manifest(one) for one in paths if one.exists()), None)


def _with_device_budget(plan: Plan, options: Convert | Sweep, recorded: Mapping[str, Any]) -> Plan:
    """Comes last, so that a GPU's larger fit takes only the disk that the other stages leave."""
    model, targets, least = plan.model, plan.targets, plan.merge
    if not isinstance(least, FitPlan) or least.check.device.type == "cpu":
        return plan
    fit, chooses = least, not options.calibration_tokens
    if not (recorded or plan.finished):
        fit = gpu_budget.on_gpu(plan, least, options.effort, chooses)
    fit = replace(fit, working_bytes=resources.fit_working_bytes(model, targets, fit))
    (before, _), (disk, memory) = (
        resources.merge_needs(model, targets, one, one.check) for one in (least, fit)
    )
    return _needing(plan, disk - before, memory, merge=fit)


def _with_merge(
    plan: Plan, options: Convert | Sweep, measures: bool, recorded: Mapping[str, Any]
) -> tuple[Plan, CheckPlan | None]:
    model, fit, check = plan.model, None, None
    budgets.eval_lengths(model.spec, options.context, None, 1)
    fits = options.method == "fit" and any(one != model.spec for one in plan.targets)
    if measures:
        plan, check = _with_check(plan, options, options.effort, model)
    if check and fits:
        fit = budgets.plan_fit(model, options.effort, options.calibration_tokens, check, recorded)
    needs = resources.merge_needs(model, plan.targets, fit, check if fit else plan.check)
    return _needing(plan, *needs, merge=fit or PoolPlan(options.method, options.seed)), check


def _with_distill(
    plan: Plan, options: Convert | Uptrain, tokens: int, teacher: Model | None, check: CheckPlan
) -> Plan:
    check_launcher(options.tracker)
    model, [student], text, device = plan.model, plan.targets, check.text, check.device
    distills, teacher_tokenizer = options.loss == "distill", text.tokenizer
    if teacher and teacher is not model:
        if (teacher.spec.layers, teacher.spec.hidden) != (student.layers, student.hidden):
            raise RefusedError("The teacher differs in layers or width.", "Use the model's source.")
        teacher_tokenizer = Tokenizer(teacher.source)
        teacher_tokenizer.require_same_as(text.tokenizer)
    lengths = replace(check.lengths, windows=budgets.CHECK_WINDOWS["normal"])
    seq_len = budgets.eval_lengths(student, lengths.context, options.seq_len, 1).seq_len
    if tokens < seq_len:
        raise RefusedError(
            f"{tokens} tokens are less than one window.", f"Ask for {seq_len} or more."
        )
    text.require(lengths.held_out, seq_len, lengths.seq_len)
    if not (distills or text.sampled):
        text.target_windows(lengths.windows, lengths.seq_len)

    mixture = budgets.plan_mixture(model, tokens, seq_len, check, synthetic=distills)
    # An extension has synthetic windows of its own, and the rates of the end of one long run.
    earlier = _uptrained_tokens(model) if isinstance(options, Uptrain) else 0
    mixture = replace(mixture, seed=mixture.seed + earlier)
    disk, memory, weight_share, activations, sharded = resources.training_needs(
        model, student, teacher if distills else None, options.train, mixture, device
    )
    config = TrainingConfig(
        distills=distills,
        train=options.train,
        learning_rate=options.learning_rate,
        rate_share=budgets.rate_share(tokens, earlier) if distills else 1,
        after_fit=distills and options.learning_rate is None and _is_fitted(plan),
        windows_per_step=budgets.windows_per_step(mixture, options.batch_tokens, processes()),
        tracker=options.tracker,
        device=device,
        weight_share=weight_share,
        activations=activations,
        sharded=sharded,
    )
    samples = None
    if teacher and distills and not text.sampled:
        samples = sampled_source(teacher, teacher_tokenizer, options.seed, device)
    distill = DistillPlan(mixture, config, teacher, samples, replace(check, lengths=lengths))
    return _needing(plan, disk, memory, distill=distill)


def _is_fitted(plan: Plan) -> bool:
    """Whether the student's heads come from the fit, in this job or in an earlier one."""
    if plan.merge:
        return isinstance(plan.merge, FitPlan)
    return any(step.settings.get("method") == "fit" for step in steps_of(plan.model.source))


def _uptrained_tokens(model: Model) -> int:
    """As far as the states that were kept."""
    runs = [step.training for step in steps_of(model.source)]
    return sum(run.tokens * run.best_step // run.steps for run in runs if run and run.steps)


def _teacher(options: Uptrain, model: Model) -> Model | None:
    if options.teacher is not None:
        return model_at(options.teacher)
    manifest = manifest_of(model.source)
    if manifest is not None and (source := locate_model(manifest.source)) is not None:
        return open_model(source)
    if options.loss == "lm" and options.data and not options.gates:
        return None
    cause = (
        f"The source {manifest.source.name} has moved or changed, so there is no teacher."
        if manifest
        else f"{options.model} has no manifest that names a teacher."
    )
    if manifest and not is_writable():
        cause = f"The cache {cache_folder()} is read-only, so the source's place was not noted."
    raise RefusedError(cause, "Add --teacher, or use --loss lm with --data and no gate.")
