"""How long a suggested command would take with its defaults. There is no plan of it yet."""

lazy import torch

from gqa_convert.architectures.model import Model
from gqa_convert.architectures.spec import ModelSpec
from gqa_convert.options import Evaluate
from gqa_convert.plan import MOST_ROWS, ROW, CheckPlan, EvalLengths, from_teacher
from gqa_convert.planning import budgets
from gqa_convert.planning.durations import Costs, Estimate, estimate

_SAMPLED_SHARE = 0.8  # of a mixture, which is text
_ROWS_THAT_FIT = 256  # on a large GPU, beside a 7B model


def _lengths(model: Model, windows: int = budgets.CHECK_WINDOWS["normal"]) -> EvalLengths:
    return budgets.eval_lengths(model.spec, None, None, windows)


def _sampling(costs: Costs, tokens: float, device: torch.device | None = None) -> float:
    at_once = min(MOST_ROWS[device.type if device else "cpu"], _ROWS_THAT_FIT)
    return costs.sampling(int(tokens) // ROW, ROW, at_once)


def converting(
    model: Model, target: ModelSpec, given: int = 0, device: torch.device | None = None
) -> Estimate:
    lengths, (usual, epochs) = _lengths(model), budgets.cpu_budget(model, "normal")
    tokens = given or usual
    return estimate(
        model,
        device,
        lambda costs: (
            _sampling(costs, _SAMPLED_SHARE * tokens + lengths.held_out, device)
            + costs.fit([target], tokens, lengths.seq_len, epochs, repairs_drift=True)
            + costs.check(lengths, lengths.held_out, passes=2, scorings=2)
        ),
    )


def quantising(model: Model) -> Estimate:
    lengths = _lengths(model, Evaluate.windows)
    return estimate(
        model,
        None,
        lambda costs: (
            _sampling(costs, max(lengths.held_out, lengths.context))
            + costs.check(lengths, lengths.context, passes=2, scorings=2)
        ),
    )


def comparing_speed(model: Model, check: CheckPlan) -> Estimate:
    return estimate(model, check.device, lambda costs: 2 * costs.bench(_lengths(model).context))


def uptraining(model: Model, tokens: int, sampled: bool, check: CheckPlan | None) -> Estimate:
    lengths, device = (check.lengths, check.device) if check else (_lengths(model), None)
    text = _SAMPLED_SHARE * tokens if sampled else from_teacher(tokens)
    return estimate(
        model,
        device,
        lambda costs: (
            _sampling(costs, text, device)
            + costs.uptraining(tokens, lengths.seq_len, lengths)
            + costs.check(lengths, lengths.held_out, passes=1, scorings=2)
        ),
    )
