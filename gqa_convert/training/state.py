"""A run's checkpoints: safetensors only, each replaced atomically."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path

import torch
from torch import Tensor

from gqa_convert.checkpoint.header import read_header
from gqa_convert.checkpoint.tensors import held
from gqa_convert.checkpoint.writer import write_file
from gqa_convert.training.pair import Pair
from gqa_convert.training.selection import Standing

LOG = "training_log.jsonl"
_STATE = "state.safetensors"
_POSITION = "position"


@dataclass
class Position:
    """Where a run is. With the step, the mixture gives the place in the data."""

    windows_per_step: int
    step: int = 0
    tokens: int = 0
    first: Standing = field(default_factory=Standing)
    best_step: int = 0
    best_score: float = 0.0
    stopped: str | None = None
    log_bytes: int = 0


def best_file(folder: Path, step: int) -> Path:
    return folder / f"best-{step}.safetensors"


def _save(path: Path, tensors: Mapping[str, Tensor], dtypes: Mapping[str, str]) -> None:
    write_file(path, {name: held(one, dtypes.get(name)) for name, one in tensors.items()})


def save_best(folder: Path, step: int, pair: Pair) -> None:
    """The trained weights as they would be written."""
    tensors = pair.student.under_saved_names(
        {name: one.detach() for name, one in pair.trained.items()}
    )
    stored = pair.student.checkpoint.tensors
    _save(best_file(folder, step), tensors, {name: stored[name].dtype for name in tensors})


def save_state(
    folder: Path, position: Position, pair: Pair, optimizer: torch.optim.Optimizer
) -> None:
    tensors: dict[str, Tensor] = {}
    if position.stopped is None:  # a stopped run's weights may not be finite, and are not needed
        for name, weight in pair.trained.items():
            tensors[f"weight/{name}"] = weight
            tensors |= {f"{key}/{name}": one for key, one in optimizer.state[weight].items()}
    position.log_bytes = (folder / LOG).stat().st_size
    tensors[_POSITION] = torch.tensor(
        list(json.dumps(asdict(position)).encode()), dtype=torch.uint8
    )
    _save(folder / _STATE, tensors, {})
    for path in folder.glob("best-*.safetensors"):
        if path != best_file(folder, position.best_step):
            path.unlink()


def load_state(folder: Path, pair: Pair, optimizer: torch.optim.Optimizer) -> Position | None:
    if not (folder / _STATE).exists():
        return None
    entries = read_header(folder / _STATE)
    values = json.loads(bytes(entries.pop(_POSITION).load().tolist()))
    position = Position(**values | {"first": Standing(**values["first"])})
    for key, entry in entries.items():
        kind, _, name = key.partition("/")
        weight = pair.trained[name]
        if kind == "weight":
            weight.data.copy_(entry.load())
        else:
            optimizer.state[weight][kind] = entry.load().to(weight.device)
    return position
