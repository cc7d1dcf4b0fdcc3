"""Results on stdout; progress on stderr, as bars on a terminal and as a few lines in a log."""

import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TextIO

lazy from rich import progress
lazy from rich.console import Console

from gqa_convert.cli.conversation import read_prompts, streaming
from gqa_convert.progress import Advance, Listener
from gqa_convert.report.blocks import Block, printable
lazy from gqa_convert.report.rendering import print_blocks

_FIRST_LINE_SECONDS = 3
_LONGEST_SILENCE = 600


def say(message: str) -> None:
    print(printable(message), file=sys.stderr, flush=True)


def show(blocks: list[Block]) -> None:
    print_blocks(blocks, Console())


class _Lines(Listener):
    def __init__(self, out: TextIO | None) -> None:
        self._out = out

    def prompts(self) -> Iterable[str]:
        return read_prompts()

    def replies(self, prompt: str, names: Sequence[str]) -> Any:
        return streaming(self._out, prompt, names) if self._out else super().replies(prompt, names)

    def note(self, message: str) -> None:
        say(message)

    @contextmanager
    def task(self, name: str, total: float, done: float) -> Iterator[Advance]:
        start, first, due = time.monotonic(), done, float(_FIRST_LINE_SECONDS)

        def advance(amount: float = 1, detail: str = "") -> None:
            nonlocal done, due
            done, elapsed = done + amount, time.monotonic() - start
            if elapsed >= due and first < done < total:
                # Ever longer gaps keep the log of a long job short.
                due = elapsed + min(max(elapsed, 20), _LONGEST_SILENCE)
                left = timedelta(seconds=round(elapsed * (total - done) / (done - first)))
                say(f"{name}: {done / total:.0%}, ETA {left} {detail}".rstrip())

        yield advance
        if (elapsed := time.monotonic() - start) >= _FIRST_LINE_SECONDS:
            say(f"{name}: done in {timedelta(seconds=round(elapsed))}")


class _Bars(_Lines):
    @contextmanager
    def task(self, name: str, total: float, done: float) -> Iterator[Advance]:
        columns = (
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(bar_width=14),
            progress.TaskProgressColumn(),
            progress.TextColumn("ETA"),
            progress.TimeRemainingColumn(),
            progress.TextColumn("{task.fields[detail]}", markup=False),
        )
        console = Console(stderr=True)
        with progress.Progress(
            *columns,
            console=console,
            transient=True,
            speed_estimate_period=600,
            refresh_per_second=4,
        ) as bars:
            bar = bars.add_task(name, total=total, completed=int(done), detail="")
            yield lambda amount=1, detail="": bars.update(bar, advance=amount, detail=detail)


def listener(out: TextIO | None) -> Listener:
    """A chat's replies stream to `out`."""
    return _Bars(out) if sys.stderr.isatty() else _Lines(out)
