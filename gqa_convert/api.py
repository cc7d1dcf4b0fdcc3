"""One typed function for each command. Its arguments are the fields of its settings class.

Each imports its work late, so that importing the package costs next to nothing.
"""

import inspect as signatures
import os
from collections.abc import Callable
from dataclasses import Field, dataclass, fields
from typing import Any, ParamSpec, TypeVar

from gqa_convert import recipe, results
from gqa_convert.settings import Settings

P = ParamSpec("P")
S = TypeVar("S", bound=Settings)
R = TypeVar("R", bound=results.Result)


@dataclass(frozen=True)
class Command:
    settings: Any
    call: Callable[..., results.Result]

    @property
    def fields(self) -> list[Field[Any]]:
        """A command's own fields come last in its class, but first here: they matter most."""
        order = [
            name for kind in self.settings.__mro__ for name in signatures.get_annotations(kind)
        ]
        return sorted(fields(self.settings), key=lambda item: order.index(item.name))


COMMANDS: dict[str, Command] = {}


def _command(name: str, kind: Callable[P, S]) -> Callable[[Callable[[S], R]], Callable[P, R]]:
    def wrap(work: Callable[[S], R]) -> Callable[P, R]:
        def call(*args: P.args, **kwargs: P.kwargs) -> R:
            from gqa_convert.report.files import reporting

            settings = kind(*args, **kwargs)
            if (
                isinstance(settings, recipe.ModelJob | recipe.Run)
                and int(os.environ.get("WORLD_SIZE", "1")) > 1
            ):
                from gqa_convert.training.team import together

                return together(
                    lambda: reporting(work, settings), getattr(settings, "device", "auto")
                )
            return reporting(work, settings)

        call.__name__, call.__qualname__, call.__doc__ = work.__name__, work.__name__, work.__doc__
        returned = work.__annotations__["return"]
        vars(call)["__signature__"] = signatures.signature(kind).replace(return_annotation=returned)
        COMMANDS[name] = Command(kind, call)
        return call

    return wrap


@_command("inspect", recipe.Inspect)
def inspect(settings: recipe.Inspect) -> results.Inspection:
    """List every valid number of KV heads and what it saves."""
    from gqa_convert import inspection

    return inspection.inspect(settings)


@_command("convert", recipe.Convert)
def convert(settings: recipe.Convert) -> results.Output:
    """Write a copy of MODEL with fewer KV heads."""
    from gqa_convert.pipeline import commands

    return commands.convert(settings)


@_command("verify", recipe.Verify)
def verify(settings: recipe.Verify) -> results.Verification:
    """Check that MODEL works in stock transformers."""
    from gqa_convert.measure import verification

    return verification.verify(settings)


@_command("eval", recipe.Evaluate)
def evaluate(settings: recipe.Evaluate) -> results.Evaluation:
    """Measure quality beside a reference, and apply gates."""
    from gqa_convert.measure import evaluation

    return evaluation.evaluate(settings)


@_command("bench", recipe.Bench)
def bench(settings: recipe.Bench) -> results.Benchmark:
    """Measure decoding speed and cache memory."""
    from gqa_convert.measure import speed

    return speed.bench(settings)


@_command("uptrain", recipe.Uptrain)
def uptrain(settings: recipe.Uptrain) -> results.Output:
    """Recover quality by training a converted model."""
    from gqa_convert.pipeline import commands

    return commands.uptrain(settings)


@_command("sweep", recipe.Sweep)
def sweep(settings: recipe.Sweep) -> results.SweepResult:
    """Try several numbers of KV heads and recommend one."""
    from gqa_convert.pipeline import sweep as sweeping

    return sweeping.sweep(settings)


@_command("push", recipe.Push)
def push(settings: recipe.Push) -> results.Publication:
    """Publish an output to the Hugging Face Hub."""
    from gqa_convert.hub import upload

    return upload.push(settings)


@_command("run", recipe.Run)
def run(settings: recipe.Run) -> results.Output:
    """Convert, uptrain, gate and push from one file."""
    from gqa_convert.pipeline import replay

    return replay.run(settings)


@_command("families", Settings)
def list_families(_: Settings) -> results.Families:
    """List the supported model types."""
    from gqa_convert.families import runtimes

    return runtimes.list_families()
