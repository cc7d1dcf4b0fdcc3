"""`inspect`: every valid shape, what it saves and whether it fits. Reads no weight."""

from dataclasses import replace
from typing import Any

from gqa_convert.architectures.cache_types import CACHE_TYPES, CacheType
from gqa_convert.architectures.engines import engine_notes, tensor_parallel_sizes
from gqa_convert.architectures.model import Model, model_at
from gqa_convert.architectures.spec import ModelSpec
from gqa_convert.checkpoint.tensors import DTYPES
from gqa_convert.options import Inspect
from gqa_convert.pipeline import advice
from gqa_convert.planning.budgets import default_context
from gqa_convert.planning.memory_budget import MemoryBudget, usual_caches
from gqa_convert.planning.resources import added_parameters
from gqa_convert.planning.shapes import best_shape, cache_share, drawback, plain_shapes, wide_shapes
from gqa_convert.report.blocks import scaled
from gqa_convert.results import Choice, Inspection, MemoryUse, WideChoice

_ROOMY = 0.9  # of the memory; an engine needs about the rest for itself
_NOT_ADVISED = ("int8", "int2")  # fp8 is smaller than the first; no server has the second


def inspect(options: Inspect) -> Inspection:
    model = model_at(options.model, options.revision)
    spec, whole = model.spec, model.whole(model.checkpoint)
    context = options.context or default_context(spec)
    auto = options.cache_dtype == "auto"
    caches = usual_caches(model) if auto else [CACHE_TYPES[options.cache_dtype]]
    cache, tokens, targets = caches[0], context * options.batch, plain_shapes(spec)
    start = next((one for one in targets[1:] if not one.needs_custom_code), targets[0])
    budget = MemoryBudget(model, options.memory or 0, context, options.batch)

    def sizes(target: ModelSpec) -> dict[str, Any]:
        use = budget.use(target, cache)
        fit = {"total_bytes": use.total_bytes, "fits": use.fits, "max_batch": use.max_batch}
        return (fit if options.memory else {}) | {
            "kv_heads": target.kv_heads,
            "cache_bytes_per_token": cache.bytes_per_token(target),
            "cache_bytes": use.cache_bytes,
            "cache_bytes_8bit": target.cache_bytes_per_token(1) * tokens,
            "tensor_parallel": tensor_parallel_sizes(target),
        }

    def choice(target: ModelSpec) -> Choice:
        return Choice(
            **sizes(target),
            cache_bytes_per_layer=cache.bytes_per_token(target) * tokens // spec.layers,
            parameters_saved=-added_parameters(spec, target),
            needs_custom_code=target.needs_custom_code,
            recommended=target is start,
        )

    def wide_choice(target: ModelSpec) -> WideChoice:
        saved = cache.bytes_per_token(spec) - cache.bytes_per_token(target)
        added, share = added_parameters(spec, target), cache_share(model, target)
        plain = next(one for one in targets if cache_share(model, one) <= share)
        return WideChoice(
            **sizes(target),
            head_dim=target.head_dim,
            cache_ratio=share,
            parameters_added=added,
            weight_bytes_added=added * model.checkpoint.itemsize,
            break_even_tokens=max(added * model.checkpoint.itemsize // max(saved, 1), 0),
            drawback=drawback(model, target, plain),
        )

    result = Inspection(
        model=model.source.name,
        model_type=model.source_type,
        output_type=whole.config["model_type"],
        layers=spec.layers,
        heads=spec.heads,
        kv_heads=spec.kv_heads,
        head_dim=spec.head_dim,
        dtype=DTYPES[model.checkpoint.dtype][0],
        parameters=whole.parameters or None,
        weight_bytes=whole.nbytes or None,
        context=context,
        batch=options.batch,
        cache_dtype=cache.name,
        choices=[choice(target) for target in targets],
        wide_choices=[wide_choice(target) for target in wide_shapes(model)],
        notes=[],
    )
    if options.memory:
        return _within_budget(result, options, budget, caches)
    return _without_budget(result, options, model, start, cache)


def _without_budget(
    result: Inspection, options: Inspect, model: Model, start: ModelSpec, cache: CacheType
) -> Inspection:
    if start == model.spec:
        return replace(result, notes=["No stock class holds this model with fewer KV heads."])
    share = cache_share(model, start)
    best = best_shape(model, share, "fit", custom_code=False)[0]
    notes = engine_notes(best, model.in_class_of(best))
    if cache.bits > 8:
        notes.append(
            f"An fp8 cache is {cache.bits // 8}x smaller with no conversion, and usually costs "
            "less quality. Measure it first with `gqa-convert eval --cache-dtype fp8`; the two "
            "savings multiply. Add --memory to see what fits."
        )
    notes.append(f"The mildest conversion is to {best.shape}, with {share:.0%} of the cache.")
    notes += ["That is under half, so expect it to need uptraining."] * (share < 0.5)
    return replace(result, notes=notes, next_command=advice.converting(options, model, best))


def _within_budget(
    result: Inspection, options: Inspect, budget: MemoryBudget, caches: list[CacheType]
) -> Inspection:
    model, notes, following = budget.model, [], None
    shapes = [*plain_shapes(model.spec), *wide_shapes(model)]
    advised = [one for one in caches if one is caches[0] or one.name not in _NOT_ADVISED]
    best = budget.mildest(advised)
    if result.weight_bytes is None:
        notes.append("The size of the weights is estimated from the config.")
    if best and best.total_bytes > _ROOMY * budget.memory:
        spare = scaled(budget.memory - best.total_bytes)
        notes.append(f"Only {spare} would be left for the engine's activations, which may not do.")
    if best:
        shape = next(
            x for x in shapes if (x.kv_heads, x.head_dim) == (best.kv_heads, best.head_dim)
        )
        if shape != model.spec:
            notes += engine_notes(shape, model.in_class_of(shape))
            following = advice.converting(options, model, shape)
        elif CACHE_TYPES[best.cache_dtype].scheme:
            following = advice.quantising(options, model, best.cache_dtype)
    reason = _reason(best, budget, caches[0])
    if best and best.cache_dtype == "int4" and len(advised) > 1:
        other = budget.mildest(advised[:-1])
        way = f"convert to {_named(other)}" if other else "lower the batch or the context"
        reason += f" vLLM and SGLang lack this type; for them, {way}."
    own = [budget.use(shape, caches[0]) for shape in plain_shapes(model.spec)]
    return replace(
        result,
        memory=budget.memory,
        budget=[budget.use(one, cache) for one in shapes for cache in caches if cache.takes(one)],
        choices=[
            replace(one, recommended=use == best)
            for one, use in zip(result.choices, own, strict=True)
        ],
        recommendation=best,
        reason=reason,
        notes=notes,
        next_command=following,
    )


def _named(use: MemoryUse) -> str:
    heads = f"{use.kv_heads} KV head{'s' * (use.kv_heads > 1)} of {use.head_dim}"
    return f"{heads} with the cache in {use.cache_dtype} ({scaled(use.total_bytes)})"


def _reason(best: MemoryUse | None, budget: MemoryBudget, cache: CacheType) -> str:
    now = budget.use(budget.model.spec, cache)
    unchanged = f"Unchanged, it fits a batch of {now.max_batch:,}."
    if best is None and not cache.takes(budget.model.spec):
        return (
            f"The engines have no {cache.name} cache for heads of {now.head_dim}. Use another type."
        )
    if best is None and now.weight_bytes >= budget.memory:
        return (
            f"Nothing fits: the weights alone take {scaled(now.weight_bytes)}. Quantise them, or "
            "use more memory."
        )
    if best is None:
        return f"Nothing fits. Lower the batch or the context. {unchanged}"
    flags = CACHE_TYPES[best.cache_dtype].flags
    how = f" Serve it with {flags}." if flags else ""
    if best.kv_heads != now.kv_heads:
        return (
            f"Convert to {_named(best)}: the mildest change that fits. Every conversion costs "
            f"quality, so measure it.{how} {unchanged}"
        )
    if CACHE_TYPES[best.cache_dtype].scheme:
        how += " Measure it first, because a quantised cache breaks some models."
    return (
        f"Do not convert. With its cache in {best.cache_dtype}, it takes "
        f"{scaled(best.total_bytes)}, and a batch of up to {best.max_batch:,} fits.{how}"
    )
