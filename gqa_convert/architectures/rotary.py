"""Reads the frequencies and scales that transformers really gives a model's attention."""

from torch import nn

from gqa_convert.architectures.spec import ModelSpec
from gqa_convert.errors import GqaError
from gqa_convert.solver.key_layout import KeyLayout, ScoreSpec


def key_layout(
    source: nn.Module, source_spec: ModelSpec, target: nn.Module, target_spec: ModelSpec
) -> KeyLayout:
    """From two whole models, which need no weights."""
    old, new = score_spec(source, source_spec), score_spec(target, target_spec)
    if old and new:
        return KeyLayout.between(old, new, source_spec.positions)
    if target_spec.is_wider_than(source_spec):
        raise GqaError(
            f"This transformers has no single RoPE table for {source_spec.family.model_type}.",
            "Convert without --head-dim.",
        )
    return KeyLayout.unchanged(source_spec.attention)


def score_spec(model: nn.Module, spec: ModelSpec) -> ScoreSpec | None:
    """None unless one table of frequencies serves all layers."""
    tables = [name for name, _ in model.named_buffers() if name.endswith(".inv_freq")]
    if len(tables) != 1:
        return None
    frequencies = tuple(model.get_buffer(tables[0]).tolist())
    if 2 * len(frequencies) != spec.attention.rotary_dims or not all(frequencies):
        return None
    rotary = model.get_submodule(tables[0].removesuffix(".inv_freq"))
    suffix = f".0.{spec.family.attention}"
    attention = next(one for name, one in model.named_modules() if name.endswith(suffix))
    scale = getattr(attention, "scaling", spec.head_dim**-0.5)
    return ScoreSpec(frequencies, scale, getattr(rotary, "attention_scaling", 1.0))
