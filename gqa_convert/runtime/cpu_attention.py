"""Attention as plain matrix products, for CPUs that multiply bf16 but have no AMX.

There torch's fused kernel makes no use of the bf16 instructions, and takes two to three times as
long over a long window or a cache.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from gqa_convert.runtime.cpu_products import has_bf16_without_amx

SHORTEST = 256  # on shorter windows, attention is too small a share to matter
_LONG = 1024  # from here, one head at a time fills the cache
_QUERY_BLOCK = 128
_QUERIES_PER_THREAD = 128  # their scores stay in the core's cache
_MOST_SCORES = 2**24

# From the keys that attention is given to contiguous keys and values that start with them.
Padded = Callable[[Tensor, Tensor], tuple[Tensor, Tensor] | None]


def products_are_faster(device: torch.device, dtype: torch.dtype) -> bool:
    return has_bf16_without_amx() and device.type == "cpu" and dtype == torch.bfloat16


@contextmanager
def attention_by_products(
    device: torch.device, dtype: torch.dtype, padded: Padded = lambda *_: None
) -> Iterator[None]:
    """Calls that it does not suit, such as those with a mask, run as ever."""
    with _Products(padded) if products_are_faster(device, dtype) else nullcontext():
        yield


class _Products(TorchFunctionMode):
    def __init__(self, padded: Padded) -> None:
        super().__init__()
        self._padded = padded

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is nn.functional.scaled_dot_product_attention:
            found = self._attend(*args, **kwargs or {})
            if found is not None:
                return found
        return func(*args, **kwargs or {})

    def _attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        **_: Any,
    ) -> Tensor | None:
        if attn_mask is not None or dropout_p or query.ndim != 4:
            return None
        scale = query.shape[3] ** -0.5 if scale is None else scale
        if is_causal and query.shape[2] == key.shape[2] >= SHORTEST:
            graded = torch.is_grad_enabled() and any(x.requires_grad for x in (query, key, value))
            attend = _causal_all_heads if graded or query.shape[2] < _LONG else _causal
            return attend(query, key, value, scale)
        if not is_causal and query.shape[2] == 1 and (buffers := self._padded(key, value)):
            return _last_token(query, *buffers, key.shape[2], scale)
        return None


def _offsets(query: Tensor, first_key: Tensor, own_key: Tensor) -> Tensor:
    """Minus a guess at each query's highest score: that of the sink, or of its own token.

    A product rounds its sums to bf16, which would blur large scores. This is added before the
    rounding, so the scores that matter lie near zero, and the softmax is the same.
    """
    sink, own = ((query * key).sum(-1, keepdim=True) for key in (first_key, own_key))
    return -torch.maximum(sink, own)


def _causal(query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
    batch, heads, length, _ = query.shape
    size = max(min(_QUERIES_PER_THREAD * torch.get_num_threads(), _MOST_SCORES // length), 1)
    future = query.new_full((size, size), -torch.inf).triu_(1)
    output = query.new_empty(batch, length, heads, value.shape[3])
    for row, head in product(range(batch), range(heads)):
        q = query[row, head].contiguous()
        k, v = (one[row, head * one.shape[1] // heads].contiguous() for one in (key, value))
        offsets = _offsets(q, k[:1], k)
        for start in range(0, length, size):
            end = min(start + size, length)
            scores = torch.addmm(
                offsets[start:end], q[start:end], k[:end].T, beta=scale, alpha=scale
            )
            scores[:, start:] += future[: end - start, : end - start]
            output[row, start:end, head] = scores.softmax(-1) @ v[:end]
    return output.transpose(1, 2)


def _causal_all_heads(query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
    """Differentiable. The queries of a group are rows of one product."""
    shape, group = query.shape, query.shape[1] // key.shape[1]
    q, k, v = query.reshape(-1, group, *shape[2:]), key.flatten(0, 1), value.flatten(0, 1)
    with torch.no_grad():
        offsets = _offsets(q, k[:, None, :1], k[:, None])
    end, outputs = 0, []
    for block in q.split(_QUERY_BLOCK, 2):
        start, end = end, end + block.shape[2]
        future = query.new_full((end - start, end), -torch.inf).triu_(start + 1)
        scores = (offsets[:, :, start:end] + future).flatten(1, 2)
        scores = scores.baddbmm(block.flatten(1, 2), k[:, :end].mT, beta=scale, alpha=scale)
        outputs.append((scores.softmax(-1) @ v[:, :end]).unflatten(1, (group, -1)))
    return torch.cat(outputs, 2).view(*shape[:3], -1)


def _last_token(query: Tensor, key: Tensor, value: Tensor, length: int, scale: float) -> Tensor:
    """Past `length` the buffers hold zeros. A slice of them would be copied for each product."""
    k, v = key.flatten(0, 1), value.flatten(0, 1)
    q = query.reshape(len(k), -1, k.shape[2])
    offsets = _offsets(q, k[:, :1], k[:, length - 1 : length])
    scores = torch.baddbmm(offsets, q, k.mT, beta=scale, alpha=scale)
    scores[:, :, length:] = -torch.inf
    return (scores.softmax(-1) @ v).view(*query.shape[:3], -1)
