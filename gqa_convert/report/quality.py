"""Measured quality and gates, as blocks."""

import math
from itertools import groupby

from gqa_convert.report.blocks import Block, Table, figure, percent
from gqa_convert.results import Gate, Quality

_Z = 1.96  # standard errors in a 95% interval


def quality_table(quality: Quality) -> Table:
    q, compared = quality, quality.reference_perplexity is not None
    far = max(q.far_kl, key=lambda one: (math.isnan(one.kl), one.kl), default=None)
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
        *(
            [[f"Highest far KL, at {far.start:,} to {far.end:,}", figure(far.kl), ""]]
            if far
            else []
        ),
        ["Top-1 agreement", percent(q.top1_agreement, q.top1_agreement_se), ""],
        ["Copy accuracy", percent(q.copy_accuracy), percent(q.reference_copy_accuracy)],
        [
            "Needles found (95% interval)",
            _found([one.found for one in q.needles]),
            _found([bool(one.reference_found) for one in q.needles]),
        ],
        [
            "Stops at a reply's end",
            percent(q.stop_probability),
            percent(q.reference_stop_probability),
        ],
        ["Replies that end with the reference's", percent(q.reply_end_agreement), ""],
    ]
    width = 3 if compared else 2
    return Table(["", "Model", "Reference"][:width], [row[:width] for row in rows if row[1]])


def task_table(quality: Quality) -> list[Table]:
    rows = [
        [
            one.name + (f" ({one.metric})" if one.metric != "acc" else ""),
            f"{one.count:,}",
            percent(one.accuracy, one.accuracy_se if one.reference_accuracy is None else None),
            percent(one.reference_accuracy),
            percent(one.accuracy - (one.reference_accuracy or 0), one.paired_se),
            percent(one.ratio),
        ]
        for one in quality.tasks
    ]
    header = ["Task", "Examples", "Model", "Reference", "Paired difference", "Share kept"]
    width = len(header) if quality.reference_perplexity is not None else 3
    return [Table(header[:width], [row[:width] for row in rows])] if rows else []


def _found(flags: list[bool]) -> str:
    """A count with Wilson's interval, which still has a width when none or all are found."""
    if not flags:
        return ""
    found, total = sum(flags), len(flags)
    centre, spread = found + _Z**2 / 2, _Z * math.sqrt(found * (total - found) / total + _Z**2 / 4)
    low, high = (abs(centre + side * spread) / (total + _Z**2) for side in (-1, 1))
    return f"{found} of {total} ({low:.0%} to {high:.0%})"


def verdict_line(quality: Quality) -> str:
    line, share = _verdict(quality), quality.learned_share
    if share is None:
        return f"{line} It could not be checked whether the model learned this text."
    if share > 0:
        part = f"{share:.0%}" if share >= 0.01 else "under 1%"
        return f"{line} The model learned {part} of the scored text, so the figures are too kind."
    return line


def _verdict(quality: Quality) -> str:
    where = f"{quality.text}, up to {quality.context:,} tokens"
    where += f", with the cache in {quality.cache_dtype}" if quality.cache_dtype else ""
    if quality.verdict is None:
        return f"Measured on {where}. A verdict needs a reference."
    if quality.perplexity_ratio is None:
        return f"Verdict: {quality.verdict} on {where}. Its predictions are not finite."
    line = (
        f"Verdict: {quality.verdict} on {where}. Perplexity is "
        f"{figure(quality.perplexity_ratio)}x the reference's"
    )
    line += "." if quality.retrieval is None else f" and retrieval {quality.retrieval:.0%} of it."
    if quality.stopping is not None:
        line += f" It stops at the end of a reply {quality.stopping:.0%} as often."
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
        # By tenths, since dozens of depths would not fit in a row.
        tenths = sorted({int(one.depth * 10) for one in needles if not one.found})
        missed = ", ".join(f"{one / 10:.0%}" for one in tenths)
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
