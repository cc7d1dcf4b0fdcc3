"""`bench`: measured decoding speed, beside what the bytes moved would predict."""

from dataclasses import replace

from gqa_convert.architectures.model import model_at
from gqa_convert.evaluation.speed import PREFILL, time_model
from gqa_convert.options import Bench
from gqa_convert.planning.budgets import default_context, eval_lengths
from gqa_convert.planning.resources import decoding_bytes
from gqa_convert.results import Benchmark, Timing
from gqa_convert.runtime.hardware import pick_device, require_memory


def bench(options: Bench) -> Benchmark:
    models = [model_at(options.model, options.revision)]
    if options.reference:
        models.append(model_at(options.reference))
    device = pick_device(options.device)
    longest = default_context(models[0].spec)
    contexts = options.context or sorted({min(PREFILL, longest), longest})
    cases = [(context, batch) for context in contexts for batch in options.batch]
    for model in models:
        eval_lengths(model.spec, max(contexts), None, 1)
        needed = decoding_bytes(model, max(contexts) * max(options.batch), device)
        require_memory(needed, device, "This benchmark", "Lower --context or --batch.", True)

    ours, *others = [time_model(one.fetched(), cases, device) for one in models]
    theirs = others[0] if others else []
    if theirs:
        ours = [_compared(a, b) for a, b in zip(ours, theirs, strict=True)]
    return Benchmark(
        device=str(device), timings=ours, reference_timings=theirs, notes=_notes(ours, theirs)
    )


def _compared(ours: Timing, theirs: Timing) -> Timing:
    return replace(
        ours,
        speedup=ours.decode_tokens_per_second / theirs.decode_tokens_per_second,
        predicted_speedup=(theirs.weight_bytes + theirs.cache_bytes)
        / (ours.weight_bytes + ours.cache_bytes),
    )


def _notes(ours: list[Timing], theirs: list[Timing]) -> list[str]:
    notes = [
        f"At {one.context:,} tokens and batch {one.batch}, the weights are the bottleneck: "
        f"the cache is {one.cache_bytes / (one.cache_bytes + one.weight_bytes):.0%} of the bytes "
        "that a step reads."
        for one in theirs or ours
        if one.cache_bytes < one.weight_bytes
    ]
    notes += [
        f"At {one.context:,} tokens and batch {one.batch}, it decodes more slowly than the "
        f"reference here: its wider heads do {one.head_dim / other.head_dim:g} times the "
        "arithmetic in attention."
        for one, other in zip(ours, theirs, strict=False)
        if one.head_dim > other.head_dim and (one.speedup or 1) < 1
    ]
    if any(one.copies_kv for one in ours):
        notes.append(
            "This attention path copies K and V for each query head, which wastes the gain in "
            "speed. The cache is smaller all the same."
        )
    return notes
