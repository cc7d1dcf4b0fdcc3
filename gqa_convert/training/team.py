"""Under a launcher, the first process runs the command and the others only help it train."""

from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar, cast

from accelerate import PartialState
from accelerate.utils import broadcast_object_list

from gqa_convert.errors import GateError, RefusedError
from gqa_convert.progress import Listener, listening
from gqa_convert.runner.hardware import pick_device
from gqa_convert.training.loop import train
from gqa_convert.training.task import Task

# The helpers wait while the first process downloads, fits and measures.
_PATIENCE = timedelta(days=2)

R = TypeVar("R")


def together(command: Callable[[], R], device: str) -> R:
    """Every process returns the command's result, or raises its refusal or failed gate."""
    state = PartialState(cpu=pick_device(device).type == "cpu", timeout=_PATIENCE)
    outcome: Any
    if state.is_main_process:
        try:
            outcome = command()
        except (RefusedError, GateError) as error:
            outcome = error
        broadcast_object_list([outcome])
    else:
        while isinstance(outcome := broadcast_object_list([None])[0], Task):
            if outcome.is_seen_by_all():
                with listening(Listener()):
                    train(outcome)
    state.wait_for_everyone()
    if isinstance(outcome, Exception):
        raise outcome
    return cast("R", outcome)
