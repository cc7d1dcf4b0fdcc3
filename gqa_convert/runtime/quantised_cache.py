"""Makes attention read keys and values as a quantised cache would give them back."""

import inspect
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from gqa_convert.architectures.cache_types import CACHE_TYPES
from gqa_convert.errors import RefusedError
from gqa_convert.runtime.lazy_model import LazyModel

_CACHE_ARGUMENTS = ("cache", "past_key_values", "layer_past")
_SMALLEST_ROTATION = 64


def _fp8(states: Tensor) -> Tensor:
    largest = torch.finfo(torch.float8_e4m3fn).max
    return states.clamp(-largest, largest).to(torch.float8_e4m3fn).float()


def _in_steps(values: Tensor, step: Tensor) -> Tensor:
    return values * torch.where(step == 0, 0, 1 / step)


def _q8_0(block: Tensor) -> Tensor:
    step = block.abs().amax(-1, keepdim=True) / 127
    return _in_steps(block, step).round() * step.half()


def _q4_0(block: Tensor) -> Tensor:
    # The value of the largest size maps to -8 whatever its sign, so that all 16 levels are used.
    step = block.gather(-1, block.abs().argmax(-1, keepdim=True)) / -8
    return (_in_steps(block, step) + 0.5).floor().clamp_max(7) * step.half()


def _two_bits(block: Tensor) -> Tensor:
    low, high = block.aminmax(dim=-1, keepdim=True)
    step = (high - low) / 3
    return _in_steps(block - low, step).round() * step.half() + low.half()


_BLOCKWISE: dict[str, Callable[[Tensor], Tensor]] = {
    "int8": _q8_0,
    "int4": _q4_0,
    "int2": _two_bits,
}


@cache
def _hadamard(size: int, device: torch.device) -> Tensor:
    """Orthonormal and symmetric, so it is its own inverse."""
    if size == 1:
        return torch.ones(1, 1, device=device)
    pair = torch.tensor([[1.0, 1.0], [1.0, -1.0]], device=device) / 2**0.5
    return torch.kron(pair, _hadamard(size // 2, device))


def _rotated(states: Tensor, size: int) -> Tensor:
    if size == 1:
        return states
    return (states.reshape(-1, size) @ _hadamard(size, states.device)).view(states.shape)


def round_trip(states: Tensor, cache_dtype: str, keys: bool) -> Tensor:
    """(..., head width) keys or values, quantised and read back."""
    if cache_dtype == "fp8":
        return _fp8(states.float()).to(states.dtype)
    width, size = states.shape[-1], 1
    # llama.cpp first spreads outliers by a Hadamard rotation: of 64 values, and of as many keys
    # as the largest power of two that divides the width.
    if cache_dtype in ("int8", "int4") and width % _SMALLEST_ROTATION == 0:
        size = width & -width if keys else _SMALLEST_ROTATION
    blocks = _rotated(states.float(), size).split(CACHE_TYPES[cache_dtype].block, -1)
    rounded = torch.cat([*map(_BLOCKWISE[cache_dtype], blocks)], -1)
    return _rotated(rounded, size).to(states.dtype)


class _Quantising:
    """Stands in for attention's cache, which is handed its keys after RoPE. There may be none."""

    def __init__(self, inner: Any, cache_dtype: str) -> None:
        self._inner = inner
        self._cache_dtype = cache_dtype
        self.used = False

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> Any:
        self.used = True
        keys = round_trip(keys, self._cache_dtype, keys=True)
        values = round_trip(values, self._cache_dtype, keys=False)
        if self._inner is None:
            return keys, values
        return self._inner.update(keys, values, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner, name)


def quantise_cache(network: LazyModel, cache_dtype: str | None) -> LazyModel:
    """From now on every pass of `network` is quantised, whether or not it keeps a cache."""
    if cache_dtype is None:
        return network
    for block in network.blocks:
        # Blocks and wrappers only pass the cache on to the innermost module that takes it.
        takers = [
            (module, name, parameters.index(name) - 1)
            for module in block.modules()
            for parameters in [list(inspect.signature(type(module).forward).parameters)]
            for name in _CACHE_ARGUMENTS
            if name in parameters
        ]
        if not takers:
            raise _unreachable(block)
        module, name, place = takers[-1]
        hook = partial(_swap_cache, name, place, cache_dtype)
        module.register_forward_pre_hook(hook, with_kwargs=True)
        module.register_forward_hook(_require_used, with_kwargs=True)
    return network


def _swap_cache(
    name: str, place: int, dtype: str, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if place < len(args):
        return (*args[:place], _Quantising(args[place], dtype), *args[place + 1 :]), kwargs
    return args, kwargs | {name: _Quantising(kwargs.get(name), dtype)}


def _require_used(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], _: Any) -> None:
    """Otherwise an unquantised model would be reported as a quantised one."""
    if not any(isinstance(one, _Quantising) and one.used for one in (*args, *kwargs.values())):
        raise _unreachable(module)


def _unreachable(module: nn.Module) -> RefusedError:
    return RefusedError(
        f"{type(module).__name__} does not use a cache that can be quantised here.",
        "Leave out --cache-dtype.",
    )
