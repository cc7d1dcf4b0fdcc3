"""`bench`: measured decoding speed, beside what the bytes moved would predict."""

import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import psutil
import torch
from torch.overrides import TorchFunctionMode

from gqa_convert import plan, progress
from gqa_convert.checkpoint.source import open_source
from gqa_convert.checkpoint.tensors import Checkpoint
from gqa_convert.families.layout import Layout
from gqa_convert.families.model import Model, open_model
from gqa_convert.recipe import Bench
from gqa_convert.results import Benchmark, Timing
from gqa_convert.runner import hardware
from gqa_convert.runner.decoding import Decoder
from gqa_convert.runner.network import Network
from gqa_convert.runner.placement import whole

PREFILL = 256
_STEPS = 7


def bench(settings: Bench) -> Benchmark:
    models = [open_model(open_source(settings.model, settings.revision))]
    if settings.reference:
        models.append(open_model(open_source(settings.reference)))
    device = hardware.pick_device(settings.device)
    longest = plan.default_context(models[0].layout)
    contexts = settings.context or sorted({min(PREFILL, longest), longest})
    cases = [(context, batch) for context in contexts for batch in settings.batch]
    for model in models:
        plan.lengths_for(model.layout, max(contexts), None, 1)
        needed = memory_needed(model, max(contexts) * max(settings.batch), device)
        hardware.require_memory(
            needed, device, "This benchmark", "Lower --context or --batch.", True
        )

    ours, *others = [
        time_model(one.source.name, one.fetched().as_saved, one.layout, cases, device)
        for one in models
    ]
    theirs = others[0] if others else []
    if theirs:
        ours = [_compared(a, b) for a, b in zip(ours, theirs, strict=True)]
    return Benchmark(
        device=str(device), timings=ours, reference_timings=theirs, notes=_notes(ours, theirs)
    )


def memory_needed(model: Model, cached_tokens: int, device: torch.device) -> int:
    size = hardware.compute_dtype(model.checkpoint.dtype, device).itemsize
    return model.parameters * size + model.layout.cache_bytes_per_token(size) * cached_tokens


@torch.no_grad()
def time_model(
    name: str,
    checkpoint: Checkpoint,
    layout: Layout,
    cases: Sequence[tuple[int, int]],
    device: torch.device,
) -> list[Timing]:
    network = Network(checkpoint, device)
    cached = max(context * batch for context, batch in cases)
    module = whole(network, beside=cached * layout.cache_bytes_per_token(network.dtype.itemsize))
    timings = []
    with progress.task(f"Timing {layout.kv_heads} KV heads", len(cases)) as advance:
        for context, batch in cases:
            timings.append(_time_case(name, module, layout, context, batch, device))
            advance()
    return timings


def _time_case(
    name: str, module: Any, layout: Layout, context: int, batch: int, device: torch.device
) -> Timing:
    for index in hardware.gpus(device):
        torch.cuda.reset_peak_memory_stats(index)
    decoder = Decoder(module, context)
    generator = torch.Generator().manual_seed(0)
    prompt = torch.randint(
        module.config.vocab_size, (batch, min(PREFILL, context - 1)), generator=generator
    )

    def seconds(tokens: torch.Tensor, cached: int, masked: bool) -> float:
        for layer in decoder.layers:
            if layer.buffers:
                layer.resize(cached)
        hardware.synchronize(device)
        start = time.perf_counter()
        decoder.step(tokens, masked)
        hardware.synchronize(device)
        return time.perf_counter() - start

    prefill = min(seconds(prompt, 0, False) for _ in range(2))
    filled = prompt.shape[1]
    buffers = [buffer for layer in decoder.layers for buffer in layer.buffers]
    for buffer in buffers:
        # Real states, repeated: attention takes the same time over them as over a real prefix.
        for part in buffer[:, :, filled:].split(filled, dim=2):
            part.copy_(buffer[:, :, : part.shape[2]])

    def decode(masked: bool) -> float:
        return seconds(prompt[:, :1], context - 1, masked)

    # With a mask, transformers takes another route for grouped heads, which is sometimes faster.
    routes = (
        (False, True) if layout.kv_heads < layout.heads and not layout.form.ordered else (False,)
    )
    masked = min(routes, key=lambda route: min(decode(route), decode(route)))
    with _KeyWatcher() as watcher:
        decode(masked)
    step = statistics.median(decode(masked) for _ in range(_STEPS))
    peak = sum(map(torch.cuda.max_memory_allocated, hardware.gpus(device)))
    return Timing(
        model=name,
        kv_heads=layout.kv_heads,
        context=context,
        batch=batch,
        prefill_tokens_per_second=prompt.numel() / prefill,
        decode_tokens_per_second=batch / step,
        weight_bytes=sum(weight.nbytes for weight in module.parameters()),
        cache_bytes=sum(buffer.nbytes for buffer in buffers),
        peak_memory_bytes=peak or psutil.Process().memory_info().rss,
        copies_kv=(watcher.heads or layout.heads) > layout.kv_heads,
    )


class _KeyWatcher(TorchFunctionMode):
    """Sees how many key heads reach the fused kernel. Unfused attention always repeats them."""

    heads = 0

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is torch.nn.functional.scaled_dot_product_attention:
            self.heads = max(self.heads, args[1].shape[1])
        return func(*args, **(kwargs or {}))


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
    if any(one.copies_kv for one in ours):
        notes.append(
            "This attention path copies K and V for each query head, which wastes the gain in "
            "speed. The cache is smaller all the same."
        )
    return notes
