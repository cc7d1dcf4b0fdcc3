"""Pass or fail, from measured quality."""

import math
from collections.abc import Mapping

from gqa_convert.errors import GateError
from gqa_convert.evaluation.verdict import COLLAPSED_RATIO, Cause, collapses
from gqa_convert.results import Gate, Quality, Result
from gqa_convert.validation import flag

_COLLAPSE: dict[Cause, str] = {
    "perplexity": "not_collapsed",
    "retrieval": "retrieves",
    "stopping": "stops",
}
# The limits that are as loose as a collapse. KL is about the logarithm of the perplexity ratio.
_LOOSE = {"max_kl": math.log(COLLAPSED_RATIO), "max_ppl_ratio": COLLAPSED_RATIO}


def apply_gates(
    limits: Mapping[str, float], quality: Quality | None, reject_collapse: bool = False
) -> list[Gate]:
    if quality is None:
        return []
    # A model that gives NaN still has a top guess, so that figure alone could pass.
    kl = _highest_kl(quality)
    sound = not any(math.isnan(one or 0) for one in (quality.perplexity_ratio, kl))
    results = [
        Gate(
            name=name,
            limit=limit,
            value=value,
            passed=sound and value is not None and value <= limit,
        )
        for name, value in (("max_kl", kl), ("max_ppl_ratio", quality.perplexity_ratio))
        if (limit := limits.get(name)) is not None
    ]
    if reject_collapse:
        results += [
            Gate(name=_COLLAPSE[cause], limit=limit, value=value, passed=False)
            for cause, (value, limit) in collapses(quality).items()
            if not _accepted(cause, limits)
        ]
    if (limit := limits.get("min_retrieval")) is not None:
        # With no probe that the reference passes, nothing shows that the gate holds.
        passed = sound and quality.retrieval is not None and quality.retrieval >= limit
        results.append(
            Gate(name="min_retrieval", limit=limit, value=quality.retrieval, passed=passed)
        )
    if (limit := limits.get("min_task_ratio")) is not None:
        ratios = [one.ratio for one in quality.tasks if one.ratio is not None]
        lowest = min(ratios) if ratios and len(ratios) == len(quality.tasks) else None
        passed = sound and lowest is not None and lowest >= limit
        results.append(Gate(name="min_task_ratio", limit=limit, value=lowest, passed=passed))
    return results


def _highest_kl(quality: Quality) -> float | None:
    """Of the short windows and each farther band. One mean would hide a break at far positions."""
    if quality.kl is None:
        return None
    values = [quality.kl, *(one.kl for one in quality.far_kl)]
    return math.nan if any(map(math.isnan, values)) else max(values)


def _accepted(cause: Cause, limits: Mapping[str, float]) -> bool:
    """Whether the user's own limits replace the check. A strict one must not loosen another."""
    if any(limits.get(name, 0) > loose for name, loose in _LOOSE.items()):
        return True
    if cause == "perplexity":
        return any(name in limits for name in _LOOSE)
    return cause == "retrieval" and "min_retrieval" in limits


def describe_failure(gate: Gate) -> str:
    causes = {name: f"the check for a collapse of {cause}" for cause, name in _COLLAPSE.items()}
    name = causes.get(gate.name) or flag(gate.name)
    if gate.value is None and gate.name == "min_task_ratio":
        return f"{name}, because the reference itself scores nothing on a task"
    if gate.value is None:
        return f"{name}, because the reference itself fails every retrieval probe"
    if math.isnan(gate.value):
        return f"{name}, because its predictions are not finite"
    gap = abs(gate.value - gate.limit)
    return f"{name} by {gap:,.4g} (measured {gate.value:,.4g}, limit {gate.limit:,.4g})"


def enforce(gates: list[Gate], result: Result, next_step: str) -> None:
    failed = [describe_failure(gate) for gate in gates if not gate.passed]
    if failed:
        raise GateError(f"The model failed {' and '.join(failed)}.", next_step, result)
