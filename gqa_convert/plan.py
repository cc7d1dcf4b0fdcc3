"""`Plan`: everything that a job will do, resolved once from its options.

The stages see only these values. None of them picks a device or derives a budget.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import torch

    from gqa_convert.architectures.model import Model
    from gqa_convert.architectures.spec import ModelSpec
    from gqa_convert.checkpoint.destination import Destination
    from gqa_convert.checkpoint.manifest import Manifest
    from gqa_convert.data.files import DataFiles
    from gqa_convert.data.mixture import MixturePlan
    from gqa_convert.data.text_source import TextSource
    from gqa_convert.evaluation.tasks import Task
    from gqa_convert.planning.fingerprint import Fingerprint
    from gqa_convert.results import Needs
    from gqa_convert.training.job import TrainingConfig

# Sampled rows are long enough for names and phrases to return. Longer ones cost more, as they make
# smaller batches and a larger cache.
ROW = 256
CHAT_ROW = 512  # a usual window, with room for several turns
MOST_ROWS = {"cpu": 80, "cuda": 1024}  # at once
_TEACHER_SHARE, _MOST_FROM_TEACHER = 0.1, 10**6
_TOKENS_PER_VALIDATION, _MOST_VALIDATIONS = 40_000, 20


@dataclass(frozen=True)
class EvalLengths:
    """A measurement scores `windows` of `seq_len` tokens, and one window of `context`."""

    context: int
    seq_len: int
    windows: int

    @property
    def held_out(self) -> int:
        return self.windows * self.seq_len


@dataclass(frozen=True)
class PoolPlan:
    method: str
    seed: int


@dataclass(frozen=True)
class CheckPlan:
    """A held-out measurement. A stage's own also gives it its text and its device."""

    reference: Model | None
    text: TextSource
    lengths: EvalLengths
    seed: int
    device: torch.device
    missing_original: str | None = None  # its name, if the reference only stands in for it
    tasks: Sequence[Task] = ()
    # Makes `text` again from --eval-data, without what the models of these manifests learned.
    eval_text: Callable[[Sequence[Manifest]], TextSource] | None = None
    measurement: str | None = None  # stored figures count only where this is the same


@dataclass(frozen=True)
class FitPlan:
    mixture: MixturePlan
    epochs: int
    repairs_drift: bool
    check: CheckPlan
    batch_windows: int = 1  # a step of refinement takes one batch, so this changes the weights
    working_bytes: int | None = None  # the memory for one layer's work; activations get the rest

    @property
    def counts(self) -> dict[str, int]:
        """What a resumed or replayed fit takes over, whatever its own device would choose."""
        return {
            "tokens": self.mixture.total,
            "epochs": self.epochs,
            "batch_windows": self.batch_windows,
        }


def from_teacher(tokens: int) -> int:
    """How much of a run's text is sampled from the teacher, where the rest is the user's."""
    return min(int(tokens * _TEACHER_SHARE), _MOST_FROM_TEACHER)


def validations(tokens: int, suite_tokens: int) -> int:
    """How often a run measures itself after its start. That never takes more tokens than it."""
    usual = min(max(tokens // _TOKENS_PER_VALIDATION, 2), _MOST_VALIDATIONS)
    return min(usual, max(tokens // suite_tokens, 1))


@dataclass(frozen=True)
class DistillPlan:
    mixture: MixturePlan
    config: TrainingConfig
    teacher: Model | None
    teacher_text: TextSource | None  # samples that are mixed into the user's text
    validation: CheckPlan  # chooses the best state

    @property
    def steps(self) -> int:
        return self.mixture.steps(self.config.windows_per_step)

    @property
    def teacher_tokens(self) -> int:
        return from_teacher(self.mixture.text_tokens) if self.teacher_text else 0

    @property
    def own_tokens(self) -> int:
        """Of the job's own text. The rest of the mixture's text is `teacher_text`."""
        return self.mixture.text_tokens - self.teacher_tokens


@dataclass(frozen=True)
class PushPlan:
    folder: str | Path
    repo: str
    public: bool
    allow_poor: bool
    create_pr: bool
    overwrite: bool
    dry_run: bool = False
    revision: str | None = None


@dataclass(frozen=True, kw_only=True)
class Plan:
    model: Model
    targets: Sequence[ModelSpec]  # one, except in a sweep
    merge: PoolPlan | FitPlan | None = None
    distill: DistillPlan | None = None
    check: CheckPlan | None
    eval_data: Sequence[DataFiles] = ()
    gates: Mapping[str, float]
    rejects_collapse: bool = False
    needs: Needs
    fingerprint: Fingerprint
    destination: Destination
    max_shard_size: int
    finished: bool = False  # OUT is already this job's output, which is only gated and pushed
    push: PushPlan | None = None
    unjudged: bool = False  # its heads are merged, and it is not measured against its original
    notes: Sequence[str] = ()  # on choices that were made for the user

    def calibration_tokens(self, target: ModelSpec) -> int:
        fit = self.merge
        return fit.mixture.total if isinstance(fit, FitPlan) and target != self.model.spec else 0

    @property
    def summary(self) -> dict[str, Any]:
        """Each stage's resolved settings, for `--dry-run`, the work folder and the manifest."""
        stages: dict[str, Any] = {}
        if isinstance(self.merge, FitPlan):
            stages["fit"] = self.merge.counts
        elif self.merge:
            stages["pool"] = {"method": self.merge.method}
        if self.distill:
            mixture = self.distill.mixture
            stages["uptrain"] = {"tokens": mixture.total, "seq_len": mixture.seq_len}
            stages["uptrain"]["steps"] = self.distill.steps
        if self.check:
            stages["check"] = {**vars(self.check.lengths), "device": str(self.check.device)}
        return stages
