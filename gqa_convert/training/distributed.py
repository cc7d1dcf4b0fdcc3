"""Under a launcher, the first process runs the command and the others only help it train."""

from collections.abc import Callable
from datetime import timedelta
from typing import Any, cast

from accelerate import PartialState
from accelerate.utils import broadcast_object_list, gather_object, patch_environment

from gqa_convert.errors import GateError, RefusedError
from gqa_convert.progress import Listener, listening
from gqa_convert.runtime.hardware import pick_device
from gqa_convert.training.checkpoints import TrainState
from gqa_convert.training.job import TEXT, TrainJob, launched
from gqa_convert.training.trainer import Trainer

# The other processes wait while the first process downloads, fits and measures.
_PATIENCE = timedelta(days=2)


def run_on_rank_zero[R](command: Callable[[], R], device: str) -> R:
    """Every process returns the command's result, or raises its refusal or failed gate."""
    state = PartialState(cpu=pick_device(device).type == "cpu", timeout=_PATIENCE)
    outcome: Any
    if state.is_main_process:
        try:
            # An FSDP launcher sets this, and transformers then ignores a `device_map`.
            with patch_environment(FSDP_CPU_RAM_EFFICIENT_LOADING="false"):
                outcome = command()
        except (RefusedError, GateError) as error:
            outcome = error
        broadcast_object_list([outcome])
    else:
        while isinstance(outcome := broadcast_object_list([None])[0], TrainJob):
            if _seen_by_all(outcome):
                with listening(Listener()):
                    Trainer(outcome).train()
    state.wait_for_everyone()
    if isinstance(outcome, Exception):
        raise outcome
    return cast("R", outcome)


def train_on_all_ranks(job: TrainJob) -> tuple[TrainState, int]:
    if launched():
        broadcast_object_list([job])
        if not _seen_by_all(job):
            raise RefusedError(
                f"Some machines cannot see {job.folder} or the models.",
                "Put OUT and HF_HOME on a disk that all share, under the same paths.",
            )
    return Trainer(job).train()


def _seen_by_all(job: TrainJob) -> bool:
    """Every process must ask. One that saw no checkpoint would start from another step."""
    folders = [one.source.store.folder for one in (job.student, job.teacher) if one]
    return all(gather_object([all(path.exists() for path in (*folders, job.folder / TEXT))]))
