"""Reads a YAML recipe as the settings of `convert`."""

import difflib
from dataclasses import MISSING, fields
from pathlib import Path
from typing import Any, TypeVar

import yaml
from pydantic import TypeAdapter, ValidationError

from gqa_convert.checkpoint.stores import HUB_ID
from gqa_convert.errors import RefusedError, first_line
from gqa_convert.recipe import Convert, Gates, Uptrain
from gqa_convert.settings import is_count, parse_count
from gqa_convert.text.data import is_hub_data, not_utf8

MAX_RECIPE_BYTES = 2**16
_FIX = "Correct the recipe."

S = TypeVar("S", bound=Convert | Uptrain)


def read_recipe(path: Path, flags: dict[str, Any]) -> Convert:
    """`flags` come from the command line, so their paths are not relative to the recipe."""
    values = _read_yaml(path)

    def local(value: Any, on_hub: bool = False) -> Any:
        if not isinstance(value, str) or not value:
            return value
        beside = path.parent / Path(value).expanduser()
        return value if on_hub and not beside.exists() else beside

    if isinstance(data := values.get("data"), str | list):
        listed = [data] if isinstance(data, str) else data
        values["data"] = [local(one, is_hub_data(one)) for one in listed]
    for key in values.keys() & {"model", "out", "report"}:
        values[key] = local(
            values[key], key == "model" and bool(HUB_ID.fullmatch(str(values[key])))
        )
    if "model" in flags:
        values.pop("revision", None)
    return validated(Convert, values | flags, path)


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
        values[key] = [scalar(one) for one in node.value] if listed else scalar(node)
        if node.tag.endswith(":null"):
            values[key] = None
    return values


def validated(kind: type[S], values: dict[str, Any], path: Path) -> S:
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
            if key in values and is_count(item):
                values[key] = parse_count(values[key])
            elif key in values:
                values[key] = TypeAdapter(item.type).validate_python(values[key])
        except ValueError as error:
            why = error.errors()[0]["msg"] if isinstance(error, ValidationError) else error
            raise RefusedError(f"{key} in {path} is wrong: {why}.", _FIX) from None
    return kind(**values)
