"""Times a whole model's prefill and decoding."""

import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import psutil
import torch
from torch.overrides import TorchFunctionMode

from gqa_convert import progress
from gqa_convert.architectures.model import Model
from gqa_convert.results import Timing
from gqa_convert.runtime import hardware
from gqa_convert.runtime.decoding import Decoder
from gqa_convert.runtime.lazy_model import LazyModel
from gqa_convert.runtime.placement import whole

PREFILL = 256
_STEPS = 7


@torch.no_grad()
def time_model(
    model: Model, cases: Sequence[tuple[int, int]], device: torch.device
) -> list[Timing]:
    """Each case is a context and a batch size."""
    spec, network = model.spec, LazyModel(model.as_saved, device)
    cached = max(context * batch for context, batch in cases)
    module = whole(network, beside=cached * spec.cache_bytes_per_token(network.dtype.itemsize))
    timings = []
    with progress.task(f"Timing {spec.shape}", len(cases)) as advance:
        for context, batch in cases:
            timings.append(_time_case(model, module, context, batch, device))
            advance()
    return timings


def _time_case(model: Model, module: Any, context: int, batch: int, device: torch.device) -> Timing:
    for index in hardware.gpus(device):
        torch.cuda.reset_peak_memory_stats(index)
    spec, decoder = model.spec, Decoder(module, context)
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
        (False, True) if spec.kv_heads < spec.heads and not spec.attention.ordered else (False,)
    )
    masked = min(routes, key=lambda route: min(decode(route), decode(route)))
    with _KeyWatcher() as watcher:
        decode(masked)
    step = statistics.median(decode(masked) for _ in range(_STEPS))
    peak = sum(map(torch.cuda.max_memory_allocated, hardware.gpus(device)))
    return Timing(
        model=model.source.name,
        kv_heads=spec.kv_heads,
        head_dim=spec.head_dim,
        context=context,
        batch=batch,
        prefill_tokens_per_second=prompt.numel() / prefill,
        decode_tokens_per_second=batch / step,
        weight_bytes=sum(weight.nbytes for weight in module.parameters()),
        cache_bytes=sum(buffer.nbytes for buffer in buffers),
        peak_memory_bytes=peak or psutil.Process().memory_info().rss,
        copies_kv=(watcher.heads or spec.heads) > spec.kv_heads,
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
