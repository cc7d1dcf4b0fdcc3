"""`--task`: a task of lm-evaluation-harness or the user's own, scored example by example."""

import difflib
import hashlib
import math
from collections.abc import Sequence
from dataclasses import astuple, dataclass, replace
from functools import cache, cached_property
from importlib.util import find_spec
from itertools import chain, islice
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

lazy from lm_eval import evaluate
lazy from lm_eval.api.instance import Instance
lazy from lm_eval.defaults import DEFAULT_OTHER_SEED
lazy from lm_eval.tasks import TaskManager

from gqa_convert.checkpoint.documents import digest
from gqa_convert.data.task_files import Example, read_examples
from gqa_convert.errors import GqaError, RefusedError, first_line
from gqa_convert.results import TaskScore
from gqa_convert.validation import user_path
lazy from gqa_convert.checkpoint.hub_calls import install_hooks
lazy from gqa_convert.evaluation.harness_model import HarnessModel, harness_defaults


@dataclass(frozen=True)
class TaskOutcomes:
    name: str
    metric: str
    values: list[float]  # for each example
    accuracy: float  # their mean, unless a group weighs its tasks otherwise

    def score(self, reference: TaskOutcomes | None) -> TaskScore:
        alone = TaskScore(
            name=self.name,
            metric=self.metric,
            count=len(self.values),
            accuracy=self.accuracy,
            accuracy_se=_standard_error(self.values),
        )
        if reference is None:
            return alone
        pairs = zip(self.values, reference.values, strict=True)
        return replace(
            alone,
            reference_accuracy=reference.accuracy,
            paired_se=_standard_error([ours - theirs for ours, theirs in pairs]),
            ratio=self.accuracy / reference.accuracy if reference.accuracy > 0 else None,
        )


def _standard_error(values: list[float]) -> float | None:
    return stdev(values) / math.sqrt(len(values)) if len(values) > 1 else None


@dataclass(frozen=True)
class FileTask:
    name: str
    examples: list[Example]

    @property
    def identity(self) -> str:
        return digest(self.name, [*map(astuple, self.examples)])

    @property
    def contents(self) -> str:
        return self.identity

    def run(self, model: HarnessModel) -> list[TaskOutcomes]:
        asked = [_continuations(one, model) for one in self.examples]
        requests = [
            Instance("loglikelihood", {}, (example.prompt, text), 0)
            for example, texts in zip(self.examples, asked, strict=True)
            for text in texts
        ]
        answers, values = iter(model.loglikelihood(requests, disable_tqdm=True)), []
        for example, texts in zip(self.examples, asked, strict=True):
            likelihoods, greedy = zip(*islice(answers, len(texts)), strict=True)
            likeliest = likelihoods.index(max(likelihoods)) == example.label
            sound = not any(map(math.isnan, likelihoods))
            values.append(float(any(greedy) if example.label is None else likeliest and sound))
        return [TaskOutcomes(self.name, "acc", values, fmean(values))]


def _continuations(example: Example, model: HarnessModel) -> list[str]:
    """As in the harness, a space joins a prompt to what follows, unless either brings its own."""
    prompt, [answer, *_] = example.prompt, example.choices
    spaced = [x if prompt[-1].isspace() or x[0].isspace() else f" {x}" for x in example.choices]
    seam = prompt[-1] + answer[0]
    if example.label is not None or spaced[0] == answer or (seam.isascii() and seam.isalnum()):
        return spaced
    # After a bracket, or in a script without spaces, the right answer may follow directly.
    start, joined = model.tok_encode(prompt), model.tok_encode(prompt + answer)
    return spaced + [answer] * (len(joined) > len(start) and joined[: len(start)] == start)


@cache
def _manager() -> Any:
    """Reading the harness's index takes seconds."""
    return TaskManager()


