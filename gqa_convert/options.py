"""The options of every command, and the one home of their defaults.

Flags, recipe keys and keyword arguments are all made from these fields. They are plain
dataclasses because `--help` and `inspect` have no time to import a validation library.
"""

from collections.abc import Sequence
from dataclasses import KW_ONLY, InitVar, dataclass, field, fields
from pathlib import Path
from typing import Any, Literal

from gqa_convert.errors import RefusedError
from gqa_convert.validation import Options, about, flag, option

Method = Literal["fit", "mean", "first", "random"]
Effort = Literal["quick", "normal", "thorough"]
Quantised = Literal["fp8", "int8", "int4", "int2"]
Location = str | Path
# From Python these may also be loaded models, and texts or a data set. See pipeline/in_memory.py.
ModelInput = Location | Any
TextInput = Location | Any

CONTEXT_CAP = 8192
SEQ_LEN = 512
_MOST_TOKENS = 10**9
_MOST_POSITIONS = 2**24
_LENGTHS = (32, _MOST_POSITIONS)
_CONTEXT = f"Default: the model's, at most {CONTEXT_CAP:,}."

_MODEL = about("A checkpoint folder or a Hub id.")
_OUT = about("The folder to create.")

_REVISION = "Branch, tag or commit of MODEL."
_REFERENCE = "The model to compare with, usually the source."
_REPORT = "Also write the result to this Markdown file."
_RESTART = "Discard unfinished work in OUT.work."
_OVERWRITE = "Replace an earlier output, or the model in a Hub repo."
_DRY_RUN = "Check and show the plan; do nothing."


@dataclass(frozen=True, kw_only=True)
class ReadsModels(Options):
    tokenizer: InitVar[Any] = None  # of loaded models, so it is no flag


@dataclass(frozen=True, kw_only=True)
class ComputeOptions(ReadsModels):
    device: str = option("auto", "cpu, cuda, cuda:N or auto.")
    seed: int = option(0, "Makes the run repeatable.", 0, 2**32 - 1)
    revision: str | None = option(None, _REVISION)


@dataclass(frozen=True, kw_only=True)
class Gates(Options):
    max_kl: float | None = option(
        None, "Gate: highest KL from the reference, in nats, in short windows and farther on.", 0
    )
    max_ppl_ratio: float | None = option(None, "Gate: highest perplexity over the reference's.", 0)
    min_retrieval: float | None = option(
        None, "Gate: lowest share of the reference's retrieval.", 0, 1
    )
    min_task_ratio: float | None = option(
        None, "Gate: lowest share of the reference's accuracy on each --task.", 0
    )

    @property
    def gates(self) -> dict[str, float]:
        """The limits that are set."""
        limits = {item.name: getattr(self, item.name) for item in fields(Gates)}
        return {name: limit for name, limit in limits.items() if limit is not None}


@dataclass(frozen=True, kw_only=True)
class EvalOptions(Gates, ComputeOptions):
    data: Sequence[TextInput] = option(
        (),
        "A text file, folder, JSONL, JSON, CSV or Parquet file, or a Hub data set as "
        "OWNER/NAME[:CONFIG[:SPLIT]]. Repeatable. Default: text sampled from the model.",
    )
    text_column: str | None = option(None, "The column that holds text.")
    context: int | None = option(None, f"The length to aim at and to judge. {_CONTEXT}", *_LENGTHS)
    task: Sequence[Location] = option(
        (),
        "A task of lm-evaluation-harness, or a JSONL file with prompt and answer, or with prompt, "
        "choices and label. Repeatable.",
    )
    task_limit: int | None = option(None, "Score only the first N examples of each task.", 1)

    def __post_init__(self, *_: Any) -> None:
        super().__post_init__()
        for name in ("min_task_ratio", "task_limit"):
            if getattr(self, name) is not None and not self.task:
                raise RefusedError(f"{flag(name)} has no task to apply to.", "Add --task.")


