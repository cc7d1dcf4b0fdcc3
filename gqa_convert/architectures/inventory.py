"""The name and shape of every tensor that a listed family's class needs. Needs no torch."""

from collections.abc import Container, Iterator

from gqa_convert.architectures.family import Family, size
from gqa_convert.architectures.spec import ModelSpec
from gqa_convert.checkpoint.tensors import Config, Shape

# A shape of None marks a bias that the class has no place for.
Entries = Iterator[tuple[str, Shape | None]]
_MIXTRAL_MLP = ("w1", "w3", "w2")


def inventory(spec: ModelSpec, config: Config, saved: Container[str]) -> Entries:
    """Embeddings and head come first. `saved` tells which of two forms the experts are in."""
    family, hidden = spec.family, spec.hidden
    vocabulary = size(config, "vocab_size")
    yield f"{family.embedding}.weight", (vocabulary, hidden)
    if not config.get("tie_word_embeddings") or "lm_head.weight" in saved:
        yield "lm_head.weight", (vocabulary, hidden)
    if family.head_bias:
        yield "lm_head.bias", (vocabulary,)
    if family.position_table:
        yield f"{family.position_table}.weight", (spec.positions, hidden)
    if family.final_norm:
        yield from _layer(family.final_norm, (hidden,), family.norm_bias)
    for layer in range(spec.layers):
        block = f"{family.blocks}.{layer}."
        yield from _attention(spec, config, spec.prefix(layer))
        for name in family.block_norms:
            yield from _layer(block + name, (hidden,), family.norm_bias)
        if _is_sparse(family, config, layer):
            yield from _experts(family, config, block, saved)
        else:
            inner = size(config, family.inner_key, 4 * hidden)
            yield from _mlp(f"{block}mlp", family.mlp, hidden, inner, _on(config, family.mlp_bias))


def _on(config: Config, switch: str | bool) -> bool:
    return bool(config.get(switch)) if isinstance(switch, str) else switch


def _layer(name: str, shape: Shape, bias: bool) -> Entries:
    yield f"{name}.weight", shape
    yield f"{name}.bias", shape[:1] if bias else None


def _attention(spec: ModelSpec, config: Config, prefix: str) -> Entries:
    family = spec.family
    for name, slot in spec.slots().items():
        if slot.parts[0] in ("q", "k", "v", "o"):
            bias = _on(config, family.output_bias if slot.parts == ("o",) else family.qkv_bias)
            yield from _layer(prefix + name.removesuffix(".weight"), slot.shape, bias)
        elif not name.endswith(".bias"):
            yield prefix + name, slot.shape
    for name in family.shared_norms if family.norm == "shared" else ():
        yield from _layer(prefix + name, (spec.head_dim,), family.norm_bias)


def _mlp(path: str, names: tuple[str, ...], hidden: int, inner: int, bias: bool = False) -> Entries:
    *ups, down = names
    for name in ups:
        rows = 2 * inner if name == "gate_up_proj" else inner
        yield from _layer(f"{path}.{name}", (rows, hidden), bias)
    yield from _layer(f"{path}.{down}", (hidden, inner), bias)


def _is_sparse(family: Family, config: Config, layer: int) -> bool:
    if not family.shared_expert:
        return bool(family.experts_key)
    dense = config.get("mlp_only_layers")
    if config.get("num_experts") == 0 or (isinstance(dense, list) and layer in dense):
        return False
    return (layer + 1) % size(config, "decoder_sparse_step", 1) == 0


def _experts(family: Family, config: Config, block: str, saved: Container[str]) -> Entries:
    hidden, count = size(config, "hidden_size"), size(config, family.experts_key or "")
    inner = size(config, "moe_intermediate_size" if family.shared_expert else family.inner_key)
    # transformers 5 can also save all experts stacked, under its own module's names.
    stacked = any(f"{block}mlp.experts.{one}_proj" in saved for one in ("gate_up", "down"))
    renamed = family.model_type == "mixtral" and not stacked
    path = block + ("block_sparse_moe" if renamed else "mlp")
    yield f"{path}.gate.weight", (count, hidden)
    if stacked:
        yield f"{path}.experts.gate_up_proj", (count, 2 * inner, hidden)
        yield f"{path}.experts.down_proj", (count, hidden, inner)
    for index in range(0 if stacked else count):
        names = _MIXTRAL_MLP if renamed else family.mlp
        yield from _mlp(f"{path}.experts.{index}", names, hidden, inner)
    if family.shared_expert:
        width = size(config, "shared_expert_intermediate_size")
        yield from _mlp(f"{path}.shared_expert", family.mlp, hidden, width)
        yield f"{path}.shared_expert_gate.weight", (1, hidden)
