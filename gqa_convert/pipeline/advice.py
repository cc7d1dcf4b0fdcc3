"""What to tell the user about a result, and the one command to run next."""

import shlex
from collections.abc import Sequence
from pathlib import Path

from gqa_convert.architectures.model import Model
from gqa_convert.architectures.spec import ModelSpec
from gqa_convert.checkpoint.manifest import Manifest, tokens_learned
from gqa_convert.options import Convert, EvalOptions, Inspect, Location
from gqa_convert.plan import CheckPlan
from gqa_convert.planning import budgets, usual_times
from gqa_convert.planning.durations import Estimate
from gqa_convert.planning.origins import location_of
from gqa_convert.results import NextCommand, Quality
from gqa_convert.validation import flag

# These follow the curves of quality against tokens in docs/figures.md.
_GROWTH = 3  # KL falls slowly with the tokens, so a small addition shows nothing
_FEWEST_TOKENS = 100_000


def output_notes(manifest: Manifest, options: EvalOptions, passed: bool) -> list[str]:
    if not manifest.merged and not manifest.learned:
        return ["No heads were merged, so this is the source's function in a new folder."]
    notes, quality = [], manifest.quality
    if manifest.only_pooled and (quality is None or quality.verdict != "close"):
        state = "It was not measured, and will" if quality is None else "It will"
        notes.append(
            f"This is only a starting point for uptraining. {state} most likely talk nonsense. "
            "For a model that works without, convert with --method fit."
        )
    if not passed and isinstance(options, Convert):
        notes.append("The same job with more --uptrain-tokens reuses the merged heads.")
    return notes


def converting(options: Inspect, model: Model, target: ModelSpec) -> NextCommand:
    wide = target.is_wider_than(model.spec)
    out = f"{Path(model.source.name).name}-kv{target.kv_heads}" + f"x{target.head_dim}" * wide
    words = ["convert", options.model, out, "--kv-heads", target.kv_heads]
    words += ["--head-dim", target.head_dim] * wide + _repeated(options, "revision")
    return _command("convert it", words, usual_times.converting(model, target))


def quantising(options: Inspect, model: Model, cache_dtype: str) -> NextCommand:
    words = ["eval", options.model, "--cache-dtype", cache_dtype, *_repeated(options, "revision")]
    return _command("measure what that cache costs", words, usual_times.quantising(model))


def after_measuring(
    options: EvalOptions,
    model: Model,
    manifest: Manifest,
    quality: Quality | None,
    check: CheckPlan | None,
    places: tuple[Location, Location],
    passed: bool,
) -> NextCommand | None:
    """`places` are where the model lies and the name from which its successor's is made."""
    folder, stem = places
    if not manifest.merged or (quality and quality.verdict is None):
        return None
    if passed and quality and quality.verdict == "close" and check and check.reference:
        timing = ["bench", folder, "--reference", location_of(check.reference.source)]
        return _command("compare their speed", timing, usual_times.comparing_speed(model, check))
    stem = str(stem).rstrip("/")
    if (
        isinstance(options, Convert)
        and check
        and (longer := _refitting(options, model, manifest, check, stem))
    ):
        return longer
    learned = tokens_learned(manifest.steps)
    thousands = int(float(f"{max(_GROWTH * learned, _FEWEST_TOKENS) / 1000:.2g}"))
    words: list[object] = ["uptrain", folder, f"{stem}-uptrained", "--tokens", f"{thousands}k"]
    # The text of `eval` is there to judge on, and must not be learned.
    learns = hasattr(options, "out") and bool(options.data)
    words += _repeated(options, "data") if learns else []
    words += [] if learns else [x for one in options.data for x in ("--eval-data", one)]
    words += _judging(options)
    if not hasattr(options, "out"):
        words += _repeated(options, "revision")
        if not manifest.source.on_hub and (reference := getattr(options, "reference", None)):
            words += ["--teacher", reference]
    time = usual_times.uptraining(model, thousands * 1000, not learns, check)
    return _command("recover quality", words, time)


def _refitting(
    options: Convert, model: Model, manifest: Manifest, check: CheckPlan, stem: str
) -> NextCommand | None:
    """The same conversion on more tokens, if it had too few and there is text for more.

    Past a CPU's usual budget, uptraining gains about as much from a token, and keeps the fit.
    """
    tokens, used = budgets.cpu_budget(model, "normal")[0], manifest.steps[-1].tokens_learned
    if options.method != "fit" or 2 * used > tokens:
        return None
    # With --eval-data, the check's text says nothing about how long --data is.
    if options.data and (options.eval_data or len(check.text.train_tokens(tokens)) < tokens):
        return None
    words = ["convert", options.model, f"{stem}-refitted", "--calibration-tokens", tokens]
    words += _repeated(options, "cache_ratio", "kv_heads", "head_dim", "revision", "data")
    words += ["--custom-code"] * options.custom_code + _judging(options)
    target = model.spec.with_shape(manifest.kv_heads, manifest.head_dim or model.spec.head_dim)
    time = usual_times.converting(model, target, tokens, check.device)
    return _command("fit it on more tokens", words, time)


def _judging(options: EvalOptions) -> list[object]:
    names = ("eval_data", "text_column", "context", "task", "task_limit", *options.gates)
    return _repeated(options, *names)


def _repeated(options: object, *names: str) -> list[object]:
    """These options as flags, where they were given."""
    words: list[object] = []
    for name in names:
        value = getattr(options, name, None)
        for one in value if isinstance(value, tuple) else [value] * (value is not None):
            words += [flag(name), one]
    return words


def _command(purpose: str, words: Sequence[object], time: Estimate) -> NextCommand:
    command = shlex.join(["gqa-convert", *map(str, words)])
    return NextCommand(purpose=purpose, command=command, **vars(time))
