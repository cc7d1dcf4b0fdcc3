"""`verify`: does a checkpoint work in stock transformers, and where does it leave a reference?"""

from typing import Any

import torch
import transformers
from torch import Tensor

from gqa_convert.architectures.model import Model, model_at
from gqa_convert.architectures.multimodal import auto_class
from gqa_convert.architectures.reexpress import OWN_CODE
from gqa_convert.architectures.stock import quiet, stock_config
from gqa_convert.checkpoint.companions import has_tokenizer
from gqa_convert.checkpoint.tensors import is_finite
from gqa_convert.data.prompts import CONVERSATIONS
from gqa_convert.data.tokenizer import Tokenizer
from gqa_convert.errors import GqaError, RefusedError, first_line
from gqa_convert.options import Verify
from gqa_convert.results import Check, Verification
from gqa_convert.runtime.hardware import compute_dtype, gpus, pick_device, require_memory
from gqa_convert.runtime.lazy_model import OUTER, LazyModel

# Relative error of a block's output that storing folded weights in this type can explain.
_TOLERANCES = {"F32": 1e-3, "F16": 2e-2, "BF16": 8e-2}
_LENGTH = 48


@torch.no_grad()
def verify(options: Verify) -> Verification:
    model = model_at(options.model, options.revision)
    if model.source_type in OWN_CODE:
        raise RefusedError(
            f"{model.source.name} loads only with its own code, which is never run here.",
            "Verify a conversion of it, with this model as --reference.",
        )
    reference = model_at(options.reference) if options.reference else None
    shapes = {(one.spec.layers, one.spec.hidden) for one in (model, reference) if one}
    if len(shapes) > 1:
        raise RefusedError("The two models differ in layers or width.", "Give the model's source.")
    device = pick_device(options.device)
    dtype = compute_dtype(model.checkpoint.dtype, device)
    remedy = "Use a larger machine, or `gqa-convert eval`, which holds one layer at a time."
    require_memory(model.parameters * dtype.itemsize, device, "Loading the model", remedy, True)

    model = model.fetched()
    tokens = _probe_tokens(model, options.seed)
    checks = _stock_checks(model, tokens, device, dtype)
    divergence: dict[str, Any] = {}
    if reference:
        checks += _tokenizer_checks(model, reference)
        divergence = _divergence(model, reference.fetched(), tokens, device)
    failed = [check for check in checks if not check.passed]
    result = Verification(
        model=model.source.name,
        ok=not failed,
        kv_heads=model.spec.kv_heads,
        head_dim=model.spec.head_dim,
        checks=checks,
        **divergence,
    )
    if failed:
        cause = f"The check '{failed[0].name}' failed: {failed[0].detail}."
        raise GqaError(cause, "Verify the source too, then convert again.", result)
    return result


def _probe_tokens(model: Model, seed: int) -> Tensor:
    length = min(_LENGTH, model.spec.positions - 2)
    if has_tokenizer(model.source.store.names):
        text = " ".join(line for pair in CONVERSATIONS for line in pair)
        return torch.tensor([Tokenizer(model.source).opening(text)[:length]])
    return torch.randint(
        model.vocabulary, (1, length), generator=torch.Generator().manual_seed(seed)
    )


def _stock_checks(
    model: Model, tokens: Tensor, device: torch.device, dtype: torch.dtype
) -> list[Check]:
    auto = getattr(transformers, auto_class(model.source.config))
    try:
        with quiet():
            loaded, info = auto.from_pretrained(
                model.source.store.folder,
                config=stock_config(model.source.config),
                dtype=dtype,
                device_map="auto" if len(gpus(device)) > 1 else {"": device},
                output_loading_info=True,
                trust_remote_code=False,
                use_kernels=False,  # on a GPU they would be fetched from the Hub
            )
    except (RuntimeError, ValueError, OSError) as error:
        return [Check(name="loads", passed=False, detail=first_line(error))]

    def none_of(name: str, faults: Any) -> Check:
        listed = ", ".join(sorted(faults)[:3]) + (", ..." if len(faults) > 3 else "")
        return Check(name=name, passed=not faults, detail=listed)

    broken = [name for name, one in loaded.named_parameters() if not is_finite(one)]
    output = loaded(tokens.to(loaded.device), use_cache=True)
    cache = next(value for value in output.values() if hasattr(value, "layers"))
    heads = sorted({tuple(layer.keys.shape[1::2]) for layer in cache.layers})
    return [
        Check(name="loads", passed=True, detail=f"as {type(loaded).__name__}"),
        none_of("no missing tensor", info["missing_keys"]),
        none_of("no unexpected tensor", info["unexpected_keys"]),
        none_of("finite weights", broken),
        Check(name="finite logits", passed=bool(output.logits.isfinite().all()), detail=""),
        Check(
            name="cache heads",
            passed=heads == [(model.spec.kv_heads, model.spec.head_dim)],
            detail=f"the cache holds {', '.join(f'{n} of {width}' for n, width in heads)}",
        ),
    ]


def _tokenizer_checks(model: Model, reference: Model) -> list[Check]:
    if not all(has_tokenizer(one.source.store.names) for one in (model, reference)):
        return []
    try:
        Tokenizer(model.source).require_same_as(Tokenizer(reference.source))
    except RefusedError as error:
        return [Check(name="same tokenizer", passed=False, detail=error.cause.rstrip("."))]
    return [Check(name="same tokenizer", passed=True, detail="")]


def _divergence(
    model: Model, reference: Model, tokens: Tensor, device: torch.device
) -> dict[str, Any]:
    ours, theirs = (_trace(one, tokens, device) for one in (model, reference))
    errors = [
        float(((a - b).norm(dim=-1) / b.norm(dim=-1)).mean())
        for a, b in zip(ours[:-1], theirs[:-1], strict=True)
    ]
    tolerance = _TOLERANCES[model.checkpoint.dtype]
    width = min(ours[-1].shape[1], theirs[-1].shape[1])
    gap = ours[-1][:, :width].log_softmax(-1) - theirs[-1][:, :width].log_softmax(-1)
    return {
        "reference": reference.source.name,
        "layer_errors": errors,
        "tolerance": tolerance,
        "first_different_layer": next(
            (i for i, e in enumerate(errors) if not e <= tolerance), None
        ),
        "logit_error": float(gap.abs().mean()),
    }


def _trace(model: Model, tokens: Tensor, device: torch.device) -> list[Tensor]:
    """Every block's output and then the logits, in fp32, so that only the weights differ."""
    network = LazyModel(model.as_saved, device, torch.float32, allow_nonfinite=True)
    with network.loaded(OUTER):
        hidden, calls = network.enter(tokens, None)
    states = []
    for layer, block in enumerate(network.blocks):
        with network.loaded(layer):
            hidden = calls[layer](block, hidden)
        states.append(hidden[0])
    with network.loaded(OUTER):
        return [*states, network.logits(hidden[0])]
