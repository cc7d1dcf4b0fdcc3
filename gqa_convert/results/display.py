"""How a result shows itself at a prompt, in a notebook and with rich: as the command's tables."""

from collections.abc import Iterator
from typing import Any


class DisplayMixin:
    def __init_subclass__(cls) -> None:
        # `dataclass` writes its own into any class that has none.
        cls.__repr__ = DisplayMixin.__repr__  # type: ignore[method-assign]

    def __repr__(self) -> str:
        from gqa_convert.report import rendering

        return rendering.as_text(self)

    def _repr_html_(self) -> str:
        from gqa_convert.report import rendering

        return rendering.as_html(self)

    def __rich_console__(self, *_: object) -> Iterator[Any]:
        from gqa_convert.report import rendering

        yield from rendering.as_rich(self)
