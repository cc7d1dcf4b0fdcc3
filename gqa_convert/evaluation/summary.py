"""From per-token scores to the figures of `Quality`, and the verdict."""

import math
from dataclasses import replace
from itertools import pairwise

import torch
from torch import Tensor

from gqa_convert.evaluation.gates import COLLAPSED_RATIO
from gqa_convert.evaluation.scores import TokenScores
from gqa_convert.evaluation.suite import EvalBatch, EvalSuite, Kind
from gqa_convert.results import Needle, PositionKL, Quality, Verdict, WorstWindow

CLOSE_RATIO = 1.1
CLOSE_RETRIEVAL = 0.9
_REFERENCE_PASSES = 0.5  # below this accuracy, a probe says nothing about a conversion


class SuiteScores:
    """One model's scores on a suite."""

    def __init__(self, suite: EvalSuite, scores: list[TokenScores]) -> None:
        self.suite = suite
        self._scores = scores

    def of(self, kind: Kind) -> list[tuple[EvalBatch, TokenScores]]:
        pairs = zip(self.suite.items, self._scores, strict=True)
        return [(item, scores) for item, scores in pairs if item.kind == kind]

    def windows(self, field: str) -> Tensor:
        return torch.cat([getattr(scores, field)[:, 1:] for _, scores in self.of("windows")])

    @property
    def perplexity(self) -> tuple[float, float | None]:
        mean, error = _mean(self.windows("nll"))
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
        item, scores = self.of("long")[0]
        right = (scores.guess == item.batch.tokens)[0]
        return [bool(right[question.answer].all()) for question in self.suite.questions]

    @property
    def reply_ends(self) -> list[int | None]:
        """Where in each reply the model first prefers to stop."""
        stops = torch.tensor(sorted(self.suite.stops), dtype=torch.long)
        rows = [torch.isin(scores.guess, stops) & item.scored for item, scores in self.of("chat")]
        return [int(row.nonzero()[0]) if row.any() else None for batch in rows for row in batch]


def quality_of(suite: EvalSuite, rows: list[list[TokenScores]]) -> Quality:
    """Each row has one item's scores: the model's, then any reference's."""
    model, *reference = (SuiteScores(suite, list(column)) for column in zip(*rows, strict=True))
    return summarise(model, reference[0] if reference else None)


def summarise(model: SuiteScores, reference: SuiteScores | None) -> Quality:
    suite = model.suite
    nll, kl = model.windows("nll").mean(1), model.windows("kl").mean(1)
    worst = int((kl if reference else nll).argmax())
    found = reference.needles if reference else [None] * len(suite.questions)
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
        needles=[
            Needle(length=one.length, depth=one.depth, found=ours, reference_found=theirs)
            for one, ours, theirs in zip(suite.questions, model.needles, found, strict=True)
        ],
        worst_window=WorstWindow(
            index=worst,
            perplexity=_exp(float(nll[worst])),
            kl=float(kl[worst]) if reference else None,
        ),
    )
    if reference:
        return _compared(quality, model, reference)
    return quality if math.isfinite(quality.perplexity) else replace(quality, verdict="collapsed")


def _compared(quality: Quality, model: SuiteScores, reference: SuiteScores) -> Quality:
    ratios = [quality.perplexity / reference.perplexity[0]]
    if quality.long_perplexity is not None and reference.long_perplexity is not None:
        ratios.append(quality.long_perplexity / reference.long_perplexity)
    ratio = math.nan if any(map(math.isnan, ratios)) else max(ratios)

    probes = {
        "copy": (model.copy_accuracy, reference.copy_accuracy),
        "needle": (_share(model.needles) or 0.0, _share(reference.needles) or 0.0),
    }
    shares = {name: a / b for name, (a, b) in probes.items() if b >= _REFERENCE_PASSES}
    retrieval = min(shares.values(), default=None)
    kl, kl_se = _mean(model.windows("kl"))
    top1, top1_se = _mean(model.windows("guess") == reference.windows("guess"))
    ends = zip(model.reply_ends, reference.reply_ends, strict=True)
    return replace(
        quality,
        reference_perplexity=reference.perplexity[0],
        reference_perplexity_se=reference.perplexity[1],
        reference_long_perplexity=reference.long_perplexity,
        reference_copy_accuracy=reference.copy_accuracy,
        reference_needle_accuracy=_share(reference.needles),
        perplexity_ratio=ratio,
        kl=kl,
        kl_se=kl_se,
        kl_by_position=_kl_by_position(model),
        top1_agreement=top1,
        top1_agreement_se=top1_se,
        reply_end_agreement=_share([ours == theirs for ours, theirs in ends if theirs is not None]),
        retrieval=retrieval,
        probes_left_out=[name for name in probes if name not in shares],
        verdict=verdict(ratio, retrieval),
    )


def verdict(ratio: float, retrieval: float | None) -> Verdict:
    if not ratio <= COLLAPSED_RATIO:
        return "collapsed"
    retrieves = retrieval is None or retrieval >= CLOSE_RETRIEVAL
    return "close" if ratio <= CLOSE_RATIO and retrieves else "degraded"


def _kl_by_position(model: SuiteScores) -> list[PositionKL]:
    suite, windows = model.suite, model.windows("kl")
    beyond = suite.long_text & (torch.arange(suite.context) >= suite.seq_len)
    values = torch.cat([windows.flatten(), model.of("long")[0][1].kl[0, beyond]])
    places = torch.cat(
        [torch.arange(1, suite.seq_len).repeat(len(windows)), beyond.nonzero()[:, 0]]
    )
    last = max(suite.context, suite.seq_len)
    edges = [0, *(2**n for n in range(7, last.bit_length() + 1) if 2**n < last), last]
    return [
        PositionKL(start=start, end=end, kl=float(values[inside].mean()))
        for start, end in pairwise(edges)
        if (inside := (places >= start) & (places < end)).any()
    ]


def _mean(values: Tensor) -> tuple[float, float | None]:
    """The mean and its standard error. Tokens of one window are not independent; windows are."""
    means = values.double().mean(1)
    return float(means.mean()), float(means.std() / len(means) ** 0.5) if len(means) > 1 else None


def _exp(value: float) -> float:
    return math.inf if value > 700 else math.exp(value)


def _share(flags: list[bool]) -> float | None:
    return sum(flags) / len(flags) if flags else None
