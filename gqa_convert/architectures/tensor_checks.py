"""Checks that a checkpoint's tensors are the ones that its config describes."""

from collections import defaultdict
from collections.abc import Mapping

from gqa_convert.architectures.family import RESTORE_CONFIG, size
from gqa_convert.architectures.spec import ModelSpec
from gqa_convert.checkpoint.tensors import FLOATS, Checkpoint, LazyTensor, Shape
from gqa_convert.errors import RefusedError

_QUANTISED = (".qweight", ".weight_scale", ".weight_scale_inv", ".SCB", ".absmax", ".scales")


def require_tensor(
    tensors: Mapping[str, LazyTensor], name: str, shape: Shape | None = None
) -> LazyTensor:
    entry = tensors.get(name)
    if entry is None:
        raise RefusedError(f"config.json calls for {name}, which is missing.", RESTORE_CONFIG)
    if entry.dtype not in FLOATS:
        raise _quantised(f"{name} is {entry.dtype}")
    if shape is not None and entry.shape != shape:
        raise RefusedError(
            f"config.json implies the shape {shape} for {name}, but it is {entry.shape}.",
            RESTORE_CONFIG,
        )
    return entry


def require_unquantised(tensors: Mapping[str, LazyTensor]) -> None:
    for name in tensors:
        if name.endswith(_QUANTISED):
            raise _quantised(f"it has {name}")


def _quantised(sign: str) -> RefusedError:
    return RefusedError(
        f"The checkpoint is quantised or of an unsupported type: {sign}.",
        "Convert an fp32, fp16 or bf16 checkpoint, then quantise the result.",
    )


def names_by_layer(
    tensors: Mapping[str, LazyTensor], blocks: str, layers: int
) -> dict[int, set[str]]:
    found: dict[int, set[str]] = defaultdict(set)
    for name in tensors:
        index, _, rest = name.removeprefix(f"{blocks}.").partition(".")
        if name.startswith(f"{blocks}.") and index.isdecimal():
            found[int(index)].add(rest)
    if set(found) != set(range(layers)):
        raise RefusedError(
            f"config.json has {layers} layers, but there are tensors for {len(found)}.",
            RESTORE_CONFIG,
        )
    return found


def require_agreement(checkpoint: Checkpoint, spec: ModelSpec) -> None:
    tensors, family = checkpoint.tensors, spec.family
    config = {**family.defaults, **checkpoint.config}
    by_layer = names_by_layer(tensors, family.blocks, spec.layers)
    slots = spec.slots()
    # Expert models may mix dense and sparse layers; in any other, all layers are alike.
    alike = not any("expert" in key for key in config)
    usual = {name for names in by_layer.values() for name in names if name.endswith(".weight")}
    for layer in range(spec.layers):
        for name, slot in slots.items():
            require_tensor(tensors, spec.prefix(layer) + name, slot.shape)
        for name in sorted(usual) if alike else ():
            shape = None
            if name == "mlp.down_proj.weight" and isinstance(config.get("intermediate_size"), int):
                shape = (spec.hidden, config["intermediate_size"])
            require_tensor(tensors, f"{family.blocks}.{layer}.{name}", shape)

    embedding = require_tensor(tensors, f"{family.embedding}.weight")
    shape = (size(config, "vocab_size", next(iter(embedding.shape), 1)), spec.hidden)
    require_tensor(tensors, f"{family.embedding}.weight", shape)
    if not config.get("tie_word_embeddings"):
        require_tensor(tensors, "lm_head.weight", shape)