@dataclass(frozen=True, kw_only=True)
class Job(EvalOptions):
    """What every command that writes a model shares."""

    eval_data: Sequence[TextInput] = option(
        (), "Text to judge on and never to learn, like --data. Default: held out from --data."
    )
    windows: int | None = option(
        None, "Windows of text to score. Default: 4, or by --effort.", 1, 10**5
    )
    restart: bool = option(False, _RESTART)
    overwrite: bool = option(False, _OVERWRITE)
    dry_run: bool = option(False, _DRY_RUN)
    max_shard_size: int = option(5 * 10**9, "Largest weight file, in bytes (such as 2GB).", 1)


@dataclass(frozen=True, kw_only=True)
class Merging(Options):
    method: Method = option("fit", "How a group's heads become one.")
    effort: Effort = option("normal", "Time spent on `fit`.")
    calibration_tokens: int | None = option(
        None, "Tokens that `fit` learns from. Default: by effort, size and device.", 1024, 10**8
    )
    custom_code: bool = option(
        False, "Allow a gpt2 or opt output that needs trust_remote_code to load."
    )


@dataclass(frozen=True, kw_only=True)
class Training(Options):
    loss: Literal["distill", "lm"] = option(
        "distill", "Uptrain on KL to the teacher, or on the next token."
    )
    train: Literal["attention", "all"] = option("attention", "The weights to uptrain.")
    learning_rate: float | None = option(
        None, "Peak rate. Default: by the size of the weights.", 1e-9, 10
    )
    seq_len: int | None = option(None, f"Usual uptraining window. Default: {SEQ_LEN}.", *_LENGTHS)
    batch_tokens: int | None = option(None, "Tokens per update. Default: by the budget.", 32, 10**8)
    tracker: str | None = option(None, "An accelerate tracker, such as tensorboard or wandb.")


@dataclass(frozen=True, kw_only=True)
class Publishing(Options):
    public: bool = option(False, "Allow a public repo.")
    allow_poor: bool = option(False, "Push a collapsed or unmeasured model.")
    create_pr: bool = option(False, "Push as a pull request.")


@dataclass(frozen=True, kw_only=True)
class ModelJob(Publishing, Training, Job):
    """A job whose result is one model."""

    push: str | None = option(None, "Push the result to this Hub repo.")
    report: Location | None = option(None, _REPORT)


@dataclass(frozen=True)
class Convert(ModelJob, Merging):
    model: ModelInput = field(metadata=_MODEL)
    out: Location = field(metadata=_OUT)
    _: KW_ONLY
    cache_ratio: float | None = option(
        None, "Choose the best shape whose cache is at most this share of the source's.", 1e-6, 1
    )
    kv_heads: int | None = option(None, "KV heads of the output. Must divide the source's.")
    head_dim: int | None = option(None, "Width of each head. Default: the source's.", 2, 1024)
    uptrain_tokens: int = option(0, "Then uptrain on this many tokens.", 0, _MOST_TOKENS)

    def __post_init__(self, *_: Any) -> None:
        super().__post_init__()
        remedy = "Give --cache-ratio, or else --kv-heads with or without --head-dim."
        if self.cache_ratio is None and self.kv_heads is None:
            raise RefusedError("Neither --kv-heads nor --cache-ratio is given.", remedy)
        if self.cache_ratio is not None and (self.kv_heads, self.head_dim) != (None, None):
            raise RefusedError("--cache-ratio chooses --kv-heads and --head-dim itself.", remedy)


@dataclass(frozen=True)
class Uptrain(ModelJob):
    model: ModelInput = field(metadata=_MODEL)
    out: Location = field(metadata=_OUT)
    _: KW_ONLY
    tokens: int = field(metadata=about("Tokens to train on.", 1, _MOST_TOKENS))
    teacher: ModelInput | None = option(None, "Default: the source that MODEL's manifest names.")


