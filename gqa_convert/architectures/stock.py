"""transformers' own classes for a config. A checkpoint's code is never run."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.utils import logging

from gqa_convert.architectures.families import GROUPED_BIGCODE
from gqa_convert.architectures.family import RESTORE_CONFIG
from gqa_convert.checkpoint.tensors import Config
from gqa_convert.errors import RefusedError, first_line
lazy from gqa_convert.architectures import modeling_gpt_bigcode_gqa as ours


def _without_code(value: Any) -> Any:
    """An `*_implementation` key can name a kernel on the Hub, which is code too."""
    if not isinstance(value, dict):
        return copy.deepcopy(value)
    return {
        key: _without_code(one)
        for key, one in value.items()
        if key != "auto_map" and "_implementation" not in str(key)
    }


def stock_config(config: Config) -> Any:
    if config["model_type"] == GROUPED_BIGCODE:
        AutoConfig.register(GROUPED_BIGCODE, ours.GroupedBigCodeConfig, exist_ok=True)
        AutoModelForCausalLM.register(
            ours.GroupedBigCodeConfig, ours.GroupedBigCodeForCausalLM, exist_ok=True
        )
    try:
        with quiet():
            return AutoConfig.for_model(**_without_code(config))
    except Exception as error:  # config classes raise their own validation errors
        raise RefusedError(
            f"transformers rejects config.json: {' '.join(str(error).split())[:300]}.",
            RESTORE_CONFIG,
        ) from error


def build(config: Config, dtype: torch.dtype) -> Any:
    """A causal model with fresh weights, ready for inference."""
    parsed = stock_config(config)
    try:
        with quiet():
            model = AutoModelForCausalLM.from_config(parsed, dtype=dtype, trust_remote_code=False)
    except (ValueError, KeyError, TypeError, ImportError) as error:
        raise RefusedError(
            f"transformers cannot build this model: {first_line(error)}.", RESTORE_CONFIG
        ) from error
    return model.eval().requires_grad_(False)


@contextmanager
def quiet() -> Iterator[None]:
    """Silence transformers' bars and advice, which do not concern our caller."""
    level = logging.get_verbosity()
    hook = logging.set_tqdm_hook(lambda bar, args, kwargs: bar(*args, **kwargs | {"disable": True}))
    logging.set_verbosity_error()
    try:
        yield
    finally:
        logging.set_verbosity(level)
        logging.set_tqdm_hook(hook)


def find_blocks(model: Any) -> tuple[str, torch.nn.ModuleList]:
    """The path and the list of a decoder's blocks."""
    count = model.config.get_text_config().num_hidden_layers
    for path, module in model.named_modules():
        if isinstance(module, torch.nn.ModuleList) and len(module) == count:
            return path, module
    raise RefusedError(
        f"{type(model).__name__} is not a plain stack of blocks.",
        "Run `gqa-convert families` to see what is supported.",
    )
