"""Results on stdout; progress on stderr, as bars on a terminal and as a few lines in a log."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

from gqa_convert.progress import Advance, Listener
from gqa_convert.report.blocks import Table, printable
from gqa_convert.report.describe import describe
from gqa_convert.results import Result

_FIRST_LINE_SECONDS = 3
_LONGEST_SILENCE = 600


def say(message: str) -> None:
    print(printable(message), file=sys.stderr, flush=True)


def show(result: Result) -> None:
    from rich import box, table
    from rich.console import Console
    from rich.text import Text

    console = Console()
    for block in describe(result):
        if not isinstance(block, Table):
            # A command must stay on one line to be copied.
            console.print(
                Text(printable(block)), soft_wrap="gqa-convert " in block or not console.is_terminal
            )
            continue
        grid = table.Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
        for index, name in enumerate(block.header):
            words = index < block.labels
            # Wide tables fit 80 columns when their headings take two lines.
            heading = "\n".join(name.rsplit(" ", 1)) if len(block.header) > 5 else name
            grid.add_column(Text(heading), justify="left" if words else "right", overflow="fold")
        for row in block.rows:
            grid.add_row(*(Text(printable(cell)) for cell in row))
        console.print(grid)


class _Lines(Listener):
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
        from rich import progress
        from rich.console import Console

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


def listener() -> Listener:
    return _Bars() if sys.stderr.isatty() else _Lines()
