"""One typed function for each command. Its arguments are the fields of its options class.

Each imports its work late, so that importing the package costs next to nothing.
"""

import inspect as signatures
import os
from collections.abc import Callable
from dataclasses import Field, dataclass, fields
from typing import Any, cast

from gqa_convert import results
from gqa_convert.options import (
    Bench,
    Chat,
    Convert,
    Evaluate,
    Inspect,
    ModelJob,
    Push,
    Run,
    Sweep,
    Uptrain,
    Verify,
)
from gqa_convert.runtime import cuda_settings
from gqa_convert.validation import Options
lazy from gqa_convert.architectures import engines
lazy from gqa_convert.hub import upload
lazy from gqa_convert.pipeline import benchmark, evaluation, inspection, replay, verification
lazy from gqa_convert.pipeline import chat as chatting
lazy from gqa_convert.pipeline import sweep as sweeping
lazy from gqa_convert.pipeline.in_memory import as_files
lazy from gqa_convert.pipeline.reporting import reporting
lazy from gqa_convert.pipeline.runner import make_model
lazy from gqa_convert.plan import PushPlan
lazy from gqa_convert.training.distributed import run_on_rank_zero


@dataclass(frozen=True)
class Command:
    options: Any
    call: Callable[..., results.Result]

    @property
    def fields(self) -> list[Field[Any]]:
        """A command's own fields come last in its class, but first here: they matter most."""
        order = [name for kind in self.options.__mro__ for name in signatures.get_annotations(kind)]
        return sorted(fields(self.options), key=lambda item: order.index(item.name))


COMMANDS: dict[str, Command] = {}


def _command[**P, S: Options, R: results.Result](
    name: str, kind: Callable[P, S]
) -> Callable[[Callable[[S], R]], Callable[P, R]]:
    def wrap(work: Callable[[S], R]) -> Callable[P, R]:
        def run_here(given: dict[str, Any]) -> R:
            with as_files(given, needs_tokenizer=name not in ("inspect", "bench")) as inputs:
                options = cast("Callable[..., S]", kind)(**inputs.arguments)
                inputs.save()
                return reporting(work, options, suggests=not inputs.temporary)

        @cuda_settings.scoped()
        def call(*args: P.args, **kwargs: P.kwargs) -> R:
            given = signatures.signature(kind).bind(*args, **kwargs).arguments
            trains = issubclass(cast("type", kind), ModelJob | Run)
            if trains and int(os.environ.get("WORLD_SIZE", "1")) > 1:
                return run_on_rank_zero(lambda: run_here(given), given.get("device", "auto"))
            return run_here(given)

        call.__name__, call.__qualname__, call.__doc__ = work.__name__, work.__name__, work.__doc__
        returned = work.__annotations__["return"]
        vars(call)["__signature__"] = signatures.signature(kind).replace(return_annotation=returned)
        COMMANDS[name] = Command(kind, call)
        return call

    return wrap


@_command("inspect", Inspect)
def inspect(options: Inspect) -> results.Inspection:
    """List every valid shape of KV heads, what it saves and whether it fits."""
    return inspection.inspect(options)


@_command("convert", Convert)
def convert(options: Convert) -> results.Output:
    """Write a copy of MODEL with fewer KV heads and a smaller cache."""
    return make_model(options)


@_command("verify", Verify)
def verify(options: Verify) -> results.Verification:
    """Check that MODEL works in stock transformers."""
    return verification.verify(options)


@_command("eval", Evaluate)
def evaluate(options: Evaluate) -> results.Evaluation:
    """Measure quality beside a reference, and apply gates."""
    return evaluation.evaluate(options)


@_command("chat", Chat)
def chat(options: Chat) -> results.Conversation:
    """Talk to MODEL, beside a reference."""
    return chatting.chat(options)


@_command("bench", Bench)
def bench(options: Bench) -> results.Benchmark:
    """Measure decoding speed and cache memory."""
    return benchmark.bench(options)


@_command("uptrain", Uptrain)
def uptrain(options: Uptrain) -> results.Output:
    """Recover quality by training a converted model."""
    return make_model(options)


@_command("sweep", Sweep)
def sweep(options: Sweep) -> results.SweepResult:
    """Try several shapes and quantised caches, and recommend one."""
    return sweeping.sweep(options)


@_command("push", Push)
def push(options: Push) -> results.Publication:
    """Publish an output to the Hugging Face Hub."""
    return upload.push(PushPlan(**vars(options)))


@_command("run", Run)
def run(options: Run) -> results.Output:
    """Convert, uptrain, gate and push from one file."""
    return replay.run(options)


@_command("families", Options)
def list_families(_: Options) -> results.Families:
    """List the supported model types."""
    return engines.list_families()
