"""How many tokens each effort learns from and is measured on, and in windows of what length."""

from collections.abc import Mapping
from typing import Any

from gqa_convert.architectures.model import Model
from gqa_convert.architectures.spec import ModelSpec
from gqa_convert.errors import RefusedError
from gqa_convert.options import CONTEXT_CAP, SEQ_LEN, Effort
from gqa_convert.plan import CheckPlan, EvalLengths, FitPlan
lazy from gqa_convert.data.mixture import MixturePlan

# Calibration tokens and passes of refinement on a CPU: for a small model, and for any other.
_BUDGETS: dict[Effort, tuple[tuple[int, int], tuple[int, int]]] = {
    "quick": ((8_192, 0), (3_584, 0)),
    "normal": ((49_152, 3), (8_192, 2)),
    "thorough": ((262_144, 3), (262_144, 2)),
}
CHECK_WINDOWS: dict[Effort, int] = {"quick": 2, "normal": 4, "thorough": 16}
_AIMED_STEPS = 2000
_MOST_WINDOWS_PER_STEP = 128
_SMALL_MODEL = 500 * 10**6
_SANE_COUNTS = {"tokens": range(1, 2**40), "epochs": range(100), "batch_windows": range(1, 1025)}


def is_small(model: Model) -> bool:
    return model.parameters < _SMALL_MODEL


def cpu_budget(model: Model, effort: Effort) -> tuple[int, int]:
    """Calibration tokens, and passes of refinement."""
    return _BUDGETS[effort][not is_small(model)]


def default_context(spec: ModelSpec) -> int:
    return min(spec.positions, CONTEXT_CAP)


def eval_lengths(
    spec: ModelSpec, context: int | None, seq_len: int | None, windows: int
) -> EvalLengths:
    for name, value in (("--context", context), ("--seq-len", seq_len)):
        if value is not None and value > spec.positions:
            raise RefusedError(
                f"{name} {value:,} is longer than the model's {spec.positions:,} positions.",
                "Give a shorter length.",
            )
    context = context or seq_len or default_context(spec)
    return EvalLengths(context, seq_len or min(SEQ_LEN, context), windows)


def plan_fit(
    model: Model, effort: Effort, tokens: int | None, check: CheckPlan, recorded: Mapping[str, Any]
) -> FitPlan:
    """A CPU's budget, but for the `FitPlan.counts` that an earlier run `recorded`."""
    for name, sane in _SANE_COUNTS.items():
        if name in recorded and not (type(recorded[name]) is int and recorded[name] in sane):
            raise RefusedError(
                f"The recorded plan of this fit has no valid number for {name}.",
                "Get the manifest again from its output, or add --restart for a work folder.",
            )
    usual, epochs = cpu_budget(model, effort)
    tokens = tokens or recorded.get("tokens", usual)
    mixture = plan_mixture(model, tokens, check.lengths.seq_len, check)
    epochs, windows = recorded.get("epochs", epochs), recorded.get("batch_windows", 1)
    return FitPlan(mixture, epochs, effort != "quick", check, windows)


def windows_per_step(mixture: MixturePlan, batch_tokens: int | None, processes: int) -> int:
    usual = max(min(mixture.windows // _AIMED_STEPS, _MOST_WINDOWS_PER_STEP), processes)
    return max(batch_tokens // mixture.seq_len, 1) if batch_tokens else usual


def rate_share(tokens: int, earlier: int) -> float:
    """Of distillation's default rates, after `earlier` tokens of uptraining."""
    return tokens / (tokens + earlier)


def plan_mixture(
    model: Model, tokens: int, seq_len: int, check: CheckPlan, synthetic: bool = True
) -> MixturePlan:
    config, context = model.checkpoint.config, check.lengths.context
    # A sliding window counts tokens, not positions, so it would not hide a larger distance.
    window = config.get("sliding_window") if config.get("use_sliding_window", True) else None
    reach = min(context, window) if isinstance(window, int) else context
    rotary = bool(model.spec.attention.rotary_dims)
    return MixturePlan(tokens, seq_len, context, reach, check.seed, rotary, synthetic)
