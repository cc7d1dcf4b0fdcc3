"""Which attention shapes a model can be converted to."""

from gqa_convert.architectures.model import Model
from gqa_convert.architectures.spec import ModelSpec
from gqa_convert.errors import RefusedError


def plain_shapes(spec: ModelSpec) -> list[ModelSpec]:
    """Every valid number of KV heads at the source's width, from the source's own down."""
    counts = [n for n in range(spec.kv_heads, 0, -1) if spec.kv_heads % n == 0]
    return [one for one in map(spec.with_shape, counts) if one.expressible]


def target_spec(model: Model, kv_heads: int, custom_code: bool) -> ModelSpec:
    spec, valid = model.spec, {one.kv_heads: one for one in plain_shapes(model.spec)}
    if kv_heads not in valid:
        divides = kv_heads and spec.kv_heads % kv_heads == 0
        why = "cannot be expressed from" if divides else "does not divide"
        raise RefusedError(
            f"--kv-heads {kv_heads} {why} the {spec.kv_heads} KV heads of {model.source.name}.",
            f"Use one of {', '.join(map(str, valid))}.",
        )
    if valid[kv_heads].needs_custom_code and not custom_code:
        raise RefusedError(
            f"No stock class holds a {model.source_type} model with {kv_heads} KV heads.",
            "Use --kv-heads 1, or add --custom-code for an output that needs trust_remote_code.",
        )
    return valid[kv_heads]


def sweep_shapes(model: Model, custom_code: bool) -> list[ModelSpec]:
    """A half, a quarter and an eighth of the source's KV heads, and one."""
    shapes = [
        one
        for one in plain_shapes(model.spec)[1:]
        if (one.kv_heads == 1 or model.spec.kv_heads // one.kv_heads in (2, 4, 8))
        and (custom_code or not one.needs_custom_code)
    ]
    if not shapes:
        raise RefusedError(f"{model.source.name} has one KV head.", "There is nothing to sweep.")
    return shapes
