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
from gqa_convert.checkpoint.source import open_source
from gqa_convert.families.model import open_model
from gqa_convert.heads.refine import rate_factor
from gqa_convert.measure.scores import score
from gqa_convert.measure.summary import quality_of
from gqa_convert.results import Quality
from gqa_convert.runner.hardware import has_fast_bf16, pick_device
from gqa_convert.training import selection, state
from gqa_convert.training.acceleration import make_accelerator
from gqa_convert.training.activations import kept_per_token
from gqa_convert.training.objective import Objective
from gqa_convert.training.pair import load_pair
from gqa_convert.training.precision import narrow
from gqa_convert.training.task import Task, launched

# Adam moves each weight by about the rate, so the rate is a share of the weights' size. A layer's
# output sums one such move for each input, so the share is this number over the width.
_RELATIVE_RATE = 1.0
_WARM_UP_STEPS = 10  # Adam's first moves are its largest, and can wipe out retrieval
_AIMED_STEPS = 2000
_MOST_WINDOWS_PER_STEP = 128
_TOKENS_PER_CHECK = 40_000
_MOST_CHECKS = 20
_SAVE_SECONDS = 600


def train(task: Task) -> tuple[state.Position, int]:
    """Returns where the run ended, and the steps that it was to take."""
    run = _Run(task)
    with _stop_requests() as stop, _tensor_cores():
        run.finish(stop)
    return run.position, run.steps


