"""A training run from its plan to its output: memory, text, the loop and the written model."""

import shutil
from dataclasses import dataclass, replace

import torch
from accelerate.utils import broadcast_object_list
from safetensors.torch import load_file
from torch import Tensor

from gqa_convert import plan, progress
from gqa_convert.checkpoint.header import read_header
from gqa_convert.checkpoint.manifest import Manifest, Step, manifest_of
from gqa_convert.checkpoint.tensors import Checkpoint, held
from gqa_convert.checkpoint.work import Work
from gqa_convert.checkpoint.writer import write_file
from gqa_convert.errors import RefusedError
from gqa_convert.families.layout import Layout
from gqa_convert.families.model import Model
from gqa_convert.measure.suite import build_suite
from gqa_convert.recipe import Convert, Uptrain
from gqa_convert.results import Needs, TrainingSummary
from gqa_convert.runner import hardware
from gqa_convert.text.mixture import Mixture, cycle_for, natural_tokens
from gqa_convert.text.sampling import Samples
from gqa_convert.text.supply import Supply
from gqa_convert.text.tokens import Tokens
from gqa_convert.training import state
from gqa_convert.training.acceleration import check_setup
from gqa_convert.training.activations import Allowance
from gqa_convert.training.loop import train
from gqa_convert.training.task import TEXT, Task, launched

_SAMPLED_SHARE = 0.1
_MOST_SAMPLED = 10**6
_HELD_OUT_WINDOWS = 4
_ACTIVATIONS_PER_WIDTH = 26  # values that a usual block keeps for each token, in hidden sizes
_FIXED_BYTES = 2**30  # the libraries, and a chunk of logits


@dataclass(frozen=True)
class Course:
    settings: Convert | Uptrain
    tokens: int
    teacher: Model | None
    teacher_tokens: Tokens
    supply: Supply
    lengths: plan.Lengths  # of the held-out measurement
    seq_len: int
    needs: Needs
    weight_share: float
    allowance: Allowance

    def after(self, earlier: Needs) -> Needs:
        memory = max(earlier.memory_bytes, self.needs.memory_bytes)
        return replace(
            earlier, disk_bytes=earlier.disk_bytes + self.needs.disk_bytes, memory_bytes=memory
        )

    def run(self, student: Model, step: Step, work: Work, name: str, continues: bool) -> Manifest:
        """Write the output as `name`. With `continues`, `step` also made the student."""
        folder, settings = work.path("training"), self.settings
        teacher = self.teacher.fetched() if self.teacher else None
        manifest = manifest_of(student.source) or plan.manifest_for(
            student, student.layout.kv_heads
        )
        reach = plan.reach(student, self.lengths.context)
        cycle = cycle_for(student.layout.form, self.tokens, reach, self.seq_len)
        used = sum(one.tokens_learned for one in manifest.steps)
        natural, repeats = self._text(work, used, cycle)
        mixture = Mixture(
            natural,
            self.supply.tokens.palette,
            total=self.tokens,
            seq_len=self.seq_len,
            context=self.lengths.context,
            reach=reach,
            seed=settings.seed,
            cycle=cycle,
            synthetic=settings.loss == "distill",
        )
        if repeats > 1:
            progress.note(f"The text is shorter than the run, so it is used {repeats:.1f} times.")
        task = Task(
            settings=settings,
            student=student.source.store.folder,
            teacher=teacher.source.store.folder if teacher else None,
            mixture=mixture,
            suite=build_suite(self.supply, self.lengths, self.lengths.held_out, settings.seed),
            folder=folder,
            logs=work.destination.out.with_name(f"{work.destination.out.name}.logs"),
            weight_share=self.weight_share,
            allowance=self.allowance,
        )
        if launched():
            broadcast_object_list([task])
            if not task.is_seen_by_all():
                raise RefusedError(
                    f"Some machines cannot see {folder} or the models.",
                    "Put OUT and HF_HOME on a disk that all share, under the same paths.",
                )
        position, steps = train(task)
        hardware.release_memory()
        summary = TrainingSummary(
            tokens=position.tokens,
            steps=steps,
            best_step=position.best_step,
            measure="KL" if teacher else "loss",
            held_out_before=position.first.score,
            held_out_after=position.best_score,
            data_repeats=repeats,
            stopped_early=position.stopped,
        )
        best = (
            read_header(state.best_file(folder, position.best_step)) if position.best_step else {}
        )
        trained = Checkpoint(student.checkpoint.config, {**student.checkpoint.tensors, **best})
        step = replace(step, training=summary, tokens_learned=step.tokens_learned + self.tokens)
        steps_before = manifest.steps[:-1] if continues else manifest.steps
        manifest = replace(manifest, steps=[*steps_before, step], quality=None)
        with work.staging(name) as staged:
            student.save(trained, staged, settings.max_shard_size)
            shutil.copyfile(folder / state.LOG, staged / state.LOG)
            return manifest.complete(staged)

    def _text(self, work: Work, used: int, cycle: str) -> tuple[Tensor, float]:
        """The tokens to train on, saved for a resumed run, and how often each is used."""
        path, settings = work.path("training") / TEXT, self.settings
        distills = settings.loss == "distill"
        wanted = natural_tokens(self.tokens, cycle) if distills else self.tokens
        extra = 0
        if self.teacher and distills and not self.supply.sampled:
            extra = min(int(wanted * _SAMPLED_SHARE), _MOST_SAMPLED)
        if not path.exists():
            # A model has learned its calibration text by heart, so that would teach it little.
            own = self.supply.fresh_stream(wanted - extra, used, self.lengths.held_out)
            texts = {"own": own, "sampled": own.new_empty(0)}
            if self.teacher and extra:
                device = hardware.pick_device(settings.device)
                samples = Samples(self.teacher, self.teacher_tokens, settings.seed, device)
                texts["sampled"] = samples.fresh(extra, used)
            write_file(path, {name: held(one) for name, one in texts.items()})
        texts = load_file(path)
        repeats = (wanted - extra) / len(texts["own"])
        own = texts["own"].repeat(int(repeats) + 1)[: wanted - extra]
        return torch.cat([own, texts["sampled"]]), repeats


