"""Which attention shapes a model can be converted to, and which is best for a size of cache."""

from gqa_convert.architectures.engines import lost_support
from gqa_convert.architectures.model import Model
from gqa_convert.architectures.spec import ModelSpec
from gqa_convert.errors import RefusedError
from gqa_convert.planning.resources import added_parameters

MOST_ADDED = 0.1  # of the source's weights
_USUAL_WIDTHS = (64, 128, 256)  # every fast attention kernel takes these


def cache_share(model: Model, target: ModelSpec) -> float:
    return target.cache_bytes_per_token(1) / model.spec.cache_bytes_per_token(1)


def plain_shapes(spec: ModelSpec) -> list[ModelSpec]:
    """Every valid number of KV heads at the source's width, from the source's own down."""
    counts = [n for n in range(spec.kv_heads, 0, -1) if spec.kv_heads % n == 0]
    return [one for one in map(spec.with_shape, counts) if one.expressible]


def wide_shapes(model: Model) -> list[ModelSpec]:
    """Wider heads that shrink the cache: the largest cache first, and then the narrowest."""
    if model.obstacle_to_widening:
        return []
    spec = model.widenable.spec
    widths = {2 * spec.head_dim, 4 * spec.head_dim, *_USUAL_WIDTHS}
    shapes = [
        spec.with_shape(plain.kv_heads, width)
        for width in sorted(widths)
        for plain in plain_shapes(spec)
        if spec.head_dim < width <= max(_USUAL_WIDTHS)
    ]
    valid = [one for one in shapes if cache_share(model, one) < 1 and _rotates_in_pairs(one)]
    return sorted(valid, key=lambda one: -cache_share(model, one))


def _rotates_in_pairs(spec: ModelSpec) -> bool:
    return spec.attention.rotary_dims % 2 == 0


def drawback(model: Model, wide: ModelSpec, plain: ModelSpec) -> str | None:
    """Why `--cache-ratio` would not take `wide` in place of `plain`."""
    if (added := added_parameters(model.spec, wide) / model.parameters) > MOST_ADDED:
        return f"adds {added:.0%} to the weights"
    lost = lost_support(wide, plain)
    return f"is not known to run in {' or '.join(lost)}" if lost else None


def best_shape(model: Model, ratio: float, method: str, custom_code: bool) -> tuple[ModelSpec, str]:
    """The shape, and a sentence on why.

    In our measurements a larger cache always beat a wider head, and at an equal cache the wider
    head always won.
    """
    allowed = [one for one in plain_shapes(model.spec) if custom_code or not one.needs_custom_code]
    plain = next((one for one in allowed if cache_share(model, one) <= ratio), None)
    if plain is None:
        least = cache_share(model, allowed[-1])
        raise RefusedError(
            f"No shape of {model.source.name} has at most {ratio:g} of its cache.",
            f"One KV head has {least:.4g} of it. Give a --cache-ratio above that.",
        )
    rivals = [
        one
        for one in wide_shapes(model)
        if cache_share(model, plain) <= cache_share(model, one) <= ratio
    ]
    good = [one for one in rivals if not drawback(model, one, plain)]
    best = plain
    if plain == model.spec:
        why = "That is the source's own shape."
    elif method != "fit":
        why = "Only --method fit can widen heads."
    elif good:
        best = max(good, key=lambda one: (cache_share(model, one), one.head_dim))
        added = added_parameters(model.spec, best) / model.parameters
        why = (
            f"That loses less quality than {plain.shape}, and changes the weights by {added:+.1%}."
        )
    elif rivals:
        why = f"The wider shape {rivals[0].shape} {drawback(model, rivals[0], plain)}."
    elif model.obstacle_to_widening:
        why = f"Its heads cannot be widened, because {model.obstacle_to_widening}."
    else:
        why = "No wider shape has as large a cache within that limit."
    share = f"{cache_share(model, best):.0%} of the source's cache"
    return best, f"--cache-ratio {ratio:g} gives {best.shape}, with {share}. {why}"


def target_spec(
    model: Model, kv_heads: int, head_dim: int | None, method: str, custom_code: bool
) -> ModelSpec:
    spec, valid = model.spec, {one.kv_heads: one for one in plain_shapes(model.spec)}
    if head_dim and head_dim != spec.head_dim:
        return _wide_target(model, kv_heads, head_dim, method)
    _require_divisor(model, kv_heads)
    if valid[kv_heads].needs_custom_code and not custom_code:
        raise RefusedError(
            f"No stock class holds a {model.source_type} model with {kv_heads} KV heads.",
            "Use --kv-heads 1, or add --custom-code for an output that needs trust_remote_code.",
        )
    return valid[kv_heads]


def _require_divisor(model: Model, kv_heads: int) -> None:
    source, valid = model.spec.kv_heads, [one.kv_heads for one in plain_shapes(model.spec)]
    if kv_heads not in valid:
        why = (
            "cannot be expressed from" if kv_heads and source % kv_heads == 0 else "does not divide"
        )
        raise RefusedError(
            f"--kv-heads {kv_heads} {why} the {source} KV heads of {model.source.name}.",
            f"Use one of {', '.join(map(str, valid))}.",
        )


def _wide_target(model: Model, kv_heads: int, head_dim: int, method: str) -> ModelSpec:
    spec, plains = model.spec, plain_shapes(model.spec)
    stock = [one for one in plains if not one.needs_custom_code]
    plain = next((x for x in stock if x.kv_heads * x.head_dim <= kv_heads * head_dim), stock[-1])
    remedy = f"Use the plain shape: --kv-heads {plain.kv_heads}, without --head-dim."
    if obstacle := model.obstacle_to_widening:
        raise RefusedError(
            f"The heads of {model.source.name} cannot be widened: {obstacle}.", remedy
        )
    _require_divisor(model, kv_heads)
    target = model.widenable.spec.with_shape(kv_heads, head_dim)
    if method != "fit":
        raise RefusedError(
            f"--method {method} cannot change the width of heads; only fit can.", remedy
        )
    if head_dim < spec.head_dim:
        raise RefusedError(
            f"--head-dim {head_dim} is narrower than the source's {spec.head_dim}.", remedy
        )
    if cache_share(model, target) > 1:
        raise RefusedError(
            f"{target.shape} need a larger cache than the source's {spec.shape}.",
            "Give fewer --kv-heads or a smaller --head-dim.",
        )
    if not _rotates_in_pairs(target):
        raise RefusedError(
            f"At --head-dim {head_dim}, RoPE would turn {target.attention.rotary_dims} dimensions, "
            "but it turns them in pairs.",
            f"Give a multiple of {spec.head_dim}, or 128 or 256.",
        )
    return target


def sweep_shapes(
    model: Model, counts: list[int], method: str, custom_code: bool
) -> list[ModelSpec]:
    """Plain shapes from the most KV heads down, then the best wide shape at each one's cache.

    The usual counts are a half, a quarter and an eighth of the source's, and one.
    """
    plains = [target_spec(model, count, None, method, custom_code) for count in counts] or [
        one
        for one in plain_shapes(model.spec)[1:]
        if (one.kv_heads == 1 or model.spec.kv_heads // one.kv_heads in (2, 4, 8))
        and (custom_code or not one.needs_custom_code)
    ]
    if not plains:
        raise RefusedError(f"{model.source.name} has one KV head.", "There is nothing to sweep.")
    best = [best_shape(model, cache_share(model, one), method, custom_code)[0] for one in plains]
    return plains + [one for one in best if one.is_wider_than(model.spec)]
