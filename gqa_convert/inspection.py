"""`inspect`: every valid number of KV heads and what it saves. Reads no weight."""

from gqa_convert import plan
from gqa_convert.checkpoint.source import open_source
from gqa_convert.checkpoint.tensors import DTYPES
from gqa_convert.families.layout import Layout
from gqa_convert.families.model import open_model
from gqa_convert.families.runtimes import runtime_notes, tensor_parallel_sizes
from gqa_convert.recipe import Inspect
from gqa_convert.results import Choice, Inspection

_CACHE_BYTES = {"fp32": 4, "fp16": 2, "bf16": 2, "fp8": 1, "int8": 1}
_SHORT_NAMES = {"F32": "fp32", "F16": "fp16", "BF16": "bf16"}


def inspect(settings: Inspect) -> Inspection:
    model = open_model(open_source(settings.model, settings.revision))
    layout, whole = model.layout, model.whole(model.checkpoint)
    context = settings.context or plan.default_context(layout)
    dtype = _SHORT_NAMES.get(model.checkpoint.dtype, "fp32")
    cache_dtype = dtype if settings.cache_dtype == "auto" else settings.cache_dtype
    targets = [one for one in map(layout.with_kv_heads, layout.divisors) if one.expressible]
    start = targets[1] if len(targets) > 1 else None

    def choice(target: Layout) -> Choice:
        per_token = target.cache_bytes_per_token(_CACHE_BYTES[cache_dtype])
        tokens = context * settings.batch
        saved = plan.attention_parameters(layout) - plan.attention_parameters(target)
        return Choice(
            kv_heads=target.kv_heads,
            cache_bytes_per_token=per_token,
            cache_bytes_per_layer=per_token * tokens // layout.layers,
            cache_bytes=per_token * tokens,
            cache_bytes_8bit=target.cache_bytes_per_token(1) * tokens,
            parameters_saved=saved * layout.layers,
            tensor_parallel=tensor_parallel_sizes(target),
            needs_custom_code=target.needs_custom_code,
            recommended=target is start,
        )

    notes = [_advice(layout, start)]
    if _CACHE_BYTES[cache_dtype] > 1:
        notes.append(
            f"An 8-bit cache is {_CACHE_BYTES[cache_dtype]}x smaller with no conversion and "
            "usually costs less quality. Try it first; the two savings multiply."
        )
    return Inspection(
        model=model.source.name,
        model_type=model.source_type,
        output_type=whole.config["model_type"],
        layers=layout.layers,
        heads=layout.heads,
        kv_heads=layout.kv_heads,
        head_dim=layout.head_dim,
        dtype=DTYPES[model.checkpoint.dtype][0],
        parameters=whole.parameters or None,
        weight_bytes=whole.nbytes or None,
        context=context,
        batch=settings.batch,
        cache_dtype=cache_dtype,
        choices=[choice(target) for target in targets],
        notes=notes + runtime_notes(start or layout, model),
    )


def _advice(layout: Layout, start: Layout | None) -> str:
    if start is None:
        return "This model has one KV head already, so there is nothing to merge."
    if 2 * start.kv_heads != layout.kv_heads:
        return (
            f"Its KV heads cannot be halved. Start with --kv-heads {start.kv_heads}, "
            "and expect that to need real uptraining."
        )
    return (
        f"Start with --kv-heads {start.kv_heads}, half the source's. Fewer, including the usual "
        "quarter and eighth of the query heads, need real uptraining."
    )
