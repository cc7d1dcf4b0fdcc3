"""The figures of one measurement, and the gates on them."""

from dataclasses import dataclass, field
from typing import Literal

from gqa_convert.results.display import DisplayMixin

Verdict = Literal["close", "degraded", "collapsed"]


@dataclass(frozen=True, kw_only=True)
class WorstWindow:
    index: int
    perplexity: float
    kl: float | None


@dataclass(frozen=True, kw_only=True)
class Needle:
    length: int
    depth: float
    found: bool
    reference_found: bool | None


@dataclass(frozen=True, kw_only=True)
class PositionKL:
    start: int
    end: int
    kl: float


@dataclass(frozen=True, kw_only=True)
class TaskScore:
    name: str
    metric: str  # the harness's name for what `accuracy` holds
    count: int
    accuracy: float
    accuracy_se: float | None
    reference_accuracy: float | None = None
    paired_se: float | None = None  # of the difference between the two, on the same examples
    ratio: float | None = None  # None also where the reference scores nothing


@dataclass(frozen=True, kw_only=True)
class Quality(DisplayMixin):
    """Figures that need a reference are None without one."""

    text: str
    sampled: bool
    windows: int
    seq_len: int
    context: int
    tokens_run: int
    perplexity: float
    perplexity_se: float | None
    long_perplexity: float | None  # in one window of `context` tokens, if that is longer
    copy_accuracy: float
    needle_accuracy: float | None
    needles: list[Needle]
    worst_window: WorstWindow
    reference_perplexity: float | None = None
    reference_perplexity_se: float | None = None
    reference_long_perplexity: float | None = None
    reference_copy_accuracy: float | None = None
    reference_needle_accuracy: float | None = None
    perplexity_ratio: float | None = None  # the higher of the windows' and the long window's
    kl: float | None = None
    kl_se: float | None = None
    kl_by_position: list[PositionKL] | None = None
    top1_agreement: float | None = None
    top1_agreement_se: float | None = None
    reply_end_agreement: float | None = None
    retrieval: float | None = None
    stop_probability: float | None = None  # of a chat model, exactly at the end of a reply
    reference_stop_probability: float | None = None
    stopping: float | None = None  # the first as a share of the second
    probes_left_out: list[str] | None = None
    verdict: Verdict | None = None
    learned_share: float | None = None  # of the scored text; None if that cannot be known
    cache_dtype: str | None = None  # of the model, where it was quantised; never of the reference
    tasks: list[TaskScore] = field(default_factory=list)

    @property
    def far_kl(self) -> list[PositionKL]:
        """The bands of `kl_by_position` that reach past the short windows."""
        return [one for one in self.kl_by_position or () if one.end > self.seq_len]


@dataclass(frozen=True, kw_only=True)
class Gate:
    name: str
    limit: float
    value: float | None
    passed: bool
