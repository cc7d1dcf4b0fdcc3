"""Asks transformers what a multimodal type that is not listed holds as its text model."""

import json
from dataclasses import dataclass
from functools import lru_cache

import torch
import transformers

from gqa_convert.architectures.family import size
from gqa_convert.architectures.stock import quiet, stock_config
from gqa_convert.architectures.unlisted import unsupported
from gqa_convert.checkpoint.tensors import Config
from gqa_convert.errors import first_line

_AUTO_CLASSES = {
    "AutoModelForImageTextToText": transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    "AutoModelForSeq2SeqLM": transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING,
    "AutoModelForSpeechSeq2Seq": transformers.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING,
}


@dataclass(frozen=True)
class MultimodalWrapper:
    auto_class: str
    text_config: Config  # with the wrapper's own defaults filled in


def examine_wrapper(config: Config) -> MultimodalWrapper:
    size(config["text_config"], "num_hidden_layers", 1)
    return _examined(json.dumps(config, sort_keys=True))


@lru_cache(maxsize=8)
def _examined(document: str) -> MultimodalWrapper:
    config = json.loads(document)
    if str(config.get("model_type")) not in transformers.CONFIG_MAPPING:
        raise unsupported(config, "transformers has no model of that type")
    parsed = stock_config(config)
    auto = next((name for name, known in _AUTO_CLASSES.items() if type(parsed) in known), None)
    if auto is None:
        raise unsupported(config, "transformers has no model of that type that generates text")
    try:
        with torch.device("meta"), quiet():
            whole = getattr(transformers, auto).from_config(parsed, trust_remote_code=False)
    except Exception as error:  # any class can fail in any way on a config that it does not expect
        raise unsupported(config, f"it cannot be built ({first_line(error)})") from error
    text = parsed.text_config
    decoder: object = transformers.MODEL_MAPPING.get(type(text), None)
    if sum(type(one) is decoder for one in whole.modules()) != 1:
        raise unsupported(config, "its text model is not one stock decoder")
    settings = text.to_dict() | {"model_type": text.model_type}
    settings["tie_word_embeddings"] = any(
        getattr(one, "tie_word_embeddings", False) for one in (parsed, text)
    )
    # PaliGemma reads its prompt both ways, but what it generates is causal.
    settings.pop("use_bidirectional_attention", None)
    return MultimodalWrapper(auto, settings)
