"""Measured quality and gates, as blocks."""

from itertools import groupby

from gqa_convert.report.blocks import Block, Table, figure, percent
from gqa_convert.results import Gate, Quality


def quality_table(quality: Quality) -> Table:
    q, compared = quality, quality.reference_perplexity is not None
    rows = [
        [
            f"Perplexity, {q.windows} x {q.seq_len:,} tokens",
            figure(q.perplexity, q.perplexity_se),
            figure(q.reference_perplexity, q.reference_perplexity_se),
        ],
        [
            f"Perplexity, 1 x {q.context:,} tokens",
            figure(q.long_perplexity),
            figure(q.reference_long_perplexity),
        ],
        ["KL from the reference", figure(q.kl, q.kl_se), ""],
        ["Top-1 agreement", percent(q.top1_agreement, q.top1_agreement_se), ""],
        ["Copy accuracy", percent(q.copy_accuracy), percent(q.reference_copy_accuracy)],
        ["Needle accuracy", percent(q.needle_accuracy), percent(q.reference_needle_accuracy)],
        ["Replies that end with the reference's", percent(q.reply_end_agreement), ""],
    ]
    width = 3 if compared else 2
    return Table(["", "Model", "Reference"][:width], [row[:width] for row in rows if row[1]])


def verdict_line(quality: Quality) -> str:
    where = f"{quality.text}, up to {quality.context:,} tokens"
    if quality.verdict is None:
        return f"Measured on {where}. A verdict needs a reference."
    if quality.perplexity_ratio is None:
        return f"Verdict: {quality.verdict} on {where}. Its predictions are not finite."
    line = (
        f"Verdict: {quality.verdict} on {where}. Perplexity is "
        f"{figure(quality.perplexity_ratio)}x the reference's"
    )
    line += "." if quality.retrieval is None else f" and retrieval {quality.retrieval:.0%} of it."
    if quality.probes_left_out:
        line += f" Left out, as the reference fails it too: {', '.join(quality.probes_left_out)}."
    return line


def details(quality: Quality) -> list[Block]:
    blocks: list[Block] = []
    if quality.kl_by_position:
        rows = [[f"{one.start:,} to {one.end:,}", figure(one.kl)] for one in quality.kl_by_position]
        blocks.append(Table(["Position", "KL"], rows))
    rows = []
    for length, group in groupby(quality.needles, lambda needle: needle.length):
        needles = list(group)
        missed = ", ".join(f"{one.depth:.0%}" for one in needles if not one.found)
        theirs = sum(bool(one.reference_found) for one in needles)
        found = f"{sum(one.found for one in needles)} of {len(needles)}"
        rows.append([f"{length:,}", missed, found, "" if quality.kl is None else str(theirs)])
    if rows:
        blocks.append(
            Table(["Needles at length", "Missed at depth", "Found", "Reference"], rows, 2)
        )
    worst = quality.worst_window
    kl = "" if worst.kl is None else f", KL {figure(worst.kl)}"
    return [
        *blocks,
        f"Worst window: number {worst.index + 1}, perplexity {figure(worst.perplexity)}{kl}.",
    ]


def gate_table(gates: list[Gate]) -> list[Block]:
    rows = [
        [
            gate.name,
            "passed" if gate.passed else "FAILED",
            figure(gate.value) or "none",
            figure(gate.limit),
        ]
        for gate in gates
    ]
    return [Table(["Gate", "", "Measured", "Limit"], rows, 2)] if rows else []
