"""The uptraining stage: prepares the text, runs the trainer and returns its best state."""

from pathlib import Path

from safetensors.torch import load_file

from gqa_convert import progress
from gqa_convert.architectures.model import Model
from gqa_convert.checkpoint.header import read_header
from gqa_convert.checkpoint.tensors import Checkpoint
from gqa_convert.checkpoint.work import TRAINING, WorkFolder
from gqa_convert.data.mixture import MixtureDataset
from gqa_convert.data.roles import MarkedText, load_texts, save_texts
from gqa_convert.evaluation.suite import build_suite
from gqa_convert.plan import DistillPlan
from gqa_convert.results import TrainingSummary
from gqa_convert.runtime.hardware import release_memory
from gqa_convert.training.checkpoints import best_file
from gqa_convert.training.distributed import train_on_all_ranks
from gqa_convert.training.job import TEXT, TrainJob


def distill(
    student: Model, plan: DistillPlan, learned: int, read: int, work: WorkFolder
) -> tuple[Checkpoint, TrainingSummary, list[str]]:
    """Also returns the records of its text.

    Earlier stages have `learned` so many tokens in all, and `read` so many of this job's `--data`.
    """
    folder, check, out = work.path(TRAINING), plan.validation, work.destination.out
    text, repeats = _training_text(plan, learned, read, folder / TEXT)
    # A run that began without roles scores every token, in training and in validation.
    targets_only = not plan.config.distills and not text.is_plain
    if repeats > 1:
        progress.note(f"The text is shorter than the run, so it is used {repeats:.1f} times.")
    job = TrainJob(
        config=plan.config,
        student=student,
        teacher=plan.teacher.fetched() if plan.teacher and plan.config.distills else None,
        dataset=MixtureDataset(text.tokens, check.text.tokenizer.sampler, plan.mixture, text.roles),
        suite=build_suite(
            check.text, check.lengths, check.lengths.held_out, check.seed, targets_only
        ),
        folder=folder,
        logs=out.with_name(f"{out.name}.logs"),
    )
    state, steps = train_on_all_ranks(job)
    release_memory()
    best = read_header(best_file(folder, state.best_step)) if state.best_step else {}
    summary = TrainingSummary(
        tokens=state.tokens,
        steps=steps,
        best_step=state.best_step,
        measure="KL" if job.teacher else "loss",
        held_out_before=state.first.score,
        held_out_after=state.best_score,
        data_repeats=repeats,
        stopped_early=state.stopped,
    )
    trained = Checkpoint(student.checkpoint.config, {**student.checkpoint.tensors, **best})
    return trained, summary, check.text.record_learned(load_file(folder / TEXT)["own"])


def _training_text(
    plan: DistillPlan, learned: int, read: int, path: Path
) -> tuple[MarkedText, float]:
    """The tokens to train on, saved for a resumed run, and how often each is used."""
    wanted, extra, check = plan.own_tokens, plan.teacher_tokens, plan.validation
    if not path.exists():
        # A model has learned its calibration text by heart, so that would teach it little.
        used = learned if check.text.sampled else read
        own = check.text.unseen_text(wanted, used, check.lengths.held_out)
        sampled = own[:0]
        if plan.teacher_text and extra:
            sampled = plan.teacher_text.unseen_text(extra, learned, 0)
        save_texts(path, {"own": own, "sampled": sampled})
    texts = load_texts(path)
    repeats = wanted / len(texts["own"])
    return MarkedText.joined([texts["own"].repeated(wanted), texts["sampled"]]), repeats
