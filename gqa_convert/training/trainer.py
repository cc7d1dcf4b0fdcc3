"""The training loop, on accelerate. Every process of a launch runs it."""

import json
import math
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from accelerate import PartialState
from accelerate.utils import broadcast_object_list

from gqa_convert import progress
from gqa_convert.evaluation.scores import score
from gqa_convert.evaluation.summary import quality_of
from gqa_convert.results import Quality
from gqa_convert.runtime.activations import Batch, like_batches, stacked
from gqa_convert.runtime.cpu_attention import attention_by_products
from gqa_convert.runtime.cpu_products import onednn_products
from gqa_convert.runtime.hardware import has_fast_bf16
from gqa_convert.training import checkpoints
from gqa_convert.training.job import TrainJob, launched, make_accelerator
from gqa_convert.training.loss import TrainingLoss
from gqa_convert.training.models import kept_per_token, load_models
from gqa_convert.training.optimizer import clip_gradients, make_adam, set_rates
from gqa_convert.training.precision import autocast, use_bf16_matmuls
from gqa_convert.training.token_clipping import clipped_modules

_TOKENS_PER_CHECK = 40_000
_MOST_CHECKS = 20
_SAVE_SECONDS = 600
_LEAST_LOSS_SCALE = 2**-10
_STEPS_PER_DOUBLING = 100  # of the loss scale, after an overflow has lowered it


