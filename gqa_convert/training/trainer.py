"""The training loop, on accelerate. Every process of a launch runs it."""

import json
import math
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from accelerate import PartialState
from accelerate.utils import broadcast_object_list

from gqa_convert import progress
from gqa_convert.evaluation.scores import score
from gqa_convert.evaluation.summary import quality_of
from gqa_convert.plan import validations
from gqa_convert.results import Quality
from gqa_convert.runtime.cpu_attention import attention_by_products
from gqa_convert.runtime.cpu_products import onednn_products
from gqa_convert.runtime.denormals import without_denormals
from gqa_convert.runtime.hardware import has_fast_bf16
from gqa_convert.training import checkpoints
from gqa_convert.training.job import TrainJob, launched, make_accelerator, processes
from gqa_convert.training.models import load_models
from gqa_convert.training.precision import autocast, rounded_as_saved, use_bf16_matmuls
from gqa_convert.training.update import Updater

_SAVE_SECONDS = 600
_LOGGED = (
    "kl",
    "perplexity",
    "long_perplexity",
    "copy_accuracy",
    "needle_accuracy",
    "stop_probability",
)


class Trainer:
    def __init__(self, job: TrainJob) -> None:
        self.job, config = job, job.config
        student, teacher, device = job.student, job.teacher, config.device
        if launched() and device.type == "cuda":
            device = PartialState().device
        self.models = models = load_models(
            student, teacher, config.train, device, config.weight_share, config.sharded
        )
        probe = job.suite.items[0].batch.tokens
        in_fp32 = device.type == "cpu" and models.student.dtype == torch.float32
        if config.sharded:
            progress.note(f"The trained weights are sharded over {processes()} processes.")
        elif in_fp32 and has_fast_bf16(device):
            use_bf16_matmuls(models, probe)
        self.accelerator = make_accelerator(job)
        saved = checkpoints.read_state(job.folder)
        self.fresh = saved is None
        self.state = saved or checkpoints.TrainState(
            config.windows_per_step, after_fit=config.after_fit
        )
        with _fast_products(device):
            self.updater = Updater(job, models, self.accelerator, probe, self.state.after_fit)
        self.steps = job.dataset.plan.steps(self.state.windows_per_step)
        self.teacher_hidden: list[torch.Tensor] = []
        # A held-out loss and a held-out KL of the same text cannot be compared.
        self.yardstick = job.suite.digest + ("" if teacher else " loss")
        if saved:
            self._resume()

    def _resume(self) -> None:
        """Load the saved weights. Saved figures from another suite are measured again first."""
        state, folder, digest = self.state, self.job.folder, self.yardstick
        stale = state.suite != digest
        best = state.best_step
        with _fast_products(self.models.student.device):
            if stale:
                state.start_from(checkpoints.metrics(self.measure()), digest)
                if best:
                    checkpoints.load_best(folder, best, self.models)
                    state.take_if_best(best, self.measure())
            checkpoints.load_weights(folder, self.models, self.updater.optimizers)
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
        checks = validations(total, self.job.suite.tokens)
        between, saved = math.ceil(self.steps / checks), time.monotonic()
        with progress.task("Uptraining", total, state.tokens) as advance:
            while state.step < self.steps and state.stopped is None:
                start = time.monotonic()
                requests = [stop.is_set(), start - saved > _SAVE_SECONDS]
                loss, tokens, (stopping, overdue) = self.updater.step(state, self.steps, requests)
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
                if due or overdue or stopping or state.stopped:
                    checkpoints.save_state(
                        self.job.folder, state, self.models, self.updater.optimizers
                    )
                    saved = time.monotonic()
                if stopping:
                    accelerator.wait_for_everyone()
                    raise KeyboardInterrupt
        for tracker in accelerator.trackers:
            tracker.finish()

    def validate(self) -> None:
        """Measure on held-out text, keep the best state, and stop a run that has diverged."""
        state, quality = self.state, self.measure()
        metrics = checkpoints.metrics(quality)
        if not state.step:
            state.start_from(metrics, self.yardstick)
        elif checkpoints.has_diverged(metrics, state.first):
            state.stopped = "it diverged"
        else:
            self._keep_if_best(quality)
        figures = {name: getattr(quality, name) for name in _LOGGED}
        self.log({f"held_out_{name}": one for name, one in figures.items() if one is not None})

    @torch.no_grad()
    def measure(self) -> Quality:
        """Every process gets the first one's figures, and so decides as it does."""
        found = None
        if self.accelerator.is_main_process or self.job.config.sharded:
            with rounded_as_saved(self.models):
                found = self.models.root(self._quality)
        quality: Quality = broadcast_object_list([found])[0]
        return quality

    def _quality(self) -> Quality:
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
        with onednn_products(device), without_denormals(device):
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
