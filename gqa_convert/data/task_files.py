"""The examples of a user's own task, from JSONL."""

import json
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from gqa_convert.data.files import not_utf8, open_data
from gqa_convert.errors import RefusedError, first_line

_FORMS = (
    "Give each line `prompt` and `answer`, or `prompt`, a list of `choices` and the right one's "
    "`label`, counted from 0."
)


@dataclass(frozen=True)
class Example:
    """Without a label, the one choice must be the model's greedy continuation."""

    prompt: str
    choices: tuple[str, ...]
    label: int | None


def read_examples(path: Path, limit: int | None) -> list[Example]:
    try:
        with open_data(path, "rt", encoding="utf-8-sig") as file:
            lines = list(islice(((n, x) for n, x in enumerate(file, 1) if x.strip()), limit))
    except UnicodeError:
        raise not_utf8(path) from None
    except Exception as error:  # each codec has its own
        raise RefusedError(f"--task {path} cannot be read: {first_line(error)}.", _FORMS) from error
    if not lines:
        raise RefusedError(f"--task {path} holds no example.", _FORMS)
    examples = []
    for number, line in lines:
        try:
            examples.append(_example(json.loads(line)))
        except (ValueError, RecursionError) as error:
            problem = "it is not JSON" if isinstance(error, json.JSONDecodeError) else error
            raise RefusedError(f"{path}, line {number}: {problem}.", _FORMS) from None
    return examples


def _example(row: Any) -> Example:
    if not isinstance(row, dict):
        raise ValueError("it is not an object")
    prompt, choices, label = _text(row, "prompt"), row.get("choices"), row.get("label")
    if choices is None:
        return Example(prompt, (_text(row, "answer"),), None)
    if not isinstance(choices, list) or len(choices) < 2:
        raise ValueError("`choices` is not a list of two or more")
    if isinstance(label, str) and choices.count(label) == 1:
        label = choices.index(label)
    if type(label) is not int or not 0 <= label < len(choices):
        raise ValueError(f"`label` is not a number from 0 to {len(choices) - 1}")
    return Example(prompt, tuple(_text({"choices": one}, "choices") for one in choices), label)


def _text(row: dict[str, Any], name: str) -> str:
    value = row.get(name)
    text = str(value) if type(value) in (int, float) else value
    if not isinstance(text, str) or not text.strip():
        raise ValueError(f"`{name}` is missing, blank or not text")
    text.encode()  # half of a surrogate pair fails here, and not inside the tokenizer
    return text
