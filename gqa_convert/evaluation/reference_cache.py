"""A reference's hidden states and task scores, which a later job need not compute again."""

import json
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property, partial

import torch
from torch import Tensor

from gqa_convert.architectures.model import Model
from gqa_convert.checkpoint.documents import digest
from gqa_convert.checkpoint.tensor_cache import TensorCache
from gqa_convert.checkpoint.tensors import ComputedTensor, held
from gqa_convert.errors import GqaError
from gqa_convert.evaluation.suite import EvalBatch, EvalSuite
from gqa_convert.evaluation.tasks import Task, TaskOutcomes
from gqa_convert.runtime.activations import ActivationCache
from gqa_convert.runtime.cpu_attention import products_are_faster
from gqa_convert.runtime.hardware import compute_dtype
from gqa_convert.version import versions


class ReferenceCache:
    """A reference always runs with an unquantised KV cache, so no key names a cache type."""

    def __init__(self, reference: Model, device: torch.device) -> None:
        self._reference = reference
        self._device = device
        self._files = TensorCache()

    @cached_property
    def _computation(self) -> str:
        """All that decides the numbers, other than the input."""
        source, device = self._reference.source, self._device
        # `contents` trusts a Hub commit, but its files can be edited where they are cached.
        store = source.store
        edits = [(store.folder / name).stat().st_mtime_ns for name in source.shards if store.commit]
        kernels = (
            (torch.cuda.get_device_capability(device), torch.backends.cuda.matmul.fp32_precision)
            if device.type == "cuda"
            else (
                torch.backends.cpu.get_cpu_capability(),
                products_are_faster(device, torch.bfloat16),
            )
        )
        dtype = compute_dtype(self._reference.checkpoint.dtype, device)
        software = versions("torch", "transformers")
        return digest(source.contents, source.config, edits, str(dtype), kernels, software)

    def _states_key(self, suite: EvalSuite, dtype: torch.dtype) -> str:
        return self._quick_key(suite) + digest(self._computation, str(dtype), suite.digest)

    def _quick_key(self, suite: EvalSuite) -> str:
        return digest(self._reference.source.identity, self._device.type, suite.digest)

    def likely_has_states(self, suite: EvalSuite) -> bool:
        """Without reading every weight, which a dry run cannot wait for."""
        return self._files.has_key_starting(self._quick_key(suite))

    def load_states(self, suite: EvalSuite, dtype: torch.dtype, into: ActivationCache) -> bool:
        """The last block's outputs, which are zero wherever they predict no scored token."""
        with suppress(OSError, GqaError):
            if found := self._files.get(self._states_key(suite, dtype)):
                for index, item in enumerate(suite.items):
                    rows = found[str(index)].load()
                    states = rows.new_zeros(*item.scored.shape, rows.shape[1])
                    states[item.predicting] = rows
                    into[index] = states.to(self._device)
                return True
        return False

    def save_states(self, suite: EvalSuite, dtype: torch.dtype, states: ActivationCache) -> None:
        def rows(index: int, item: EvalBatch) -> Tensor:
            return states[index].cpu()[item.predicting]

        like = held(states.like(0))
        tensors = {
            str(index): ComputedTensor(
                like.dtype, (int(item.predicting.sum()), like.shape[-1]), partial(rows, index, item)
            )
            for index, item in enumerate(suite.items)
        }
        self._files.put(self._states_key(suite, dtype), tensors)

    def _outcomes_key(self, task: Task) -> str:
        # The tokenizer's files and the generation config, which a user may also edit in place.
        companions = self._reference.source.companions_hash
        software = versions("lm_eval", "tokenizers")
        return digest(self._computation, companions, task.contents, software)

    def load_outcomes(self, task: Task) -> list[TaskOutcomes] | None:
        with suppress(OSError, GqaError):
            if found := self._files.get(self._outcomes_key(task)):
                rows = [(json.loads(label), one.load().tolist()) for label, one in found.items()]
                return [
                    TaskOutcomes(name, metric, values, accuracy)
                    for (name, metric), (accuracy, *values) in rows
                ]
        return None

    def save_outcomes(self, task: Task, outcomes: Sequence[TaskOutcomes]) -> None:
        tensors = {
            json.dumps([one.name, one.metric]): held(
                torch.tensor([one.accuracy, *one.values], dtype=torch.float64)
            )
            for one in outcomes
        }
        self._files.put(self._outcomes_key(task), tensors)
