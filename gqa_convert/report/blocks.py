"""The pieces of a report, and their Markdown. Every string in them is text, never markup."""

import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Table:
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    labels: int = 1  # columns of words; the rest hold figures

    @classmethod
    def of(cls, records: Iterable[dict[str, str]], labels: int = 1) -> Table:
        """The last record's keys are the header. Other records may lack some."""
        rows = list(records)
        return cls(list(rows[-1]), [[row.get(key, "") for key in rows[-1]] for row in rows], labels)


class ShellCommand(str):
    """A line to paste into a shell."""


Block = str | Table


def printable(text: str) -> str:
    """Control characters, written out so that a terminal does not obey them."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)


def escaped(text: str) -> str:
    """Also defuses mentions, references and bare links, which Markdown hosts make active."""
    text = re.sub(r"[\\`*_\[\]<>|~#$&!{}]|:(?=\S)|(?<=www)\.", r"\\\g<0>", printable(text))
    return re.sub(
        r"^([-+=]|\d+[.)](?= ))", "&#8203;\\1", text.replace("\n", " ").replace("@", "@&#8203;")
    )


def markdown(blocks: Iterable[Block]) -> str:
    def row(cells: Iterable[str]) -> str:
        return f"| {' | '.join(cells)} |"

    def one(block: Block) -> str:
        if isinstance(block, ShellCommand):
            return "\n".join(f"    {line}" for line in printable(block).split("\n"))
        if isinstance(block, str):
            return escaped(block)
        rule = ["---" if i < block.labels else "--:" for i in range(len(block.header))]
        body = [row(map(escaped, cells)) for cells in block.rows]
        return "\n".join([row(map(escaped, block.header)), row(rule), *body])

    return "\n\n".join(map(one, blocks)) + "\n"


def figure(value: float | None, error: float | None = None) -> str:
    if value is None:
        return ""
    if not math.isfinite(value) or abs(value) >= 1e7:
        return f"{value:.2g}"
    digits = 0 if abs(value) >= 1000 else 2 if abs(value) >= 1 else 3
    return f"{value:,.{digits}f}" + (f" ± {error:,.{digits}f}" if error is not None else "")


def percent(value: float | None, error: float | None = None) -> str:
    if value is None:
        return ""
    return f"{value:.1%}" + (f" ± {error:.1%}" if error is not None else "")


def scaled(size: float) -> str:
    """Decimal units: 1 MB is a million bytes."""
    return _prefixed(size, (" B", " kB", " MB", " GB", " TB"))


def count(number: float) -> str:
    return _prefixed(number, ("", "k", "M", "B", "T"))


def duration(seconds: float) -> str:
    """In the largest unit of which there are at least two."""
    units = {"days": 86_400, "hours": 3600, "minutes": 60}
    name = next((name for name, size in units.items() if seconds >= 2 * size), "seconds")
    count = float(f"{seconds / units.get(name, 1):.2g}")
    return f"{count:,.0f} {name.removesuffix('s') if round(count) == 1 else name}"


def _prefixed(number: float, units: Sequence[str]) -> str:
    power = max(n for n in range(len(units)) if n == 0 or abs(number) >= 1000**n)
    return f"{number / 1000**power:,.{1 if power else 0}f}{units[power]}"
