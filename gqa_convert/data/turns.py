"""`TurnFormat`: where the assistant's turns start and end in a model's chat format."""

from collections.abc import Sequence
from functools import cached_property

from gqa_convert.data.conversations import Messages, Tools
from gqa_convert.data.roles import PROMPT, REPLY, START
from gqa_convert.data.tokenizer import Tokenizer, shared_start
from gqa_convert.errors import RefusedError

_ASSISTANT = ("assistant", "model")
_MARKER = "\u2042"  # stands in for a reply; no reply is likely to start or end with it
PLACEHOLDER = {"role": "assistant", "content": _MARKER}


class TurnFormat:
    """Few templates have `{% generation %}` marks, so replies are found by exchanging them."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer

    @cached_property
    def _closing(self) -> str:
        """What the template writes after a reply."""
        try:
            text = self._tokenizer.render([{"role": "user", "content": "Hello"}, PLACEHOLDER])
        except RefusedError:
            return ""
        return text.rpartition(_MARKER)[2]

    @cached_property
    def ends(self) -> set[int]:
        """The tokens that end a turn. A model's settings may fail to name its template's."""
        added = self._tokenizer.backend.added_tokens_decoder
        closing = self._tokenizer.encode(self._closing)
        special = [one for one in closing if one in added and added[one].special]
        return self._tokenizer.stops | set(special[:1])

    def after_reply(self, messages: Messages) -> list[int] | None:
        """What follows the token that ends the last `PLACEHOLDER`, up to any next reply.

        None if the template has no such token there, or rejects the conversation.
        """
        try:
            text = self._tokenizer.render(messages, reply_follows=messages[-1] != PLACEHOLDER)
        except RefusedError:
            return None
        ids = self._tokenizer.encode(text[text.rfind(_MARKER) :])
        return ids[end + 1 :] if (end := self._first_end(ids)) is not None else None

    def roles(self, messages: Messages, tools: Tools, text: str, ids: list[int]) -> list[int]:
        """For each of `ids`, the tokens of `text`, which is the rendered conversation."""
        places = []
        for index, turn in enumerate(messages):
            if turn["role"] in _ASSISTANT and turn.get("weight") != 0:
                other = self._without_reply(messages, index, tools)
                if other != text:
                    start = shared_start(text, other)
                    end = len(text) - shared_start(text[start:][::-1], other[start:][::-1])
                    places += [start, end, end + shared_start(text[end:], self._closing)]
        roles, counts = [PROMPT] * len(ids), iter(self._tokenizer.tokens_before(text, places))
        for first, after, closed in zip(counts, counts, counts, strict=True):
            closing = ids[after : max(closed, after + 1)]
            ending = self._first_end(closing)
            last = after + (len(closing) if ending is None else ending + 1)
            roles[first:last] = [REPLY] * (last - first)
        return [START, *roles[1:]][: len(ids)]

    def _without_reply(self, messages: Messages, index: int, tools: Tools) -> str:
        before, turn, after = messages[:index], messages[index], messages[index + 1 :]
        bare = PLACEHOLDER | {"role": turn["role"]}
        try:
            return self._tokenizer.render([*before, bare, *after], tools=tools)
        except RefusedError:  # a tool's result may need the call before it
            return self._tokenizer.render([*before, turn | bare, *after], tools=tools)

    def _first_end(self, ids: Sequence[int]) -> int | None:
        return next((place for place, one in enumerate(ids) if one in self.ends), None)
