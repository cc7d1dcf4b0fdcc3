"""The vocabulary of a re-expression: lazy tensors that are renamed, reshaped or combined."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

lazy import torch
lazy from torch import Tensor

from gqa_convert.architectures.family import size
from gqa_convert.architectures.tensor_checks import require_absent, require_layers, require_tensor
from gqa_convert.checkpoint.tensors import (
    Checkpoint,
    ComputedTensor,
    Config,
    LazyTensor,
    Shape,
    split_rows,
)
from gqa_convert.errors import RefusedError

_CARRIED = ("torch_dtype", "dtype", "use_cache", "initializer_range", "tokenizer_class")


def derived(shape: Shape, make: Callable[..., Tensor], *inputs: LazyTensor) -> ComputedTensor:
    """`make(*inputs)` in fp32, to be stored in the first input's type."""
    return ComputedTensor(
        inputs[0].dtype, shape, lambda: make(*(one.load().float() for one in inputs))
    )


def constant(dtype: str, length: int, value: float) -> ComputedTensor:
    def make() -> Tensor:
        return torch.full((length,), value)

    return ComputedTensor(dtype, (length,), make)


@dataclass(frozen=True)
class Affine:
    """The weight and bias of a linear layer or of a LayerNorm."""

    weight: LazyTensor
    bias: LazyTensor

    def rows(self, count: int, pick: Callable[[Tensor], Tensor]) -> Affine:
        """The same choice of output rows from weight and bias."""
        weight = derived((count, *self.weight.shape[1:]), pick, self.weight)
        return Affine(weight, derived((count,), pick, self.bias))


@dataclass
class Rewrite:
    old: Mapping[str, LazyTensor]
    old_config: Config
    config: Config
    new: dict[str, LazyTensor] = field(default_factory=dict)

    @property
    def hidden(self) -> int:
        return size(self.config, "hidden_size")

    @property
    def heads(self) -> int:
        return size(self.config, "num_attention_heads")

    def layers(self, blocks: str) -> range:
        count = size(self.config, "num_hidden_layers")
        require_layers(self.old, blocks, count)
        return range(count)

    def take(self, name: str, *shape: int, transposed: bool = False, bias: bool = True) -> Affine:
        """A layer of the source. If its class has no `bias` there, the new one is zero."""
        weight = require_tensor(self.old, f"{name}.weight", shape[::-1] if transposed else shape)
        if transposed:
            weight = derived(shape, lambda tensor: tensor.T, weight)
        if bias:
            return Affine(weight, require_tensor(self.old, f"{name}.bias", shape[:1]))
        require_absent(self.old, f"{name}.bias")
        return Affine(weight, constant(weight.dtype, shape[0], 0.0))

    def keep_all(self) -> None:
        for name, tensor in self.old.items():
            self.new[name if name.startswith("lm_head.") else f"model.{name}"] = tensor

    def split(self, module: str, fused: str, rows: Mapping[str, int]) -> None:
        """Replace a kept projection by those whose rows it stacks."""
        name = f"{module}.{{}}.weight".format
        whole = require_tensor(self.new, name(fused), (sum(rows.values()), self.hidden))
        del self.new[name(fused)]
        self.new |= zip(map(name, rows), split_rows(whole, [*rows.values()]), strict=True)

    def put(self, name: str, layer: Affine) -> None:
        self.new |= {f"{name}.weight": layer.weight, f"{name}.bias": layer.bias}

    def embeddings(self, old: str, new: str, old_head: str) -> LazyTensor:
        """Tied weights may be stored under either name, or both. Returns one of them."""
        shape = (size(self.config, "vocab_size"), self.hidden)
        names = {f"{new}.weight": f"{old}.weight", "lm_head.weight": f"{old_head}.weight"}
        stored = {name: one for name, one in names.items() if one in self.old}
        for name, one in (
            stored if self.config["tie_word_embeddings"] and stored else names
        ).items():
            self.new[name] = entry = require_tensor(self.old, one, shape)
        return entry


@dataclass(frozen=True)
class Reexpression:
    becomes: str
    prefix: str  # which a checkpoint may or may not have been saved with
    config: Callable[[Config], Config]
    tensors: Callable[[Rewrite], None]

    def apply(self, checkpoint: Checkpoint) -> Checkpoint:
        old = {name.removeprefix(self.prefix): one for name, one in checkpoint.tensors.items()}
        rewrite = Rewrite(old, checkpoint.config, self.config(checkpoint.config))
        if rewrite.hidden % rewrite.heads:
            raise no_stock_class(checkpoint.config, "heads that do not divide its hidden size")
        if old:
            self.tensors(rewrite)
        return Checkpoint(rewrite.config, rewrite.new)


def new_config(old: Config, architecture: str, bos: int, eos: int, tied: bool) -> Config:
    """What must be explicit when the class changes. The arguments are the old class's defaults."""
    return {
        "architectures": [architecture],
        "vocab_size": size(old, "vocab_size"),
        "tie_word_embeddings": old.get("tie_word_embeddings", tied),
        "bos_token_id": old.get("bos_token_id", bos),
        "eos_token_id": old.get("eos_token_id", eos),
        "pad_token_id": old.get("pad_token_id"),
        **{key: old[key] for key in _CARRIED if key in old},
    }


def rotary_decoder(old: Config, inner: int, activation: str, dims: int, theta: float) -> Config:
    """RoPE goes at the top level, where transformers 4 and 5 both read it."""
    hidden, heads = size(old, "hidden_size"), size(old, "num_attention_heads")
    head_dim = max(hidden // heads, 1)
    share = dims / head_dim
    return {
        "hidden_size": hidden,
        "intermediate_size": inner,
        "num_hidden_layers": size(old, "num_hidden_layers"),
        "num_attention_heads": heads,
        "num_key_value_heads": heads,
        "max_position_embeddings": size(old, "max_position_embeddings", 2048),
        "hidden_act": activation,
        "rope_theta": float(theta),
        # transformers truncates head_dim * share, which must not fall one short.
        "partial_rotary_factor": share
        if int(head_dim * share) == dims
        else math.nextafter(share, 1),
    }


def no_stock_class(config: Config, feature: str) -> RefusedError:
    return RefusedError(
        f"No class with grouped heads can express a {config['model_type']} model with {feature}.",
        "Run `gqa-convert families` to see what is supported.",
    )
