"""The ways in which a conversation is written, read into roles and contents."""

import ast
import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from gqa_convert.errors import RefusedError

Message = dict[str, Any]
Messages = Sequence[Message]
Tools = list[dict[str, Any]] | None

_ROLES = {"human": "user", "gpt": "assistant"}
_SPEAKERS = ("role", "from")
_CONTENTS = ("content", "value", "text", "parts")
_WITHOUT_CONTENT = {"tool_calls", "function_call", "name", "weight", "tool_call_id"}
_NEXT_STEP = "Give a list of objects with a role and a content of text."
_LIST = re.compile(r"""\s*\[\s*[\]\[{'"]""")
_OPENS_TURN = re.compile(r"""\s*\[\s*'?\{\s*['"](role|from|content|value)['"]\s*:""")
_NAMES_SPEAKER = re.compile(r"""['"](role|from)['"]\s*:""")
# Where NumPy's repr differs from Python's. Strings are matched so that they are left alone.
_NUMPY = re.compile(
    r"""(?P<string>'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+")"""
    r"""|(?P<gap>(?<=[]})'"])\s+(?=[\[{'"a]))|\barray(?=\()|,\s*dtype=\w+"""
)


def decoded(value: Any) -> Any:
    """A list from the cell that holds it as JSON, or as pandas and `datasets` print it."""
    if not (isinstance(value, str) and _LIST.match(value)):
        return value
    with suppress(ValueError, RecursionError):
        return json.loads(value, strict=False)
    with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        python = _NUMPY.sub(lambda one: one["string"] or ("," if one["gap"] else ""), value)
        return ast.literal_eval(python.strip())
    return value


def objects(value: Any) -> list[dict[str, Any]] | None:
    """`value` as a list of objects. Arrow holds those of unlike shapes as JSON."""
    if not isinstance(items := decoded(value), list):
        return None
    with suppress(ValueError, RecursionError):
        items = [json.loads(one) if isinstance(one, str) else one for one in items]
    return items if all(isinstance(one, dict) for one in items) else None


def conversation(value: Any) -> list[Message] | None:
    """None if `value` is something else. A damaged conversation is refused."""
    turns = objects(value)
    if turns and all(map(_speaker, turns)):
        return list(map(_message, turns))
    if isinstance(value, str) and _OPENS_TURN.match(value) and _NAMES_SPEAKER.search(value):
        raise RefusedError("A conversation is cut short or malformed.", _NEXT_STEP)
    return None


def text_of(content: Any) -> str | None:
    """A string, or the text of a list of text parts."""
    if isinstance(content, str):
        return content
    parts = objects(content)
    if parts is not None and all(isinstance(one.get("text"), str) for one in parts):
        return "".join(one["text"] for one in parts)
    return None


def _speaker(turn: Mapping[str, Any]) -> str | None:
    return next((key for key in _SPEAKERS if isinstance(turn.get(key), str)), None)


def _message(turn: Mapping[str, Any]) -> Message:
    # Arrow gives every message every key, and templates test for a key's presence.
    given = {key: value for key, value in turn.items() if value is not None}
    role = given.pop(_speaker(turn) or "").strip().lower()
    key = next((key for key in _CONTENTS if key in given), None)
    if key is None and given.keys() - _WITHOUT_CONTENT and "content" not in turn:
        raise RefusedError(f"A turn has no content, only {sorted(given)}.", _NEXT_STEP)
    content = given.pop(key) if key else ""
    if isinstance(content, int | float):
        content = json.dumps(content)
    text = text_of(content)
    # A tool's result may be any JSON, which the template writes out.
    if text is None and role not in ("tool", "ipython"):
        kinds = {str(one.get("type")) for one in objects(content) or ()} - {"text", "None"}
        found = f"a part of type {min(kinds)!r}" if kinds else "something other than text"
        raise RefusedError(f"A turn holds {found}.", _NEXT_STEP)
    return {"role": _ROLES.get(role, role), "content": content if text is None else text} | given
