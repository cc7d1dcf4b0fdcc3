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
from gqa_convert.runtime.hardware import has_fast_bf16
from gqa_convert.solver.refine import rate_factor
from gqa_convert.training import checkpoints
from gqa_convert.training.job import TrainJob, launched, make_accelerator
from gqa_convert.training.loss import TrainingLoss
from gqa_convert.training.models import kept_per_token, load_models
from gqa_convert.training.precision import use_bf16_matmuls

# Adam moves each weight by about the rate, so the rate is a share of the weights' size. A layer's
# output sums one such move for each input, so the share is this number over the width.
_RELATIVE_RATE = 1.0
_WARM_UP_STEPS = 10  # Adam's first moves are its largest, and can wipe out retrieval
_AIMED_STEPS = 2000
_MOST_WINDOWS_PER_STEP = 128
_TOKENS_PER_CHECK = 40_000
_MOST_CHECKS = 20
_SAVE_SECONDS = 600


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
        self.accelerator = accelerator = make_accelerator(job, models.student.dtype)
        self.rates = [
            config.learning_rate or _rate(weight, student.spec.hidden)
            for weight in models.trained.values()
        ]
        groups = [{"params": [weight]} for weight in models.trained.values()]
        self.adam = torch.optim.Adam(groups, betas=(0.9, 0.98), eps=1e-10, fused=True)
        dataset = job.dataset
        usual = min(len(dataset) // _AIMED_STEPS, _MOST_WINDOWS_PER_STEP)
        windows = (config.batch_tokens or 0) // dataset.plan.seq_len or max(
            usual, accelerator.num_processes
        )
        saved = checkpoints.read_state(job.folder)
        self.fresh, self.state = saved is None, saved or checkpoints.TrainState(windows)
        self.steps = math.ceil(len(dataset) / self.state.windows_per_step)
        self.teacher_hidden: list[torch.Tensor] = []
        if saved:
            self._resume()
        with accelerator.autocast():
            kept = config.activations.longest_kept(kept_per_token(models.student, probe))
        loss = TrainingLoss(models, config.distills, kept)
        self.loss, self.optimizer = accelerator.prepare(loss, self.adam)

    def _resume(self) -> None:
        """Load the saved weights. Saved figures from another suite are measured again first."""
        state, folder, digest = self.state, self.job.folder, self.job.suite.digest
        stale = state.suite != digest and self.accelerator.is_main_process
        best = state.best_step
        with _tensor_cores():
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
        with _stop_requests() as stop, _tensor_cores():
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
                loss, tokens = self.step()
                speed = tokens / (time.monotonic() - start)
                self.log({"loss": loss, "tokens_per_second": speed})
                advance(tokens, f"loss {loss:.3f}, {speed:,.0f} tokens/s")
                due = state.step % between == 0 or state.step == self.steps
                if not math.isfinite(loss):
                    state.stopped = "the loss was not finite"
                elif due:
                    self.validate()
                if stop.is_set():
                    accelerator.set_trigger()
                stopping = accelerator.check_trigger()
                if due or stopping or state.stopped or time.monotonic() - saved > _SAVE_SECONDS:
                    if accelerator.is_main_process:
                        checkpoints.save_state(self.job.folder, state, self.models, self.adam)
                    saved = time.monotonic()
                if stopping:
                    accelerator.wait_for_everyone()
                    raise KeyboardInterrupt
        for tracker in accelerator.trackers:
            tracker.finish()

    def step(self) -> tuple[float, int]:
        accelerator, state, dataset = self.accelerator, self.state, self.job.dataset
        first = state.step * state.windows_per_step
        batches = [
            dataset[i] for i in range(first, min(first + state.windows_per_step, len(dataset)))
        ]
        scored = max(sum(batch.scored for batch in batches), 1)
        own = batches[accelerator.process_index :: accelerator.num_processes]
        # Gradients are averaged over processes. One with no window still has to join that.
        scale = accelerator.num_processes / scored if own else 0.0
        total = torch.zeros((), device=accelerator.device)
        for batch in own or batches[:1]:
            last = not own or batch is own[-1]
            with nullcontext() if last else accelerator.no_sync(self.loss):
                surrogate, loss = self.loss(batch, scale)
                accelerator.backward(surrogate)
            total += loss.to(total.device) * scale
        norm = accelerator.clip_grad_norm_(self.models.trained.values(), 1.0)
        for group, rate in zip(self.adam.param_groups, self.rates, strict=True):
            group["lr"] = rate * min(
                rate_factor(state.step, self.steps), (state.step + 1) / _WARM_UP_STEPS
            )
        # fp16 overflows now and then by design, and its scaler skips those steps.
        sound = accelerator.scaler is not None or bool(norm.isfinite())
        if sound:
            self.optimizer.step()
        self.optimizer.zero_grad()
        tokens = sum(batch.tokens.numel() for batch in batches)
        state.step, state.tokens = state.step + 1, state.tokens + tokens
        return float(accelerator.reduce(total, "mean")) if sound else math.nan, tokens

    def validate(self) -> None:
        """Measure on held-out text, keep the best state, and stop a run that has diverged."""
        state = self.state
        if self.accelerator.is_main_process:
            quality = self.measure()
            metrics = checkpoints.metrics(quality)
            if not state.step:
                state.start_from(metrics, self.job.suite.digest)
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
        with self.accelerator.autocast():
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


def _rate(weight: torch.Tensor, hidden: int) -> float:
    # Biases may start at zero and gains near one, so vectors get the size of a usual matrix.
    size = float(weight.detach().square().mean().sqrt()) if weight.ndim > 1 else hidden**-0.5
    return float(_RELATIVE_RATE * size / hidden)


@contextmanager
def _tensor_cores() -> Iterator[None]:
    """Let a GPU train fp32 checkpoints in TF32, which has fp16's precision."""
    matmul = torch.backends.cuda.matmul
    earlier, matmul.fp32_precision = matmul.fp32_precision, "tf32"
    try:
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
