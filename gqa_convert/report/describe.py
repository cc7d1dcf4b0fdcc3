"""Each command's result, as blocks."""

from functools import singledispatch

from gqa_convert import results
from gqa_convert.report.blocks import Block, Table, count, figure, percent, scaled
from gqa_convert.report.quality import details, gate_table, quality_table, verdict_line


@singledispatch
def describe(result: results.Result) -> list[Block]:
    raise TypeError(f"No report for {type(result).__name__}.")


@describe.register
def _inspection(result: results.Inspection) -> list[Block]:
    weights = result.dtype
    if result.parameters and result.weight_bytes:
        weights = (
            f"{count(result.parameters)} parameters in {weights} ({scaled(result.weight_bytes)})"
        )
    table = Table.of(
        {
            "KV heads": f"{one.kv_heads}{' start' * one.recommended}{' *' * one.needs_custom_code}",
            "Per token": scaled(one.cache_bytes_per_token),
            "Per layer": scaled(one.cache_bytes_per_layer),
            "Cache": scaled(one.cache_bytes),
            "At 8 bits": scaled(one.cache_bytes_8bit),
            "Parameters saved": count(one.parameters_saved),
            "Tensor parallel": ",".join(map(str, one.tensor_parallel)),
        }
        for one in result.choices
    )
    return [
        f"{result.model}: {result.model_type}, {weights}. {result.layers} layers, "
        f"each with {result.heads} query and {result.kv_heads} KV heads of {result.head_dim}.",
        f"Cache in {result.cache_dtype} at {result.context:,} tokens, batch {result.batch}:",
        table,
        *["* Needs --custom-code."] * any(one.needs_custom_code for one in result.choices),
        *_wide_choices(result.wide_choices),
        *result.notes,
    ]


def _wide_choices(choices: list[results.WideChoice]) -> list[Block]:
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


def _needs(needs: results.Needs) -> str:
    return (
        f"Dry run. It would download {scaled(needs.download_bytes)}, and need about "
        f"{scaled(needs.disk_bytes)} of disk and {scaled(needs.memory_bytes)} of memory."
    )


@describe.register
def _output(result: results.Output) -> list[Block]:
    how = f" by {result.method}" if result.method else ", uptrained"
    how += f" on {result.calibration_tokens:,} tokens" if result.calibration_tokens else ""
    if result.head_dim != result.source_head_dim:
        how = f", widened from {result.source_head_dim} to {result.head_dim},{how.lstrip(',')}"
    blocks: list[Block] = [
        f"{result.model}: {result.source_kv_heads} to {result.kv_heads} KV heads{how}. "
        "Cache per token: "
        f"{scaled(result.source_cache_bytes_per_token)} to {scaled(result.cache_bytes_per_token)}."
    ]
    if result.dry_run:
        rows = [
            [stage, ", ".join(f"{key} {value}" for key, value in values.items())]
            for stage, values in result.plan.items()
        ]
        blocks += [Table(["Stage", "Settings"], rows, 2), _needs(result.needs)]
    elif all(gate.passed for gate in result.gates):
        blocks.append(f"Wrote {result.out} in {result.seconds:,.1f} s.")
    if trained := result.training:
        line = (
            f"Uptrained on {trained.tokens:,} tokens. Held-out {trained.measure}: "
            f"{figure(trained.held_out_before)} "
            f"to {figure(trained.held_out_after)}, at step {trained.best_step} of {trained.steps}."
        )
        if not trained.best_step:
            line += " No trained state beat the input, so the weights are unchanged."
        if trained.data_repeats > 1:
            line += f" The text was used {trained.data_repeats:.1f} times."
        blocks.append(
            line + (f" Stopped early: {trained.stopped_early}." if trained.stopped_early else "")
        )
    if result.quality:
        blocks += [quality_table(result.quality), verdict_line(result.quality)]
    pushed = describe(result.publication) if result.publication else []
    return [*blocks, *gate_table(result.gates), *pushed, *result.notes]


@describe.register
def _evaluation(result: results.Evaluation) -> list[Block]:
    blocks: list[Block] = [
        result.model + (f" against {result.reference}" if result.reference else ""),
        quality_table(result),
        *details(result),
    ]
    if result.samples:
        rows = [
            [one.prompt, one.continuation, one.reference_continuation or ""]
            for one in result.samples
        ]
        blocks.append(Table(["Prompt", "Model", "Reference"], rows, 3))
    return [*blocks, verdict_line(result), *gate_table(result.gates)]


