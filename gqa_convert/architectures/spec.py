"""`ModelSpec`: a family's record resolved against one checkpoint. Needs no torch."""

from dataclasses import dataclass, replace
from math import prod

from gqa_convert.architectures.families import GROUPED_BIGCODE
from gqa_convert.architectures.family import RESTORE_CONFIG, Family, number, rope_setting, size
from gqa_convert.checkpoint.tensors import Checkpoint, Config, Shape
from gqa_convert.errors import RefusedError
from gqa_convert.solver.attention import KV_PARTS, AttentionSpec

CUSTOM_MODULE = "modeling_gpt_bigcode_gqa"


@dataclass(frozen=True)
class TensorSlot:
    """A tensor of the attention module and the parts of `Attention` that it holds."""

    shape: Shape
    parts: tuple[str, ...]
    head: int | None = None  # set when it holds one head only

    @property
    def holds_kv(self) -> bool:
        return any(part in KV_PARTS for part in self.parts)


@dataclass(frozen=True)
class ModelSpec:
    family: Family
    layers: int
    hidden: int
    positions: int
    attention: AttentionSpec
    biased: frozenset[str]  # the projections that have a bias

    @property
    def heads(self) -> int:
        return self.attention.heads

    @property
    def kv_heads(self) -> int:
        return self.attention.kv_heads

    @property
    def head_dim(self) -> int:
        return self.attention.head_dim

    def prefix(self, layer: int) -> str:
        return f"{self.family.blocks}.{layer}.{self.family.attention}."

    def slots(self) -> dict[str, TensorSlot]:
        """The attention's tensors, by their names inside the module."""
        family, d = self.family, self.head_dim
        counts = {"q": self.heads, "k": self.kv_heads, "v": self.kv_heads}
        inputs = {family.fused: "qkv"} if family.fused else {f"{p}_proj": p for p in counts}
        slots = {f"{family.output}.weight": TensorSlot((self.hidden, self.heads * d), ("o",))}
        if family.output in self.biased:
            slots[f"{family.output}.bias"] = TensorSlot((self.hidden,), ("o_bias",))
        for name, parts in inputs.items():
            rows = sum(counts[part] for part in parts) * d
            slots[f"{name}.weight"] = TensorSlot((rows, self.hidden), tuple(parts))
            if name in self.biased:
                slots[f"{name}.bias"] = TensorSlot((rows,), tuple(f"{part}_bias" for part in parts))
        for part in "qk":
            gain = (f"{part}_gain",)
            if family.norm in ("flat", "rows"):
                shape = (counts[part] * d,) if family.norm == "flat" else (counts[part], d)
                slots[f"{part}_norm.weight"] = TensorSlot(shape, gain)
            elif family.norm == "shared" and family.wide_engines:  # it follows the heads' width
                slots[f"{part}_norm.weight"] = TensorSlot((d,), (f"{part}_common_gain",))
            elif family.norm == "separate":
                for head in range(counts[part]):
                    slots[f"{part}_layernorm.norms.{head}.weight"] = TensorSlot((d,), gain, head)
        return slots

    @property
    def shape(self) -> str:
        return f"{self.kv_heads} KV head{'s' * (self.kv_heads > 1)} of {self.head_dim}"

    def is_wider_than(self, source: ModelSpec) -> bool:
        return self.head_dim > source.head_dim

    def with_shape(self, kv_heads: int, head_dim: int | None = None) -> ModelSpec:
        attention = replace(self.attention, kv_heads=kv_heads)
        if head_dim and head_dim != self.head_dim:
            rotary_dims = int(head_dim * self.family.rotary_share)
            attention = replace(attention, head_dim=head_dim, rotary_dims=rotary_dims)
        return replace(self, attention=attention)

    @property
    def attention_parameters(self) -> int:
        """Of one layer."""
        return sum(prod(slot.shape) for slot in self.slots().values())

    @property
    def needs_custom_code(self) -> bool:
        between = self.family.model_type == "gpt_bigcode" and self.kv_heads not in (1, self.heads)
        return between or self.family.model_type == GROUPED_BIGCODE

    @property
    def expressible(self) -> bool:
        switch = self.family.kv_key == "multi_query"
        return not switch or self.kv_heads in (1, self.heads) or self.needs_custom_code

    def configured(self, config: Config) -> Config:
        """`config`, saying that the model has this spec's KV heads and their width."""
        if self.head_dim != size(
            {**self.family.defaults, **config}, "head_dim", self.hidden // self.heads
        ):
            config = config | {"head_dim": self.head_dim}
        if self.needs_custom_code:
            return config | {
                "model_type": GROUPED_BIGCODE,
                "architectures": ["GroupedBigCodeForCausalLM"],
                "num_key_value_heads": self.kv_heads,
                "auto_map": {
                    "AutoConfig": f"{CUSTOM_MODULE}.GroupedBigCodeConfig",
                    "AutoModelForCausalLM": f"{CUSTOM_MODULE}.GroupedBigCodeForCausalLM",
                },
            }
        if self.family.kv_key != "multi_query":
            return config | {self.family.kv_key: self.kv_heads}
        # transformers saves these derived counts too, and would read stale ones back.
        derived = {"num_key_value_heads", "num_kv_heads"} & config.keys()
        return config | {"multi_query": self.kv_heads == 1} | dict.fromkeys(derived, self.kv_heads)

    def cache_bytes_per_token(self, element_bytes: int) -> int:
        return 2 * self.layers * self.kv_heads * self.head_dim * element_bytes


def resolve(record: Family, checkpoint: Checkpoint) -> ModelSpec:
    config = {**record.defaults, **checkpoint.config}
    family = replace(record, **record.varies(config))
    hidden, heads = size(config, "hidden_size"), size(config, "num_attention_heads")
    head_dim = size(config, "head_dim", hidden // heads)
    if family.kv_key == "multi_query":
        kv_heads = 1 if config.get("multi_query", True) else heads
    else:
        kv_heads = size(config, family.kv_key, heads)
    if heads % kv_heads:
        raise RefusedError(
            f"config.json has {kv_heads} KV heads, which do not divide its {heads} query heads.",
            RESTORE_CONFIG,
        )
    share = min(rope_setting(config, "partial_rotary_factor", family.rotary_share), 1)
    attention = AttentionSpec(
        heads,
        kv_heads,
        head_dim,
        rotary_dims=0 if family.rotary == "none" else int(head_dim * share),
        interleaved=family.rotary == "interleaved",
        linear=family.norm == "none" and config.get("clip_qkv") is None,
        ordered=family.ordered,
        join=family.join,
        multiplier=number(config, "residual_multiplier", 1.0) if family.join == "scaled" else 1.0,
    )
    first = f"{family.blocks}.0.{family.attention}."
    projections = ("q_proj", "k_proj", "v_proj", family.fused or "", family.output)
    return ModelSpec(
        family=replace(family, rotary_share=share),
        layers=size(config, "num_hidden_layers"),
        hidden=hidden,
        positions=size(config, "max_position_embeddings", 2048),
        attention=attention,
        biased=frozenset(n for n in projections if f"{first}{n}.bias" in checkpoint.tensors),
    )