class _Run:
    def __init__(self, task: Task) -> None:
        self.task, settings = task, task.settings
        student = open_model(open_source(task.student)).fetched()
        teacher = open_model(open_source(task.teacher)).fetched() if task.teacher else None
        device = pick_device(settings.device)
        if launched() and device.type == "cuda":
            device = PartialState().device
        self.pair = pair = load_pair(student, teacher, settings.train, device, task.weight_share)
        probe = task.suite.items[0].batch.tokens
        if device.type == "cpu" and pair.student.dtype == torch.float32 and has_fast_bf16(device):
            narrow(pair, probe)
        self.accelerator = accelerator = make_accelerator(task, device, pair.student.dtype)
        self.rates = [
            settings.learning_rate or _rate(weight, student.layout.hidden)
            for weight in pair.trained.values()
        ]
        groups = [{"params": [weight]} for weight in pair.trained.values()]
        self.adam = torch.optim.Adam(groups, betas=(0.9, 0.98), eps=1e-10, fused=True)
        mixture = task.mixture
        usual = min(len(mixture) // _AIMED_STEPS, _MOST_WINDOWS_PER_STEP)
        windows = (settings.batch_tokens or 0) // mixture.seq_len or max(
            usual, accelerator.num_processes
        )
        saved = state.load_state(task.folder, pair, self.adam)
        self.fresh, self.position = saved is None, saved or state.Position(windows)
        self.steps = math.ceil(len(mixture) / self.position.windows_per_step)
        with accelerator.autocast():
            kept = task.allowance.longest_kept(kept_per_token(pair.student, probe))
        objective = Objective(pair, settings.loss == "distill", kept)
        self.objective, self.optimizer = accelerator.prepare(objective, self.adam)
        self.taught: list[torch.Tensor] = []

    def finish(self, stop: threading.Event) -> None:
        position, accelerator, total = self.position, self.accelerator, self.task.mixture.total
        accelerator.init_trackers("gqa-convert")
        if accelerator.is_main_process:
            with (self.task.folder / state.LOG).open("ab") as log:
                log.truncate(position.log_bytes)
        if self.fresh:
            self.check()
        checks = min(max(total // _TOKENS_PER_CHECK, 2), _MOST_CHECKS)
        checks = min(checks, max(total // self.task.suite.tokens, 1))
        between, saved = math.ceil(self.steps / checks), time.monotonic()
        with progress.task("Uptraining", total, position.tokens) as advance:
            while position.step < self.steps and position.stopped is None:
                start = time.monotonic()
                loss, tokens = self.step()
                speed = tokens / (time.monotonic() - start)
                self.log({"loss": loss, "tokens_per_second": speed})
                advance(tokens, f"loss {loss:.3f}, {speed:,.0f} tokens/s")
                due = position.step % between == 0 or position.step == self.steps
                if not math.isfinite(loss):
                    position.stopped = "the loss was not finite"
                elif due:
                    self.check()
                if stop.is_set():
                    accelerator.set_trigger()
                stopping = accelerator.check_trigger()
                if due or stopping or position.stopped or time.monotonic() - saved > _SAVE_SECONDS:
                    if accelerator.is_main_process:
                        state.save_state(self.task.folder, position, self.pair, self.adam)
                    saved = time.monotonic()
                if stopping:
                    accelerator.wait_for_everyone()
                    raise KeyboardInterrupt
        for tracker in accelerator.trackers:
            tracker.finish()

    def step(self) -> tuple[float, int]:
        accelerator, position, mixture = self.accelerator, self.position, self.task.mixture
        first = position.step * position.windows_per_step
        batches = [
            mixture[i] for i in range(first, min(first + position.windows_per_step, len(mixture)))
        ]
        scored = sum(batch.tokens[:, 1:].numel() for batch in batches)
        own = batches[accelerator.process_index :: accelerator.num_processes]
        # Gradients are averaged over processes. One with no window still has to join that.
        scale = accelerator.num_processes / scored if own else 0.0
        total = torch.zeros((), device=accelerator.device)
        for batch in own or batches[:1]:
            last = not own or batch is own[-1]
            with nullcontext() if last else accelerator.no_sync(self.objective):
                surrogate, loss = self.objective(batch, scale)
                accelerator.backward(surrogate)
            total += loss.to(total.device) * scale
        norm = accelerator.clip_grad_norm_(self.pair.trained.values(), 1.0)
        for group, rate in zip(self.adam.param_groups, self.rates, strict=True):
            group["lr"] = rate * min(
                rate_factor(position.step, self.steps), (position.step + 1) / _WARM_UP_STEPS
            )
        # fp16 overflows now and then by design, and its scaler skips those steps.
        sound = accelerator.scaler is not None or bool(norm.isfinite())
        if sound:
            self.optimizer.step()
        self.optimizer.zero_grad()
        tokens = sum(batch.tokens.numel() for batch in batches)
        position.step, position.tokens = position.step + 1, position.tokens + tokens
        return float(accelerator.reduce(total, "mean")) if sound else math.nan, tokens

    def check(self) -> None:
        """Measure on held-out text, keep the best state, and stop a run that has diverged."""
        position = self.position
        if self.accelerator.is_main_process:
            quality = self.measure()
            standing = selection.standing(quality)
            if not position.step:
                position.first, position.best_score = standing, standing.score
            elif selection.has_diverged(standing, position.first):
                position.stopped = "it diverged"
            elif standing.score < position.best_score and selection.holds_up(
                standing, position.first, len(quality.needles)
            ):
                position.best_step, position.best_score = position.step, standing.score
                state.save_best(self.task.folder, position.step, self.pair)
            names = ("kl", "perplexity", "long_perplexity", "copy_accuracy", "needle_accuracy")
            figures = {name: getattr(quality, name) for name in names}
            self.log({f"held_out_{name}": one for name, one in figures.items() if one is not None})
        position.stopped = broadcast_object_list([position.stopped])[0]

    @torch.no_grad()
    def measure(self) -> Quality:
        suite, student, teacher = self.task.suite, self.pair.student, self.pair.teacher
        rows = []
        with self.accelerator.autocast():
            if teacher and not self.taught:
                self.taught = [
                    teacher.final_hidden(item.batch.tokens, None) for item in suite.items
                ]
            for index, item in enumerate(suite.items):
                states = [(student, student.final_hidden(item.batch.tokens, None))]
                rows.append(
                    score(item, states + ([(teacher, self.taught[index])] if teacher else []))
                )
        return quality_of(suite, rows)

    def log(self, figures: dict[str, float]) -> None:
        if self.accelerator.is_main_process:
            self.accelerator.log(figures, step=self.position.step)
            line: dict[str, Any] = {"step": self.position.step, "tokens": self.position.tokens}
            line |= {name: one if math.isfinite(one) else None for name, one in figures.items()}
            with (self.task.folder / state.LOG).open("a", encoding="utf-8") as log:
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
