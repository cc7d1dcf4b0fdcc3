"""From config and headers to a plan. Refusals happen here, before any weight is read."""

from dataclasses import dataclass
from math import prod
from random import Random
from typing import TYPE_CHECKING

from gqa_convert.checkpoint.manifest import Manifest, begin_manifest
from gqa_convert.checkpoint.tensors import DTYPES, Checkpoint
from gqa_convert.errors import RefusedError
from gqa_convert.families.layout import Layout
from gqa_convert.families.model import Model
from gqa_convert.recipe import CONTEXT_CAP, SEQ_LEN, Effort, Merging

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True)
class Budget:
    tokens: int
    epochs: int


# For a small model, and for any other.
_BUDGETS: dict[Effort, tuple[Budget, Budget]] = {
    "quick": (Budget(8_192, 0), Budget(2_048, 0)),
    "normal": (Budget(49_152, 3), Budget(11_264, 1)),
    "thorough": (Budget(262_144, 3), Budget(262_144, 2)),
}
_CHECK_WINDOWS: dict[Effort, int] = {"quick": 2, "normal": 4, "thorough": 16}
_SMALL_MODEL = 500 * 10**6
_LIBRARY_BYTES = 500 * 2**20


@dataclass(frozen=True)
class Lengths:
    """How a model is measured."""

    context: int
    seq_len: int
    windows: int

    @property
    def held_out(self) -> int:
        return self.windows * self.seq_len


def lengths_for(layout: Layout, context: int | None, seq_len: int | None, windows: int) -> Lengths:
    for name, value in (("--context", context), ("--seq-len", seq_len)):
        if value is not None and value > layout.positions:
            raise RefusedError(
                f"{name} {value:,} is longer than the model's {layout.positions:,} positions.",
                "Give a shorter length.",
            )
    context = context or seq_len or default_context(layout)
    return Lengths(context, seq_len or min(SEQ_LEN, context), windows)


def default_context(layout: Layout) -> int:
    return min(layout.positions, CONTEXT_CAP)


def reach(model: Model, context: int) -> int:
    """How far apart two tokens of a short window may be placed."""
    config = model.checkpoint.config
    # A sliding window counts tokens, not positions, so it would not hide a larger distance.
    window = config.get("sliding_window") if config.get("use_sliding_window", True) else None
    return min(context, window) if isinstance(window, int) else context


def check_lengths(layout: Layout, context: int | None, effort: Effort) -> Lengths:
    """The lengths of the measurement that ends a conversion."""
    return lengths_for(layout, context, None, _CHECK_WINDOWS[effort])


def target_layout(model: Model, kv_heads: int, custom_code: bool) -> Layout:
    layout = model.layout
    valid = [n for n in layout.divisors if layout.with_kv_heads(n).expressible]
    if kv_heads not in valid:
        why = "does not divide" if kv_heads not in layout.divisors else "cannot be expressed from"
        raise RefusedError(
            f"--kv-heads {kv_heads} {why} the {layout.kv_heads} KV heads of {model.source.name}.",
            f"Use one of {', '.join(map(str, valid))}.",
        )
    target = layout.with_kv_heads(kv_heads)
    if target.needs_custom_code and not custom_code:
        raise RefusedError(
            f"No stock class holds a {model.source_type} model with {kv_heads} KV heads.",
            "Use --kv-heads 1, or add --custom-code for an output that needs trust_remote_code.",
        )
    return target


def budget(model: Model, effort: Effort) -> Budget:
    """Depends on the effort and the model's size, never on the machine."""
    small, large = _BUDGETS[effort]
    return small if model.parameters < _SMALL_MODEL else large


def layer_seed(seed: int, layer: int) -> int:
    """Hashed, because torch's CPU generator reads only 32 bits of a seed."""
    return Random(f"{seed} {layer}").getrandbits(32)


def calibration_tokens(model: Model, settings: Merging) -> int:
    if settings.method != "fit":
        return 0
    return settings.calibration_tokens or budget(model, settings.effort).tokens


def attention_parameters(layout: Layout) -> int:
    """Of one layer."""
    return sum(prod(slot.shape) for slot in layout.slots().values())


def element_bytes(checkpoint: Checkpoint) -> int:
    return DTYPES[checkpoint.dtype][1]


def manifest_for(model: Model, kv_heads: int) -> Manifest:
    target = model.layout.with_kv_heads(kv_heads)
    cache = target.cache_bytes_per_token(element_bytes(model.checkpoint))
    return begin_manifest(model.source, model.layout.kv_heads, kv_heads, cache)


def output_bytes(model: Model, target: Layout) -> int:
    size = element_bytes(model.checkpoint)
    whole = model.whole(model.checkpoint).nbytes or model.parameters * size
    saved = attention_parameters(model.layout) - attention_parameters(target)
    return whole - saved * target.layers * size + 20 * 10**6  # the tokenizer and its kin


def streaming_bytes(model: Model) -> int:
    """Peak memory of `mean`, `first` and `random`."""
    return _LIBRARY_BYTES + 4 * attention_parameters(model.layout)


def pass_bytes(model: Model, tokens: int, device: "torch.device") -> int:
    """Peak activations of one window in one block, without gradients."""
    from gqa_convert.runner.hardware import attention_matrix_bytes, compute_dtype

    itemsize = compute_dtype(model.checkpoint.dtype, device).itemsize
    rows = 24 * tokens * model.layout.hidden * itemsize
    return rows + attention_matrix_bytes(model, tokens, device)


def blockwise_bytes(model: Model, device: "torch.device", context: int, fitting: bool) -> int:
    """Peak memory of a job that holds one block, or two models' outer weights."""
    from gqa_convert.runner.hardware import compute_dtype

    layout, itemsize = model.layout, compute_dtype(model.checkpoint.dtype, device).itemsize
    block = model.parameters // layout.layers * itemsize
    running = block + pass_bytes(model, context, device)
    solving = block + 56 * attention_parameters(layout) if fitting else 0
    return _LIBRARY_BYTES + max(running, solving, 4 * model.vocabulary * layout.hidden * itemsize)
