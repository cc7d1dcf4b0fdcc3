"""From per-token scores to the figures of `Quality`."""

import math
from dataclasses import replace
from itertools import pairwise
from statistics import fmean

import torch
from torch import Tensor

from gqa_convert.evaluation.scores import TokenScores
from gqa_convert.evaluation.suite import EvalBatch, EvalSuite, Kind
from gqa_convert.evaluation.verdict import REFERENCE_STOPS, retrieval_shares, verdict_of
from gqa_convert.results import Needle, PositionKL, Quality, WorstWindow

_FEWEST_IN_BAND = 64  # scored tokens; a gate on the KL of fewer would be noise


class SuiteScores:
    """One model's scores on a suite."""

    def __init__(self, suite: EvalSuite, scores: list[TokenScores]) -> None:
        self.suite = suite
        self._scores = scores

    def of(self, *kinds: Kind) -> list[tuple[EvalBatch, TokenScores]]:
        pairs = zip(self.suite.items, self._scores, strict=True)
        return [(item, scores) for item, scores in pairs if item.kind in kinds]

    def windows(self, field: str) -> Tensor:
        return torch.cat([getattr(scores, field)[:, 1:] for _, scores in self.of("windows")])

    @property
    def scored(self) -> Tensor:
        """Which entries of `windows` count."""
        return torch.cat([item.scored[:, 1:] for item, _ in self.of("windows")])

    @property
    def perplexity(self) -> tuple[float, float | None]:
        mean, error = _mean(self.windows("nll"), self.scored)
        return _exp(mean), None if error is None else _exp(mean) * error

    @property
    def long_perplexity(self) -> float | None:
        held_out = self.suite.long_text
        return (
            _exp(float(self.of("long")[0][1].nll[0, held_out].mean())) if held_out.any() else None
        )

    @property
    def copy_accuracy(self) -> float:
        item, scores = self.of("copy")[0]
        return float((scores.guess == item.batch.tokens)[item.scored].double().mean())

    @property
    def needles(self) -> list[bool]:
        rows = [
            row
            for item, scores in self.of("long", "needles")
            for row in scores.guess == item.batch.tokens
        ]
        return [
            bool(right[question.answer].all())
            for right, questions in zip(rows, self.suite.questions, strict=True)
            for question in questions
        ]

    @property
    def reply_ends(self) -> list[int | None]:
        """Where in each reply the model first prefers to stop."""
        rows = [
            torch.isin(scores.guess, torch.tensor(item.stops, dtype=torch.long)) & item.scored
            for item, scores in self.of("chat")
        ]
        return [int(row.nonzero()[0]) if row.any() else None for batch in rows for row in batch]

    @property
    def stop_probability(self) -> float | None:
        """The mean probability of stopping at the end of a reply and not before.

        Unlike the top guess, it moves smoothly with the weights.
        """
        replies = [
            stop[scored]
            for item, scores in self.of("chat")
            for stop, scored in zip(scores.stop, item.scored, strict=True)
        ]
        exact = [float((1 - stop[:-1]).prod() * stop[-1]) for stop in replies]
        return fmean(exact) if exact else None


def quality_of(suite: EvalSuite, rows: list[list[TokenScores]]) -> Quality:
    """Each row has one item's scores: the model's, then any reference's."""
    model, *reference = (SuiteScores(suite, list(column)) for column in zip(*rows, strict=True))
    return summarise(model, reference[0] if reference else None)


def summarise(model: SuiteScores, reference: SuiteScores | None) -> Quality:
    suite = model.suite
    nll, kl = (model.windows(field).sum(1) / model.scored.sum(1) for field in ("nll", "kl"))
    worst = int((kl if reference else nll).argmax())
    questions = [one for window in suite.questions for one in window]
    found = reference.needles if reference else [None] * len(questions)
    needles = [
        Needle(length=one.length, depth=one.depth, found=ours, reference_found=theirs)
        for one, ours, theirs in zip(questions, model.needles, found, strict=True)
    ]
    quality = Quality(
        text=suite.text,
        sampled=suite.sampled,
        windows=len(nll),
        seq_len=suite.seq_len,
        context=suite.context,
        tokens_run=suite.tokens,
        perplexity=model.perplexity[0],
        perplexity_se=model.perplexity[1],
        long_perplexity=model.long_perplexity,
        copy_accuracy=model.copy_accuracy,
        needle_accuracy=_share(model.needles),
        needles=sorted(needles, key=lambda one: (one.length, one.depth)),
        stop_probability=model.stop_probability,
        learned_share=0.0,
        worst_window=WorstWindow(
            index=worst,
            perplexity=_exp(float(nll[worst])),
            kl=float(kl[worst]) if reference else None,
        ),
    )
    if reference:
        quality = _compared(quality, model, reference)
    return replace(quality, verdict=verdict_of(quality))


