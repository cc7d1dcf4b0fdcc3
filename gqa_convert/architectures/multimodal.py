"""Takes the text model out of a multimodal checkpoint, and puts it back."""

from gqa_convert.architectures.family import RESTORE_CONFIG
from gqa_convert.checkpoint.tensors import Checkpoint
from gqa_convert.errors import RefusedError

NESTED = {"llava": "llama", "gemma3": "gemma3_text"}  # and the type that it holds by default
_INHERITED = ("tie_word_embeddings", "eos_token_id")


def _prefixes(whole: Checkpoint) -> dict[str, str]:
    """The text model's own name prefixes, and what they are in the whole."""
    if any(name.startswith("model.language_model.") for name in whole.tensors):
        return {"model.": "model.language_model.", "lm_head.": "lm_head."}
    return {"model.": "language_model.model.", "lm_head.": "language_model.lm_head."}


def text_model(whole: Checkpoint) -> Checkpoint:
    model_type = str(whole.config.get("model_type"))
    if model_type not in NESTED:
        return whole
    nested = whole.config.get("text_config") or {}
    if not isinstance(nested, dict):
        raise RefusedError("text_config in config.json is not an object.", RESTORE_CONFIG)
    inherited = {key: whole.config[key] for key in _INHERITED if whole.config.get(key)}
    tensors = {
        inner + name.removeprefix(outer): entry
        for inner, outer in _prefixes(whole).items()
        for name, entry in whole.tensors.items()
        if name.startswith(outer)
    }
    return Checkpoint({"model_type": NESTED[model_type], **nested, **inherited}, tensors)


def with_text_model(whole: Checkpoint, text: Checkpoint) -> Checkpoint:
    if whole.config.get("model_type") not in NESTED:
        return text
    prefixes, before = _prefixes(whole), text_model(whole).config
    outers = tuple(prefixes.values())
    tensors = {name: one for name, one in whole.tensors.items() if not name.startswith(outers)}
    for name, entry in text.tensors.items():
        inner = next(prefix for prefix in prefixes if name.startswith(prefix))
        tensors[prefixes[inner] + name.removeprefix(inner)] = entry
    changed = {key: value for key, value in text.config.items() if before.get(key) != value}
    nested = (whole.config.get("text_config") or {}) | changed
    return Checkpoint(whole.config | {"text_config": nested}, tensors)
