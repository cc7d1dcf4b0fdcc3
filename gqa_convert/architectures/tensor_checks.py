"""Checks that a checkpoint's tensors are the ones that its config describes."""

from collections.abc import Iterable, Mapping

from gqa_convert.architectures.families import FAMILIES
from gqa_convert.architectures.family import RESTORE_CONFIG
from gqa_convert.architectures.inventory import inventory
from gqa_convert.architectures.spec import ModelSpec
from gqa_convert.checkpoint.tensors import FLOATS, Checkpoint, Config, LazyTensor, Shape
from gqa_convert.errors import RefusedError
lazy from gqa_convert.architectures.unlisted import stock_inventory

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


def require_layers(tensors: Mapping[str, LazyTensor], blocks: str, layers: int) -> None:
    inside = (name.removeprefix(f"{blocks}.") for name in tensors if name.startswith(f"{blocks}."))
    found = {int(index) for name in inside if (index := name.partition(".")[0]).isdecimal()}
    if found != set(range(layers)):
        raise RefusedError(
            f"config.json has {layers} layers, but there are tensors for {len(found)}.",
            RESTORE_CONFIG,
        )


def require_absent(tensors: Mapping[str, LazyTensor], name: str) -> None:
    """For a bias that transformers would ignore, and that a conversion would take as meant."""
    if name in tensors:
        raise RefusedError(
            f"The weights hold {name}, but config.json rules it out.", RESTORE_CONFIG
        )


def require_layer_types(config: Config, layers: int) -> None:
    kinds = config.get("layer_types")
    if kinds is not None and not (isinstance(kinds, list) and len(kinds) == layers):
        raise RefusedError(
            f"layer_types in config.json does not have one entry for each of {layers} layers.",
            RESTORE_CONFIG,
        )


def require_agreement(checkpoint: Checkpoint, spec: ModelSpec) -> None:
    """Every tensor that the class needs is there, in its shape."""
    tensors, family = checkpoint.tensors, spec.family
    require_layers(tensors, family.blocks, spec.layers)
    entries: Iterable[tuple[str, Shape | None]]
    if family.model_type in FAMILIES:
        entries = inventory(spec, {**family.defaults, **checkpoint.config}, tensors)
    else:
        entries = stock_inventory(checkpoint, spec)
    for name, shape in entries:
        if shape is None:
            require_absent(tensors, name)
        else:
            require_tensor(tensors, name, shape)
