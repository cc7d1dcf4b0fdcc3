"""Reads other people's model cards."""

import re
from contextlib import suppress
from pathlib import Path

from gqa_convert.checkpoint.stores import Store

CARD = "README.md"
_LICENCE_KEYS = ("license", "license_name", "license_link")
_MOST_CHARACTERS = 2**20


def read_card(path: Path) -> tuple[str, str]:
    """Its YAML metadata and its text."""
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        card = file.read(_MOST_CHARACTERS)
    front = re.match(r"\s*---(.*?)\n---", card, re.DOTALL)
    return (front[1], card[front.end() :]) if front else ("", card)


def licence_of(store: Store) -> dict[str, str]:
    if CARD not in store.names:
        return {}
    import yaml

    with suppress(yaml.YAMLError, RecursionError):
        fields = yaml.load(read_card(store.file(CARD))[0], yaml.BaseLoader)
        if isinstance(fields, dict):
            return {key: fields[key] for key in _LICENCE_KEYS if isinstance(fields.get(key), str)}
    return {}
