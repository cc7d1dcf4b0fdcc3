"""How long each kind of work takes, from a model's shapes and a machine's throughput.

Needs no torch. The counts of operations come from the code, and the counts of elementwise passes
from profiles; scripts/bench_estimates.py compares the result with real runs.
"""

import math
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass

lazy import torch

from gqa_convert.architectures.model import Model
from gqa_convert.architectures.spec import ModelSpec
from gqa_convert.plan import EvalLengths, validations
from gqa_convert.runtime.throughput import Throughput, measured_throughput
lazy from gqa_convert.runtime.hardware import compute_dtype, measuring_dtype

_START_SECONDS = 4  # importing torch and transformers
_WORTH_MEASURING = 30  # seconds
_DISK_BYTES = 10**9  # a second. A dry run writes nothing, so it cannot measure this
_BLOCK_VALUES, _ATTENTION_VALUES = 50, 20  # written for each token, in hidden sizes
_LOGIT_VALUES = 5  # written for each logit that is scored or sampled from
_BLOCK_CALLS = 160
_BATCH_TOKENS = 1024
_PROBE_TOKENS = 1028  # of the copied spans
_NEEDLE_CONTEXT = 2048  # shorter contexts take several windows to hold as many needles
_TRAINING_PASSES = 3.7  # the teacher's, the student's, and most of a backward pass
_SOLVER_FLOPS = 20  # for each layer, in cubes of the hidden size
_SOLVER_CALLS = 20_000
_STEP_VALUES, _STEP_CALLS = 20, 1000  # of refinement; the values are for each weight


@dataclass(frozen=True)
class Machine:
    name: str
    computing: Throughput  # in the type that the model learns and samples in
    measuring: Throughput
    solving: Throughput  # in fp32


@dataclass(frozen=True)
class Estimate:
    seconds: int
    machine: str


def estimate(model: Model, device: torch.device | None, work: Callable[[Costs], float]) -> Estimate:
    """Without a device, for commands that must not wait for torch, it assumes a usual CPU."""
    costs = Costs(model, _assumed_cpu())
    if device is not None and work(costs) >= _WORTH_MEASURING:
        costs = Costs(model, _measured(model, device))
    return Estimate(round(_START_SECONDS + work(costs)), costs.machine.name)


def copying(size: int) -> Estimate:
    return Estimate(math.ceil(size / _DISK_BYTES), f"a disk that writes {_DISK_BYTES / 1e9:g} GB/s")


def _assumed_cpu() -> Machine:
    cores = os.process_cpu_count() or 1
    speed = Throughput(4, cores * 1e11, cores * 6e10, cores * 1e9, cores**0.5 * 1e10, 5e5)
    return Machine(f"{cores} CPU cores", speed, speed, speed)


def _measured(model: Model, device: torch.device) -> Machine:
    stored = model.checkpoint.dtype
    dtypes = (compute_dtype(stored, device), measuring_dtype(stored, device), torch.float32)
    speeds = (measured_throughput(device, one, model.spec.head_dim) for one in dtypes)
    return Machine("this CPU" if device.type == "cpu" else "this GPU", *speeds)


