"""Turn a multi-head-attention checkpoint into a grouped-query one."""

from gqa_convert.api import (
    bench,
    chat,
    convert,
    evaluate,
    inspect,
    list_families,
    push,
    run,
    sweep,
    uptrain,
    verify,
)
from gqa_convert.errors import GateError, GqaError, RefusedError
from gqa_convert.progress import Listener, listening
from gqa_convert.version import __version__ as __version__

__all__ = [
    "GateError",
    "GqaError",
    "Listener",
    "RefusedError",
    "bench",
    "chat",
    "convert",
    "evaluate",
    "inspect",
    "list_families",
    "listening",
    "push",
    "run",
    "sweep",
    "uptrain",
    "verify",
]
