"""What to compute: the settings of every command, and the one home of their defaults.

Flags, recipe keys and keyword arguments are all made from these fields. They are plain
dataclasses because `--help` and `inspect` have no time to import a validation library.
"""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field, fields
from pathlib import Path
from typing import Literal

from gqa_convert.settings import Settings, about

Method = Literal["fit", "mean", "first", "random"]
Effort = Literal["quick", "normal", "thorough"]
Location = str | Path

CONTEXT_CAP = 8192
SEQ_LEN = 512
_MOST_TOKENS = 10**9
_MOST_POSITIONS = 2**24

_MODEL = about("A checkpoint folder or a Hub id.")
_OUT = about("The folder to create.")


@dataclass(frozen=True, kw_only=True)
class Pinned(Settings):
    revision: str | None = field(default=None, metadata=about("Branch, tag or commit of MODEL."))


@dataclass(frozen=True, kw_only=True)
class Compute(Pinned):
    device: str = field(default="auto", metadata=about("cpu, cuda, cuda:N or auto."))
    seed: int = field(default=0, metadata=about("Makes the run repeatable.", 0, 2**32 - 1))


@dataclass(frozen=True, kw_only=True)
class Compared(Compute):
    reference: Location | None = field(
        default=None, metadata=about("The model to compare with, usually the source.")
    )


@dataclass(frozen=True, kw_only=True)
class Text(Settings):
    data: Sequence[Location] = field(
        default=(),
        metadata=about(
            "A text file, folder, JSONL, JSON, CSV or Parquet file, or a Hub data set as "
            "OWNER/NAME[:CONFIG[:SPLIT]]. Repeatable. Default: text sampled from the model."
        ),
    )
    text_column: str | None = field(default=None, metadata=about("The column that holds text."))
    context: int | None = field(
        default=None,
        metadata=about(
            f"The length to aim at and to judge. Default: the model's, at most {CONTEXT_CAP:,}.",
            32,
            _MOST_POSITIONS,
        ),
    )


@dataclass(frozen=True, kw_only=True)
class Gates(Settings):
    max_kl: float | None = field(
        default=None, metadata=about("Gate: highest mean KL from the reference, in nats.", 0)
    )
    max_ppl_ratio: float | None = field(
        default=None, metadata=about("Gate: highest perplexity over the reference's.", 0)
    )
    min_retrieval: float | None = field(
        default=None, metadata=about("Gate: lowest share of the reference's retrieval.", 0, 1)
    )

    @property
    def gated(self) -> bool:
        return any(getattr(self, item.name) is not None for item in fields(Gates))


@dataclass(frozen=True, kw_only=True)
class Reported(Settings):
    report: Location | None = field(
        default=None, metadata=about("Also write the result to this Markdown file.")
    )


@dataclass(frozen=True, kw_only=True)
class Rehearsed(Settings):
    dry_run: bool = field(default=False, metadata=about("Check and show the plan; do nothing."))


@dataclass(frozen=True, kw_only=True)
class Replacing(Rehearsed):
    overwrite: bool = field(
        default=False, metadata=about("Replace an earlier output, or the model in a Hub repo.")
    )


@dataclass(frozen=True, kw_only=True)
class Restartable(Replacing):
    restart: bool = field(default=False, metadata=about("Discard unfinished work in OUT.work."))


@dataclass(frozen=True, kw_only=True)
class Job(Restartable, Gates, Text, Compute):
    """What every command that writes a model shares."""

    max_shard_size: int = field(
        default=5 * 10**9, metadata=about("Largest weight file, in bytes (such as 2GB).", 1)
    )


@dataclass(frozen=True, kw_only=True)
class Merging(Settings):
    method: Method = field(default="fit", metadata=about("How a group's heads become one."))
    effort: Effort = field(default="normal", metadata=about("Time spent on `fit`."))
    calibration_tokens: int | None = field(
        default=None,
        metadata=about("Tokens that `fit` learns from. Default: by effort and size.", 1024, 10**8),
    )
    custom_code: bool = field(
        default=False,
        metadata=about("Allow a gpt2 or opt output that needs trust_remote_code to load."),
    )


@dataclass(frozen=True, kw_only=True)
class Training(Settings):
    loss: Literal["distill", "lm"] = field(
        default="distill", metadata=about("Uptrain on KL to the teacher, or on the next token.")
    )
    train: Literal["attention", "all"] = field(
        default="attention", metadata=about("The weights to uptrain.")
    )
    learning_rate: float | None = field(
        default=None, metadata=about("Peak rate. Default: by the size of the weights.", 1e-9, 10)
    )
    seq_len: int | None = field(
        default=None,
        metadata=about(f"Usual uptraining window. Default: {SEQ_LEN}.", 32, _MOST_POSITIONS),
    )
    batch_tokens: int | None = field(
        default=None, metadata=about("Tokens per update. Default: by the budget.", 32, 10**8)
    )
    tracker: str | None = field(
        default=None, metadata=about("An accelerate tracker, such as tensorboard or wandb.")
    )


