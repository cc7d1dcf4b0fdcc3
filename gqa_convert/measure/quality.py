"""Measures models against one reference, a block at a time."""

from contextlib import ExitStack

import torch

from gqa_convert import progress
from gqa_convert.checkpoint.tensors import Checkpoint
from gqa_convert.measure.scores import score
from gqa_convert.measure.suite import Suite
from gqa_convert.measure.summary import quality_of
from gqa_convert.results import Quality
from gqa_convert.runner.network import OUTER, Network
from gqa_convert.runner.passes import final_states
from gqa_convert.runner.stream import Shelf, Stream


class Judge:
    """Keeps the reference's last hidden states, so its pass runs once for any number of models."""

    def __init__(
        self, suite: Suite, reference: Checkpoint | None, device: torch.device, shelf: Shelf
    ) -> None:
        self._suite = suite
        self._device = device
        self._shelf = shelf
        self._reference = [self._run(reference, on_trial=False)] if reference else []

    def _run(self, checkpoint: Checkpoint, on_trial: bool) -> tuple[Network, Stream]:
        name = "Running the model" if on_trial else "Running the reference"
        network = Network(checkpoint, self._device, on_trial=on_trial)
        batches = [item.batch for item in self._suite.items]
        with progress.task(name, self._suite.tokens * len(network.blocks)) as advance:
            return network, final_states(network, batches, self._shelf, advance)

    def measure(self, checkpoint: Checkpoint) -> Quality:
        runs, items = [self._run(checkpoint, on_trial=True), *self._reference], self._suite.items
        with ExitStack() as stack:
            for network, _ in runs:
                stack.enter_context(network.holding(OUTER))
            total = sum(int(item.scored.sum()) for item in items)
            advance = stack.enter_context(progress.task("Scoring", total))
            rows = [
                score(item, [(network, stream[index]) for network, stream in runs], advance)
                for index, item in enumerate(items)
            ]
        runs[0][1].clear()
        return quality_of(self._suite, rows)
