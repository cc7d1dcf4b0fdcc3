"""Measures models against one reference, a block at a time."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

import torch

from gqa_convert import progress
from gqa_convert.architectures.model import Model
from gqa_convert.checkpoint.manifest import manifests_of
from gqa_convert.checkpoint.tensors import Checkpoint
from gqa_convert.evaluation.scores import score
from gqa_convert.evaluation.suite import EvalSuite, build_suite
from gqa_convert.evaluation.summary import quality_of
from gqa_convert.plan import CheckPlan
from gqa_convert.results import Quality
from gqa_convert.runtime.activations import (
    ActivationCache,
    ActivationStore,
    final_states,
    open_activation_store,
)
from gqa_convert.runtime.lazy_model import OUTER, LazyModel


class Evaluator:
    """Keeps the reference's last hidden states, so its pass runs once for any number of models."""

    def __init__(
        self,
        suite: EvalSuite,
        reference: Checkpoint | None,
        device: torch.device,
        store: ActivationStore,
    ) -> None:
        self._suite = suite
        self._device = device
        self._store = store
        self._reference = [self._run(reference, allow_nonfinite=False)] if reference else []

    def _run(
        self, checkpoint: Checkpoint, allow_nonfinite: bool
    ) -> tuple[LazyModel, ActivationCache]:
        name = "Running the model" if allow_nonfinite else "Running the reference"
        network = LazyModel(checkpoint, self._device, allow_nonfinite=allow_nonfinite)
        batches = [item.batch for item in self._suite.items]
        with progress.task(name, self._suite.tokens * len(network.blocks)) as advance:
            return network, final_states(network, batches, self._store, advance)

    def measure(self, checkpoint: Checkpoint) -> Quality:
        runs, items = (
            [self._run(checkpoint, allow_nonfinite=True), *self._reference],
            self._suite.items,
        )
        with ExitStack() as stack:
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
def evaluating(
    check: CheckPlan, scratch: Path, long_scored: int = 0
) -> Iterator[Callable[[Model], Quality]]:
    """`long_scored` caps the scored text of the long window, by default at the short windows'."""
    suite = build_suite(
        check.text, check.lengths, long_scored or check.lengths.held_out, check.seed
    )
    reference = check.reference.fetched().as_saved if check.reference else None
    with open_activation_store(scratch, check.device) as store:
        evaluator = Evaluator(suite, reference, check.device, store)

        def measure(model: Model) -> Quality:
            quality, lengths = evaluator.measure(model.as_saved), check.lengths
            manifests = manifests_of(one.source for one in (model, check.reference) if one)
            share = check.text.learned_share(lengths.windows, lengths.seq_len, manifests)
            # Staying close to a stand-in says nothing about the original, but collapsing does.
            unknown = check.missing_original and quality.verdict != "collapsed"
            return replace(
                quality, learned_share=share, verdict=None if unknown else quality.verdict
            )

        yield measure
