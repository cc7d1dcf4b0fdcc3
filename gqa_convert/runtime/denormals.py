"""Keeps a CPU from computing with denormal numbers, which Intel's do very slowly.

A sharp softmax is full of them. They lie below 1e-38, so a sum of activations does not miss them.
"""

import ctypes
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import torch

_OMP_PAUSE_SOFT = 1


@contextmanager
def without_denormals(device: torch.device) -> Iterator[None]:
    """They count as zero, in this thread and in those that torch shares its work with."""
    # torch has no way to read the switch, so a caller's own choice has to be found by trial.
    if device.type != "cpu" or sys.float_info.min / 2 == 0:
        yield
        return
    _flush(True)
    try:
        yield
    finally:
        _flush(False)


def _flush(on: bool) -> None:
    torch.set_flush_denormal(on)
    # The switch belongs to one thread, and a new thread inherits it. So GNU OpenMP is asked to
    # end its idle workers, which it starts again when they are needed.
    with suppress(AttributeError):  # a torch without OpenMP
        ctypes.CDLL(None).omp_pause_resource_all(_OMP_PAUSE_SOFT)
