"""`inspect`: every valid shape and what it saves. Reads no weight."""

from gqa_convert.architectures.engines import engine_notes, tensor_parallel_sizes
from gqa_convert.architectures.model import model_at
from gqa_convert.architectures.spec import ModelSpec
from gqa_convert.checkpoint.tensors import DTYPES
from gqa_convert.options import Inspect
from gqa_convert.planning.budgets import default_context
from gqa_convert.planning.resources import added_parameters
from gqa_convert.planning.shapes import best_shape, cache_share, drawback, plain_shapes, wide_shapes
from gqa_convert.results import Choice, Inspection, WideChoice

_CACHE_BYTES = {"fp32": 4, "fp16": 2, "bf16": 2, "fp8": 1, "int8": 1}
_SHORT_NAMES = {"F32": "fp32", "F16": "fp16", "BF16": "bf16"}


def inspect(options: Inspect) -> Inspection:
    model = model_at(options.model, options.revision)
    spec, whole = model.spec, model.whole(model.checkpoint)
    context = options.context or default_context(spec)
    dtype = _SHORT_NAMES.get(model.checkpoint.dtype, "fp32")
    cache_dtype = dtype if options.cache_dtype == "auto" else options.cache_dtype
    targets = plain_shapes(spec)
    start = targets[1] if len(targets) > 1 else None
    tokens = context * options.batch

    def choice(target: ModelSpec) -> Choice:
        per_token = target.cache_bytes_per_token(_CACHE_BYTES[cache_dtype])
        return Choice(
            kv_heads=target.kv_heads,
            cache_bytes_per_token=per_token,
            cache_bytes_per_layer=per_token * tokens // spec.layers,
            cache_bytes=per_token * tokens,
            cache_bytes_8bit=target.cache_bytes_per_token(1) * tokens,
            parameters_saved=-added_parameters(spec, target),
            tensor_parallel=tensor_parallel_sizes(target),
            needs_custom_code=target.needs_custom_code,
            recommended=target is start,
        )

    def wide_choice(target: ModelSpec) -> WideChoice:
        per_token = target.cache_bytes_per_token(_CACHE_BYTES[cache_dtype])
        saved = spec.cache_bytes_per_token(_CACHE_BYTES[cache_dtype]) - per_token
        added, share = added_parameters(spec, target), cache_share(model, target)
        plain = next(one for one in targets if cache_share(model, one) <= share)
        return WideChoice(
            kv_heads=target.kv_heads,
            head_dim=target.head_dim,
            cache_ratio=share,
            cache_bytes_per_token=per_token,
            cache_bytes=per_token * tokens,
            cache_bytes_8bit=target.cache_bytes_per_token(1) * tokens,
            parameters_added=added,
            weight_bytes_added=added * model.checkpoint.itemsize,
            break_even_tokens=max(added * model.checkpoint.itemsize // saved, 0),
            tensor_parallel=tensor_parallel_sizes(target),
            drawback=drawback(model, target, plain),
        )

    notes = [_advice(spec, start)]
    if start and (best := best_shape(model, 0.5, "fit", True))[0].head_dim != spec.head_dim:
        notes = [f"Start at half the cache: {best[1]}"]
    if _CACHE_BYTES[cache_dtype] > 1:
        notes.append(
            f"An 8-bit cache is {_CACHE_BYTES[cache_dtype]}x smaller with no conversion and "
            "usually costs less quality. Try it first; the two savings multiply."
        )
    return Inspection(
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
        cache_dtype=cache_dtype,
        choices=[choice(target) for target in targets],
        wide_choices=[wide_choice(target) for target in wide_shapes(model)],
        notes=notes + engine_notes(start or spec, model),
    )


def _advice(spec: ModelSpec, start: ModelSpec | None) -> str:
    if start is None:
        return "This model has one KV head already, so there is nothing to merge."
    if 2 * start.kv_heads != spec.kv_heads:
        return (
            f"Its KV heads cannot be halved. Start with --kv-heads {start.kv_heads}, "
            "and expect that to need real uptraining."
        )
    return (
        f"Start with --kv-heads {start.kv_heads}, half the source's. Fewer, including the usual "
        "quarter and eighth of the query heads, need real uptraining."
    )
