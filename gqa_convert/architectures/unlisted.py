"""Works out the record of an unlisted model type by experiment on a tiny random instance.

Nothing is assumed from names. Each thing that a conversion relies on is done to the instance,
and must leave its output as it was.
"""

import json
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from transformers import CONFIG_MAPPING, MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_MASKED_LM_MAPPING

from gqa_convert.architectures.calls import ModuleCall, main_output, replaced, split_call
from gqa_convert.architectures.family import RESTORE_CONFIG, Family, size
from gqa_convert.architectures.inventory import Entries
from gqa_convert.architectures.spec import ModelSpec, resolve
from gqa_convert.architectures.stock import build, find_blocks, quiet, stock_config
from gqa_convert.architectures.translate import pack, unpack
from gqa_convert.checkpoint.tensors import Checkpoint, Config, LazyTensor
from gqa_convert.errors import RefusedError, first_line
from gqa_convert.library_internals import WeightLoader
from gqa_convert.solver.attention import KV_PARTS, Attention

_HEADS = 4
_VOCABULARY = 64
_MOST_PARAMETERS = 3 * 10**8
_STATED = (
    "head_dim",
    "num_key_value_heads",
    "tie_word_embeddings",
    "clip_qkv",
    "residual_multiplier",
)


class _DiffersError(Exception):
    """Completes the sentence 'this model type is not supported: ...'."""


def examine(config: Config) -> Family:
    size(config, "num_hidden_layers", 1)
    try:
        return _examined(json.dumps(config, sort_keys=True))
    except _DiffersError as error:
        raise unsupported(config, str(error)) from None


def unsupported(config: Config, why: str) -> RefusedError:
    return RefusedError(
        f"The model type {config.get('model_type')} is not supported: {why}.",
        "Run `gqa-convert families` to see what is.",
    )


def stock_inventory(checkpoint: Checkpoint, spec: ModelSpec) -> Entries:
    """As `inventory`, from transformers' own class, built without weights."""
    with torch.device("meta"):
        module = build(checkpoint.config, torch.float32)
    saved: dict[str, list[str]] = defaultdict(list)
    for name, own in WeightLoader(module).module_names(checkpoint.tensors).items():
        saved[own].append(name)
    weights = dict(module.named_parameters())
    for own, weight in weights.items():
        if len(saved[own]) <= 1:
            yield next(iter(saved[own]), own), tuple(weight.shape)
        elif sum(checkpoint.tensors[name].numel for name in saved[own]) != weight.numel():
            raise RefusedError(
                f"Some of the tensors that make up {own} are missing.", RESTORE_CONFIG
            )
    for prefix in map(spec.prefix, range(spec.layers)):
        for name, slot in spec.slots().items():
            yield prefix + name, slot.shape if prefix + name in weights else None


@lru_cache(maxsize=8)
def _examined(text: str) -> Family:
    config = json.loads(text)
    known = config["model_type"] in CONFIG_MAPPING
    if config.get("is_encoder_decoder"):
        raise _DiffersError("it is an encoder-decoder, and no stock class groups its heads")
    if known and CONFIG_MAPPING[config["model_type"]] in MODEL_FOR_MASKED_LM_MAPPING:
        raise _DiffersError("it is an encoder, so it has no cache to shrink")
    if config.get("kv_lora_rank"):
        raise _DiffersError("it uses latent attention, whose cache is not held per head")
    if not known or CONFIG_MAPPING[config["model_type"]] not in MODEL_FOR_CAUSAL_LM_MAPPING:
        raise _DiffersError("transformers has no causal language model of that type")
    parsed = stock_config(config)
    if not hasattr(type(parsed), "num_key_value_heads") and not hasattr(
        type(parsed)(), "num_key_value_heads"
    ):
        raise _DiffersError("it has no num_key_value_heads setting")
    try:
        with torch.random.fork_rng(devices=[]), torch.no_grad(), quiet():
            torch.manual_seed(0)
            return _Experiment(parsed).record()
    except _DiffersError, KeyboardInterrupt:
        raise
    except Exception as error:  # any class can fail in any way at a size that it does not expect
        raise _DiffersError(f"a tiny instance of it does not run ({first_line(error)})") from error


def _shrunk(parsed: Any, kv_heads: int) -> Config:
    config: Config = parsed.to_dict()
    head_dim = getattr(parsed, "head_dim", None) or parsed.hidden_size // parsed.num_attention_heads
    for key, value in config.items():
        if type(value) is int and key.endswith(("intermediate_size", "ffn_dim", "ffn_hidden_size")):
            config[key] = min(value, 16)
        elif key.endswith("token_id"):
            config[key] = None
    sizes = {
        "num_attention_heads": _HEADS,
        "num_key_value_heads": kv_heads,
        "vocab_size": _VOCABULARY,
    }
    return config | sizes | {"hidden_size": _HEADS * head_dim}


