"""What the options that only change how a model is judged add to a check."""

from collections.abc import Callable, Sequence
from dataclasses import replace

lazy import torch

from gqa_convert.architectures.model import Model
from gqa_convert.checkpoint.documents import digest
from gqa_convert.checkpoint.manifest import Manifest, manifests_of
from gqa_convert.checkpoint.source import Source
from gqa_convert.data.files import DataFiles
from gqa_convert.options import EvalOptions, Job
from gqa_convert.plan import CheckPlan, EvalLengths
from gqa_convert.planning.origins import data_origin
from gqa_convert.planning.resources import decoding_bytes
lazy from gqa_convert.data.text_source import TextSource, corpus_source
lazy from gqa_convert.data.tokenizer import Tokenizer
lazy from gqa_convert.evaluation.tasks import find_tasks
lazy from gqa_convert.runtime.hardware import require_memory


def judged_lengths(lengths: EvalLengths, options: Job) -> EvalLengths:
    return replace(lengths, windows=options.windows or lengths.windows)


def eval_text(
    data: Sequence[DataFiles], column: str | None, tokenizer: Tokenizer, sources: Sequence[Source]
) -> Callable[[Sequence[Manifest]], TextSource] | None:
    """Makes the text of `--eval-data`, less what the sources and any further models learned."""

    def text(more: Sequence[Manifest]) -> TextSource:
        return corpus_source(data, column, tokenizer, manifests_of(sources), False, outputs=more)

    return text if data else None


def scored_tokens(text: TextSource, lengths: EvalLengths) -> torch.Tensor:
    """All that a check of these lengths reads of `text`."""
    windows = text.validation_windows(lengths.windows, lengths.seq_len)
    return torch.cat([windows.flatten(), text.validation_tokens(lengths.context)])


def with_tasks(check: CheckPlan, options: EvalOptions, model: Model) -> tuple[CheckPlan, int]:
    """Also returns the memory that they need."""
    if not options.task:
        return check, 0
    memory = decoding_bytes(model, check.lengths.context, check.device)
    remedy = "Tasks load the whole model: leave them out, or use a larger device."
    require_memory(memory, check.device, "--task", remedy, spread=True)
    fetch = not getattr(options, "dry_run", False)
    return replace(check, tasks=find_tasks(options.task, options.task_limit, fetch)), memory


def measurement_of(check: CheckPlan, data: Sequence[DataFiles], options: Job) -> str | None:
    """Tells one way of judging from another. None is the usual one."""
    texts = [(x.name, x.identity, x.contents) for x in map(data_origin, data)]
    chosen = (texts, options.windows, [one.identity for one in check.tasks])
    return digest(chosen) if any(chosen) else None