class Costs:
    """Each method gives seconds. A converted model is taken to run as fast as its source."""

    def __init__(self, model: Model, machine: Machine) -> None:
        self.machine = machine
        self._model = model
        self._spec = spec = model.spec
        self._head = model.vocabulary * spec.hidden
        config, inside = model.checkpoint.config, f"{spec.family.blocks}."
        blocks = {k: v.numel for k, v in model.checkpoint.tensors.items() if k.startswith(inside)}
        self._stored = (sum(blocks.values()) or model.parameters - self._head) / spec.layers
        experts = sum(size for name, size in blocks.items() if ".experts." in name) / spec.layers
        used = config.get("num_experts_per_tok")
        every = config.get("num_experts") or config.get("num_local_experts")
        idle = 1 - used / every if isinstance(used, int) and isinstance(every, int) else 0
        self._active = self._stored - experts * idle  # the weights of a block that a token meets

    def _module(
        self, speed: Throughput, weights: float, values: int, tokens: float, length: int
    ) -> float:
        spec = self._spec
        each = (
            2 * weights / speed.flops
            + 2 * length * spec.heads * spec.head_dim / speed.attention_flops
            + values * spec.hidden / speed.values
        )
        return tokens * (each + _BLOCK_CALLS / max(length, _BATCH_TOKENS) / speed.calls)

    def _blocks(self, speed: Throughput, tokens: float, length: int) -> float:
        return self._spec.layers * self._module(speed, self._active, _BLOCK_VALUES, tokens, length)

    def _logits(self, speed: Throughput, tokens: float) -> float:
        scores = _LOGIT_VALUES * self._model.vocabulary / speed.values
        return tokens * (2 * self._head / speed.flops + scores)

    def reading_or_writing(self) -> float:
        return self._model.parameters * self._model.checkpoint.itemsize / _DISK_BYTES

    def _suite(self, speed: Throughput, lengths: EvalLengths) -> float:
        needles = _NEEDLE_CONTEXT * (lengths.context <= _NEEDLE_CONTEXT)
        long = lengths.context + min(needles, 7 * lengths.context)
        short = self._blocks(speed, lengths.held_out + _PROBE_TOKENS, lengths.seq_len)
        return short + self._blocks(speed, long, lengths.context)

    def check(self, lengths: EvalLengths, long_scored: int, passes: int, scorings: int) -> float:
        """A model makes a pass over the suite, unless it is cached. Its logits are always made."""
        speed = self.machine.measuring
        scored = lengths.held_out + min(long_scored, lengths.context) + _PROBE_TOKENS
        each = self._suite(speed, lengths) + self.reading_or_writing() / 2
        return passes * each + scorings * self._logits(speed, scored)

    def decoding(self, steps: float, rows: float, cached: float) -> float:
        """Each step reads every weight, and the cache of `cached` tokens for each row."""
        speed, spec = self.machine.computing, self._spec
        weights = (spec.layers * self._stored + self._head) * speed.itemsize
        cache = rows * cached * spec.cache_bytes_per_token(speed.itemsize)
        step = (weights + 2 * cache) / speed.bytes + spec.layers * _BLOCK_CALLS / speed.calls
        return steps * (step + self._blocks(speed, rows, 1) + self._logits(speed, rows))

    def sampling(self, rows: int, length: int, rows_at_once: int) -> float:
        if not (batches := math.ceil(rows / rows_at_once)):
            return 0
        decoding = self.decoding(batches * length, rows / batches, length / 2)
        return self.reading_or_writing() + decoding

    def fit(
        self,
        targets: Sequence[ModelSpec],
        tokens: int,
        length: int,
        epochs: int,
        repairs_drift: bool,
        batch_windows: int = 1,
    ) -> float:
        speed, exact, spec = self.machine.computing, self.machine.solving, self._spec
        streams = len(targets) + repairs_drift
        seconds = streams * self._blocks(speed, tokens, length) + self.reading_or_writing()
        for target in targets:
            weights = target.attention_parameters
            # The sensitivities, the refit and the held-out errors, and then forward and backward.
            passes = 3 + 3 * epochs
            layer = passes * self._module(speed, weights, _ATTENTION_VALUES, tokens, length)
            layer += (4 + 2 * epochs) * tokens * spec.hidden**2 / speed.flops  # refit, whitening
            layer += (2 * tokens + _SOLVER_FLOPS * spec.hidden) * spec.hidden**2 / exact.flops
            step = _STEP_VALUES * weights / speed.values + _STEP_CALLS / speed.calls
            layer += epochs * tokens / (length * batch_windows) * step + _SOLVER_CALLS / speed.calls
            seconds += spec.layers * layer
        return seconds

    def uptraining(self, tokens: float, length: int, validation: EvalLengths) -> float:
        speed = self.machine.computing
        forward = self._blocks(speed, tokens, length) + self._logits(speed, tokens)
        # One validation comes before the training, and the teacher's pass is made once.
        held, suite = validation.held_out, self._suite(speed, validation)
        later = validations(int(tokens), held + validation.context + _PROBE_TOKENS)
        scoring = 2 * self._logits(speed, held + min(held, validation.context) + _PROBE_TOKENS)
        checking = suite + (1 + later) * (suite + scoring)
        return _TRAINING_PASSES * forward + checking + 2 * self.reading_or_writing()

    def bench(self, context: int) -> float:
        """Of one model, at a short context and at this one: prefills, and then single steps."""
        prefills = self._blocks(self.machine.computing, 4 * 256, 256)
        return self.reading_or_writing() + prefills + self.decoding(24, 1, context / 2)
