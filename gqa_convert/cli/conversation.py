"""The terminal's side of `chat`: prompts from standard input, and replies as they stream."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import TextIO

lazy from rich.console import Console
lazy from rich.live import Live

from gqa_convert.progress import ShowReplies
from gqa_convert.report.blocks import Table, printable
lazy from gqa_convert.report.rendering import renderable


def read_prompts() -> Iterator[str]:
    """One for each line that is not blank."""
    typed = sys.stdin.isatty()
    if typed:
        print("Type a prompt and press Enter. Ctrl-D ends the chat.", file=sys.stderr)
    with suppress(*[KeyboardInterrupt] * typed):
        while True:
            print("> " * typed, end="", file=sys.stderr, flush=True)
            if not (line := sys.stdin.readline()):
                return
            if line.strip():
                yield line.rstrip("\r\n")


@contextmanager
def streaming(out: TextIO, prompt: str, names: Sequence[str]) -> Iterator[ShowReplies]:
    if len(names) > 1 and not sys.stdin.isatty():
        print(f"> {printable(prompt)}", file=out)
    with _side_by_side(out, names) if len(names) > 1 else _alone(out) as show:
        yield show


def _safe(reply: str) -> str:
    return printable(reply.expandtabs(4))


@contextmanager
def _alone(out: TextIO) -> Iterator[ShowReplies]:
    written = 0

    def show(texts: Sequence[str]) -> None:
        nonlocal written
        text = _safe(texts[0])
        print(text[written:], end="", file=out, flush=True)
        written = max(written, len(text))

    try:
        yield show
    finally:
        print(file=out, flush=True)


@contextmanager
def _side_by_side(out: TextIO, names: Sequence[str]) -> Iterator[ShowReplies]:
    """Where `out` is not a terminal, rich prints only the finished table."""

    def show(texts: Sequence[str]) -> None:
        grid = renderable(Table(names, [[*map(_safe, texts)]], len(names)))
        grid.expand, grid.collapse_padding = True, False
        for column in grid.columns:
            column.ratio = 1
        live.update(grid)

    with Live(console=Console(file=out), refresh_per_second=10, redirect_stdout=False) as live:
        yield show
    if not out.isatty():
        print(file=out, flush=True)
