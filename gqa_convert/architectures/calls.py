"""Records and repeats calls of transformers' modules, whatever their signatures."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn


@dataclass(frozen=True)
class ModuleCall:
    """A module's arguments, other than the hidden states."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def __call__(self, module: Callable[..., Any], hidden: Tensor) -> Tensor:
        return main_output(module(hidden, *self.args, **self.kwargs))


def split_call(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Tensor, ModuleCall]:
    if args:
        return args[0], ModuleCall(args[1:], kwargs)
    rest = dict(kwargs)
    return rest.pop("hidden_states"), ModuleCall((), rest)


def main_output(output: Any) -> Tensor:
    first: Tensor = output[0] if isinstance(output, tuple) else output
    return first


@contextmanager
def replaced(module: nn.Module, forward: Callable[[Tensor, ModuleCall], Any]) -> Iterator[None]:
    """Answer calls of `module` with `forward`. The module itself, and its attributes, stay."""
    own = vars(module).get("forward")
    vars(module)["forward"] = lambda *args, **kwargs: forward(*split_call(args, kwargs))
    try:
        yield
    finally:
        del vars(module)["forward"]
        if own is not None:
            vars(module)["forward"] = own


class StopForward(Exception):
    """Ends a forward pass whose remainder is not needed."""