@dataclass(frozen=True, kw_only=True)
class Publishing(Replacing):
    public: bool = field(default=False, metadata=about("Allow a public repo."))
    allow_poor: bool = field(default=False, metadata=about("Push a collapsed or unmeasured model."))
    create_pr: bool = field(default=False, metadata=about("Push as a pull request."))


@dataclass(frozen=True, kw_only=True)
class ModelJob(Reported, Publishing, Training, Job):
    """A job whose result is one model."""

    push: str | None = field(default=None, metadata=about("Push the result to this Hub repo."))


@dataclass(frozen=True)
class Convert(ModelJob, Merging):
    model: Location = field(metadata=_MODEL)
    out: Location = field(metadata=_OUT)
    _: KW_ONLY
    kv_heads: int = field(metadata=about("KV heads of the output. Must divide the source's."))
    uptrain_tokens: int = field(
        default=0, metadata=about("Then uptrain on this many tokens.", 0, _MOST_TOKENS)
    )


@dataclass(frozen=True)
class Uptrain(ModelJob):
    model: Location = field(metadata=_MODEL)
    out: Location = field(metadata=_OUT)
    _: KW_ONLY
    tokens: int = field(metadata=about("Tokens to train on.", 1, _MOST_TOKENS))
    teacher: Location | None = field(
        default=None, metadata=about("Default: the source that MODEL's manifest names.")
    )


@dataclass(frozen=True)
class Sweep(Job, Merging):
    model: Location = field(metadata=_MODEL)
    out: Location = field(metadata=_OUT)
    _: KW_ONLY
    kv_heads: Sequence[int] = field(
        default=(), metadata=about("KV heads to try, as a list. Default: K/2, K/4, K/8 and 1.")
    )


@dataclass(frozen=True)
class Inspect(Pinned):
    model: Location = field(metadata=_MODEL)
    _: KW_ONLY
    context: int | None = field(
        default=None,
        metadata=about(
            f"Tokens in the cache. Default: the model's, at most {CONTEXT_CAP:,}.",
            1,
            _MOST_POSITIONS,
        ),
    )
    batch: int = field(default=1, metadata=about("Sequences in the cache.", 1, 10**6))
    cache_dtype: Literal["auto", "fp32", "fp16", "bf16", "fp8", "int8"] = field(
        default="auto", metadata=about("Type of the cache; auto is the weights' type.")
    )


@dataclass(frozen=True)
class Verify(Compared):
    model: Location = field(metadata=_MODEL)


@dataclass(frozen=True)
class Evaluate(Reported, Gates, Text, Compared):
    model: Location = field(metadata=_MODEL)
    _: KW_ONLY
    windows: int = field(default=8, metadata=about("Windows of text to score.", 1, 10**5))
    seq_len: int | None = field(
        default=None,
        metadata=about(
            f"Tokens per window (default {SEQ_LEN}). If given, it is also the default --context.",
            32,
            _MOST_POSITIONS,
        ),
    )
    samples: bool = field(default=False, metadata=about("Show both models' continuations."))


@dataclass(frozen=True)
class Bench(Compared):
    model: Location = field(metadata=_MODEL)
    _: KW_ONLY
    context: Sequence[int] = field(
        default=(),
        metadata=about(
            f"Cache lengths, as a list. Default: 256 and the model's, at most {CONTEXT_CAP:,}.",
            32,
            _MOST_POSITIONS,
        ),
    )
    batch: Sequence[int] = field(default=(1,), metadata=about("Batch sizes, as a list.", 1, 10**5))


@dataclass(frozen=True)
class Push(Publishing):
    folder: Location = field(metadata=about("An output of gqa-convert."))
    repo: str = field(metadata=about("The Hub repo, as OWNER/NAME."))
    _: KW_ONLY
    revision: str | None = field(default=None, metadata=about("The branch to push to."))


@dataclass(frozen=True)
class Run(Reported, Restartable):
    recipe: Location = field(metadata=about("A YAML recipe, or an output's gqa_convert.json."))
    _: KW_ONLY
    out: Location | None = field(default=None, metadata=about("Replaces the recipe's out."))
    model: Location | None = field(default=None, metadata=about("Replaces the recipe's model."))
    data: Sequence[Location] = field(default=(), metadata=about("Replaces the recipe's data."))
