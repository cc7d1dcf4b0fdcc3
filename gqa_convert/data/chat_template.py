"""`ChatTemplate`: gives a conversation to a model's template in a form that it renders whole."""

from collections.abc import Callable
from itertools import product
from typing import Any

from gqa_convert.data.conversations import Messages, Tools
from gqa_convert.errors import RefusedError, first_line

_SYSTEM = {"role": "system", "content": "You are a helpful assistant."}
_NEXT_STEP = "Check the roles and their order in the data, and the model's chat template."

Rewrite = Callable[[Messages], Messages]


def _with_system(messages: Messages) -> Messages:
    return messages if messages[0]["role"] == "system" else [_SYSTEM, *messages]


def _system_in_user_turn(messages: Messages) -> Messages:
    if [one["role"] for one in messages[:2]] != ["system", "user"]:
        return messages
    system, user, *rest = messages
    return [user | {"content": f"{system['content']}\n\n{user['content']}".lstrip("\n")}, *rest]


def _as_parts(messages: Messages) -> Messages:
    return [one | {"content": [{"type": "text", "text": one["content"]}]} for one in messages]


# In order of preference: the first changes nothing.
_FORMS = list[tuple[Rewrite, Rewrite]](
    product((list, _with_system, _system_in_user_turn), (list, _as_parts))
)


class ChatTemplate:
    def __init__(self, apply: Callable[..., Any]) -> None:
        self._apply = apply
        self._forms: dict[object, tuple[Rewrite, Rewrite]] = {}

    def render(self, messages: Messages, reply_follows: bool, tools: Tools) -> str:
        options = {"add_generation_prompt": reply_follows, "tools": tools}
        turns = tuple((one["role"], bool(one["content"]), *one) for one in messages)
        if (shape := (turns, reply_follows, bool(tools))) not in self._forms:
            self._forms[shape] = self._working_form(messages, options)
        return self._text(messages, self._forms[shape], options)

    def _working_form(self, messages: Messages, options: dict[str, Any]) -> tuple[Rewrite, Rewrite]:
        """Templates skip what they do not expect, so each turn is traced with a marker.

        The real text would not do: templates trim it, escape it and cut reasoning out of it.
        """
        markers = {
            index: f"turn{index}marker"
            for index, one in enumerate(messages)
            # Many templates show a tool call in place of its turn's text.
            if one["content"] and isinstance(one["content"], str) and not one.get("tool_calls")
        }
        marked = [
            one | {"content": markers.get(index, one["content"])}
            for index, one in enumerate(messages)
        ]
        refusals = []
        for form in _FORMS:
            try:
                text = self._text(marked, form, options)
            except RefusedError as error:
                refusals.append(error)
                continue
            lost = [messages[index]["role"] for index, one in markers.items() if one not in text]
            if not lost:
                return form
            cause = f"The chat template leaves out a turn whose role is {lost[0]!r}."
            refusals.append(RefusedError(cause, _NEXT_STEP))
        raise refusals[0]

    def _text(
        self, messages: Messages, form: tuple[Rewrite, Rewrite], options: dict[str, Any]
    ) -> str:
        turns, contents = form
        try:
            return str(self._apply(contents(turns(messages)), tokenize=False, **options))
        except Exception as error:  # a template can raise anything
            raise RefusedError(
                f"The chat template rejects a conversation: {first_line(error)}.", _NEXT_STEP
            ) from error
