"""`Task`: all that a process needs to take part in a training run."""

from dataclasses import dataclass
from pathlib import Path

from gqa_convert.measure.suite import Suite
from gqa_convert.recipe import Convert, Uptrain
from gqa_convert.text.mixture import Mixture


@dataclass(frozen=True)
class Task:
    settings: Convert | Uptrain
    student: Path
    teacher: Path | None
    mixture: Mixture
    suite: Suite  # held out, for choosing the best state
    folder: Path  # checkpoints and the log
    logs: Path  # for a tracker
    weight_share: float  # of the job's memory, for spreading it over GPUs
    recompute_above: int  # windows longer than this recompute their activations
