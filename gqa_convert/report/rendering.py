"""Blocks for rich, as plain text and as HTML."""

import html
import io
from collections.abc import Iterable
from typing import Any

from rich import box, table
from rich.console import Console
from rich.text import Text

from gqa_convert.report.blocks import Block, ShellCommand, Table, printable
from gqa_convert.report.describe import describe

_TEXT_WIDTH = 100


def renderable(block: Block) -> Any:
    if not isinstance(block, Table):
        return Text(printable(block))
    grid = table.Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for index, name in enumerate(block.header):
        # Wide tables fit 80 columns when their headings take two lines.
        heading = "\n".join(name.rsplit(" ", 1)) if len(block.header) > 5 else name
        side: Any = "left" if index < block.labels else "right"
        grid.add_column(Text(printable(heading)), justify=side, overflow="fold")
    for row in block.rows:
        grid.add_row(*(Text(printable(cell)) for cell in row))
    return grid


def print_blocks(blocks: Iterable[Block], console: Console) -> None:
    for block in blocks:
        # A command must stay on one line to be copied.
        whole = isinstance(block, ShellCommand) or not console.is_terminal
        console.print(renderable(block), soft_wrap=whole and not isinstance(block, Table))


def as_rich(result: object) -> list[Any]:
    return list(map(renderable, describe(result)))


def as_text(result: object) -> str:
    file = io.StringIO()
    console = Console(file=file, width=_TEXT_WIDTH, force_terminal=False, force_jupyter=False)
    print_blocks(describe(result), console)
    return "\n".join(map(str.rstrip, file.getvalue().strip("\n").splitlines()))


def as_html(result: object) -> str:
    def text(value: str) -> str:
        return html.escape(printable(value))

    def row(cells: Iterable[str], tag: str, labels: int) -> str:
        sides = ((cell, "left" if n < labels else "right") for n, cell in enumerate(cells))
        inner = (f'<{tag} style="text-align:{side}">{text(x)}</{tag}>' for x, side in sides)
        return f"<tr>{''.join(inner)}</tr>"

    def one(block: Block) -> str:
        if isinstance(block, Table):
            body = "".join(row(cells, "td", block.labels) for cells in block.rows)
            return f"<table>{row(block.header, 'th', block.labels)}{body}</table>"
        return (
            f"<pre>{text(block)}</pre>"
            if isinstance(block, ShellCommand)
            else f"<p>{text(block)}</p>"
        )

    # These classes keep a notebook from reading the text between dollar signs as TeX.
    blocks = "".join(map(one, describe(result)))
    return f'<div class="tex2jax_ignore mathjax_ignore">{blocks}</div>'
