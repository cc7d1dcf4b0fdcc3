"""Reads a YAML recipe as the options of `convert`."""

import difflib
import re
from contextlib import suppress
from dataclasses import MISSING, Field, fields
from pathlib import Path
from typing import Any, get_args

import yaml

from gqa_convert.checkpoint.stores import HUB_ID
from gqa_convert.data.files import is_hub_data, not_utf8
from gqa_convert.errors import RefusedError, first_line
from gqa_convert.options import Convert, Gates, Uptrain
from gqa_convert.validation import user_path, validated

MAX_RECIPE_BYTES = 2**16
_FIX = "Correct the recipe."
_TASK_NAME = re.compile(r"(?!.*\.json)[^/]*")
_TRUE, _FALSE = ("true", "yes", "on", "y", "t", "1"), ("false", "no", "off", "n", "f", "0")


def read_recipe(path: Path, flags: dict[str, Any]) -> Convert:
    """`flags` come from the command line, so their paths are not relative to the recipe."""
    values = _read_yaml(path)

    def local(value: Any, named: bool = False, only_file: bool = False) -> Any:
        if not isinstance(value, str) or not value:
            return value
        beside = path.parent / user_path(value)
        found = beside.is_file() if only_file else beside.exists()
        return value if named and not found else beside

    for key in values.keys() & {"data", "eval_data", "task"}:
        if isinstance(given := values[key], str | list):
            is_name = _TASK_NAME.fullmatch if key == "task" else is_hub_data
            listed = [given] if isinstance(given, str) else given
            values[key] = [local(one, bool(is_name(one)), key == "task") for one in listed]
    for key in values.keys() & {"model", "out", "report"}:
        values[key] = local(
            values[key], key == "model" and bool(HUB_ID.fullmatch(str(values[key])))
        )
    if (
        values.get("kv_heads") is None
        and values.get("cache_ratio") is None
        and values.keys() <= {one.name for one in fields(Convert)}
    ):
        raise RefusedError(f"{path} lacks the key kv_heads or cache_ratio.", "Add one of them.")
    if "model" in flags:
        values.pop("revision", None)
    return options_from(Convert, values | flags, path)


def _read_yaml(path: Path) -> dict[str, Any]:
    if path.stat().st_size > MAX_RECIPE_BYTES:
        raise RefusedError(f"{path} is over the limit of {MAX_RECIPE_BYTES:,} bytes.", _FIX)
    try:
        # Nodes keep every scalar as typed, and show repeated keys, which loading would hide.
        root = yaml.compose(path.read_text(encoding="utf-8-sig"), yaml.SafeLoader)
    except UnicodeError:
        raise not_utf8(path) from None
    except (yaml.YAMLError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)
        where = f" at line {mark.line + 1}" if mark else ""
        problem = getattr(error, "problem", None) or first_line(error)
        raise RefusedError(f"{path} is not valid YAML{where}: {problem}.", _FIX) from None
    if not isinstance(root, yaml.MappingNode):
        raise RefusedError(f"{path} is not a list of `key: value` lines.", _FIX)

    def scalar(node: yaml.Node) -> str:
        if not isinstance(node, yaml.ScalarNode):
            line = node.start_mark.line + 1
            raise RefusedError(f"Line {line} of {path} nests values, but a recipe is flat.", _FIX)
        return str(node.value)

    values: dict[str, Any] = {}
    for name, node in root.value:
        key = scalar(name).replace("-", "_")
        if key in values:
            raise RefusedError(f"{path} sets {key} twice.", _FIX)
        listed = isinstance(node, yaml.SequenceNode)
        if listed and any(one.tag.endswith(":null") for one in node.value):
            raise RefusedError(
                f"The list {key} in {path} has an empty entry.", "Fill it in, or remove it."
            )
        values[key] = [scalar(one) for one in node.value] if listed else scalar(node)
        if node.tag.endswith(":null"):
            values[key] = None
    return values


def options_from[S: Convert | Uptrain](kind: type[S], values: dict[str, Any], path: Path) -> S:
    known: dict[str, Any] = {one.name: one for one in fields(kind)}
    for key in values:
        if key not in known:
            longer = [name for name in known if key.lower() in name]
            nearest = difflib.get_close_matches(key.lower(), longer or known, n=1, cutoff=0)[0]
            raise RefusedError(f"{path} has the unknown key {key}.", f"Did you mean {nearest}?")
    for gate in fields(Gates):
        # An unset variable in a CI template leaves this, and the model would go out ungated.
        if values.get(gate.name, 0) is None:
            raise RefusedError(f"{gate.name} in {path} has no value.", "Give one, or remove it.")
    values = {key: value for key, value in values.items() if value is not None}
    for key, item in known.items():
        if key not in values and item.default is MISSING:
            raise RefusedError(f"{path} lacks the key {key}.", "Add it.")
        try:
            if key in values:
                values[key] = validated(item, _parsed(item, values[key]))
        except RefusedError as error:
            raise RefusedError(
                f"{key} in {path} is wrong: {error.cause}", error.next_step
            ) from None
    return kind(**values)


def _parsed(item: Field[Any], value: Any) -> Any:
    """Recipes are read as text, so that `revision: 1.10` keeps its zero."""
    if isinstance(value, str) and item.type is bool and value.lower() in _TRUE + _FALSE:
        return value.lower() in _TRUE
    if isinstance(value, str) and float in get_args(item.type):
        with suppress(ValueError):
            return float(value)
    return value