class _Experiment:
    def __init__(self, parsed: Any) -> None:
        self.parsed = parsed
        self.configs = {count: _shrunk(parsed, count) for count in (_HEADS // 2, _HEADS)}
        with torch.device("meta"):
            meta_models = [build(config, torch.float32) for config in self.configs.values()]
        self.shapes = [
            {n: tuple(t.shape) for n, t in one.state_dict().items()} for one in meta_models
        ]
        self.family = self._named(meta_models[0])
        if sum(one.numel() for one in meta_models[1].parameters()) > _MOST_PARAMETERS:
            raise _DiffersError("it cannot be shrunk to a tiny instance")
        self._require_known_tensors()
        self.model = build(self.configs[_HEADS // 2], torch.float32)
        for name, weight in self.model.named_parameters():
            if weight.ndim > 1:
                weight.normal_(std=weight.shape[-1] ** -0.5)
            elif name.endswith("bias"):
                weight.normal_(std=0.1)
        self.tokens = torch.randint(_VOCABULARY, (1, 12))
        self.expected = self._logits(self.model)

    def _named(self, meta_model: Any) -> Family:
        path, _ = find_blocks(meta_model)
        changed = [n for n, shape in self.shapes[0].items() if self.shapes[1].get(n) != shape]
        first = [
            name.removeprefix(f"{path}.0.") for name in changed if name.startswith(f"{path}.0.")
        ]
        if not first:
            raise _DiffersError("num_key_value_heads changes no tensor of its first layer")
        attention = first[0].partition(".")[0]
        inside = f"{path}.0.{attention}."
        names = {
            n.removeprefix(inside): s for n, s in self.shapes[0].items() if n.startswith(inside)
        }
        embedding = next(
            n for n, one in meta_model.named_modules() if one is meta_model.get_input_embeddings()
        )
        rope = getattr(self.parsed, "rope_parameters", None) or {}
        norm: Any = "shared" if any("norm" in name for name in names) else "none"
        if f"{attention}.k_norm.weight" in first:
            norm = "flat" if len(names["k_norm.weight"]) == 1 else "rows"
        stated = {key: getattr(self.parsed, key, None) for key in _STATED}
        return Family(
            self.parsed.model_type,
            blocks=path,
            embedding=embedding,
            attention=attention,
            output=next((n for n in ("dense", "out_proj") if f"{n}.weight" in names), "o_proj"),
            fused="qkv_proj" if "qkv_proj.weight" in names else None,
            rotary_share=rope.get("partial_rotary_factor") or 1.0,
            norm=norm,
            defaults={key: value for key, value in stated.items() if value is not None},
        )

    def _spec(self, count: int = _HEADS // 2) -> ModelSpec:
        tensors = {name: LazyTensor("F32", shape) for name, shape in self.shapes[0].items()}
        return resolve(self.family, Checkpoint(self.configs[count], tensors))

    def _require_known_tensors(self) -> None:
        for shapes, count in zip(self.shapes, self.configs, strict=True):
            spec = self._spec(count)
            prefixes = tuple(map(spec.prefix, range(spec.layers)))
            known = {p + name: slot.shape for p in prefixes for name, slot in spec.slots().items()}
            for name, shape in known.items():
                if shapes.get(name) != shape:
                    raise _DiffersError(f"{name} is missing or has an unusual shape")
            for name in shapes.keys() - known.keys():
                shared = "norm" in name.rpartition(f"{self.family.attention}.")[2] and shapes[
                    name
                ] == (spec.head_dim,)
                if self.shapes[0].get(name) != self.shapes[1].get(name) or (
                    name.startswith(prefixes) and not shared
                ):
                    raise _DiffersError(f"its attention has the extra tensor {name}")
        if not self.family.fused and len({f"{p}_proj" in spec.biased for p in "qkv"}) > 1:
            raise _DiffersError("only some of its q, k and v projections have a bias")

    def _logits(self, model: Any, weights: dict[str, Tensor] | None = None) -> Tensor:
        call = torch.func.functional_call
        logits: Tensor = call(model, weights or {}, (self.tokens,), {"use_cache": False}).logits
        return logits

    def _unchanged_by(self, change: Callable[[Attention], Attention], model: Any = None) -> bool:
        spec, weights = self._spec(), dict(self.model.named_parameters())
        for prefix in map(spec.prefix, range(spec.layers)):
            attention = unpack({name: weights[prefix + name] for name in spec.slots()}, spec)
            weights |= {prefix + name: one for name, one in pack(change(attention), spec).items()}
        return _close(self._logits(model or self.model, weights), self.expected)

    def record(self) -> Family:
        if not self._unchanged_by(_doubled, build(self.configs[_HEADS], torch.float32)):
            raise _DiffersError("repeating its KV heads changes its output")
        if not self._unchanged_by(lambda one: one.reordered(torch.tensor([1, 0]))):
            self.family = replace(self.family, ordered=True)
        if not self._unchanged_by(lambda one: _scaled(one, "v", "o")):
            raise _DiffersError("something other than attention acts on its values")
        if self.family.norm == "none" and not self._unchanged_by(
            lambda one: _scaled(one, "k", "q")
        ):
            self.family = replace(self.family, norm="shared")  # a norm without weights
        for rotary in ("half", "interleaved"):
            self.family = replace(self.family, rotary=rotary)
            if self._unchanged_by(_turned):
                return self._joined()
        raise _DiffersError("its positions are not encoded in a way that we know")

    def _block_calls(self, tokens: Tensor) -> list[tuple[Tensor, ModuleCall]]:
        seen: list[tuple[Tensor, ModuleCall]] = []
        with ExitStack() as stack:
            for block in find_blocks(self.model)[1]:
                record = lambda _, args, kwargs: seen.append(split_call(args, kwargs))  # noqa: E731
                stack.enter_context(block.register_forward_pre_hook(record, with_kwargs=True))
            self.model(tokens, use_cache=False)
        return seen

    def _joined(self) -> Family:
        """Find how attention joins the residual, and that blocks can run one at a time."""
        blocks = find_blocks(self.model)[1]
        ours, others = self._block_calls(self.tokens), self._block_calls(self.tokens.flip(1))
        for block, (hidden, _), (_, call), (after, _) in zip(
            blocks, ours, others, ours[1:], strict=False
        ):
            if not _close(call(block, hidden), after):
                raise _DiffersError("its blocks pass on more than the hidden states")
        block, (hidden, call) = blocks[0], ours[0]
        added, nothing = torch.randn_like(hidden), torch.zeros_like(hidden)

        def output(start: Tensor, attended: Tensor) -> Tensor:
            with replaced(block.get_submodule(self.family.attention), lambda *_: (attended, None)):
                return main_output(call(block, start))

        expected, multiplier = (
            output(hidden, added),
            self.family.defaults.get("residual_multiplier", 1),
        )
        if _close(output(hidden, nothing) + added, expected):
            return replace(self.family, join="parallel")
        if _close(output(hidden + added * multiplier, nothing), expected):
            return replace(self.family, join="plain" if multiplier == 1 else "scaled")
        for name, norm in block.named_children():
            if "norm" in name and _close(output(hidden + norm(added), nothing), expected):
                return replace(self.family, join="normed", output_norm=name)
        raise _DiffersError("its attention joins the residual in a way that we do not know")


def _close(found: Tensor, expected: Tensor) -> bool:
    return bool((found - expected).norm() <= 1e-3 * expected.norm())


def _doubled(attention: Attention) -> Attention:
    parts = attention.parts
    doubled = {n: parts[n].repeat_interleave(2, dim=0) for n in KV_PARTS if n in parts}
    return attention.updated(doubled, replace(attention.spec, kv_heads=2 * attention.kv_heads))


def _scaled(attention: Attention, up: str, down: str) -> Attention:
    factors = {up: 2, f"{up}_bias": 2, down: 0.5} | ({"q_bias": 0.5} if down == "q" else {})
    return attention.updated(
        {n: attention[n] * by for n, by in factors.items() if n in attention.parts}
    )


def _turned(attention: Attention) -> Attention:
    """Turn each rotary pair of q and k by its own angle, and reverse the other dimensions."""
    d, dims = attention["q"].shape[1], attention.spec.rotary_dims
    re, im = (torch.arange(d)[one] for one in attention.spec.rotary_pairs())
    angles, turn = torch.rand(len(re)) * 6, torch.zeros(d, d)
    turn[dims:, dims:] = torch.eye(d - dims).flip(0)
    turn[re, re] = turn[im, im] = angles.cos()
    turn[re, im], turn[im, re] = -angles.sin(), angles.sin()
    names = [name for name in ("q", "k", "q_bias", "k_bias") if name in attention.parts]
    return attention.updated(
        {name: torch.einsum("ab,hb...->ha...", turn, attention[name]) for name in names}
    )
