"""`TrainJob`: all that a process needs to take part in a training run, and accelerate's set-up."""

from dataclasses import dataclass
from pathlib import Path

import torch
from accelerate import Accelerator
from accelerate.tracking import get_available_trackers
from accelerate.utils import parse_flag_from_env, patch_environment

from gqa_convert.architectures.model import Model
from gqa_convert.data.mixture import MixtureDataset
from gqa_convert.errors import RefusedError
from gqa_convert.evaluation.suite import EvalSuite
from gqa_convert.library_internals import reset_accelerate
from gqa_convert.training.models import ActivationBudget

TEXT = "text.safetensors"
_UNSUPPORTED = {"DEEPSPEED": "DeepSpeed", "MEGATRON_LM": "Megatron-LM"}


@dataclass(frozen=True)
class TrainingConfig:
    distills: bool  # or else the loss is on the next token
    train: str
    learning_rate: float | None
    rate_share: float  # of the default rates
    after_fit: bool  # the student is close to its teacher: it learns by Muon and hidden states
    windows_per_step: int
    tracker: str | None
    device: torch.device
    weight_share: float  # of the job's memory, for spreading it over GPUs
    activations: ActivationBudget
    sharded: bool  # each process holds only a part of the trained weights


@dataclass(frozen=True)
class TrainJob:
    config: TrainingConfig
    student: Model
    teacher: Model | None  # without one, the loss is on the next token
    dataset: MixtureDataset
    suite: EvalSuite  # held out, for choosing the best state
    folder: Path  # checkpoints and the log
    logs: Path  # for a tracker


def launched() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def processes() -> int:
    return torch.distributed.get_world_size() if launched() else 1


def launcher_asks_for_sharding() -> bool:
    return bool(parse_flag_from_env("ACCELERATE_USE_FSDP"))


def check_launcher(tracker: str | None) -> None:
    for variable, name in _UNSUPPORTED.items():
        if parse_flag_from_env(f"ACCELERATE_USE_{variable}"):
            raise RefusedError(
                f"accelerate is configured for {name}, which uptraining cannot use.",
                "Launch with --multi_gpu, which shards what does not fit, or with --use_fsdp.",
            )
    if tracker and tracker not in (known := list(map(str, get_available_trackers()))):
        raise RefusedError(
            f"The tracker {tracker} is not installed.",
            f"Install it{', or use ' + ' or '.join(known) if known else ''}.",
        )


def make_accelerator(job: TrainJob) -> Accelerator:
    # accelerate keeps one device and precision, and an earlier run may have set another.
    reset_accelerate(keep_process_group=launched())
    # Its own FSDP would also split the weights that the teacher shares.
    with patch_environment(ACCELERATE_USE_FSDP="false"):
        return Accelerator(
            cpu=job.config.device.type == "cpu",
            mixed_precision="no",
            device_placement=False,
            log_with=job.config.tracker,
            project_dir=job.logs if job.config.tracker else None,
        )
