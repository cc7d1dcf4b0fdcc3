"""`Model`: a source seen as a plain text decoder of a known family."""

import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from gqa_convert.architectures.families import FAMILIES, GROUPED_BIGCODE
from gqa_convert.architectures.family import RESTORE_CONFIG, Family, size
from gqa_convert.architectures.inventory import inventory
from gqa_convert.architectures.multimodal import is_wrapper, text_model, with_text_model
from gqa_convert.architectures.reexpress import (
    OWN_CODE,
    REEXPRESSIONS,
    WIDE_REEXPRESSIONS,
    model_type_of,
)
from gqa_convert.architectures.reexpress.own_code import qwen_refusal, refusal
from gqa_convert.architectures.reexpress.rewrite import Reexpression
from gqa_convert.architectures.rope_keys import with_version_4_keys
from gqa_convert.architectures.spec import CUSTOM_MODULE, ModelSpec, resolve
from gqa_convert.architectures.tensor_checks import (
    require_agreement,
    require_layer_types,
    require_unquantised,
)
from gqa_convert.checkpoint.companions import copy_companions, has_tokenizer
from gqa_convert.checkpoint.documents import atomically
from gqa_convert.checkpoint.source import Source, open_source
from gqa_convert.checkpoint.tensors import Checkpoint, StoredTensor
from gqa_convert.checkpoint.writer import write_checkpoint
from gqa_convert.errors import RefusedError
lazy from gqa_convert.architectures.tokenizer_files import keep_token_ids
lazy from gqa_convert.architectures.unlisted import examine

# The first would run the source's own code, which expects the old heads. The second names a
# weight file that the output does not have.
_DROPPED_KEYS = ("auto_map", "transformers_weights")
_OTHER_HEADS = ("Classification", "QuestionAnswering")


@dataclass(frozen=True)
class Model:
    source: Source
    checkpoint: Checkpoint  # text only, re-expressed, under the family's usual names
    spec: ModelSpec
    reexpression: Reexpression | None  # how the source was rewritten as another class

    @property
    def source_type(self) -> str:
        return model_type_of(self.source.config)

    @property
    def as_saved(self) -> Checkpoint:
        """The text model in its own class: what a comparison with the source should run."""
        if self.source_type in REEXPRESSIONS:
            return self.source.checkpoint
        return (open_model(self.source) if self.reexpression else self).checkpoint

    @property
    def obstacle_to_widening(self) -> str | None:
        config, spec = self.checkpoint.config, self.spec
        rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
        kind = rope.get("rope_type", rope.get("type")) if isinstance(rope, dict) else None
        name = spec.family.model_type
        if kind in ("longrope", "su") or (name == "phi3" and kind not in (None, "default")):
            return "its RoPE has a table of factors for its own width"
        if name == "phi" and spec.family.norm != "none":
            return "phi's q/k norms have a fixed width"
        if name == "phi3" and spec.attention.rotary_dims < spec.head_dim:
            return "engines need it as llama, which has no partial RoPE"
        if name == "qwen2" and config.get("use_sliding_window"):
            return "engines need it as llama, which has no sliding window"
        if spec.family.wide_engines is None and self.source_type not in WIDE_REEXPRESSIONS:
            return f"serving engines are not known to read a head_dim for {name}"
        return None

    @cached_property
    def widenable(self) -> Model:
        """This model as the class that it has once its heads are widened."""
        return open_model(self.source, wide=True)

    def in_class_of(self, target: ModelSpec) -> Model:
        same = target.family.model_type == self.spec.family.model_type
        return self if same else self.widenable

    @property
    def vocabulary(self) -> int:
        embedding = self.checkpoint.tensors.get(f"{self.spec.family.embedding}.weight")
        return (
            embedding.shape[0] if embedding else size(self.checkpoint.config, "vocab_size", 32_000)
        )

    @property
    def parameters(self) -> int:
        """Counted, or estimated from the config while `.bin` files are still to be fetched."""
        hidden = self.spec.hidden
        return (
            self.checkpoint.parameters
            or (12 * self.spec.layers * hidden + self.vocabulary) * hidden
        )

    def __reduce__(self) -> tuple[Any, ...]:
        """Other training processes are sent the source, as computed tensors cannot be pickled."""
        return open_model, (self.source, bool(self.reexpression))

    def fetched(self) -> Model:
        return open_model(self.source.fetched(), bool(self.reexpression))

    def whole(self, text: Checkpoint) -> Checkpoint:
        """What is saved for `text`, a changed copy of this model's checkpoint."""
        text = Checkpoint(with_version_4_keys(text.config), text.tensors)
        whole = with_text_model(self.source.checkpoint, text)
        dropped = _DROPPED_KEYS[text.config["model_type"] == GROUPED_BIGCODE :]
        config = {key: value for key, value in whole.config.items() if key not in dropped}
        return Checkpoint(config, whole.tensors)

    def save(self, text: Checkpoint, folder: Path, max_shard_size: int) -> None:
        whole, names = self.whole(text), self.source.store.names
        copy_companions(self.source.with_companions(), names, folder)
        if self.reexpression and has_tokenizer(names):
            keep_token_ids(self.source, folder, whole.config)
        write_checkpoint(whole, folder, max_shard_size)
        if text.config["model_type"] == GROUPED_BIGCODE:
            code = Path(__file__).with_name(f"{CUSTOM_MODULE}.py")
            with atomically(folder / code.name) as scratch:
                scratch.write_bytes(code.read_bytes())


