"""How many tokens each effort learns from and is measured on, and in windows of what length."""

from __future__ import annotations

from typing import TYPE_CHECKING

from gqa_convert.architectures.model import Model
from gqa_convert.architectures.spec import ModelSpec
from gqa_convert.errors import RefusedError
from gqa_convert.options import CONTEXT_CAP, SEQ_LEN, Effort
from gqa_convert.plan import CheckPlan, EvalLengths, FitPlan

if TYPE_CHECKING:
    from gqa_convert.data.mixture import MixturePlan

# Calibration tokens and passes of refinement: for a small model, and for any other.
_BUDGETS: dict[Effort, tuple[tuple[int, int], tuple[int, int]]] = {
    "quick": ((8_192, 0), (2_048, 0)),
    "normal": ((49_152, 3), (8_192, 1)),
    "thorough": ((262_144, 3), (262_144, 2)),
}
CHECK_WINDOWS: dict[Effort, int] = {"quick": 2, "normal": 4, "thorough": 16}
_SMALL_MODEL = 500 * 10**6


def is_small(model: Model) -> bool:
    return model.parameters < _SMALL_MODEL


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


def plan_fit(model: Model, effort: Effort, tokens: int | None, check: CheckPlan) -> FitPlan:
    usual, epochs = _BUDGETS[effort][not is_small(model)]
    mixture = plan_mixture(model, tokens or usual, check.lengths.seq_len, check)
    return FitPlan(mixture, epochs, effort != "quick", check)


def plan_mixture(
    model: Model, tokens: int, seq_len: int, check: CheckPlan, synthetic: bool = True
) -> MixturePlan:
    from gqa_convert.data.mixture import MixturePlan

    config, context = model.checkpoint.config, check.lengths.context
    # A sliding window counts tokens, not positions, so it would not hide a larger distance.
    window = config.get("sliding_window") if config.get("use_sliding_window", True) else None
    reach = min(context, window) if isinstance(window, int) else context
    rotary = bool(model.spec.attention.rotary_dims)
    return MixturePlan(tokens, seq_len, context, reach, check.seed, rotary, synthetic)
