"""`run`: a recipe file, or an output's manifest, as the settings of `convert` and `uptrain`."""

import difflib
from dataclasses import MISSING, fields, replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import yaml
from pydantic import TypeAdapter, ValidationError

from gqa_convert.checkpoint.cache import recall_path
from gqa_convert.checkpoint.manifest import Origin, Step, read_manifest
from gqa_convert.checkpoint.stores import HUB_ID
from gqa_convert.errors import RefusedError, first_line
from gqa_convert.pipeline import commands
from gqa_convert.recipe import Convert, Run, Uptrain, is_count, parse_count
from gqa_convert.report.files import reporting
from gqa_convert.results import Output
from gqa_convert.text.data import is_hub_data, not_utf8

MAX_RECIPE_BYTES = 2**16
_FIX = "Correct the recipe."

S = TypeVar("S", bound=Convert | Uptrain)


def run(settings: Run) -> Output:
    path = Path(settings.recipe).expanduser()
    if not path.is_file():
        raise RefusedError(f"The recipe {path} is not a file.", "Give a YAML recipe or a manifest.")
    flags = {
        key: value
        for key, value in vars(settings).items()
        if value and key not in ("recipe", "report")
    }
    if path.suffix.lower() == ".json":
        return _reproduce(path, flags)
    return reporting(partial(commands.convert, keep_finished=True), read_recipe(path, flags))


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
    return _validated(Convert, values | flags, path)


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


def _validated(kind: type[S], values: dict[str, Any], path: Path) -> S:
    known: dict[str, Any] = {one.name: one for one in fields(kind)}
    for key in values:
        if key not in known:
            longer = [name for name in known if key.lower() in name]
            nearest = difflib.get_close_matches(key.lower(), longer or known, n=1, cutoff=0)[0]
            raise RefusedError(f"{path} has the unknown key {key}.", f"Did you mean {nearest}?")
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


def _reproduce(path: Path, flags: dict[str, Any]) -> Output:
    """Run a manifest's steps again. Each but the last is kept as OUT.step1 and so on."""
    manifest = read_manifest(path)
    if "out" not in flags:
        raise RefusedError("A manifest holds no paths.", "Add --out.")
    source = flags.get("model") or _place(manifest.source, "--model")
    pinned = None if "model" in flags else manifest.source.commit
    jobs: list[Convert | Uptrain] = []
    for number, step in enumerate(manifest.steps, start=1):
        values = step.settings | {"data": flags.get("data") or _data(step)} | flags
        values |= (
            {"model": jobs[-1].out, "revision": None}
            if jobs
            else {"model": source, "revision": pinned}
        )
        if number < len(manifest.steps):
            values["out"] = f"{flags['out']}.step{number}"
        if step.command == "uptrain":
            own = step.teacher is None or (
                jobs and step.teacher.identity == manifest.source.identity
            )
            values["teacher"] = (
                None if own or step.teacher is None else _place(step.teacher, "a copy")
            )
            jobs.append(_validated(Uptrain, values, path))
        else:
            jobs.append(_validated(Convert, values, path))
    for job in jobs[:1] if flags.get("dry_run") else jobs:
        if job is not jobs[-1]:
            job = replace(job, max_ppl_ratio=float("inf"))  # noqa: PLW2901
        result = (
            commands.convert(job, True) if isinstance(job, Convert) else commands.uptrain(job, True)
        )
    return result


def _data(step: Step) -> list[str | Path]:
    return [_place(one, "--data") for one in step.data]


def _place(origin: Origin, remedy: str) -> str | Path:
    place = origin.name if origin.on_hub else recall_path(origin.identity)
    if place is None:
        raise RefusedError(f"{origin.name} was a local input and is not here.", f"Give {remedy}.")
    return place