def model_at(location: str | Path, revision: str | None = None) -> Model:
    """A folder or a Hub id. Only its config and headers are read."""
    return open_model(open_source(location, revision))


def open_model(source: Source, wide: bool = False) -> Model:
    checkpoint = text_model(source.checkpoint)
    model_type = model_type_of(checkpoint.config)
    if not model_type:
        raise RefusedError("config.json names no model_type.", RESTORE_CONFIG)
    checkpoint = Checkpoint(checkpoint.config | {"model_type": model_type}, checkpoint.tensors)
    if model_type == "qwen":
        raise qwen_refusal(checkpoint.config)
    require_unquantised(checkpoint.tensors)
    rewrites = REEXPRESSIONS | OWN_CODE | (WIDE_REEXPRESSIONS if wide else {})
    if reexpression := rewrites.get(model_type):
        if is_wrapper(source.config):
            raise RefusedError(
                f"The {model_type} text model of {source.name} has no KV-head setting, and cannot "
                f"change its class inside {source.config['model_type']}.",
                "Save the text model on its own, and convert that.",
            )
        checkpoint = reexpression.apply(checkpoint)
    family = FAMILIES.get(checkpoint.config["model_type"])
    if family is None:
        family = examine(checkpoint.config)
    if any(head in str(source.config.get("architectures")) for head in _OTHER_HEADS):
        raise RefusedError(
            f"{source.name} does not generate text, so it has no cache to shrink.",
            "Convert a causal language model.",
        )
    _require_stock_class(source)
    checkpoint = _usual_names(checkpoint, family)
    spec = resolve(family, checkpoint)
    if checkpoint.tensors:
        require_agreement(checkpoint, spec)
    if model_type in OWN_CODE:
        _require_nothing_else(checkpoint, spec, model_type)
    require_layer_types(checkpoint.config, spec.layers)
    return Model(source, checkpoint, spec, reexpression)


def _require_nothing_else(checkpoint: Checkpoint, spec: ModelSpec, model_type: str) -> None:
    """A tensor that the stock class would ignore shows that the source's code was changed."""
    known = dict(inventory(spec, checkpoint.config, checkpoint.tensors))
    if extra := checkpoint.tensors.keys() - known.keys():
        raise refusal({"model_type": model_type}, f"its published class has no {min(extra)}")


def _require_stock_class(source: Source) -> None:
    """Many checkpoints carry a copy of their stock class. One of another name may differ."""
    config, model_type = source.config, model_type_of(source.config)
    code = config.get("auto_map")
    own = str(code.get("AutoModelForCausalLM", "")) if isinstance(code, dict) else ""
    name, stem = own.rpartition(".")[2], re.escape(model_type.partition("_")[0])
    stock = re.fullmatch(rf"(?i){stem}\w{{0,7}}(ForCausalLM|LMHeadModel)", name)
    if name and not stock and model_type != GROUPED_BIGCODE:
        raise RefusedError(
            f"{source.name} runs as its own class {name}, whose code is never run here.",
            f"If stock {model_type} computes the same, remove auto_map from its config.json.",
        )


def _usual_names(checkpoint: Checkpoint, family: Family) -> Checkpoint:
    """Add the prefix that a bare model was saved without; keep tied weights once."""
    base = family.blocks.partition(".")[0] + "."
    tensors = dict(checkpoint.tensors)
    if not any(name.startswith(base) for name in tensors):
        tensors = {
            name if name.startswith("lm_head.") else base + name: entry
            for name, entry in tensors.items()
        }
    embedding = f"{family.embedding}.weight"
    if {**family.defaults, **checkpoint.config}.get("tie_word_embeddings"):
        head = tensors.get("lm_head.weight")
        same = isinstance(head, StoredTensor) and head == tensors.get(embedding)
        if head is not None and (same or embedding not in tensors):
            tensors[embedding] = tensors.pop("lm_head.weight")
    return Checkpoint(checkpoint.config, tensors)
