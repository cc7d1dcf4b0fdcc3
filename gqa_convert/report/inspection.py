"""The result of `inspect`, as blocks."""

from itertools import groupby

from gqa_convert.report.blocks import Block, Table, count, scaled
from gqa_convert.results import Inspection, WideChoice


def inspection_blocks(result: Inspection) -> list[Block]:
    weights = result.dtype
    if result.parameters and result.weight_bytes:
        size = scaled(result.weight_bytes)
        weights = f"{count(result.parameters)} parameters in {weights} ({size})"
    title = (
        f"{result.model}: {result.model_type}, {weights}. {result.layers} layers, "
        f"each with {result.heads} query and {result.kv_heads} KV heads of {result.head_dim}."
    )
    tables = _budget(result) if result.memory else _choices(result)
    return [title, *tables, *result.notes, *filter(None, [result.reason])]


def _custom_code(result: Inspection) -> list[Block]:
    return ["* Needs --custom-code."] * any(one.needs_custom_code for one in result.choices)


def _choices(result: Inspection) -> list[Block]:
    table = Table.of(
        {
            "KV heads": str(one.kv_heads)
            + " (source)" * (one.kv_heads == result.kv_heads)
            + " *" * one.needs_custom_code,
            "Per token": scaled(one.cache_bytes_per_token),
            "Per layer": scaled(one.cache_bytes_per_layer),
            "Cache": scaled(one.cache_bytes),
            "In fp8": scaled(one.cache_bytes_8bit),
            "Parameters saved": count(one.parameters_saved),
            "Tensor parallel": ",".join(map(str, one.tensor_parallel)),
        }
        for one in result.choices
    )
    return [
        f"Cache in {result.cache_dtype} at {result.context:,} tokens, batch {result.batch}:",
        table,
        *_custom_code(result),
        *_wide_choices(result.wide_choices),
    ]


def _wide_choices(choices: list[WideChoice]) -> list[Block]:
    rows = [
        {
            "Heads x width": f"{one.kv_heads} x {one.head_dim}",
            "Drawback": one.drawback or "",
            "Cache": scaled(one.cache_bytes),
            "Added weights": scaled(one.weight_bytes_added),
            "Break-even tokens": f"{one.break_even_tokens:,}",
        }
        for one in choices
    ]
    title = (
        "Fewer, wider heads lose less quality at the same cache, but have more weights. They save "
        "memory where batch times context is above the break-even point:"
    )
    return [title, Table.of(rows, 2)] if rows else []


def _budget(result: Inspection) -> list[Block]:
    marks = {
        (one.kv_heads, result.head_dim): " *" * one.needs_custom_code for one in result.choices
    }
    marks[result.kv_heads, result.head_dim] = " (source)"
    types = list(dict.fromkeys(one.cache_dtype for one in result.budget))
    sizes, batches = [], []
    for shape, group in groupby(result.budget, lambda one: (one.kv_heads, one.head_dim)):
        label = f"{shape[0]} x {shape[1]}{marks.get(shape, '')}"
        uses = [*map({one.cache_dtype: one for one in group}.get, types)]
        cells = (
            x and (scaled(x.total_bytes) if x.fits else f"({scaled(x.total_bytes)})") for x in uses
        )
        sizes.append([label, *(one or "" for one in cells)])
        batches.append([label, *(f"{one.max_batch:,}" if one else "" for one in uses)])
    header = ["Heads x width", *types]
    return [
        f"Weights plus cache at {result.context:,} tokens and batch {result.batch}, for each type "
        f"of cache. What does not fit in {scaled(result.memory or 0)} is in parentheses:",
        Table(header, sizes),
        "The largest batch that fits:",
        Table(header, batches),
        *_custom_code(result),
    ]
