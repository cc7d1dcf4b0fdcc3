"""Which state of a run is worth keeping."""

import math
from dataclasses import dataclass
from statistics import fmean

from gqa_convert.results import Quality

_COPY_SLACK = 0.03  # about two standard errors of the copy probe


@dataclass(frozen=True)
class Standing:
    score: float = 0.0  # held-out KL, or loss where there is no teacher
    long_score: float = 0.0  # the same, past the length of the usual window
    copy: float = 0.0
    needles: float = 0.0


def standing(quality: Quality) -> Standing:
    if quality.kl is None:
        score, far = math.log(quality.perplexity), [math.log(quality.long_perplexity or 1)]
    else:
        score = quality.kl
        far = [one.kl for one in quality.kl_by_position or () if one.end > quality.seq_len]
    return Standing(score, fmean(far or [0]), quality.copy_accuracy, quality.needle_accuracy or 0)


def has_diverged(now: Standing, first: Standing) -> bool:
    return not now.score <= 2 * first.score + 1


def holds_up(now: Standing, first: Standing, needles: int) -> bool:
    """Whether long windows and retrieval are no worse than the input's, noise aside."""
    two_errors = max(needles, 1) ** -0.5
    return (
        now.long_score <= first.long_score
        and now.copy >= first.copy - _COPY_SLACK
        and now.needles >= first.needles - two_errors
    )
