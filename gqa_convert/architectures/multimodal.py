"""Takes the text model out of a multimodal checkpoint, and puts it back."""

from gqa_convert.architectures.family import RESTORE_CONFIG
from gqa_convert.checkpoint.tensors import Checkpoint, Config
from gqa_convert.errors import RefusedError
lazy from gqa_convert.architectures.unlisted_wrappers import examine_wrapper

# The wrappers that are read without transformers, and the type that each holds by default.
NESTED = {"llava": "llama", "llava_next": "llama", "gemma3": "gemma3_text"}
_INHERITED = ("tie_word_embeddings", "eos_token_id")
_EMBEDDING, _FIRST_LAYER, _HEAD = "embed_tokens.weight", "layers.0.self_attn.", "lm_head."


def is_wrapper(config: Config) -> bool:
    return str(config.get("model_type")) in NESTED or isinstance(config.get("text_config"), dict)


def auto_class(config: Config) -> str:
    """The name of the class in transformers that loads the whole checkpoint."""
    if not is_wrapper(config):
        return "AutoModelForCausalLM"
    if config["model_type"] in NESTED:
        return "AutoModelForImageTextToText"
    return examine_wrapper(config).auto_class


def _text_config(config: Config) -> Config:
    model_type = str(config.get("model_type"))
    if model_type not in NESTED:
        return examine_wrapper(config).text_config
    if not isinstance(config.get("text_config"), dict):
        raise RefusedError("config.json has no text_config object.", RESTORE_CONFIG)
    inherited = {key: config[key] for key in _INHERITED if config.get(key)}
    return {"model_type": NESTED[model_type], **config["text_config"], **inherited}


def _prefixes(whole: Checkpoint) -> dict[str, str]:
    """The text model's own name prefixes, and what they are in the whole."""
    names = whole.tensors.keys()
    if not names:
        return {}
    stacks = {name.partition(_FIRST_LAYER)[0] for name in names if _FIRST_LAYER in name}
    bodies = [one for one in stacks if one + _EMBEDDING in names]
    # A tied embedding may be stored only as the head.
    bodies = bodies or [one for one in stacks if "language_model." in one]
    if len(bodies) != 1:
        raise RefusedError(
            f"The weights hold no single text model, with its layers and its {_EMBEDDING}.",
            RESTORE_CONFIG,
        )
    beside = bodies[0].removesuffix("model.") + _HEAD
    return {"model.": bodies[0], _HEAD: beside if f"{beside}weight" in names else _HEAD}


def text_model(whole: Checkpoint) -> Checkpoint:
    config = whole.config
    flat = "mm_vision_tower" in config and not config.get("text_config")
    if flat and str(config.get("model_type")).startswith("llava"):
        raise RefusedError(
            "This is LLaVA in its authors' own layout, which transformers cannot load.",
            "Convert its copy under llava-hf on the Hub, or make one with transformers' "
            "convert_llava_weights_to_hf.py.",
        )
    if not is_wrapper(config):
        return whole
    text = _text_config(config)
    tensors = {
        inner + name.removeprefix(outer): entry
        for inner, outer in _prefixes(whole).items()
        for name, entry in whole.tensors.items()
        if name.startswith(outer)
    }
    return Checkpoint(text, tensors)


def with_text_model(whole: Checkpoint, text: Checkpoint) -> Checkpoint:
    if not is_wrapper(whole.config):
        return text
    prefixes, before = _prefixes(whole), _text_config(whole.config)
    outers = tuple(prefixes.values())
    tensors = {name: one for name, one in whole.tensors.items() if not name.startswith(outers)}
    for name, entry in text.tensors.items():
        inner = next(prefix for prefix in prefixes if name.startswith(prefix))
        tensors[prefixes[inner] + name.removeprefix(inner)] = entry
    changed = {key: value for key, value in text.config.items() if before.get(key) != value}
    return Checkpoint(
        whole.config | {"text_config": whole.config["text_config"] | changed}, tensors
    )
