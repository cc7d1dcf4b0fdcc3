"""A run's checkpoints, each replaced atomically, and which of its states is the best."""

import json
import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from statistics import fmean

import torch
from torch import Tensor

from gqa_convert.checkpoint.header import read_header
from gqa_convert.checkpoint.tensors import held
from gqa_convert.checkpoint.writer import write_file
from gqa_convert.results import Quality
from gqa_convert.training.models import StudentTeacher

LOG = "training_log.jsonl"
_STATE = "state.safetensors"
_PROGRESS = "position"
_COPY_SLACK = 0.03  # about two standard errors of the copy probe


@dataclass(frozen=True)
class ValidationMetrics:
    score: float = 0.0  # held-out KL, or loss where there is no teacher
    long_score: float = 0.0  # the same, past the length of the usual window
    copy: float = 0.0
    needles: float = 0.0


def metrics(quality: Quality) -> ValidationMetrics:
    if quality.kl is None:
        score, far = math.log(quality.perplexity), [math.log(quality.long_perplexity or 1)]
    else:
        score = quality.kl
        far = [one.kl for one in quality.kl_by_position or () if one.end > quality.seq_len]
    return ValidationMetrics(
        score, fmean(far or [0]), quality.copy_accuracy, quality.needle_accuracy or 0
    )


def has_diverged(now: ValidationMetrics, first: ValidationMetrics) -> bool:
    return not now.score <= 2 * first.score + 1


def no_regression(now: ValidationMetrics, first: ValidationMetrics, needles: int) -> bool:
    """Whether long windows and retrieval are no worse than the input's, noise aside."""
    two_errors = max(needles, 1) ** -0.5
    return (
        now.long_score <= first.long_score
        and now.copy >= first.copy - _COPY_SLACK
        and now.needles >= first.needles - two_errors
    )


@dataclass
class TrainState:
    """Where a run is. With the step, the mixture gives the place in the data."""

    windows_per_step: int
    step: int = 0
    tokens: int = 0
    first: ValidationMetrics = field(default_factory=ValidationMetrics)
    best_step: int = 0
    best_score: float = 0.0
    stopped: str | None = None
    log_bytes: int = 0


def best_file(folder: Path, step: int) -> Path:
    return folder / f"best-{step}.safetensors"


def _save(path: Path, tensors: Mapping[str, Tensor], dtypes: Mapping[str, str]) -> None:
    write_file(path, {name: held(one, dtypes.get(name)) for name, one in tensors.items()})


def save_best(folder: Path, step: int, models: StudentTeacher) -> None:
    """The trained weights as they would be written."""
    tensors = models.student.under_saved_names(
        {name: one.detach() for name, one in models.trained.items()}
    )
    stored = models.student.checkpoint.tensors
    _save(best_file(folder, step), tensors, {name: stored[name].dtype for name in tensors})


def save_state(
    folder: Path, state: TrainState, models: StudentTeacher, optimizer: torch.optim.Optimizer
) -> None:
    tensors: dict[str, Tensor] = {}
    if state.stopped is None:  # a stopped run's weights may not be finite, and are not needed
        for name, weight in models.trained.items():
            tensors[f"weight/{name}"] = weight
            tensors |= {f"{key}/{name}": one for key, one in optimizer.state[weight].items()}
    state.log_bytes = (folder / LOG).stat().st_size
    tensors[_PROGRESS] = torch.tensor(list(json.dumps(asdict(state)).encode()), dtype=torch.uint8)
    _save(folder / _STATE, tensors, {})
    for path in folder.glob("best-*.safetensors"):
        if path != best_file(folder, state.best_step):
            path.unlink()


def load_state(
    folder: Path, models: StudentTeacher, optimizer: torch.optim.Optimizer
) -> TrainState | None:
    if not (folder / _STATE).exists():
        return None
    entries = read_header(folder / _STATE)
    values = json.loads(bytes(entries.pop(_PROGRESS).load().tolist()))
    state = TrainState(**values | {"first": ValidationMetrics(**values["first"])})
    for key, entry in entries.items():
        kind, _, name = key.partition("/")
        weight = models.trained[name]
        if kind == "weight":
            weight.data.copy_(entry.load())
        else:
            optimizer.state[weight][kind] = entry.load().to(weight.device)
    return state
