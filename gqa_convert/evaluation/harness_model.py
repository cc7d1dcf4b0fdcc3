"""Our model and tokenizer as lm-evaluation-harness sees a model, so it never loads one itself."""

import logging
import random
import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stderr
from io import StringIO
from typing import Any

import numpy
import torch
from lm_eval.defaults import DEFAULT_OTHER_SEED, DEFAULT_RANDOM_SEED
from lm_eval.models.huggingface import HFLM
from torch.nn.utils.rnn import pad_sequence

from gqa_convert import progress
from gqa_convert.architectures.model import Model
from gqa_convert.architectures.stock import quiet
from gqa_convert.checkpoint.documents import read_object
from gqa_convert.data.tokenizer import Tokenizer
from gqa_convert.errors import RefusedError
from gqa_convert.evaluation.scores import score
from gqa_convert.evaluation.suite import EvalBatch
from gqa_convert.runtime.activations import Batch
from gqa_convert.runtime.lazy_model import LazyModel
from gqa_convert.runtime.placement import whole
from gqa_convert.runtime.quantised_cache import quantise_cache

_BATCH_TOKENS = {"cpu": 1024, "cuda": 8192}
_GENERATED_TOGETHER = {"cpu": 1, "cuda": 8}
_GENERATION = "generation_config.json"
# Other settings can name code, or a cache that would be compiled.
_DECODING = ("eos_token_id", "repetition_penalty", "no_repeat_ngram_size", "top_k", "top_p")

Tokens = tuple[int, ...]


@contextmanager
def harness_defaults() -> Iterator[None]:
    """The seeds of the harness's own command, without its log, its bars or a lasting effect."""
    logger = logging.getLogger("lm_eval")
    level, ours, numpys = logger.level, random.getstate(), numpy.random.get_state()
    logger.setLevel(logging.ERROR)
    random.seed(DEFAULT_RANDOM_SEED)
    numpy.random.seed(DEFAULT_OTHER_SEED)
    try:
        with torch.random.fork_rng(devices=[]), quiet(), redirect_stderr(StringIO()):
            torch.default_generator.manual_seed(DEFAULT_OTHER_SEED)
            yield
    finally:
        logger.setLevel(level)
        random.setstate(ours)
        numpy.random.set_state(numpys)


class HarnessModel(HFLM):  # type: ignore[misc]
    def __init__(self, model: Model, device: torch.device, cache_dtype: str | None) -> None:
        self._label, self._stderr = f"Tasks, {model.source.name}", sys.stderr
        network = LazyModel(model.as_saved, device, allow_nonfinite=True)
        self._network, store = quantise_cache(network, cache_dtype), model.source.store
        module = whole(network)
        settings = read_object(store.file(_GENERATION)) if _GENERATION in store.names else {}
        for key in settings.keys() & _DECODING:
            setattr(module.generation_config, key, settings[key])
        tokenizer, together = Tokenizer(model.source).backend, _GENERATED_TOGETHER[device.type]
        with harness_defaults():
            super().__init__(module, backend="causal", tokenizer=tokenizer, batch_size=together)

    @contextmanager
    def _progress(self, total: int) -> Iterator[progress.Advance]:
        with redirect_stderr(self._stderr), progress.task(self._label, total) as advance:
            yield advance

    def generate_until(self, requests: list[Any], disable_tqdm: bool = True) -> list[str]:
        replies: list[str] = []
        with self._progress(len(requests)) as advance:
            for first in range(0, len(requests), self.batch_size):
                part = requests[first : first + self.batch_size]
                replies += super().generate_until(part, disable_tqdm=True)
                advance(len(part))
        return replies

    @torch.no_grad()
    def _loglikelihood_tokens(
        self, requests: Sequence[tuple[Any, list[int], list[int]]], *_: Any, **__: Any
    ) -> list[tuple[float, bool]]:
        """The method that the harness has each backend supply.

        Unlike its own, this one batches by tokens and makes logits only where they are scored.
        """
        rows, sharing = [], defaultdict(list)
        for index, (_texts, context, continuation) in enumerate(requests):
            if not context or not 0 < len(continuation) <= self.max_length:
                raise RefusedError(
                    f"A task's answer has {len(continuation):,} tokens after {len(context):,}.",
                    f"Give a prompt, and an answer of 1 to {self.max_length:,} tokens.",
                )
            rows.append((context + continuation)[-self.max_length - 1 :])
            # Choices of one token need the same pass.
            sharing[tuple(rows[-1][:-1])].append(index)
        inputs = sorted(sharing, key=len, reverse=True)
        answers: dict[int, tuple[float, bool]] = {}
        with self._progress(sum(map(len, inputs))) as advance:
            while inputs:
                count = max(_BATCH_TOKENS[self._network.device.type] // len(inputs[0]), 1)
                batch, inputs = inputs[:count], inputs[count:]
                owners = [(n, index) for n, one in enumerate(batch) for index in sharing[one]]
                wanted = [(n, rows[index], len(requests[index][2])) for n, index in owners]
                found = self._scored(batch, wanted)
                answers |= {index: one for (_n, index), one in zip(owners, found, strict=True)}
                advance(sum(map(len, batch)))
        return [answers[index] for index in range(len(requests))]

    def _scored(
        self, inputs: list[Tokens], wanted: list[tuple[int, list[int], int]]
    ) -> list[tuple[float, bool]]:
        """`wanted` holds the number of an input, its tokens and one more, and how many to score."""
        owners, rows, counts = zip(*wanted, strict=True)
        # Padding on the right is harmless: nothing that is scored can see it.
        fed, tokens = (pad_sequence([*map(torch.tensor, x)], True) for x in (inputs, rows))
        ends, place = torch.tensor([*map(len, rows)])[:, None], torch.arange(tokens.shape[1])
        scored = (place >= ends - torch.tensor(counts)[:, None]) & (place < ends)
        hidden = self._network.final_hidden(fed, None)[list(owners)]
        [scores] = score(EvalBatch("windows", Batch(tokens), scored), [(self._network, hidden)])
        likelihood = -scores.nll.sum(1)
        greedy = ((scores.guess == tokens) | ~scored).all(1) & likelihood.isfinite()
        return list(zip(likelihood.tolist(), greedy.tolist(), strict=True))
