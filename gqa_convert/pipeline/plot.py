"""The picture of a sweep."""

import math
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter

from gqa_convert.results import SweepResult


def draw(result: SweepResult, path: Path) -> None:
    first = result.points[0].quality
    heads = [result.source_kv_heads, *(point.kv_heads for point in result.points)]
    ratios = [1.0, *(point.quality.perplexity_ratio or math.nan for point in result.points)]
    sizes = [result.source_cache_bytes_per_token, *(p.cache_bytes_per_token for p in result.points)]
    speeds = [
        result.source_decode_tokens_per_second,
        *(p.decode_tokens_per_second for p in result.points),
    ]
    panels = {
        f"KV cache at {first.context:,} tokens (MB)": [
            size * first.context / 1e6 for size in sizes
        ],
        f"Measured decoding at {first.context:,} tokens (tokens/s)": [
            one or math.nan for one in speeds
        ],
    }
    figure = Figure(figsize=(9, 3.8), layout="constrained")
    pair = figure.subplots(1, 2, sharey=True)
    looks = (("o-", "left", (5, 5)), ("o", "right", (-8, -3)))
    for axes, (label, values), (style, side, offset) in zip(
        pair, panels.items(), looks, strict=True
    ):
        axes.plot(values, ratios, style, color="tab:blue")
        for place, (count, x, y) in enumerate(zip(heads, values, ratios, strict=True)):
            chosen = place and count == result.recommended
            text = f"G = {count}" + (
                " (source)" if not place else " (recommended)" if chosen else ""
            )
            axes.annotate(
                text, (x, y), xytext=offset, textcoords="offset points", ha=side, fontsize=9
            )
            if chosen:
                axes.plot([x], [y], "o", color="tab:orange", markersize=9)
        axes.set(xlabel=label, yscale="log")
        axes.margins(0.35, 0.15)
        axes.set_xlim(left=0)
        axes.grid(alpha=0.3)
    pair[0].set_ylabel("Perplexity over the source's")
    pair[0].yaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if max(ratios) < 100 else (1,)))
    pair[0].yaxis.set_major_formatter("{x:g}×")
    pair[0].yaxis.set_minor_formatter(NullFormatter())
    figure.suptitle(f"{result.model}: {result.method}, no uptraining", parse_math=False)
    figure.savefig(path, dpi=130)
