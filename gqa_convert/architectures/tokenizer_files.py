"""Loads a source's tokenizer, and keeps its token ids when the model's class changes.

transformers picks a tokenizer class by the model's type, at times against what the files say.
So the same files can give other ids, or none, beside a config of another type.
"""

from pathlib import Path
from typing import Any

from transformers import AutoTokenizer, PreTrainedTokenizerFast
lazy from sentencepiece import SentencePieceProcessor

from gqa_convert.architectures.reexpress import OWN_CODE, model_type_of
from gqa_convert.architectures.stock import quiet, stock_config
from gqa_convert.checkpoint.documents import atomically, read_object, write_object
from gqa_convert.checkpoint.source import Source
from gqa_convert.checkpoint.tensors import Config
from gqa_convert.errors import RefusedError, first_line

_SETTINGS = "tokenizer_config.json"
_GENERIC = "PreTrainedTokenizerFast"  # reads tokenizer.json as it is, in versions 4 and 5
# Their code only hands text to SentencePiece.
_SENTENCEPIECE_CLASSES = ("BaichuanTokenizer", "BaiChuanTokenizer", "InternLMTokenizer")
_PROBES = (
    "The 12345 quick foxes' naïve  代码:\n\tdef f(x): return x**2  # done!",
    " A leading space, IT'S cafe\u0301, ½ \U0001f98a\r\n\n    and two more.  ",
    "今天天气很好，我们去公园散步吧。",
)
_SPECIAL = ("bos_token", "eos_token", "unk_token", "pad_token")


def source_config(source: Source) -> Any:
    """transformers' config for it: that of its stock class, if it ships its own."""
    model_type = model_type_of(source.config)
    config = source.config | {"model_type": model_type}
    return stock_config(OWN_CODE[model_type].config(config) if model_type in OWN_CODE else config)


def load_tokenizer(source: Source) -> Any:
    folder, config = source.with_companions(), source_config(source)
    settings = _settings(folder)
    ported = _is_sentencepiece_code(settings)
    if "auto_map" in settings and not ported and model_type_of(source.config) in OWN_CODE:
        raise _needs_code(source, "it is not a class that is known here")
    try:
        tokenizer = _from_sentencepiece(folder, settings) if ported else _load(folder, config)
    except Exception as error:  # the tokenizers library raises plain Exception
        raise RefusedError(
            f"The tokenizer of {source.name} does not load: {first_line(error)}.",
            "Give it tokenizer files that stock transformers can read.",
        ) from error
    if tokenizer is None:
        raise _needs_code(
            source, "a stock tokenizer splits text otherwise than its tokenizer.model"
        )
    return tokenizer


def _needs_code(source: Source, why: str) -> RefusedError:
    return RefusedError(
        f"The tokenizer of {source.name} needs its own code, which is never run here, and {why}.",
        f"Give it a tokenizer.json with the same ids, and in {_SETTINGS} remove auto_map and set "
        f"tokenizer_class to {_GENERIC}.",
    )


def _settings(folder: Path) -> Config:
    return read_object(folder / _SETTINGS) if (folder / _SETTINGS).exists() else {}


def _is_sentencepiece_code(settings: Config) -> bool:
    return settings.get("tokenizer_class") in _SENTENCEPIECE_CLASSES


def _load(folder: Path, config: Any) -> Any:
    with quiet():
        return AutoTokenizer.from_pretrained(folder, config=config, trust_remote_code=False)


def _from_sentencepiece(folder: Path, settings: Config) -> Any:
    """None unless it agrees with SentencePiece, on the probes and on runs of all its pieces."""
    original = SentencePieceProcessor(model_file=str(folder / "tokenizer.model"))
    with quiet():
        tokenizer = PreTrainedTokenizerFast.from_pretrained(
            folder, add_bos_token=settings.get("add_bos_token", True)
        )
    special = set(tokenizer.all_special_ids)
    ids = [one for one in range(len(original)) if one not in special]
    texts = [*_PROBES, *(original.decode(ids[i : i + 64]) for i in range(0, len(ids), 64))]
    found = tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]
    return tokenizer if found == [original.encode(text) for text in texts] else None


def keep_token_ids(source: Source, folder: Path, config: Config) -> None:
    """Make the files copied to `folder` give the source's ids beside `config`, or refuse.

    They are changed only where they would not.
    """
    original, settings, parsed = load_tokenizer(source), _settings(folder), stock_config(config)
    ported = _is_sentencepiece_code(settings)

    def agrees(view: Any) -> bool:
        try:
            with quiet():
                return bool(view(_load(folder, parsed)) == view(original))
        except Exception:  # whatever stops it from loading
            return False

    if not settings.get("tokenizer_class"):
        own = _GENERIC if type(original) is PreTrainedTokenizerFast else type(original).__name__
        write_object(folder / _SETTINGS, settings | {"tokenizer_class": own})
    if not ported and agrees(_definition):
        return
    if isinstance(original, PreTrainedTokenizerFast):
        _write_generic(original, folder, settings)
    if not agrees(_behaviour):
        raise RefusedError(
            f"As a {config['model_type']} model, {source.name} would get other token ids from "
            f"its {type(original).__name__}.",
            f"Give it a tokenizer.json, and set tokenizer_class in {_SETTINGS} to {_GENERIC}.",
        )


def _write_generic(tokenizer: Any, folder: Path, settings: Config) -> None:
    """Everything that the old class implied is spelled out."""
    with atomically(folder / "tokenizer.json") as scratch:
        tokenizer.backend_tokenizer.save(str(scratch), pretty=False)
    stated = {name: str(token) for name in _SPECIAL if (token := getattr(tokenizer, name))}
    stated |= {"tokenizer_class": _GENERIC, "padding_side": tokenizer.padding_side}
    if _is_sentencepiece_code(settings):
        settings = {key: value for key, value in settings.items() if key != "auto_map"}
        for code in folder.glob("tokenization_*.py"):
            code.unlink()
    # Version 4's generic class would add token types, which decoders reject or misread.
    inputs = {"model_input_names": ["input_ids", "attention_mask"]}
    write_object(folder / _SETTINGS, settings | stated | inputs)


def _behaviour(tokenizer: Any) -> object:
    marked = [f"a{token}b {token} c{token}\n" for token in sorted(tokenizer.all_special_tokens)]
    ids = tokenizer([*_PROBES, *marked], verbose=False)["input_ids"]
    special = [getattr(tokenizer, f"{name}_id") for name in _SPECIAL]
    return tokenizer.get_vocab(), special, ids, tokenizer.batch_decode(ids), tokenizer.padding_side


def _definition(tokenizer: Any) -> object:
    """Equal only if two tokenizers agree on every text."""
    fast = isinstance(tokenizer, PreTrainedTokenizerFast)
    return _behaviour(tokenizer), tokenizer.backend_tokenizer.to_str() if fast else type(tokenizer)
