"""`eval`: quality beside a reference, and the gates."""

from itertools import takewhile

import torch

from gqa_convert import plan
from gqa_convert.checkpoint.cache import cache_folder
from gqa_convert.checkpoint.manifest import manifest_of
from gqa_convert.checkpoint.source import open_source
from gqa_convert.errors import RefusedError
from gqa_convert.families.model import Model, open_model
from gqa_convert.measure.gates import apply_gates, enforce
from gqa_convert.measure.quality import Judge
from gqa_convert.measure.speed import memory_needed
from gqa_convert.measure.suite import build_suite
from gqa_convert.recipe import Evaluate
from gqa_convert.results import Evaluation, Sample
from gqa_convert.runner.decoding import continue_prompts
from gqa_convert.runner.hardware import pick_device, require_memory
from gqa_convert.runner.network import Network
from gqa_convert.runner.placement import whole
from gqa_convert.runner.stream import open_shelf
from gqa_convert.text import starts
from gqa_convert.text.data import find_data
from gqa_convert.text.sampling import Samples
from gqa_convert.text.supply import data_supply, sampled_supply
from gqa_convert.text.tokens import Tokens

_SAMPLE_TOKENS = 40


def evaluate(settings: Evaluate) -> Evaluation:
    if settings.gated and not settings.reference:
        raise RefusedError("A gate needs a model to compare with.", "Add --reference.")
    data = [find_data(one) for one in settings.data]
    model = open_model(open_source(settings.model, settings.revision))
    reference = open_model(open_source(settings.reference)) if settings.reference else None
    models = [model, reference] if reference else [model]
    shortest = min((one.layout for one in models), key=lambda layout: layout.positions)
    lengths = plan.lengths_for(shortest, settings.context, settings.seq_len, settings.windows)
    device, tokens = pick_device(settings.device), Tokens(model.source)
    if reference:
        tokens.require_same_as(Tokens(reference.source))
    for one in models:
        needed = plan.blockwise_bytes(one, device, max(lengths.context, lengths.seq_len), False)
        require_memory(needed, device, "Measuring", "Lower --context and --seq-len.", spread=False)
        if settings.samples:
            require_memory(
                memory_needed(one, 0, device), device, "--samples", "Leave it out.", True
            )

    if data:
        manifests = [manifest_of(one.source) for one in models]
        learned = {name for manifest in manifests if manifest for name in manifest.learned_from}
        supply = data_supply(data, settings.text_column, tokens, learned)
    else:
        samples = Samples(models[-1], tokens, settings.seed, device)
        supply = sampled_supply(samples, tokens, models[-1].source.name)
    supply.prepare(max(lengths.held_out, lengths.context), 0)
    suite = build_suite(supply, lengths, lengths.context, settings.seed)
    models = [one.fetched() for one in models]
    with open_shelf(cache_folder(), device) as shelf:
        judge = Judge(suite, models[1].as_saved if reference else None, device, shelf)
        quality = judge.measure(models[0].as_saved)

    result = Evaluation(
        **vars(quality),
        model=model.source.name,
        reference=reference.source.name if reference else None,
        gates=apply_gates(settings, quality),
        samples=_samples(models, tokens, device) if settings.samples else [],
    )
    enforce(result.gates, result, "Convert with more KV heads, or run `gqa-convert uptrain`.")
    return result


def _samples(models: list[Model], tokens: Tokens, device: torch.device) -> list[Sample]:
    texts = (
        starts.QUESTIONS[:3]
        if tokens.chats
        else (starts.PROSE[0], starts.TECHNICAL[4], starts.CODE[1])
    )
    prompts = [tokens.question(text) if tokens.chats else tokens.opening(text) for text in texts]

    def continuations(model: Model) -> list[str]:
        length = min(max(map(len, prompts)) + _SAMPLE_TOKENS, model.layout.positions)
        module = whole(Network(model.as_saved, device, on_trial=True))
        rows = continue_prompts(
            module, prompts, length, lambda logits, _: logits.argmax(-1), lambda _: None
        )
        replies = [row[len(prompt) :] for row, prompt in zip(rows.tolist(), prompts, strict=True)]
        return [
            tokens.decode(list(takewhile(lambda one: one not in tokens.stops, row)))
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
