"""Sets accelerate up for a run, whatever the user's launcher was configured for."""

import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from accelerate.tracking import get_available_trackers
from accelerate.utils import parse_flag_from_env

from gqa_convert.errors import RefusedError
from gqa_convert.training.task import Task, launched

_PRECISIONS = {torch.bfloat16: "bf16", torch.float16: "fp16", torch.float32: "no"}
# The teacher shares the student's weights, and the first process saves them, so none may be split.
_SHARDING = {"FSDP": "FSDP", "DEEPSPEED": "DeepSpeed", "MEGATRON_LM": "Megatron-LM"}


def check_setup(tracker: str | None) -> None:
    for variable, name in _SHARDING.items():
        if parse_flag_from_env(f"ACCELERATE_USE_{variable}"):
            raise RefusedError(
                f"accelerate is configured for {name}, and uptraining needs whole weights.",
                "Launch with --multi_gpu, or with no launcher to spread one model over the GPUs.",
            )
    if tracker and tracker not in (known := list(map(str, get_available_trackers()))):
        raise RefusedError(
            f"The tracker {tracker} is not installed.",
            f"Install it{', or use ' + ' or '.join(known) if known else ''}.",
        )


def make_accelerator(task: Task, device: torch.device, dtype: torch.dtype) -> Accelerator:
    # accelerate keeps one device and precision, and an earlier run may have set another.
    AcceleratorState._reset_state(reset_partial_state=not launched())
    accelerator = Accelerator(
        cpu=device.type == "cpu",
        mixed_precision=_PRECISIONS[dtype],
        device_placement=False,
        log_with=task.settings.tracker,
        project_dir=task.logs if task.settings.tracker else None,
    )
    # A launcher's value overrides the argument. It would shrink gradients before their clipping.
    accelerator.gradient_accumulation_steps = 1
    return accelerator
