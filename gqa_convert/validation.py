"""`Options`: how any field is described, parsed and checked. `options.py` has the fields."""

import math
import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import Field, dataclass, field, fields
from decimal import Decimal
from numbers import Real
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from gqa_convert.errors import RefusedError

_SUFFIXES = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "b": 10**9}
_BYTE_SUFFIXES = {"kb": 10**3, "mb": 10**6, "gb": 10**9, "tb": 10**12}
_BYTE_SUFFIXES |= {"kib": 2**10, "mib": 2**20, "gib": 2**30, "tib": 2**40}


def user_path(path: str | Path) -> Path:
    """As in a shell, a name such as ~draft.txt stays as it is where no user has that name."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def parse_count(text: str | int) -> int:
    """Read 250k, 1.5M, 5GB or 2GiB as a whole number."""
    match = re.fullmatch(r"(\d{1,15}(?:\.\d{1,9})?) ?([a-z]*)", str(text).lower().replace("_", ""))
    scale = (_SUFFIXES | _BYTE_SUFFIXES).get(match[2]) if match else None
    # 23.6GiB is no whole number of bytes, but is how a card's memory is shown.
    if not match or not scale or (Decimal(match[1]) * scale % 1 and not match[2].endswith("ib")):
        raise ValueError(f"{text!r} is not a whole number such as 512, 250k, 5M or 2GB")
    return int(Decimal(match[1]) * scale)


def is_count(item: Field[Any]) -> bool:
    return int in (item.type, *get_args(item.type))


def choices(item: Field[Any]) -> tuple[str, ...]:
    """The values of a `Literal`, which may be optional or repeatable."""
    kinds = (item.type, *get_args(item.type))
    return next((get_args(kind) for kind in kinds if get_origin(kind) is Literal), ())


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def about(text: str, low: float | None = None, high: float = math.inf) -> dict[str, Any]:
    return {"help": text, "low": low, "high": high}


def option(default: Any, text: str, low: float | None = None, high: float = math.inf) -> Any:
    return field(default=default, metadata=about(text, low, high))


@dataclass(frozen=True, kw_only=True)
class Options:
    """Checks types, choices and ranges, alike for flags, recipes and Python calls."""

    def __post_init__(self, *_: Any) -> None:
        for item in fields(self):
            object.__setattr__(self, item.name, validated(item, getattr(self, item.name)))


def validated(item: Field[Any], value: Any) -> Any:
    if get_origin(item.type) is Sequence:
        return tuple(_checked(item, one) for one in _listed(item, value))
    return None if value is None and item.default is None else _checked(item, value)


def _listed(item: Field[Any], value: Any) -> list[Any]:
    if value is None:
        return []
    values = [value] if isinstance(value, str) or not isinstance(value, Iterable) else value
    if not is_count(item) and not choices(item):
        return list(values)
    return [part.strip() for one in values for part in str(one).split(",")]


def _checked(item: Field[Any], value: Any) -> Any:
    name, kinds = flag(item.name) if item.kw_only else item.name.upper(), get_args(item.type)
    if is_count(item):
        try:
            value = parse_count(value)
        except ValueError as error:
            raise RefusedError(f"{name}: {error}.", "Correct it.") from None
    elif allowed := choices(item):
        if value not in allowed:
            raise RefusedError(f"{name} cannot be {value!r}.", f"Use {', '.join(allowed)}.")
    elif item.type is bool:
        # Any other value would count by its truth, and "false" would make a repo public.
        if not isinstance(value, bool):
            raise RefusedError(f"{name} cannot be {value!r}.", "Use True or False.")
    elif float in kinds or item.type is float:
        if not isinstance(value, Real):
            raise RefusedError(f"{name} cannot be {value!r}.", "Give a number.")
        value = float(value)
    elif not isinstance(value, str | Path):
        raise RefusedError(f"{name} cannot be {value!r}.", "Give a string.")
    elif value == "":
        raise RefusedError(f"{name} is empty.", "Give it a value.")
    low, high = item.metadata["low"], item.metadata["high"]
    if low is not None and not low <= value <= high:
        limit = f"from {low:,} to {high:,}" if high < math.inf else f"of {low} or more"
        raise RefusedError(f"{name} cannot be {value}.", f"Give a value {limit}.")
    return value
