"""The picture of a sweep."""

import math
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter, PercentFormatter

from gqa_convert.results import FrontierPoint, SweepResult

_PLAIN, _WIDE, _BITS, _BOTH = "Fewer heads", "Fewer, wider heads", "Fewer bits", "Heads and bits"
_STYLES = {_PLAIN: "oC0", _WIDE: "sC2", _BITS: "^C1", _BOTH: "DC4"}


def draw(result: SweepResult, path: Path) -> None:
    figure = Figure(figsize=(10, 4.2), layout="constrained")
    sizes, speeds = figure.subplots(1, 2, sharey=True, width_ratios=(3, 2))
    _against_size(result, sizes)
    _against_speed(result, speeds)
    for axes in (sizes, speeds):
        axes.set_yscale("log")
        axes.margins(0.15, 0.12)
        axes.grid(alpha=0.3)
    highest = max(one.quality.perplexity_ratio or 1 for one in result.frontier)
    sizes.set_ylabel("Perplexity over the source's")
    sizes.yaxis.set_major_locator(LogLocator(subs=(1, 1.2, 1.5, 2, 3, 5) if highest < 20 else (1,)))
    sizes.yaxis.set_major_formatter("{x:g}×")
    sizes.yaxis.set_minor_formatter(NullFormatter())
    figure.suptitle(f"{result.model}: {result.method}, no uptraining", parse_math=False)
    figure.savefig(path, dpi=130)


def _mark(axes: Axes, x: float | None, ratio: float | None, style: str, text: str) -> None:
    place = (x or math.nan, ratio or math.nan)
    axes.plot(*place, style)
    # Points of different kinds often coincide, so their labels go to different sides.
    offset = (0, -13) if style in (_STYLES[_BITS], _STYLES[_WIDE]) else (0, 6)
    axes.annotate(text, place, xytext=offset, textcoords="offset points", ha="center", fontsize=8)


def _kind(result: SweepResult, point: FrontierPoint) -> str:
    if point.quality.cache_dtype:
        return _BITS if point.kv_heads == result.source_kv_heads else _BOTH
    return _PLAIN if point.head_dim == result.source_head_dim else _WIDE


def _against_size(result: SweepResult, axes: Axes) -> None:
    best = [one for one in result.frontier if one.on_frontier]
    line = [(1.0, 1.0), *((one.cache_ratio, one.quality.perplexity_ratio) for one in best)]
    axes.plot(*zip(*line, strict=True), color="0.6", label="Frontier")
    _mark(axes, 1, 1, "ok", "source")
    for point in result.frontier:
        kind = _kind(result, point)
        shape = "" if kind == _BITS else f"{point.kv_heads}×{point.head_dim} "
        text = shape + (point.quality.cache_dtype or "")
        _mark(axes, point.cache_ratio, point.quality.perplexity_ratio, _STYLES[kind], text)
    for kind in dict.fromkeys(_kind(result, one) for one in result.frontier):
        axes.plot([], [], _STYLES[kind], label=kind)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter(PercentFormatter(1, decimals=1))
    axes.set_xlabel("KV cache, as a share of the source's")
    axes.legend(fontsize=8)


def _against_speed(result: SweepResult, axes: Axes) -> None:
    _mark(axes, result.source_decode_tokens_per_second, 1, "ok", "source")
    for kind, points, chosen in (
        (_PLAIN, result.points, result.recommended),
        (_WIDE, result.wide_points, result.recommended_wide_kv_heads),
    ):
        for one in points:
            width = result.recommended_wide_head_dim if kind == _WIDE else one.head_dim
            text = f"{one.kv_heads}×{one.head_dim}"
            text += " (recommended)" * ((one.kv_heads, one.head_dim) == (chosen, width))
            speed, ratio = one.decode_tokens_per_second, one.quality.perplexity_ratio
            _mark(axes, speed, ratio, _STYLES[kind], text)
    axes.set_xlabel(f"Decoding at {result.points[0].quality.context:,} tokens (tokens/s)")
