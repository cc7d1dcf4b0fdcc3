"""`eval`: quality beside a reference, and the gates."""

from dataclasses import replace
from itertools import takewhile

import torch

from gqa_convert.architectures.cache_types import CACHE_TYPES
from gqa_convert.architectures.model import Model, model_at
from gqa_convert.checkpoint.cache import scratch_folder
from gqa_convert.checkpoint.manifest import manifest_of, manifests_of
from gqa_convert.data import prompts as builtin
from gqa_convert.data.files import find_data
from gqa_convert.data.text_source import corpus_source, sampled_source
from gqa_convert.data.tokenizer import Tokenizer
from gqa_convert.errors import RefusedError
from gqa_convert.evaluation.evaluator import evaluating
from gqa_convert.evaluation.gates import apply_gates, enforce
from gqa_convert.options import Evaluate
from gqa_convert.pipeline import advice
from gqa_convert.plan import CheckPlan
from gqa_convert.planning.budgets import eval_lengths
from gqa_convert.planning.job_time import announce, eval_estimate
from gqa_convert.planning.judging import with_tasks
from gqa_convert.planning.resources import decoding_bytes, layerwise_bytes
from gqa_convert.results import Evaluation, Sample
from gqa_convert.runtime.decoding import continue_prompts
from gqa_convert.runtime.hardware import pick_device, require_memory
from gqa_convert.runtime.lazy_model import LazyModel
from gqa_convert.runtime.placement import whole
from gqa_convert.runtime.quantised_cache import quantise_cache

_SAMPLE_TOKENS = 40


def evaluate(options: Evaluate) -> Evaluation:
    if options.gates and not (options.reference or options.cache_dtype):
        raise RefusedError("A gate needs a model to compare with.", "Add --reference.")
    data = [find_data(one) for one in options.data]
    model = model_at(options.model, options.revision)
    reference = model_at(options.reference) if options.reference else None
    reference = reference or (model if options.cache_dtype else None)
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
    check = CheckPlan(reference, text_source, lengths, options.seed, device)
    check = with_tasks(check, options, max(models, key=lambda one: one.parameters))[0]
    announce(eval_estimate(model, check), check)
    text_source.prepare(max(lengths.held_out, lengths.context), 0)
    models, cache_dtype = [one.fetched() for one in models], options.cache_dtype
    with evaluating(check, scratch_folder(), lengths.context) as measure:
        quality = measure(models[0], cache_dtype)

    result = Evaluation(
        **vars(quality),
        model=model.source.name,
        reference=reference.source.name if reference else None,
        gates=apply_gates(options.gates, quality),
        samples=_samples(models, tokenizer, device, cache_dtype) if options.samples else [],
        notes=_cache_notes(model, cache_dtype) if cache_dtype else [],
    )
    if not cache_dtype and (manifest := manifest_of(model.source)):
        passed = all(gate.passed for gate in result.gates)
        places = (options.model, options.model)
        following = advice.after_measuring(options, model, manifest, quality, check, places, passed)
        result = replace(result, next_command=following)
    remedy = "Convert with more KV heads, or run `gqa-convert uptrain`."
    enforce(result.gates, result, "Use a cache with more bits." if cache_dtype else remedy)
    return result


def _cache_notes(model: Model, cache_dtype: str) -> list[str]:
    cache = CACHE_TYPES[cache_dtype]
    notes = [f"The model's cache is in {cache.name}: {cache.scheme}. The reference's is not."]
    if not cache.takes(model.spec):
        notes.append(
            f"That scheme needs a head width that is a multiple of {cache.block}, and this is "
            f"{model.spec.head_dim}. Shorter blocks stand in, so no engine gives these figures."
        )
    return notes


def _samples(
    models: list[Model], tokenizer: Tokenizer, device: torch.device, cache_dtype: str | None
) -> list[Sample]:
    texts = (
        builtin.QUESTIONS[:3]
        if tokenizer.chats
        else (builtin.PROSE[0], builtin.TECHNICAL[4], builtin.CODE[1])
    )
    prompts = [
        tokenizer.question(text) if tokenizer.chats else tokenizer.opening(text) for text in texts
    ]

    def continuations(model: Model, cache: str | None) -> list[str]:
        length = min(max(map(len, prompts)) + _SAMPLE_TOKENS, model.spec.positions)
        network = LazyModel(model.as_saved, device, allow_nonfinite=True)
        module = whole(quantise_cache(network, cache))
        rows = continue_prompts(
            module, prompts, length, lambda logits, _: logits.argmax(-1), lambda _: None
        )
        replies = [row[len(prompt) :] for row, prompt in zip(rows.tolist(), prompts, strict=True)]
        return [
            tokenizer.decode(list(takewhile(lambda one: one not in tokenizer.stops, row)))
            for row in replies
        ]

    ours, *theirs = map(continuations, models, (cache_dtype, None), strict=False)
    return [
        Sample(
            prompt=text,
            continuation=ours[i],
            reference_continuation=theirs[0][i] if theirs else None,
        )
        for i, text in enumerate(texts)
    ]
