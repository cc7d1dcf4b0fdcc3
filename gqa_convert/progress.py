"""How long jobs report. The API is silent; the command line installs a listener."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import Protocol


class Advance(Protocol):
    def __call__(self, amount: float = 1, detail: str = "") -> None: ...


ShowReplies = Callable[[Sequence[str]], None]


class Listener:
    """Ignores everything. Subclass it to show progress."""

    def note(self, message: str) -> None:
        """Receive a remark about the job."""

    @contextmanager
    def task(self, name: str, total: float, done: float) -> Iterator[Advance]:
        """Follow one stage of `total` units, of which an earlier run finished `done`."""
        yield lambda amount=1, detail="": None

    def prompts(self) -> Iterable[str]:
        """The prompts of a `chat` that was given none."""
        return ()

    @contextmanager
    def replies(self, prompt: str, names: Sequence[str]) -> Iterator[ShowReplies]:
        """Follow one turn of a `chat`. The function is given each model's reply so far."""
        yield lambda texts: None


_listener: ContextVar[Listener | None] = ContextVar("listener", default=None)


@contextmanager
def listening(listener: Listener) -> Iterator[None]:
    """Send the progress of the jobs inside the block to `listener`."""
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


def note(message: str) -> None:
    (_listener.get() or Listener()).note(message)


@contextmanager
def task(name: str, total: float, done: float = 0) -> Iterator[Advance]:
    with (_listener.get() or Listener()).task(name, total, done) as advance:
        yield advance


def prompts() -> Iterable[str]:
    return (_listener.get() or Listener()).prompts()


def replies(prompt: str, names: Sequence[str]) -> AbstractContextManager[ShowReplies]:
    return (_listener.get() or Listener()).replies(prompt, names)


Tick = Callable[[float], None]
