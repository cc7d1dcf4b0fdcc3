"""Measures models against one reference, a block at a time."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cache
from itertools import chain, zip_longest
from pathlib import Path
from typing import Protocol

import torch

from gqa_convert import progress
from gqa_convert.architectures.model import Model
from gqa_convert.checkpoint.manifest import manifests_of
from gqa_convert.checkpoint.tensors import Checkpoint
from gqa_convert.evaluation.reference_cache import ReferenceCache
from gqa_convert.evaluation.scores import score
from gqa_convert.evaluation.suite import EvalSuite, build_suite
from gqa_convert.evaluation.summary import quality_of
from gqa_convert.evaluation.tasks import Task, TaskOutcomes
from gqa_convert.plan import CheckPlan
from gqa_convert.results import Quality
from gqa_convert.runtime.activations import (
    ActivationCache,
    ActivationStore,
    final_states,
    open_activation_store,
)
from gqa_convert.runtime.cpu_attention import attention_by_products
from gqa_convert.runtime.cpu_products import onednn_products
from gqa_convert.runtime.denormals import without_denormals
from gqa_convert.runtime.hardware import measuring_dtype, release_memory
from gqa_convert.runtime.lazy_model import OUTER, LazyModel
from gqa_convert.runtime.quantised_cache import quantise_cache
lazy from gqa_convert.evaluation.harness_model import HarnessModel, harness_defaults


class Measure(Protocol):
    def __call__(self, model: Model, cache_dtype: str | None = None) -> Quality: ...


class Evaluator:
    """Keeps the reference's last hidden states, so its pass runs once for any number of models."""

    def __init__(
        self,
        suite: EvalSuite,
        reference: Model | None,
        device: torch.device,
        store: ActivationStore,
    ) -> None:
        self._suite = suite
        self._device = device
        self._store = store
        self._reference = [self._reference_run(reference)] if reference else []

    def _network(self, checkpoint: Checkpoint, allow_nonfinite: bool = False) -> LazyModel:
        dtype = measuring_dtype(checkpoint.dtype, self._device)
        return LazyModel(checkpoint, self._device, dtype, allow_nonfinite)

    def _reference_run(self, reference: Model) -> tuple[LazyModel, ActivationCache]:
        network, states = self._network(reference.as_saved), ActivationCache(self._store)
        known = ReferenceCache(reference, self._device)
        if not known.load_states(self._suite, network.dtype, states):
            states.clear()
            states = self._run(network, "Running the reference")
            known.save_states(self._suite, network.dtype, states)
        return network, states

    def _run(self, network: LazyModel, name: str) -> ActivationCache:
        batches = [item.batch for item in self._suite.items]
        with (
            progress.task(name, self._suite.tokens * len(network.blocks)) as advance,
            attention_by_products(self._device, network.dtype),
            onednn_products(self._device),
            without_denormals(self._device),
        ):
            return final_states(network, batches, self._store, advance)

    def measure(self, checkpoint: Checkpoint, cache_dtype: str | None = None) -> Quality:
        ours = quantise_cache(self._network(checkpoint, allow_nonfinite=True), cache_dtype)
        name = "Running the model" + (f" with its cache in {cache_dtype}" if cache_dtype else "")
        runs, items = [(ours, self._run(ours, name)), *self._reference], self._suite.items
        with ExitStack() as stack:
            stack.enter_context(onednn_products(self._device))
            for network, _ in runs:
                stack.enter_context(network.loaded(OUTER))
            total = sum(int(item.scored.sum()) for item in items)
            advance = stack.enter_context(progress.task("Scoring", total))
            rows = [
                score(item, [(network, hidden[index]) for network, hidden in runs], advance)
                for index, item in enumerate(items)
            ]
        runs[0][1].clear()
        return quality_of(self._suite, rows)


@contextmanager
def evaluating(check: CheckPlan, scratch: Path, long_scored: int = 0) -> Iterator[Measure]:
    """`long_scored` caps the scored text of the long window, by default at the short windows'."""
    suite = build_suite(
        check.text, check.lengths, long_scored or check.lengths.held_out, check.seed
    )
    reference = check.reference.fetched() if check.reference else None
    theirs = cache(lambda: _reference_outcomes(check, reference) if reference else [])
    with open_activation_store(scratch, check.device) as store:
        evaluator = Evaluator(suite, reference, check.device, store)

        def measure(model: Model, cache_dtype: str | None = None) -> Quality:
            quality, lengths = evaluator.measure(model.as_saved, cache_dtype), check.lengths
            manifests = manifests_of(one.source for one in (model, check.reference) if one)
            share = check.text.learned_share(lengths.windows, lengths.seq_len, manifests)
            # Staying close to a stand-in says nothing about the original, but collapsing does.
            unknown = check.missing_original and quality.verdict != "collapsed"
            outcomes = _outcomes(check.tasks, model, check.device, cache_dtype)
            pairs = zip_longest(chain(*outcomes), theirs())
            return replace(
                quality,
                learned_share=share,
                verdict=None if unknown else quality.verdict,
                cache_dtype=cache_dtype,
                tasks=[ours.score(other) for ours, other in pairs],
            )

        yield measure


def _reference_outcomes(check: CheckPlan, reference: Model) -> list[TaskOutcomes]:
    known = ReferenceCache(reference, check.device)
    found = [known.load_outcomes(task) for task in check.tasks]
    missing = [index for index, one in enumerate(found) if one is None]
    computed = _outcomes([check.tasks[index] for index in missing], reference, check.device, None)
    for index, outcomes in zip(missing, computed, strict=True):
        known.save_outcomes(check.tasks[index], outcomes)
        found[index] = outcomes
    return [one for outcomes in found for one in outcomes or ()]


def _outcomes(
    tasks: Sequence[Task], model: Model, device: torch.device, cache_dtype: str | None
) -> list[list[TaskOutcomes]]:
    """Only one whole model is in memory at a time."""
    if not tasks:
        return []
    whole, found = HarnessModel(model.fetched(), device, cache_dtype), []
    for task in tasks:
        with harness_defaults():
            found.append(task.run(whole))
    del whole
    release_memory()
    return found
