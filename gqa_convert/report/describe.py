"""Each command's result, as blocks."""

from functools import singledispatch

from gqa_convert import results
from gqa_convert.report.blocks import Block, ShellCommand, Table, duration, figure, scaled
from gqa_convert.report.inspection import inspection_blocks
from gqa_convert.report.quality import details, gate_table, quality_table, task_table, verdict_line
from gqa_convert.report.sweep import sweep_blocks


def describe(result: object, *closing: str) -> list[Block]:
    """The one next step comes last of all."""
    return [*findings(result), *closing, *next_step(result)]


def next_step(result: object) -> list[Block]:
    if not isinstance(result, results.Result) or not (step := result.next_command):
        return []
    time = f"roughly {duration(step.seconds)} on {step.machine}"
    return [f"Next, {step.purpose} ({time}):", ShellCommand(step.command)]


@singledispatch
def findings(result: object) -> list[Block]:
    raise TypeError(f"No report for {type(result).__name__}.")


findings.register(results.Inspection, inspection_blocks)


@findings.register
def _quality(result: results.Quality) -> list[Block]:
    return [quality_table(result), *task_table(result), verdict_line(result)]


@findings.register
def _conversation(result: results.Conversation) -> list[Block]:
    header = ["Prompt", result.model, *filter(None, [result.reference])]
    rows = [[x.prompt, x.reply, x.reference_reply or ""][: len(header)] for x in result.turns]
    return [Table(header, rows, len(header))]


def _needs(needs: results.Needs) -> str:
    time = f" It would take about {duration(needs.seconds or 0)} on {needs.machine}."
    return (
        f"Dry run. It would download {scaled(needs.download_bytes)}, and need about "
        f"{scaled(needs.disk_bytes)} of disk and {scaled(needs.memory_bytes)} of memory."
    ) + (time if needs.seconds else "")


@findings.register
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
    pushed = findings(result.publication) if result.publication else []
    quality = findings(result.quality) if result.quality else []
    return [*blocks, *pushed, *result.notes, *quality, *gate_table(result.gates)]


@findings.register
def _evaluation(result: results.Evaluation) -> list[Block]:
    blocks: list[Block] = [
        result.model + (f" against {result.reference}" if result.reference else ""),
        *result.notes,
        quality_table(result),
        *details(result),
    ]
    if result.samples:
        rows = [
            [one.prompt, one.continuation, one.reference_continuation or ""]
            for one in result.samples
        ]
        blocks.append(Table(["Prompt", "Model", "Reference"], rows, 3))
    return [*blocks, *task_table(result), verdict_line(result), *gate_table(result.gates)]


@findings.register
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


@findings.register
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


@findings.register
def _sweep(result: results.SweepResult) -> list[Block]:
    wide = ", ".join(f"{count} x {width}" for count, width in result.wide_shapes)
    wide = wide and f", and to {wide},"
    title = (
        f"{result.model}: {result.source_kv_heads} KV heads to "
        f"{', '.join(map(str, result.kv_heads))}{wide} by {result.method}."
    )
    rest = [_needs(result.needs), *result.notes] if result.dry_run else sweep_blocks(result)
    return [title, *rest]


@findings.register
def _publication(result: results.Publication) -> list[Block]:
    repo = f"the {'private' if result.private else 'public'} repo {result.repo}"
    line = f"Would push to {repo}." if result.dry_run else f"Pushed to {repo}: {result.url}"
    lists = {"Files": result.files, "Removes" if result.dry_run else "Removed": result.deleted}
    return [line, *(f"{label}: {', '.join(names)}" for label, names in lists.items() if names)]


@findings.register
def _families(result: results.Families) -> list[Block]:
    rows = [list(vars(one).values()) for one in result.families]
    return [
        Table(["Type", "Output type", "KV heads", "llama.cpp", "Wider heads"], rows, 5),
        (
            "Any other decoder with num_key_value_heads is converted if a tiny instance of it "
            "passes our checks."
        ),
    ]
