"""The verdict, from stored figures alone, so that it also applies to an older manifest."""

import math
from statistics import fmean
from typing import Literal

from gqa_convert.results import Quality, Verdict

CLOSE_RATIO, COLLAPSED_RATIO = 1.1, 10.0
CLOSE_RETRIEVAL, COLLAPSED_RETRIEVAL = 0.9, 0.2
CLOSE_STOPPING, COLLAPSED_STOPPING = 0.8, 0.1
# Where the reference scores less than this, a probe says nothing about a conversion.
_REFERENCE_RETRIEVES = 0.5
REFERENCE_STOPS = 0.2

Cause = Literal["perplexity", "retrieval", "stopping"]


def retrieval_shares(quality: Quality) -> dict[str, float]:
    """Accuracy as a share of the reference's, on each probe that the reference passes."""
    probes = {
        "copy": (quality.copy_accuracy, quality.reference_copy_accuracy),
        "needle": (quality.needle_accuracy or 0.0, quality.reference_needle_accuracy),
    }
    return {
        name: ours / theirs
        for name, (ours, theirs) in probes.items()
        if theirs is not None and theirs >= _REFERENCE_RETRIEVES
    }


def collapses(quality: Quality) -> dict[Cause, tuple[float, float]]:
    """Each way in which the model has collapsed, with the figure and the limit that it broke."""
    found: dict[Cause, tuple[float, float]] = {}
    ratio = quality.perplexity_ratio
    if ratio is None:
        if not math.isfinite(quality.perplexity):
            found["perplexity"] = (math.nan, COLLAPSED_RATIO)
    elif not ratio <= COLLAPSED_RATIO:
        found["perplexity"] = (ratio, COLLAPSED_RATIO)
    # The mean, since a model that still copies and has lost only far recall serves short prompts.
    shares = retrieval_shares(quality)
    if shares and (kept := fmean(shares.values())) < COLLAPSED_RETRIEVAL:
        found["retrieval"] = (kept, COLLAPSED_RETRIEVAL)
    if quality.stopping is not None and quality.stopping < COLLAPSED_STOPPING:
        found["stopping"] = (quality.stopping, COLLAPSED_STOPPING)
    return found


def verdict_of(quality: Quality) -> Verdict | None:
    """None if there was no reference, unless the predictions are not finite."""
    if collapses(quality):
        return "collapsed"
    if quality.perplexity_ratio is None:
        return None
    # Where only agreement was stored, it is too coarse to show a collapse, but denies "close".
    measured = quality.stop_probability is not None
    stopping = quality.stopping if measured else quality.reply_end_agreement
    close = (
        quality.perplexity_ratio <= CLOSE_RATIO
        and (quality.retrieval is None or quality.retrieval >= CLOSE_RETRIEVAL)
        and (stopping is None or stopping >= CLOSE_STOPPING)
    )
    return "close" if close else "degraded"
