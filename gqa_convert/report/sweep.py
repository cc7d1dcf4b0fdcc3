"""The result of `sweep`, as blocks."""

from gqa_convert.report.blocks import Block, Table, figure, percent
from gqa_convert.results import FrontierPoint, SweepResult


def sweep_blocks(result: SweepResult) -> list[Block]:
    speeds = {
        (one.kv_heads, one.head_dim): one.decode_tokens_per_second
        for one in [*result.points, *result.wide_points]
    }

    def row(point: FrontierPoint) -> dict[str, str]:
        quality, failed = point.quality, any(not gate.passed for gate in point.gates)
        speed = None if quality.cache_dtype else speeds[point.kv_heads, point.head_dim]
        tasks = [one.ratio for one in quality.tasks if one.ratio is not None]
        return {
            "Heads x width": _name(point) + " *" * point.on_frontier,
            "Verdict": f"{quality.verdict}" + ", fails" * failed,
            "Cache share": percent(point.cache_ratio),
            "Decode tok/s": figure(speed),
            "Perplexity ratio": figure(quality.perplexity_ratio),
            "KL": figure(quality.kl),
            "Retrieval": percent(quality.retrieval),
        } | ({"Worst task": percent(min(tasks, default=None))} if quality.tasks else {})

    source = {
        "Heads x width": f"{result.source_kv_heads} x {result.source_head_dim}",
        "Verdict": "source",
        "Cache share": percent(1),
        "Decode tok/s": figure(result.source_decode_tokens_per_second),
    }
    quality = result.points[0].quality
    return [
        Table.of([source, *map(row, result.frontier)], 2),
        "* On the frontier: nothing with as small a cache has a lower KL. Measured on "
        f"{quality.text}, up to {quality.context:,} tokens, in {result.seconds:,.0f} s.",
        *result.notes,
        *_recommendations(result),
    ]


def _name(point: FrontierPoint) -> str:
    return f"{point.kv_heads} x {point.head_dim} {point.quality.cache_dtype or ''}".rstrip()


def _recommendations(result: SweepResult) -> list[Block]:
    if result.recommended is None:
        return ["No number of KV heads is recommended."]
    heads = f"{result.recommended} KV head{'s' * (result.recommended > 1)}"
    lines: list[Block] = [f"Recommended: {heads}, in {result.out}/model. {result.reason}"]
    if result.recommended_wide_kv_heads:
        lines.append(
            f"With wider heads: {result.recommended_wide_kv_heads} of "
            f"{result.recommended_wide_head_dim}, in {result.out}/wide_model. {result.wide_reason}"
        )
    return lines