def plan_course(
    settings: Convert | Uptrain,
    tokens: int,
    model: Model,
    layout: Layout,
    teacher: Model | None,
    supply: Supply,
) -> Course:
    """`layout` is the student's; `model` may still be the source that it will be made from."""
    check_setup(settings.tracker)
    teacher_tokens = supply.tokens
    if teacher and teacher is not model:
        if (teacher.layout.layers, teacher.layout.hidden) != (layout.layers, layout.hidden):
            raise RefusedError("The teacher differs in layers or width.", "Use the model's source.")
        # The supply has the teacher's tokenizer if it samples, and otherwise the student's.
        if supply.sampled:
            student_tokens = Tokens(model.source)
        else:
            teacher_tokens, student_tokens = Tokens(teacher.source), supply.tokens
        teacher_tokens.require_same_as(student_tokens)
    lengths = plan.lengths_for(layout, settings.context, None, _HELD_OUT_WINDOWS)
    seq_len = plan.lengths_for(layout, lengths.context, settings.seq_len, 1).seq_len
    if tokens < seq_len:
        raise RefusedError(
            f"{tokens} tokens are less than one window.", f"Ask for {seq_len} or more."
        )
    supply.check(lengths.held_out, seq_len, lengths.seq_len)

    device = hardware.pick_device(settings.device)
    size = hardware.compute_dtype(model.checkpoint.dtype, device).itemsize
    attention = plan.attention_parameters(layout) * layout.layers
    total = model.parameters - plan.attention_parameters(model.layout) * layout.layers + attention
    trained = total if settings.train == "all" else attention
    # Masters, gradients and two moments in fp32, and autocast's rounded copy. Data parallelism
    # holds the gradients twice.
    weights = (total - trained) * size + trained * (16 + size % 4 + 4 * launched()) + _FIXED_BYTES
    if teacher:
        weights += (teacher.parameters - (total - trained)) * size
    longest = Mixture.longest(tokens, seq_len, lengths.context)
    per_token = _ACTIVATIONS_PER_WIDTH * layout.hidden * size
    scores = hardware.attention_matrix_bytes(model, longest, device) // longest
    training = longest * (per_token + scores + 2 * layout.layers * layout.hidden * size)
    least = weights + max(training, plan.pass_bytes(model, lengths.context, device))
    remedy = "Use more or larger GPUs" + (
        ", or --train attention." if settings.train == "all" else ", or a lower --seq-len."
    )
    hardware.require_memory(least, device, "Uptraining", remedy, spread=not launched())
    spread = least > hardware.free_memory(device)  # one GPU is faster, where one is enough
    room = int((hardware.free_memory(device, spread) - weights) * 0.8)
    allowance = Allowance(room, total * size, seq_len, scores * layout.layers)
    kept = min(allowance.longest_kept(per_token * layout.layers), longest)
    memory = max(least, weights + kept * (per_token + scores) * layout.layers)
    # The output, two best states, and a checkpoint with its successor.
    disk = (
        plan.output_bytes(model, layout)
        + trained * (2 * plan.element_bytes(model.checkpoint) + 24)
        + 4 * tokens
    )
    needs = Needs(download_bytes=0, disk_bytes=disk, memory_bytes=memory)
    return Course(
        settings,
        tokens,
        teacher,
        teacher_tokens,
        supply,
        lengths,
        seq_len,
        needs,
        total * size / least,
        allowance,
    )
