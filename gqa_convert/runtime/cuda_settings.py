"""torch's process-wide CUDA switches: set while a command runs, and then put back.

torch is imported late, because every command opens a scope and some never load it.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar

lazy import torch

_scope: ContextVar[ExitStack | None] = ContextVar("cuda_settings", default=None)


@contextmanager
def scoped() -> Iterator[None]:
    with ExitStack() as stack:
        stack.callback(_scope.reset, _scope.set(stack))
        yield


def apply(gpu: int | None) -> None:
    """Make CUDA safe until the enclosing `scoped` ends. Outside one, change nothing."""
    if (stack := _scope.get()) is None:
        return
    # cuDNN's attention, an H100's default, compiles again for each length and has returned NaN.
    stack.callback(torch.backends.cuda.enable_cudnn_sdp, torch.backends.cuda.cudnn_sdp_enabled())
    torch.backends.cuda.enable_cudnn_sdp(False)
    # A caller's TF32 would reach the fit's statistics and every figure.
    stack.enter_context(without_tf32())
    if gpu is not None:  # or accelerate would keep its own tensors on the first GPU
        stack.enter_context(torch.cuda.device(gpu))


@contextmanager
def without_tf32() -> Iterator[None]:
    matmul = torch.backends.cuda.matmul
    with ExitStack() as stack:
        if matmul.fp32_precision == "tf32":
            stack.callback(setattr, matmul, "fp32_precision", "tf32")
            matmul.fp32_precision = "ieee"
        yield
