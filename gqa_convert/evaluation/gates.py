"""Pass or fail, from measured quality."""

import math
from collections.abc import Mapping

from gqa_convert.errors import GateError
from gqa_convert.results import Gate, Quality, Result
from gqa_convert.validation import flag

COLLAPSED_RATIO = 10.0
_COLLAPSE = "not_collapsed"


def apply_gates(
    limits: Mapping[str, float], quality: Quality | None, reject_collapse: bool = False
) -> list[Gate]:
    if quality is None:
        return []
    # A model that gives NaN still has a top guess, so that figure alone could pass.
    sound = not any(math.isnan(one or 0) for one in (quality.perplexity_ratio, quality.kl))
    ceilings = {
        "max_kl": (limits.get("max_kl"), quality.kl),
        "max_ppl_ratio": (limits.get("max_ppl_ratio"), quality.perplexity_ratio),
    }
    own_limit = "max_kl" in limits or "max_ppl_ratio" in limits
    if reject_collapse and not own_limit and quality.verdict == "collapsed":
        ceilings[_COLLAPSE] = (COLLAPSED_RATIO, quality.perplexity_ratio or math.nan)
    results = [
        Gate(
            name=name,
            limit=limit,
            value=value,
            passed=sound and value is not None and value <= limit,
        )
        for name, (limit, value) in ceilings.items()
        if limit is not None
    ]
    if (limit := limits.get("min_retrieval")) is not None:
        # With no probe that the reference passes, nothing shows that the gate holds.
        passed = sound and quality.retrieval is not None and quality.retrieval >= limit
        results.append(
            Gate(name="min_retrieval", limit=limit, value=quality.retrieval, passed=passed)
        )
    return results


def describe_failure(gate: Gate) -> str:
    name = "the check for collapse" if gate.name == _COLLAPSE else flag(gate.name)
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