class Trainer:
    def __init__(self, job: TrainJob) -> None:
        self.job, config = job, job.config
        student, teacher, device = job.student, job.teacher, config.device
        if launched() and device.type == "cuda":
            device = PartialState().device
        self.models = models = load_models(
            student, teacher, config.train, device, config.weight_share
        )
        probe = job.suite.items[0].batch.tokens
        if device.type == "cpu" and models.student.dtype == torch.float32 and has_fast_bf16(device):
            use_bf16_matmuls(models, probe)
        self.accelerator = accelerator = make_accelerator(job)
        self.adam = make_adam(models.trained, student.spec, config.learning_rate, config.rate_share)
        saved = checkpoints.read_state(job.folder)
        self.fresh = saved is None
        self.state = saved or checkpoints.TrainState(config.windows_per_step)
        self.steps = job.dataset.plan.steps(self.state.windows_per_step)
        self.teacher_hidden: list[torch.Tensor] = []
        # A held-out loss and a held-out KL of the same text cannot be compared.
        self.yardstick = job.suite.digest + ("" if teacher else " loss")
        if saved:
            self._resume()
        with autocast(models.student):
            kept = kept_per_token(models.student, probe)
        # A CPU gains nothing from more than one window at a time.
        self.batch_tokens = 0 if device.type == "cpu" else config.activations.batch_tokens(kept)
        longest = max(config.activations.longest_kept(kept), self.batch_tokens)
        clipped = clipped_modules(models.student.blocks, student.spec.family) if teacher else []
        self.loss = accelerator.prepare(TrainingLoss(models, longest, clipped))

    def _resume(self) -> None:
        """Load the saved weights. Saved figures from another suite are measured again first."""
        state, folder, digest = self.state, self.job.folder, self.yardstick
        stale = state.suite != digest and self.accelerator.is_main_process
        best = state.best_step
        with _fast_products(self.models.student.device):
            if stale:
                state.start_from(checkpoints.metrics(self.measure()), digest)
                if best:
                    checkpoints.load_best(folder, best, self.models)
                    state.take_if_best(best, self.measure())
            checkpoints.load_weights(folder, self.models, self.adam)
            # No validation is left to judge the last state of a run that has ended.
            if stale and state.stopped is None and state.step == self.steps != best:
                self._keep_if_best(self.measure())

    def _keep_if_best(self, quality: Quality) -> None:
        if self.state.take_if_best(self.state.step, quality):
            checkpoints.save_best(self.job.folder, self.state.step, self.models)

    def train(self) -> tuple[checkpoints.TrainState, int]:
        """Returns where the run ended, and the steps that it was to take."""
        with _stop_requests() as stop, _fast_products(self.models.student.device):
            self._run(stop)
        return self.state, self.steps

    def _run(self, stop: threading.Event) -> None:
        state, accelerator, total = self.state, self.accelerator, self.job.dataset.plan.total
        accelerator.init_trackers("gqa-convert")
        if accelerator.is_main_process:
            with (self.job.folder / checkpoints.LOG).open("ab") as log:
                log.truncate(state.log_bytes)
        if self.fresh:
            self.validate()
        checks = min(max(total // _TOKENS_PER_CHECK, 2), _MOST_CHECKS)
        checks = min(checks, max(total // self.job.suite.tokens, 1))
        between, saved = math.ceil(self.steps / checks), time.monotonic()
        with progress.task("Uptraining", total, state.tokens) as advance:
            while state.step < self.steps and state.stopped is None:
                start = time.monotonic()
                loss, tokens, stopping = self.step(stop.is_set())
                speed = tokens / (time.monotonic() - start)
                self.log({"loss": loss, "tokens_per_second": speed})
                advance(tokens, f"loss {loss:.3f}, {speed:,.0f} tokens/s")
                due = state.step % between == 0 or state.step == self.steps
                if not math.isfinite(loss):
                    state.stopped = "the loss was not finite"
                elif due:
                    self.validate()
                # Several processes must agree, which they do at their next step.
                stopping |= stop.is_set() and accelerator.num_processes == 1
                if due or stopping or state.stopped or time.monotonic() - saved > _SAVE_SECONDS:
                    if accelerator.is_main_process:
                        checkpoints.save_state(self.job.folder, state, self.models, self.adam)
                    saved = time.monotonic()
                if stopping:
                    accelerator.wait_for_everyone()
                    raise KeyboardInterrupt
        for tracker in accelerator.trackers:
            tracker.finish()

    def step(self, stop: bool) -> tuple[float, int, bool]:
        """Returns the loss, the tokens, and whether any process was asked to stop."""
        state, dataset = self.state, self.job.dataset
        first = state.step * state.windows_per_step
        last = min(first + state.windows_per_step, len(dataset))
        batches = [dataset[index] for index in range(first, last)]
        half = self.models.student.dtype == torch.float16
        while True:
            loss, stop = self._gradients(batches, state.loss_scale if half else 1.0, stop)
            if math.isfinite(loss) or not half or state.loss_scale <= _LEAST_LOSS_SCALE:
                break
            # fp16 overflows now and then, and no window may be skipped for it.
            state.loss_scale /= 4
        if math.isfinite(loss):
            set_rates(self.adam, state.step, self.steps)
            self.adam.step()
        self.adam.zero_grad()
        tokens = sum(batch.tokens.numel() for batch in batches)
        state.step, state.tokens = state.step + 1, state.tokens + tokens
        if state.step % _STEPS_PER_DOUBLING == 0:
            state.loss_scale = min(2 * state.loss_scale, checkpoints.LOSS_SCALE)
        return loss, tokens, stop

    def _gradients(self, batches: list[Batch], scale: float, stop: bool) -> tuple[float, bool]:
        """Leaves the clipped gradient of the mean loss, which is NaN if that is not finite."""
        accelerator, weights = self.accelerator, list(self.models.trained.values())
        own = batches[accelerator.process_index :: accelerator.num_processes]
        groups = like_batches(own, lambda _: self.batch_tokens)
        # Gradients are averaged over processes. One with no window still has to join that.
        passes = [stacked([own[one] for one in group]) for group in groups] or batches[:1]
        self.adam.zero_grad()
        total = torch.zeros((), device=accelerator.device)
        for batch in passes:
            with nullcontext() if batch is passes[-1] else accelerator.no_sync(self.loss):
                with autocast(self.models.student):
                    surrogate, loss = self.loss(batch, scale * bool(own))
                surrogate.backward()
            total += loss.to(total.device) * bool(own)
        scored = max(sum(batch.scored for batch in batches), 1) / accelerator.num_processes
        norm = clip_gradients(weights, scale * scored).to(total.device)
        # The device is read only here, so that it never waits for Python during a step.
        figures = torch.stack([total / scored + 0 * norm, total.new_full((), stop)])
        loss, stopping = accelerator.reduce(figures, "mean").tolist()
        return loss, stopping > 0

    def validate(self) -> None:
        """Measure on held-out text, keep the best state, and stop a run that has diverged."""
        state = self.state
        if self.accelerator.is_main_process:
            quality = self.measure()
            metrics = checkpoints.metrics(quality)
            if not state.step:
                state.start_from(metrics, self.yardstick)
            elif checkpoints.has_diverged(metrics, state.first):
                state.stopped = "it diverged"
            else:
                self._keep_if_best(quality)
            names = (
                "kl",
                "perplexity",
                "long_perplexity",
                "copy_accuracy",
                "needle_accuracy",
                "stop_probability",
            )
            figures = {name: getattr(quality, name) for name in names}
            self.log({f"held_out_{name}": one for name, one in figures.items() if one is not None})
        state.stopped = broadcast_object_list([state.stopped])[0]

    @torch.no_grad()
    def measure(self) -> Quality:
        suite, student, teacher = self.job.suite, self.models.student, self.models.teacher
        rows = []
        with autocast(student), attention_by_products(student.device, student.dtype):
            if teacher and not self.teacher_hidden:
                self.teacher_hidden = [
                    teacher.final_hidden(item.batch.tokens, None) for item in suite.items
                ]
            for index, item in enumerate(suite.items):
                states = [(student, student.final_hidden(item.batch.tokens, None))]
                rows.append(
                    score(
                        item, states + ([(teacher, self.teacher_hidden[index])] if teacher else [])
                    )
                )
        return quality_of(suite, rows)

    def log(self, figures: dict[str, float]) -> None:
        if self.accelerator.is_main_process:
            self.accelerator.log(figures, step=self.state.step)
            line: dict[str, Any] = {"step": self.state.step, "tokens": self.state.tokens}
            line |= {name: one if math.isfinite(one) else None for name, one in figures.items()}
            with (self.job.folder / checkpoints.LOG).open("a", encoding="utf-8") as log:
                log.write(json.dumps(line) + "\n")


@contextmanager
def _fast_products(device: torch.device) -> Iterator[None]:
    """Let a GPU train fp32 checkpoints in TF32, which has fp16's precision."""
    matmul = torch.backends.cuda.matmul
    earlier, matmul.fp32_precision = matmul.fp32_precision, "tf32"
    try:
        with onednn_products(device):
            yield
    finally:
        matmul.fp32_precision = earlier


@contextmanager
def _stop_requests() -> Iterator[threading.Event]:
    """Let Ctrl-C and SIGTERM wait for the end of the step, where the state can be saved."""
    stop = threading.Event()
    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                stack.callback(signal.signal, number, signal.signal(number, lambda *_: stop.set()))
        yield stop
    if stop.is_set():
        raise KeyboardInterrupt