def _compared(quality: Quality, model: SuiteScores, reference: SuiteScores) -> Quality:
    ratios = [quality.perplexity / reference.perplexity[0]]
    if quality.long_perplexity is not None and reference.long_perplexity is not None:
        ratios.append(quality.long_perplexity / reference.long_perplexity)
    ratio = math.nan if any(map(math.isnan, ratios)) else max(ratios)

    quality = replace(
        quality,
        reference_copy_accuracy=reference.copy_accuracy,
        reference_needle_accuracy=_share(reference.needles),
    )
    shares = retrieval_shares(quality)
    left_out = [name for name in ("copy", "needle") if name not in shares]
    stopping, stops = None, reference.stop_probability
    if stops is not None and stops >= REFERENCE_STOPS:
        stopping = (quality.stop_probability or 0.0) / stops
    elif stops is not None:
        left_out.append("stopping")
    kl, kl_se = _mean(model.windows("kl"), model.scored)
    top1, top1_se = _mean(model.windows("guess") == reference.windows("guess"), model.scored)
    ends = zip(model.reply_ends, reference.reply_ends, strict=True)
    return replace(
        quality,
        reference_perplexity=reference.perplexity[0],
        reference_perplexity_se=reference.perplexity[1],
        reference_long_perplexity=reference.long_perplexity,
        reference_stop_probability=stops,
        perplexity_ratio=ratio,
        kl=kl,
        kl_se=kl_se,
        kl_by_position=_kl_by_position(model),
        top1_agreement=top1,
        top1_agreement_se=top1_se,
        reply_end_agreement=_share([ours == theirs for ours, theirs in ends if theirs is not None]),
        retrieval=min(shares.values(), default=None),
        stopping=stopping,
        probes_left_out=left_out,
    )


def _kl_by_position(model: SuiteScores) -> list[PositionKL]:
    suite, windows = model.suite, model.windows("kl")
    beyond = suite.long_text & (torch.arange(suite.context) >= suite.seq_len)
    values = torch.cat([windows[model.scored], model.of("long")[0][1].kl[0, beyond]])
    places = torch.cat([model.scored.nonzero()[:, 1] + 1, beyond.nonzero()[:, 0]])
    last = max(suite.context, suite.seq_len)
    edges = [0]
    for edge in sorted({suite.seq_len, *(2**n for n in range(7, last.bit_length()))} - {last}):
        before, after = ((places >= edges[-1]) & (places < edge)).sum(), (places >= edge).sum()
        if edge <= suite.seq_len or min(before, after) >= _FEWEST_IN_BAND:
            edges.append(edge)
    return [
        PositionKL(start=start, end=end, kl=float(values[inside].mean()))
        for start, end in pairwise([*edges, last])
        if (inside := (places >= start) & (places < end)).any()
    ]


def _mean(values: Tensor, scored: Tensor) -> tuple[float, float | None]:
    """The mean and its standard error. Tokens of one window are not independent; windows are."""
    sums, counts = values.double().where(scored, 0).sum(1), scored.double().sum(1)
    mean = sums.sum() / counts.sum()
    deviations = (sums - mean * counts) / counts.mean()
    return float(mean), float(deviations.std() / len(sums) ** 0.5) if len(sums) > 1 else None


def _exp(value: float) -> float:
    return math.inf if value > 700 else math.exp(value)


def _share(flags: list[bool]) -> float | None:
    return sum(flags) / len(flags) if flags else None
