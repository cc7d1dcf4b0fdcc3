"""Rearranges text that holds conversations, so that windows start where conversations do."""

from collections import deque
from collections.abc import Sequence
from itertools import islice, pairwise

from gqa_convert.data.roles import PLAIN, START, MarkedText

_LOOKAHEAD = 64  # conversations that are tried for the rest of a window
_MOST_REPEATED = 1 / 3  # of a window


def packed(text: MarkedText, windows: Sequence[tuple[int, bool]]) -> MarkedText:
    """The windows end to end. Each is given as its length and whether it will be edited.

    A window holds either conversations or plain text. Edited ones get plain text if there is any,
    and use up no conversation, so that each of those is seen intact.
    """
    plain, conversations = text[text.roles == PLAIN], _Conversations(text[text.roles != PLAIN])
    edited = sum(length for length, edits in windows if edits)
    intact = sum(length for length, _ in windows) - edited
    scarce = len(plain) < min(length for length, _ in windows)
    available = (edited + intact) * len(plain) / len(text)
    plain_share = 0 if scarce else max(available - edited, available / 2) / intact

    owed, chats = 0.0, []
    for length, edits in windows:
        owed += 0 if edits else plain_share * length
        chats.append(not edits and owed <= length / 2)
        owed -= 0 if edits or chats[-1] else length
    needed = sum(length for (length, _), chat in zip(windows, chats, strict=True) if not chat)
    rest, parts = (text if scarce else plain).repeated(needed), []
    for (length, _), chat in zip(windows, chats, strict=True):
        parts.append(conversations.window(length) if chat else rest[:length])
        rest = rest if chat else rest[length:]
    return MarkedText.joined(parts)


class _Conversations:
    def __init__(self, text: MarkedText) -> None:
        self._text = text
        starts = (text.roles == START).nonzero()[:, 0].tolist()
        spans = [range(*one) for one in pairwise([0, *starts, len(text)])]
        # The text may begin in the middle of a conversation. That piece is used last.
        self._spans = [one for one in (*spans[1:], spans[0]) if one]
        self._waiting: deque[range] = deque()

    def window(self, length: int) -> MarkedText:
        """The next conversation, then whole ones that fit, then the beginning of another.

        That one starts again in the next window, unless this would repeat too much of it.
        """
        waiting, room = self._waiting, length
        parts: list[MarkedText] = []
        while room:
            if not waiting:
                waiting.extend(self._spans)
            fitting = (one for one in islice(waiting, _LOOKAHEAD) if len(one) <= room)
            span = next(fitting, waiting[0]) if parts else waiting[0]
            taken, left = span[:room], span[room:]
            if not left:
                waiting.remove(span)
            elif room > _MOST_REPEATED * length:
                waiting[0] = left
            parts.append(self._text[taken.start : taken.stop])
            room -= len(taken)
        return MarkedText.joined(parts)
