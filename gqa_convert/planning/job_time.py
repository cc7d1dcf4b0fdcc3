"""How long a planned job will take, given what is cached and what an earlier run finished."""

import os
from collections.abc import Sequence
from dataclasses import replace

from gqa_convert import progress
from gqa_convert.architectures.model import Model
from gqa_convert.checkpoint.manifest import steps_of, tokens_learned
from gqa_convert.checkpoint.work import CONVERTED, MODEL, WorkFolder
from gqa_convert.plan import CheckPlan, FitPlan, Plan
from gqa_convert.planning import resources
from gqa_convert.planning.durations import Costs, Estimate, copying, estimate
from gqa_convert.report.blocks import duration
from gqa_convert.results import Needs
lazy from gqa_convert.data.sampling import fresh_part
lazy from gqa_convert.data.text_source import TextSource
lazy from gqa_convert.evaluation.reference_cache import ReferenceCache
lazy from gqa_convert.evaluation.suite import build_suite, text_needed

_WORTH_SAYING = 30  # seconds


def timed_needs(plan: Plan, restart: bool, cache_types: int | None = None) -> Needs:
    """`cache_types` is given by a sweep, which measures the source and each target with each."""
    work, model, check = WorkFolder(plan.destination), plan.model, plan.check
    saved = [] if restart or not plan.destination.work.exists() else work.saved()
    if plan.finished or MODEL in saved:
        return plan.needs
    written = sum(resources.output_bytes(model, one) for one in plan.targets)
    if check is None:
        return replace(plan.needs, **vars(copying(written)))
    fit = plan.merge if isinstance(plan.merge, FitPlan) and CONVERTED not in saved else None
    own = plan.distill.validation if plan.distill else fit.check if fit else check
    long_scored = check.lengths.context if check.eval_text else check.lengths.held_out
    wanted = [
        (own.text, {"head": own.lengths.held_out, "body": fit.mixture.text_tokens if fit else 0})
    ]
    wanted += [(check.text, _text_of(check, long_scored)), *_uptraining_text(plan)]
    count = len(plan.targets)
    measured = count + (count + 1) * (cache_types or 0)
    passes = measured + _reference_passes(check, long_scored)

    def seconds(costs: Costs) -> float:
        total = copying(written).seconds + _sampling(costs, wanted)
        if fit:
            size = (fit.mixture.total, fit.mixture.seq_len, fit.epochs, fit.repairs_drift)
            total += costs.fit(
                [one for one in plan.targets if one != model.spec], *size, fit.batch_windows
            )
        if distill := plan.distill:
            tokens = distill.mixture.total / int(os.environ.get("WORLD_SIZE") or 1)
            total += costs.uptraining(tokens, distill.mixture.seq_len, distill.validation.lengths)
        if cache_types is not None:
            total += (count + 1) * costs.bench(check.lengths.context) / 2
        scorings = measured * (2 if check.reference else 1)
        return total + costs.check(check.lengths, long_scored, passes, scorings)

    return replace(plan.needs, **vars(estimate(model, check.device, seconds)))


def eval_estimate(model: Model, check: CheckPlan) -> Estimate:
    lengths = check.lengths
    wanted = [(check.text, {"head": max(lengths.held_out, lengths.context)})]
    passes, scorings = 1 + _reference_passes(check, lengths.context), 2 if check.reference else 1
    return estimate(
        model,
        check.device,
        lambda costs: (
            _sampling(costs, wanted) + costs.check(lengths, lengths.context, passes, scorings)
        ),
    )


def announce(time: Estimate | Needs, check: CheckPlan | None) -> None:
    if check and time.seconds and time.seconds >= _WORTH_SAYING:
        tasks = ", and its tasks come on top" * bool(check.tasks)
        progress.note(
            f"The whole job takes about {duration(time.seconds)} on {time.machine}{tasks}."
        )


Wanted = Sequence[tuple["TextSource", dict[str, int]]]  # tokens of each part of a text


def _text_of(check: CheckPlan, long_scored: int) -> dict[str, int]:
    return dict(
        zip(("head", "body"), text_needed(check.text, check.lengths, long_scored), strict=True)
    )


def _uptraining_text(plan: Plan) -> Wanted:
    if not (distill := plan.distill):
        return []
    learned = tokens_learned(steps_of(plan.model.source))
    part = fresh_part(plan.calibration_tokens(plan.targets[0]) if plan.merge else learned)
    if distill.teacher_text:
        return [(distill.teacher_text, {part: distill.teacher_tokens})]
    return [(distill.validation.text, {part: distill.own_tokens})]


def _sampling(costs: Costs, wanted: Wanted) -> float:
    """Only rows that are not cached."""
    seconds = 0.0
    for samples in {text.samples for text, _ in wanted if text.samples}:
        asked = [counts for text, counts in wanted if text.samples is samples]
        most = {part: max(one.get(part, 0) for one in asked) for counts in asked for part in counts}
        seconds += costs.sampling(
            len(samples.missing(**most)), samples.length, samples.rows_at_once()
        )
    return seconds


def _reference_passes(check: CheckPlan, long_scored: int) -> int:
    """None if its hidden states are cached, which they cannot be before its text and weights."""
    reference, samples = check.reference, check.text.samples
    if reference is None:
        return 0
    if reference.source.download_bytes or (
        samples and samples.missing(**_text_of(check, long_scored))
    ):
        return 1
    suite = build_suite(check.text, check.lengths, long_scored, check.seed)
    return int(not ReferenceCache(reference, check.device).likely_has_states(suite))