@describe.register
def _verification(result: results.Verification) -> list[Block]:
    rows = [[one.name, "ok" if one.passed else "FAILED", one.detail] for one in result.checks]
    blocks: list[Block] = [result.model, Table(["Check", "", ""], rows, 3)]
    if result.layer_errors:
        layer, limit = result.first_different_layer, f"rounding explains {result.tolerance:.1%}"
        if layer is None:
            largest = f"the largest error is {max(result.layer_errors):.2%}"
            blocks.append(f"Every layer matches {result.reference}: {largest}, and {limit}.")
        else:
            blocks.append(
                f"It parts from {result.reference} at layer {layer}: the error there is "
                f"{result.layer_errors[layer]:.1%}, and {limit}. Merged heads do that; with the "
                "source's own number of KV heads, no layer should."
            )
        blocks.append(f"Log-probabilities differ by {result.logit_error:.2g} on average.")
    return blocks


@describe.register
def _benchmark(result: results.Benchmark) -> list[Block]:
    rows = [
        {
            "KV heads": f"{one.kv_heads} x {one.head_dim}",
            "Context": f"{one.context:,}",
            "Batch": f"{one.batch:,}",
            "Prefill tok/s": f"{one.prefill_tokens_per_second:,.0f}",
            "Decode tok/s": f"{one.decode_tokens_per_second:,.1f}",
            "Cache": scaled(one.cache_bytes),
            "Peak memory": scaled(one.peak_memory_bytes),
        }
        for one in result.reference_timings + result.timings
    ]
    gains = [
        [f"{one.context:,}", str(one.batch), f"{one.speedup:.2f}x", f"{one.predicted_speedup:.2f}x"]
        for one in result.timings
        if one.speedup is not None
    ]
    against = f" against {result.reference_timings[0].model} (first)" if gains else ""
    compared = (
        [Table(["Context", "Batch", "Speed-up", "Predicted by bytes"], gains, 0)] if gains else []
    )
    return [
        f"{result.timings[0].model}{against} on {result.device}",
        Table.of(rows, 0),
        *compared,
        *result.notes,
    ]


@describe.register
def _sweep(result: results.SweepResult) -> list[Block]:
    title = (
        f"{result.model}: {result.source_kv_heads} KV heads to "
        f"{', '.join(map(str, result.kv_heads))} by {result.method}."
    )
    if result.dry_run:
        return [title, _needs(result.needs)]
    source = {
        "KV heads": str(result.source_kv_heads),
        "Verdict": "source",
        "Cache per token": scaled(result.source_cache_bytes_per_token),
        "Decode tok/s": figure(result.source_decode_tokens_per_second),
    }
    rows = [
        {
            "KV heads": str(point.kv_heads),
            "Verdict": str(point.quality.verdict)
            + ", fails" * any(not x.passed for x in point.gates),
            "Cache per token": scaled(point.cache_bytes_per_token),
            "Decode tok/s": figure(point.decode_tokens_per_second),
            "Perplexity ratio": figure(point.quality.perplexity_ratio),
            "KL": figure(point.quality.kl),
            "Retrieval": percent(point.quality.retrieval),
        }
        for point in result.points
    ]
    quality = result.points[0].quality
    kept = result.recommended is not None
    return [
        title,
        Table.of([source, *rows], 2),
        (
            f"Measured on {quality.text}, up to {quality.context:,} tokens, in "
            f"{result.seconds:,.0f} s."
        ),
        f"Recommended: {result.recommended} KV heads. {result.reason}"
        if kept
        else "None is recommended.",
        *[f"That model is in {result.out}/model, beside the tables and the plot."] * kept,
    ]


@describe.register
def _publication(result: results.Publication) -> list[Block]:
    repo = f"the {'private' if result.private else 'public'} repo {result.repo}"
    line = f"Would push to {repo}." if result.dry_run else f"Pushed to {repo}: {result.url}"
    lists = {"Files": result.files, "Removes" if result.dry_run else "Removed": result.deleted}
    return [line, *(f"{label}: {', '.join(names)}" for label, names in lists.items() if names)]


@describe.register
def _families(result: results.Families) -> list[Block]:
    rows = [list(vars(one).values()) for one in result.families]
    return [
        Table(["Type", "Output type", "KV heads", "llama.cpp", "Wider heads"], rows, 5),
        (
            "Any other decoder with num_key_value_heads is converted if a tiny instance of it "
            "passes our checks."
        ),
    ]
