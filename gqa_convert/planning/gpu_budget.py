"""Raises a fit's budget from a CPU's to what a GPU can afford. docs/method.md works an example.

Time is reckoned for one H100, not measured, so that the same card always gets the same budget.
"""

from dataclasses import replace

from gqa_convert.checkpoint.destination import free_disk
from gqa_convert.errors import RefusedError
from gqa_convert.options import Effort
from gqa_convert.plan import FitPlan, Plan
from gqa_convert.planning import budgets, resources
lazy from gqa_convert.runtime import hardware
lazy from gqa_convert.runtime.activations import activation_room

# The share of `normal`'s time and tokens, and the passes of refinement: for a small model, and for
# any other. Where memory or text gives two efforts the same tokens, the passes still differ.
_EFFORTS: dict[Effort, tuple[float, tuple[int, int]]] = {
    "quick": (1 / 8, (0, 0)),
    "normal": (1, (3, 2)),
    "thorough": (4, (4, 4)),
}
# Of ten minutes for a 7B model, the rest goes to loading, the eigenproblems and the closing check.
_SECONDS = 450
_FLOPS = 300e12  # 30% of the 16-bit peak, as norms, losses and optimisers wait for memory
_FP32_SLOWDOWN = 10
_DECODING_SECONDS_PER_LAYER = 1e-3  # for a step of any number of rows: it waits for launches
# What a layer can learn grows with its width, so a narrow model stops before its time is up.
_TOKENS_PER_WIDTH = 384
_FEWEST_STEPS = 128  # in a pass of refinement, before windows are joined in batches
_MOST_BATCH_WINDOWS = 16  # more make no GPU faster
_DISK_SHARE = 0.5


def on_gpu(plan: Plan, fit: FitPlan, effort: Effort, chooses_tokens: bool) -> FitPlan:
    """`plan` holds the needs of `fit` and of every other stage. No bound goes below `fit`."""
    share, passes = _EFFORTS[effort]
    fit = replace(fit, epochs=passes[not budgets.is_small(plan.model)])
    if chooses_tokens:
        affordable = min(
            share * _SECONDS / seconds_per_token(plan, fit),
            share * _TOKENS_PER_WIDTH * plan.model.spec.hidden,
            _tokens_in_memory(plan, fit),
            _tokens_on_disk(plan, fit),
        )
        fit = _within_text(fit, _rounded_down(int(affordable)))
    return _batched(plan, fit)


def seconds_per_token(plan: Plan, fit: FitPlan) -> float:
    """For one target, so that a sweep's models are as good as those of `convert`."""
    model, spec = plan.model, plan.model.spec
    dtype = hardware.compute_dtype(model.checkpoint.dtype, fit.check.device)
    block = model.parameters / spec.layers
    attention = max(one.attention_parameters for one in (spec, *plan.targets))
    # A forward pass takes 2 operations for each weight: of the block in each stream, and of the
    # attention twice for the refit and three times for each pass of refinement.
    products = 2 * block * (1 + fit.repairs_drift) + 2 * attention * (2 + 3 * fit.epochs)
    slowdown = _FP32_SLOWDOWN if dtype.itemsize > 2 else 1
    moments = 2 * spec.hidden**2 * _FP32_SLOWDOWN
    seconds = spec.layers * (products * slowdown + moments) / _FLOPS
    if samples := fit.check.text.samples:
        text = fit.mixture.text_tokens / fit.mixture.total
        seconds += text * spec.layers * _DECODING_SECONDS_PER_LAYER / samples.rows_at_once()
    return seconds


def _tokens_in_memory(plan: Plan, fit: FitPlan) -> int:
    """Activations that spill would make each token cost several times as much."""
    device, widest = fit.check.device, _with_largest_batch(plan, fit, _MOST_BATCH_WINDOWS)
    room = activation_room(device, resources.fit_working_bytes(plan.model, plan.targets, widest))
    return room // resources.activation_bytes(plan.model, plan.targets, device)


def _tokens_on_disk(plan: Plan, fit: FitPlan) -> int:
    spare = free_disk(plan.destination.out) - plan.needs.disk_bytes - plan.needs.download_bytes
    each = resources.fit_disk_per_token(plan.model, plan.targets, fit.check.device)
    return fit.mixture.total + int(_DISK_SHARE * spare) // each


def _rounded_down(tokens: int) -> int:
    """To three binary digits, so that a little more or less free memory rarely changes it."""
    dropped = max(tokens.bit_length() - 3, 0)
    return tokens >> dropped << dropped


def _within_text(fit: FitPlan, tokens: int) -> FitPlan:
    if tokens <= fit.mixture.total:
        return fit
    text, lengths, mixture = fit.check.text, fit.check.lengths, replace(fit.mixture, total=tokens)
    if not text.sampled:
        found = len(text.train_tokens(mixture.text_tokens))
        tokens = _rounded_down(tokens * found // mixture.text_tokens)
        mixture = replace(mixture, total=max(tokens, fit.mixture.total))
    try:
        text.require(lengths.held_out, mixture.text_tokens, lengths.seq_len)
    except RefusedError:  # the samples that `fit` needs are cached, and there is no room for more
        return fit
    return replace(fit, mixture=mixture)


def _batched(plan: Plan, fit: FitPlan) -> FitPlan:
    windows = fit.mixture.total // fit.mixture.seq_len
    return _with_largest_batch(plan, fit, min(windows // _FEWEST_STEPS, _MOST_BATCH_WINDOWS))


def _with_largest_batch(plan: Plan, fit: FitPlan, most: int) -> FitPlan:
    """A layer's work may take half of the memory."""
    room = hardware.free_memory(fit.check.device) // 2
    choices = (replace(fit, batch_windows=count) for count in range(most, 1, -1))
    fitting = (
        x for x in choices if resources.fit_working_bytes(plan.model, plan.targets, x) < room
    )
    return next(fitting, fit)
