"""`eval`: quality beside a reference, and the gates."""

import tempfile
from itertools import takewhile
from pathlib import Path

import torch

from gqa_convert.architectures.model import Model, model_at
from gqa_convert.checkpoint.cache import cache_folder, is_writable
from gqa_convert.checkpoint.manifest import manifests_of
from gqa_convert.data import prompts as builtin
from gqa_convert.data.files import find_data
from gqa_convert.data.text_source import corpus_source, sampled_source
from gqa_convert.data.tokenizer import Tokenizer
from gqa_convert.errors import RefusedError
from gqa_convert.evaluation.evaluator import evaluating
from gqa_convert.evaluation.gates import apply_gates, enforce
from gqa_convert.options import Evaluate
from gqa_convert.plan import CheckPlan
from gqa_convert.planning.budgets import eval_lengths
from gqa_convert.planning.resources import decoding_bytes, layerwise_bytes
from gqa_convert.results import Evaluation, Sample
from gqa_convert.runtime.decoding import continue_prompts
from gqa_convert.runtime.hardware import pick_device, require_memory
from gqa_convert.runtime.lazy_model import LazyModel
from gqa_convert.runtime.placement import whole

_SAMPLE_TOKENS = 40


def evaluate(options: Evaluate) -> Evaluation:
    if options.gates and not options.reference:
        raise RefusedError("A gate needs a model to compare with.", "Add --reference.")
    data = [find_data(one) for one in options.data]
    model = model_at(options.model, options.revision)
    reference = model_at(options.reference) if options.reference else None
    models = [model, reference] if reference else [model]
    shortest = min((one.spec for one in models), key=lambda spec: spec.positions)
    lengths = eval_lengths(shortest, options.context, options.seq_len, options.windows)
    device, tokenizer = pick_device(options.device), Tokenizer(model.source)
    if reference:
        tokenizer.require_same_as(Tokenizer(reference.source))
    for one in models:
        needed = layerwise_bytes(one, device, max(lengths.context, lengths.seq_len))
        require_memory(needed, device, "Measuring", "Lower --context and --seq-len.", spread=False)
        if options.samples:
            require_memory(
                decoding_bytes(one, 0, device), device, "--samples", "Leave it out.", True
            )

    if data:
        manifests = manifests_of(one.source for one in models)
        text_source = corpus_source(data, options.text_column, tokenizer, manifests, learns=False)
    else:
        text_source = sampled_source(models[-1], tokenizer, options.seed, device)
    text_source.prepare(max(lengths.held_out, lengths.context), 0)
    check, models = (
        CheckPlan(reference, text_source, lengths, options.seed, device),
        [one.fetched() for one in models],
    )
    # The temporary folder is the second choice, as it is often held in memory.
    scratch = cache_folder() if is_writable() else Path(tempfile.gettempdir())
    with evaluating(check, scratch, lengths.context) as measure:
        quality = measure(models[0])

    result = Evaluation(
        **vars(quality),
        model=model.source.name,
        reference=reference.source.name if reference else None,
        gates=apply_gates(options.gates, quality),
        samples=_samples(models, tokenizer, device) if options.samples else [],
    )
    enforce(result.gates, result, "Convert with more KV heads, or run `gqa-convert uptrain`.")
    return result


def _samples(models: list[Model], tokenizer: Tokenizer, device: torch.device) -> list[Sample]:
    texts = (
        builtin.QUESTIONS[:3]
        if tokenizer.chats
        else (builtin.PROSE[0], builtin.TECHNICAL[4], builtin.CODE[1])
    )
    prompts = [
        tokenizer.question(text) if tokenizer.chats else tokenizer.opening(text) for text in texts
    ]

    def continuations(model: Model) -> list[str]:
        length = min(max(map(len, prompts)) + _SAMPLE_TOKENS, model.spec.positions)
        module = whole(LazyModel(model.as_saved, device, allow_nonfinite=True))
        rows = continue_prompts(
            module, prompts, length, lambda logits, _: logits.argmax(-1), lambda _: None
        )
        replies = [row[len(prompt) :] for row, prompt in zip(rows.tolist(), prompts, strict=True)]
        return [
            tokenizer.decode(list(takewhile(lambda one: one not in tokenizer.stops, row)))
            for row in replies
        ]

    ours, *theirs = map(continuations, models)
    return [
        Sample(
            prompt=text,
            continuation=ours[i],
            reference_continuation=theirs[0][i] if theirs else None,
        )
        for i, text in enumerate(texts)
    ]
