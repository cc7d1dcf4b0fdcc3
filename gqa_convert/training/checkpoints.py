"""A run's checkpoints, each replaced atomically, and which of its states is the best.

Files hold whole tensors, however the run is sharded, and every process takes part in saving.
"""

import json
import math
from dataclasses import asdict, dataclass, field, replace
from functools import lru_cache, partial
from pathlib import Path
from statistics import fmean

import torch
from accelerate import PartialState
from torch import Tensor

from gqa_convert.checkpoint.header import read_header
from gqa_convert.checkpoint.tensors import Checkpoint, ComputedTensor, held
from gqa_convert.results import Quality
from gqa_convert.runtime.lazy_model import OUTER, LazyModel
from gqa_convert.training.models import StudentTeacher
from gqa_convert.training.optimizer import Optimizers
from gqa_convert.training.sharding import gathered, placed_like, write_gathering

LOG = "training_log.jsonl"
LOSS_SCALE = 16.0  # of each token's loss in fp16, where small gradients would underflow
_STATE = "state.safetensors"
_PROGRESS = "position"
_COPY_SLACK = 0.03  # about two standard errors of the copy probe
_STOP_KEPT, _STOP_SLACK = 0.9, 0.01


@dataclass(frozen=True)
class ValidationMetrics:
    score: float = 0.0  # held-out KL, or loss where there is no teacher
    long_score: float = 0.0  # the same, past the length of the usual window
    copy: float = 0.0
    needles: float = 0.0
    stop: float = 0.0  # the probability of stopping at the end of a reply


def metrics(quality: Quality) -> ValidationMetrics:
    if quality.kl is None:
        score, far = math.log(quality.perplexity), [math.log(quality.long_perplexity or 1)]
    else:
        score, far = quality.kl, [one.kl for one in quality.far_kl]
    stop = quality.stop_probability or 0.0
    if quality.reference_stop_probability is not None:
        # To stop as seldom as the teacher is no loss.
        stop = 0.0 if quality.stopping is None else min(stop, quality.reference_stop_probability)
    return ValidationMetrics(
        score, fmean(far or [0]), quality.copy_accuracy, quality.needle_accuracy or 0, stop
    )


def has_diverged(now: ValidationMetrics, first: ValidationMetrics) -> bool:
    return not now.score <= 2 * first.score + 1


def no_regression(now: ValidationMetrics, first: ValidationMetrics, needles: int) -> bool:
    """Whether long windows, retrieval and stopping are no worse than the input's, noise aside."""
    two_errors = max(needles, 1) ** -0.5
    return (
        now.long_score <= first.long_score
        and now.copy >= first.copy - _COPY_SLACK
        and now.needles >= first.needles - two_errors
        and _still_stops(now, first.stop)
    )


def _still_stops(now: ValidationMetrics, before: float) -> bool:
    return now.stop >= _STOP_KEPT * before - _STOP_SLACK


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
    best_stop: float = 0.0
    suite: str | None = None  # the digest of the suite that gave `first` and the best figures
    loss_scale: float = LOSS_SCALE
    after_fit: bool = False  # a run ends with the optimizer and the loss that it began with

    def start_from(self, first: ValidationMetrics, suite: str) -> None:
        self.first, self.suite = first, suite
        self.best_step, self.best_score, self.best_stop = 0, first.score, first.stop

    def take_if_best(self, step: int, quality: Quality) -> bool:
        now = metrics(quality)
        better = (
            now.score < self.best_score
            and no_regression(now, self.first, len(quality.needles))
            and _still_stops(now, self.best_stop)
        )
        if better:
            self.best_step, self.best_score, self.best_stop = step, now.score, now.stop
        return better


def best_file(folder: Path, step: int) -> Path:
    return folder / f"best-{step}.safetensors"


def save_best(folder: Path, step: int, models: StudentTeacher) -> None:
    """The trained weights as they would be written. A block's are gathered and renamed together."""
    student, tensors = models.student, {}

    def trained(piece: int) -> dict[str, Tensor]:
        return {name: one for name, one in student.weights(piece) if name in models.trained}

    @lru_cache(1)
    def as_saved(piece: int) -> dict[str, Tensor]:
        return student.under_saved_names({n: gathered(x) for n, x in trained(piece).items()})

    def load(piece: int, name: str) -> Tensor:
        return as_saved(piece)[name]

    for piece in (OUTER, *range(len(student.blocks))):
        shapes = {n: torch.empty(x.shape, device="meta") for n, x in trained(piece).items()}
        for name, one in student.under_saved_names(shapes).items():
            dtype = student.checkpoint.tensors[name].dtype
            tensors[name] = ComputedTensor(dtype, tuple(one.shape), partial(load, piece, name))
    write_gathering(best_file(folder, step), tensors)


def load_best(folder: Path, step: int, models: StudentTeacher) -> None:
    """Through the loader, a block at a time, since saved names may differ from the module's."""
    student = models.student
    tensors = {**student.checkpoint.tensors, **read_header(best_file(folder, step))}
    best = LazyModel(
        Checkpoint(student.checkpoint.config, tensors), torch.device("cpu"), torch.float32
    )
    for piece in (OUTER, *range(len(best.blocks))):
        with best.loaded(piece):
            for name, weight in best.weights(piece):
                if name in models.trained:
                    _assign(models.trained[name], weight)


@torch.no_grad()
def _assign(weight: Tensor, whole: Tensor) -> None:
    weight.copy_(placed_like(weight, whole))


def save_state(
    folder: Path, state: TrainState, models: StudentTeacher, optimizer: Optimizers
) -> None:
    tensors: dict[str, Tensor] = {}
    if state.stopped is None:  # a stopped run's weights may not be finite, and are not needed
        for name, weight in models.trained.items():
            tensors[f"weight/{name}"] = weight
            tensors |= {f"{key}/{name}": one for key, one in optimizer.state(weight).items()}
    state.log_bytes = (folder / LOG).stat().st_size
    tensors[_PROGRESS] = torch.tensor(list(json.dumps(asdict(state)).encode()), dtype=torch.uint8)
    entries = {n: replace(held(x), make=partial(gathered, x)) for n, x in tensors.items()}
    write_gathering(folder / _STATE, entries)
    if PartialState().is_main_process:
        for path in set(folder.glob("best-*.safetensors")) - {best_file(folder, state.best_step)}:
            path.unlink()


def read_state(folder: Path) -> TrainState | None:
    if not (folder / _STATE).exists():
        return None
    values = json.loads(bytes(read_header(folder / _STATE)[_PROGRESS].load().tolist()))
    return TrainState(**values | {"first": ValidationMetrics(**values["first"])})


def load_weights(folder: Path, models: StudentTeacher, optimizer: Optimizers) -> None:
    """The trained weights and the optimizer's moments, as `save_state` left them."""
    entries = read_header(folder / _STATE)
    del entries[_PROGRESS]
    for key, entry in entries.items():
        kind, _, name = key.partition("/")
        weight = models.trained[name]
        if kind == "weight":
            _assign(weight, entry.load())
        else:
            optimizer.state(weight)[kind] = placed_like(weight, entry.load())
