"""`Task`: all that a process needs to take part in a training run."""

from dataclasses import dataclass
from pathlib import Path

import torch
from accelerate.utils import gather_object

from gqa_convert.measure.suite import Suite
from gqa_convert.recipe import Convert, Uptrain
from gqa_convert.text.mixture import Mixture
from gqa_convert.training.activations import Allowance

TEXT = "text.safetensors"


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
    allowance: Allowance

    def is_seen_by_all(self) -> bool:
        """Every process must ask. One that saw no checkpoint would start from another step."""
        paths = (self.student, self.teacher or self.student, self.folder / TEXT)
        return all(gather_object([all(path.exists() for path in paths)]))


def launched() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()