@dataclass(frozen=True)
class HarnessTask:
    name: str  # of a task, a group or a tag
    limit: int | None

    @property
    def identity(self) -> str:
        return digest(self.name, self.limit)

    @cached_property
    def contents(self) -> str:
        """Also changes with the task's definition and its data."""
        hashed = hashlib.sha256(self.identity.encode())
        with harness_defaults():
            for task in self.loaded["tasks"].values():
                shots = task.fewshot_docs() if task.get_config("num_fewshot") else None
                for one in chain(
                    [task.dump_config()], islice(task.eval_docs, self.limit), shots or ()
                ):
                    hashed.update(repr(one).encode())
        return hashed.hexdigest()

    @cached_property
    def loaded(self) -> dict[str, Any]:
        """Its tasks with their data, which the first use downloads."""
        install_hooks()
        try:
            with harness_defaults():
                found: dict[str, Any] = _manager().load([self.name])
        except Exception as error:  # each task brings its own loader and libraries
            raise RefusedError(
                f"The task {self.name} cannot be loaded: {first_line(error)}.",
                "Check that its data set can be reached, or give a JSONL file.",
            ) from error
        for name, task in found["tasks"].items():
            unsafe = getattr(task, "UNSAFE_CODE", False)
            if unsafe or getattr(task, "MULTIMODAL", False):
                why = "runs code that the model writes" if unsafe else "is not only text"
                raise RefusedError(f"The task {name} {why}.", "Run it in lm_eval itself.")
            _metric(name, task)
            task.set_config("num_fewshot", task.get_config("num_fewshot") or 0)
        return found

    def run(self, model: HarnessModel) -> list[TaskOutcomes]:
        tasks = self.loaded["tasks"]
        for task in tasks.values():
            task.set_fewshot_seed(DEFAULT_OTHER_SEED)
        try:
            report = evaluate(model, self.loaded, limit=self.limit, bootstrap_iters=0)
        except (ValueError, AssertionError, NotImplementedError) as error:
            cause = f"The harness failed on {self.name}: {first_line(error)}."
            raise GqaError(cause, "Check that the task suits this model's length.") from error
        parts, keys = [], set()
        for name, task in tasks.items():
            samples, metric = report["samples"][name], _metric(name, task)
            first = samples[0]["filter"]
            values = [float(x[metric]) for x in samples if x["filter"] == first and metric in x]
            values = [one for one in values if not math.isnan(one)]
            parts += [TaskOutcomes(name, metric, values, fmean(values))] if values else []
            keys.add(f"{metric},{first}")
        overall = report["results"].get(self.name, {}).get(keys.pop())
        if self.name in tasks or keys or overall is None:
            return parts
        pooled = [value for one in parts for value in one.values]
        return [TaskOutcomes(self.name, parts[0].metric, pooled, float(overall))]


def _metric(name: str, task: Any) -> str:
    """`acc`, or else the first score that is a mean over examples and better when higher."""
    usable: list[str] = [
        metric
        for metric, combine in task.aggregation().items()
        if getattr(combine, "__name__", "").endswith("mean") and task.higher_is_better()[metric]
    ]
    if not usable:
        raise RefusedError(
            f"The task {name} has no accuracy, only {', '.join(task.aggregation())}.",
            "Choose one that scores each example, or measure perplexity with --data.",
        )
    return "acc" if "acc" in usable else usable[0]


Task = FileTask | HarnessTask


def find_tasks(places: Sequence[str | Path], limit: int | None, fetch: bool) -> list[Task]:
    """Refuses whatever would fail after the work. Only `fetch` downloads a task's data."""
    if places and find_spec("lm_eval") is None:
        raise RefusedError(
            "--task needs lm-evaluation-harness.", "Run: pip install 'gqa-convert[tasks]'"
        )
    return [_task(place, limit, fetch) for place in dict.fromkeys(places)]


def _task(place: str | Path, limit: int | None, fetch: bool) -> Task:
    path = user_path(place)
    if path.is_file():
        return FileTask(path.name, read_examples(path, limit))
    if not isinstance(place, str) or "/" in place or ".json" in place:
        raise RefusedError(f"--task {path} is not a file.", "Give a JSONL file or a task's name.")
    with harness_defaults():
        known = _manager().all_tasks
    if place not in known:
        nearest = difflib.get_close_matches(place, known)
        raise RefusedError(
            f"--task {place} is neither a file nor a task of lm-evaluation-harness.",
            f"Did you mean {' or '.join(nearest)}?" if nearest else "See `lm_eval ls tasks`.",
        )
    task = HarnessTask(place, limit)
    if fetch:
        _ = task.loaded
    return task
