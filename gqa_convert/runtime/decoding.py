"""Token-by-token decoding with a whole model and a preallocated cache."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers.cache_utils import Cache, DynamicLayer

from gqa_convert.library_internals import packed_linear
from gqa_convert.progress import Tick
from gqa_convert.runtime.cpu_attention import attention_by_products, products_are_faster

_GROWTH = 32  # matrix products read a whole buffer, so little of it should be empty


class PreallocatedLayer(DynamicLayer):
    """Hands attention only the filled part of a buffer.

    transformers' dynamic cache copies itself at every step. Its static one makes attention read
    the empty part too, under a mask that rules out the fastest kernels.
    """

    def __init__(self, growth: int) -> None:
        """The buffer holds a multiple of `growth` tokens, and zeros where it is not filled."""
        super().__init__()  # type: ignore[no-untyped-call]
        self.growth = growth
        self.length = 0
        self.buffers: list[Tensor] = []

    def update(
        self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any
    ) -> tuple[Tensor, Tensor]:
        new, end = (key_states, value_states), self.length + key_states.shape[2]
        if not self.buffers:
            self.lazy_initialization(*new)
            self.buffers = [one[:, :, :0] for one in new]
        if (room := self.buffers[0].shape[2]) < end:
            size, filled = -(-end // self.growth) * self.growth, self.buffers
            self.buffers = [one.new_zeros(*one.shape[:2], size, one.shape[3]) for one in new]
            for buffer, states in zip(self.buffers, filled, strict=True):
                buffer[:, :, :room] = states
        for buffer, states in zip(self.buffers, new, strict=True):
            buffer[:, :, self.length : end] = states
        return self.resize(end)

    def resize(self, length: int) -> tuple[Tensor, Tensor]:
        self.length = length
        self.keys, self.values = (buffer[:, :, :length] for buffer in self.buffers)
        return self.keys, self.values


class Decoder:
    def __init__(self, model: Any, growth: int) -> None:
        """The cache is allocated for this many tokens at a time."""
        self.model = model
        count = model.config.get_text_config().num_hidden_layers
        self.layers = [PreallocatedLayer(growth) for _ in range(count)]
        accepted = inspect.signature(type(model).forward).parameters
        # transformers renamed this argument within the versions that we support.
        name = "cache" if "cache" in accepted else "past_key_values"
        self._arguments: dict[str, Any] = {name: Cache(layers=list(self.layers)), "use_cache": True}
        if "logits_to_keep" in accepted:
            self._arguments["logits_to_keep"] = 1

    def step(self, tokens: Tensor, masked: bool = False) -> Tensor:
        """Feed (B, T) tokens; return the logits after the last. `masked` is for single tokens."""
        tokens, mask = tokens.to(self.model.device), None
        if masked:
            shape = (len(tokens), 1, 1, self.layers[0].length + 1)
            mask = torch.zeros(shape, dtype=self.model.dtype, device=tokens.device)
        output = self.model(input_ids=tokens, attention_mask=mask, **self._arguments)
        logits: Tensor = output.logits[:, -1]
        return logits

    def buffers_of(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor] | None:
        """None if the model has changed what the cache handed it."""
        for layer in self.layers:
            if layer.keys is keys and layer.values is values:
                return layer.buffers[0], layer.buffers[1]
        return None


def pack_linear_layers(model: nn.Module, rows: int) -> None:
    """Leave a model on the CPU fit only for decoding this many rows, which it then does faster.

    A plain product lays its weight out for the kernel at every call, and with few rows that
    takes as long as the arithmetic.
    """
    for layer in model.modules():
        if type(layer) is nn.Linear and (packed := packed_linear(layer.weight, layer.bias, rows)):
            vars(layer)["forward"] = packed
            layer.weight = nn.Parameter(layer.weight.new_empty(0), requires_grad=False)


@torch.no_grad()
def continue_prompts(
    model: Any,
    prompts: Sequence[Sequence[int]],
    length: int,
    choose: Callable[[Tensor, int], Tensor],
    tick: Tick,
) -> Tensor:
    """Extend each prompt to `length` tokens with `choose(logits, position)`.

    Longer prompts are fed while shorter ones already generate, so nothing is padded.
    """
    tokens = torch.full((len(prompts), length), -1)
    for row, prompt in zip(tokens, prompts, strict=True):
        row[: len(prompt)] = torch.tensor(prompt[:length])
    tokens = tokens.to(model.device)
    growth = _GROWTH if products_are_faster(model.device, model.dtype) else length
    decoder, fed = Decoder(model, growth), 0
    with attention_by_products(model.device, model.dtype, decoder.buffers_of):
        for position in range(min(map(len, prompts)), length):
            chosen = choose(decoder.step(tokens[:, fed:position]), position)
            tokens[:, position] = torch.where(tokens[:, position] < 0, chosen, tokens[:, position])
            tick(len(prompts) * (position - fed))
            fed = position
    tick(len(prompts) * (length - fed))
    return tokens.cpu()
