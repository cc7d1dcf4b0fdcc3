"""Under a launcher, the first process runs the command and the others only help it train."""

from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar

from accelerate import PartialState
from accelerate.utils import broadcast_object_list

from gqa_convert.progress import Listener, listening
from gqa_convert.runner.hardware import pick_device
from gqa_convert.training.loop import train
from gqa_convert.training.task import Task

# The helpers wait while the first process downloads, fits and measures.
_PATIENCE = timedelta(days=2)

R = TypeVar("R")


def together(command: Callable[[], R], device: str) -> R:
    """If `command` raises, its process exits and the launcher ends the others."""
    state = PartialState(cpu=pick_device(device).type == "cpu", timeout=_PATIENCE)
    if state.is_main_process:
        result = command()
        broadcast_object_list([result])
    else:
        message: Any
        while isinstance(message := broadcast_object_list([None])[0], Task):
            with listening(Listener()):
                train(message)
        result = message
    state.wait_for_everyone()
    return result