@dataclass(frozen=True)
class Sweep(Job, Merging):
    model: ModelInput = field(metadata=_MODEL)
    out: Location = field(metadata=_OUT)
    _: KW_ONLY
    kv_heads: Sequence[int] = option(
        (), "KV heads to try, as a list. Default: K/2, K/4, K/8 and 1."
    )
    cache_dtype: Sequence[Literal["none", "fp8", "int8", "int4", "int2"]] = option(
        ("fp8", "int4", "int2"), "Quantised caches to put on the same curve, as a list."
    )


@dataclass(frozen=True)
class Inspect(ReadsModels):
    model: ModelInput = field(metadata=_MODEL)
    _: KW_ONLY
    memory: int | None = option(
        None, "Show what fits in this many bytes of weights and cache (such as 24GB).", 1024
    )
    context: int | None = option(None, f"Tokens in the cache. {_CONTEXT}", 1, _MOST_POSITIONS)
    batch: int = option(1, "Sequences in the cache.", 1, 10**6)
    cache_dtype: Literal["auto", "fp32", "fp16", "bf16", "fp8", "int8", "int4", "int2"] = option(
        "auto", "Type of the cache; auto is the weights' type."
    )
    revision: str | None = option(None, _REVISION)


@dataclass(frozen=True)
class Verify(ComputeOptions):
    model: ModelInput = field(metadata=_MODEL)
    _: KW_ONLY
    reference: ModelInput | None = option(None, _REFERENCE)


@dataclass(frozen=True)
class Evaluate(EvalOptions, Verify):
    _: KW_ONLY
    windows: int = option(8, "Windows of text to score.", 1, 10**5)
    seq_len: int | None = option(
        None,
        f"Tokens per window (default {SEQ_LEN}). If given, it is also the default --context.",
        *_LENGTHS,
    )
    cache_dtype: Quantised | None = option(
        None, "Quantise MODEL's cache. The reference, by default MODEL, stays unquantised."
    )
    samples: bool = option(False, "Show both models' continuations.")
    report: Location | None = option(None, _REPORT)


@dataclass(frozen=True)
class Bench(Verify):
    _: KW_ONLY
    context: Sequence[int] = option(
        (),
        f"Cache lengths, as a list. Default: 256 and the model's, at most {CONTEXT_CAP:,}.",
        *_LENGTHS,
    )
    batch: Sequence[int] = option((1,), "Batch sizes, as a list.", 1, 10**5)


@dataclass(frozen=True)
class Chat(Verify):
    _: KW_ONLY
    prompt: Sequence[str] = option(
        (), "One turn. Repeatable. Default: each line of standard input."
    )
    system: str | None = option(None, "The system message.")
    max_tokens: int = option(256, "The longest reply.", 1, _MOST_POSITIONS)
    temperature: float = option(0.0, "0 takes the likeliest token; more samples.", 0, 100)
    cache_dtype: Quantised | None = option(None, "Quantise MODEL's cache.")


@dataclass(frozen=True)
class Push(Publishing):
    folder: Location = field(metadata=about("An output of gqa-convert."))
    repo: str = field(metadata=about("The Hub repo, as OWNER/NAME."))
    _: KW_ONLY
    revision: str | None = option(None, "The branch to push to.")
    overwrite: bool = option(False, _OVERWRITE)
    dry_run: bool = option(False, _DRY_RUN)


@dataclass(frozen=True)
class Run(ReadsModels):
    recipe: Location = field(metadata=about("A YAML recipe, or an output's gqa_convert.json."))
    _: KW_ONLY
    out: Location | None = option(None, "Replaces the recipe's out.")
    model: ModelInput | None = option(None, "Replaces the recipe's model.")
    data: Sequence[TextInput] = option((), "Replaces the recipe's data.")
    report: Location | None = option(None, _REPORT)
    restart: bool = option(False, _RESTART)
    overwrite: bool = option(False, _OVERWRITE)
    dry_run: bool = option(False, _DRY_RUN)
