"""`Dialogue`: plays the user in one row of samples, while the model writes the replies."""

from random import Random

from gqa_convert.data import user_turns
from gqa_convert.data.conversations import Message
from gqa_convert.data.roles import PROMPT, REPLY, START
from gqa_convert.data.tokenizer import Tokenizer
from gqa_convert.data.turns import PLACEHOLDER, TurnFormat

_SYSTEM_SHARE = 0.2
_FOLLOW_UP_SHARE = 0.7


class Dialogue:
    """A reply's end is answered by the next user turn or a new conversation, so no row idles."""

    def __init__(self, tokenizer: Tokenizer, turns: TurnFormat, random: Random) -> None:
        self._tokenizer = tokenizer
        self._turns = turns
        self._random = random
        self._messages: list[Message] = []
        self.tokens: list[int] = []
        self.roles: list[int] = []
        self._start()

    def token(self, position: int, sampled: int) -> int:
        """The token at this position: the user's or the template's, or else the sampled one."""
        if position == len(self.tokens):
            self._add([sampled], REPLY)
            if sampled in self._turns.ends:
                self._go_on()
        return self.tokens[position]

    def _add(self, tokens: list[int], role: int) -> None:
        self.tokens += tokens
        self.roles += [role] * len(tokens)

    def _start(self) -> None:
        self._messages = [{"role": "user", "content": user_turns.question(self._random)}]
        if self._random.random() < _SYSTEM_SHARE:
            system = self._random.choice(user_turns.SYSTEMS)
            self._messages.insert(0, {"role": "system", "content": system})
        ids = self._tokenizer.encode(self._tokenizer.render(self._messages, reply_follows=True))
        self._add(ids[:1], START)
        self._add(ids[1:], PROMPT)

    def _go_on(self) -> None:
        answered = [*self._messages, PLACEHOLDER]
        if self._random.random() < _FOLLOW_UP_SHARE:
            turn = {"role": "user", "content": user_turns.follow_up(self._random)}
            self._messages = [*answered, turn]
            if ids := self._turns.after_reply(self._messages):
                self._add(ids, PROMPT)
                return
        self._add(self._turns.after_reply(answered) or [], PROMPT)
        self._start()
