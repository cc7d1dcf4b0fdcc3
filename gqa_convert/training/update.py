"""One update of the trained weights, whose windows the processes share out."""

import math
from contextlib import nullcontext
from functools import partial

import torch
from accelerate import Accelerator
from accelerate.utils import broadcast_object_list
from torch import Tensor

from gqa_convert.architectures.spec import ModelSpec
from gqa_convert.runtime.activations import Batch, like_batches, stacked
from gqa_convert.training.checkpoints import LOSS_SCALE, TrainState
from gqa_convert.training.job import TrainJob
from gqa_convert.training.loss import TrainingLoss
from gqa_convert.training.models import StudentTeacher, kept_per_token, projections
from gqa_convert.training.muon import step_units
from gqa_convert.training.optimizer import Optimizers, clip_gradients
from gqa_convert.training.precision import autocast
from gqa_convert.training.state_matching import states_are_comparable
from gqa_convert.training.token_clipping import clipped_modules

_UNIT_TOKENS = 2048
_LEAST_LOSS_SCALE = 2**-10
_STEPS_PER_DOUBLING = 100  # of the loss scale, after an overflow has lowered it


class Updater:
    def __init__(
        self,
        job: TrainJob,
        models: StudentTeacher,
        accelerator: Accelerator,
        probe: Tensor,
        after_fit: bool,
    ) -> None:
        config, spec, student = job.config, job.student.spec, models.student
        self._dataset, self._models, self._accelerator = job.dataset, models, accelerator
        units = self._step_units(spec) if after_fit else {}
        self.optimizers = Optimizers(models, units, spec, config.learning_rate, config.rate_share)
        with autocast(student):
            kept = models.root(partial(kept_per_token, student, probe))
        kept += after_fit * 4 * spec.layers * spec.hidden  # the gradients of the hidden states
        [kept] = broadcast_object_list([kept])  # all have to count the same passes
        # A CPU gains nothing from more than one window at a time.
        on_cpu = student.device.type == "cpu"
        self._batch_tokens = 0 if on_cpu else config.activations.batch_tokens(kept)
        longest = max(config.activations.longest_kept(kept), self._batch_tokens)
        clipped = clipped_modules(student.blocks, spec.family) if models.teacher else []
        matches = after_fit and models.teacher and states_are_comparable(student, models.teacher)
        self._loss = TrainingLoss(models, longest, clipped, bool(matches))
        self._sharded = config.sharded
        self._parallel = models.root if config.sharded else accelerator.prepare(models.root)

    def _step_units(self, spec: ModelSpec) -> dict[Tensor, Tensor]:
        """From the run's first windows and its input's weights, so a resumed run finds the same."""
        student, data = self._models.student, self._dataset
        layers = [layer for _, layer in projections(student.blocks, spec.family)]
        count = math.ceil(_UNIT_TOKENS / data.plan.seq_len)
        batches = [data[index] for index in data.indices("T")[:count]]
        units = self._models.root(partial(step_units, student, layers, batches))
        # Processes that differed in the last digit would drift apart.
        return {
            layer.weight: self._accelerator.reduce(unit, "mean")
            for layer, unit in zip(layers, units, strict=True)
        }

    def step(
        self, state: TrainState, steps: int, requests: list[bool]
    ) -> tuple[float, int, list[bool]]:
        """Returns the loss, the tokens, and for each of `requests` whether any process made it."""
        first = state.step * state.windows_per_step
        last = min(first + state.windows_per_step, len(self._dataset))
        batches = [self._dataset[index] for index in range(first, last)]
        half = self._models.student.dtype == torch.float16
        while True:
            mean = self._gradients(batches, state.loss_scale if half else 1.0)
            figures = torch.stack([mean, *(mean.new_full((), one) for one in requests)])
            # The device is read only here, so that it never waits for Python during a step.
            loss, *made = self._accelerator.reduce(figures, "mean").tolist()
            if math.isfinite(loss) or not half or state.loss_scale <= _LEAST_LOSS_SCALE:
                break
            # fp16 overflows now and then, and no window may be skipped for it.
            state.loss_scale /= 4
        if math.isfinite(loss):
            self.optimizers.step(state.step, steps)
        self.optimizers.zero_grad()
        tokens = sum(batch.tokens.numel() for batch in batches)
        state.step, state.tokens = state.step + 1, state.tokens + tokens
        if state.step % _STEPS_PER_DOUBLING == 0:
            state.loss_scale = min(2 * state.loss_scale, LOSS_SCALE)
        return loss, tokens, [share > 0 for share in made]

    def _gradients(self, batches: list[Batch], scale: float) -> Tensor:
        """Leaves the clipped gradient of the mean loss, which is NaN if that is not finite."""
        accelerator, passes = self._accelerator, self._passes(batches)
        self.optimizers.zero_grad()
        total = torch.zeros((), device=accelerator.device)
        for batch in passes:
            # To put off the sum over processes, each would have to keep whole gradients.
            sums = self._sharded or batch is passes[-1]
            with nullcontext() if sums else accelerator.no_sync(self._parallel):
                with autocast(self._models.student):
                    surrogate, loss = self._parallel(partial(self._loss, batch, scale))
                surrogate.backward()
            total += loss.to(total.device)
        # Gradients are averaged over processes.
        scored = max(sum(batch.scored for batch in batches), 1) / accelerator.num_processes
        norm = clip_gradients(list(self._models.trained.values()), scale * scored)
        mean: Tensor = total / scored + 0 * norm.to(total.device)
        return mean

    def _passes(self, batches: list[Batch]) -> list[Batch]:
        """This process's windows, stacked, and empty passes until it has as many as any other."""
        rank, count = self._accelerator.process_index, self._accelerator.num_processes
        shares = [batches[index::count] for index in range(count)]
        groups = [like_batches(share, lambda _: self._batch_tokens) for share in shares]
        passes = [stacked([shares[rank][one] for one in group]) for group in groups[rank]]
        tokens = batches[0].tokens[:1]
        while len(passes) < max(map(len, groups)):
            passes.append(Batch(tokens, mask=torch.zeros_like(tokens, dtype=torch.bool)))
        return passes
