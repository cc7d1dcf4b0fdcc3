"""The files beside the weights: which of them travel with a model, and what its card says."""

import re
import shutil
from collections.abc import Iterable
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path

lazy import yaml

from gqa_convert.checkpoint.documents import flush
from gqa_convert.checkpoint.stores import TEMPLATE_FOLDER, FileStore

_VOCABULARIES = (
    "tokenizer.json",
    "tokenizer.model*",
    "vocab.json",
    "vocab.txt",
    "spiece.model",
    "sentencepiece.bpe.model",
    "*.tiktoken",
    "tekken.json",
)
_PATTERNS = (
    *_VOCABULARIES,
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "merges.txt",
    "tokenization_*.py",  # copied for the tokenizer that names it, and never run
    "chat_template.jinja",
    "chat_template.json",
    f"{TEMPLATE_FOLDER}/*.jinja",
    "*processor_config.json",
    "generation_config.json",
)
_LEGAL = ("*licen[sc]e*", "notice*", "copying*", "*use?policy*", "*acceptable?use*")
_LEGAL_SUFFIXES = ("", ".txt", ".md", ".rst", ".pdf", ".docx", ".html")


def companion_names(names: Iterable[str]) -> list[str]:
    def wanted(name: str) -> bool:
        if "/" in name.removeprefix(f"{TEMPLATE_FOLDER}/") or name.startswith("."):
            return False
        return matches(name, _PATTERNS) or is_legal(name)

    return sorted(filter(wanted, names))


def is_legal(name: str) -> bool:
    """Whether this is a licence, a notice or a use policy."""
    document = Path(name).suffix.lower() in _LEGAL_SUFFIXES or name.startswith("LICENSE")
    return document and "/" not in name and matches(name.lower(), _LEGAL)


def has_tokenizer(names: Iterable[str]) -> bool:
    return any(matches(name, _VOCABULARIES) for name in names)


def matches(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def copy_companions(source: Path, names: Iterable[str], target: Path) -> None:
    for name in companion_names(names):
        if (source / name).is_file():
            (target / name).parent.mkdir(exist_ok=True)
            shutil.copyfile(source / name, target / name)
            flush(target / name)


CARD = "README.md"
Licence = dict[str, str | list[str]]  # a model may be under several
_LICENCE_KEYS = ("license", "license_name", "license_link")
_MOST_CHARACTERS = 2**20


def read_card(path: Path) -> tuple[str, str]:
    """Its YAML metadata and its text."""
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        card = file.read(_MOST_CHARACTERS)
    front = re.match(r"\s*---(.*?)\n---", card, re.DOTALL)
    return (front[1], card[front.end() :]) if front else ("", card)


def licence_of(store: FileStore) -> Licence:
    if CARD not in store.names:
        return {}
    with suppress(yaml.YAMLError, RecursionError):
        fields = yaml.load(read_card(store.file(CARD))[0], yaml.BaseLoader)
        if isinstance(fields, dict):
            return {key: fields[key] for key in _LICENCE_KEYS if _is_text(fields.get(key))}
    return {}


def _is_text(value: object) -> bool:
    return all(isinstance(one, str) for one in (value if isinstance(value, list) else [value]))
