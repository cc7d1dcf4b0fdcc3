"""What the commands return. `--json` prints these fields under the same names."""

import math
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from gqa_convert.results.display import DisplayMixin
from gqa_convert.results.quality import Gate as Gate
from gqa_convert.results.quality import Needle as Needle
from gqa_convert.results.quality import PositionKL as PositionKL
from gqa_convert.results.quality import Quality as Quality
from gqa_convert.results.quality import TaskScore as TaskScore
from gqa_convert.results.quality import Verdict as Verdict
from gqa_convert.results.quality import WorstWindow as WorstWindow


@dataclass(frozen=True, kw_only=True)
class NextCommand:
    purpose: str
    command: str
    seconds: int  # a rough estimate, for `machine`
    machine: str


@dataclass(frozen=True, kw_only=True)
class Result(DisplayMixin):
    next_command: NextCommand | None = None

    def to_json(self) -> dict[str, Any]:
        """Plain data. JSON has no NaN or infinity, so such figures become null."""
        return {key: _finite(value) for key, value in asdict(self).items()}


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _finite(one) for key, one in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(one) for one in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


@dataclass(frozen=True, kw_only=True)
class MemoryUse:
    """Of one shape with one type of cache."""

    kv_heads: int
    head_dim: int
    cache_dtype: str
    weight_bytes: int
    cache_bytes: int
    total_bytes: int
    fits: bool
    max_batch: int


@dataclass(frozen=True, kw_only=True)
class _Budgeted:
    """These are None without `--memory`."""

    total_bytes: int | None = None
    fits: bool | None = None
    max_batch: int | None = None


@dataclass(frozen=True, kw_only=True)
class Choice(_Budgeted):
    kv_heads: int
    cache_bytes_per_token: int
    cache_bytes_per_layer: int
    cache_bytes: int
    cache_bytes_8bit: int
    parameters_saved: int
    tensor_parallel: list[int]
    needs_custom_code: bool
    recommended: bool


@dataclass(frozen=True, kw_only=True)
class WideChoice(_Budgeted):
    kv_heads: int
    head_dim: int
    cache_ratio: float
    cache_bytes_per_token: int
    cache_bytes: int
    cache_bytes_8bit: int
    parameters_added: int
    weight_bytes_added: int
    break_even_tokens: int  # it saves memory where batch times context is above this
    tensor_parallel: list[int]
    drawback: str | None  # why --cache-ratio does not choose it


@dataclass(frozen=True, kw_only=True)
class Inspection(Result):
    model: str
    model_type: str
    output_type: str
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    dtype: str
    parameters: int | None  # unknown for `.bin` files
    weight_bytes: int | None
    context: int
    batch: int
    cache_dtype: str
    choices: list[Choice]
    wide_choices: list[WideChoice]
    memory: int | None = None
    budget: list[MemoryUse] = field(default_factory=list)
    recommendation: MemoryUse | None = None  # the mildest change that fits, if any does
    reason: str = ""
    notes: list[str]


@dataclass(frozen=True, kw_only=True)
class Sample:
    prompt: str
    continuation: str
    reference_continuation: str | None


@dataclass(frozen=True, kw_only=True)
class Evaluation(Quality, Result):
    model: str
    reference: str | None
    gates: list[Gate]
    samples: list[Sample]
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class Turn:
    prompt: str
    reply: str
    reference_reply: str | None


@dataclass(frozen=True, kw_only=True)
class Conversation(Result):
    model: str
    reference: str | None
    turns: list[Turn]


@dataclass(frozen=True, kw_only=True)
class Check:
    name: str
    passed: bool
    detail: str


@dataclass(frozen=True, kw_only=True)
class Verification(Result):
    model: str
    ok: bool
    kv_heads: int
    head_dim: int
    checks: list[Check]
    reference: str | None = None
    layer_errors: list[float] | None = None
    tolerance: float | None = None
    first_different_layer: int | None = None
    logit_error: float | None = None


@dataclass(frozen=True, kw_only=True)
class Timing:
    model: str
    kv_heads: int
    head_dim: int
    context: int
    batch: int
    prefill_tokens_per_second: float
    decode_tokens_per_second: float
    weight_bytes: int
    cache_bytes: int
    peak_memory_bytes: int
    copies_kv: bool
    speedup: float | None = None
    predicted_speedup: float | None = None


@dataclass(frozen=True, kw_only=True)
class Benchmark(Result):
    device: str
    timings: list[Timing]
    reference_timings: list[Timing]
    notes: list[str]


@dataclass(frozen=True, kw_only=True)
class Publication(Result):
    repo: str
    url: str | None
    private: bool
    files: list[str]
    deleted: list[str]
    dry_run: bool


@dataclass(frozen=True, kw_only=True)
class TrainingSummary:
    tokens: int
    steps: int
    best_step: int  # 0 when no trained state beat the input
    measure: Literal["KL", "loss"]  # held-out loss stands in where there is no teacher
    held_out_before: float
    held_out_after: float
    data_repeats: float
    stopped_early: str | None


@dataclass(frozen=True, kw_only=True)
class Needs:
    download_bytes: int
    disk_bytes: int
    memory_bytes: int
    seconds: int | None = None  # without downloads and tasks; None if the model is already made
    machine: str | None = None  # what `seconds` is for


@dataclass(frozen=True, kw_only=True)
class Output(Result):
    """The result of `convert`, `uptrain` and `run`."""

    model: str
    out: str
    method: str | None
    output_type: str
    heads: int
    source_kv_heads: int
    kv_heads: int
    source_head_dim: int
    head_dim: int
    parameters_added: int  # negative where the output is the smaller
    source_cache_bytes_per_token: int
    cache_bytes_per_token: int
    calibration_tokens: int | None
    plan: dict[str, dict[str, Any]]  # each stage with its resolved settings
    needs: Needs
    dry_run: bool
    notes: list[str]
    gates: list[Gate]
    seconds: float = 0.0
    quality: Quality | None = None
    training: TrainingSummary | None = None
    publication: Publication | None = None


@dataclass(frozen=True, kw_only=True)
class FrontierPoint:
    """One shape, which may be the source's, with one type of cache."""

    kv_heads: int
    head_dim: int
    cache_dtype: str
    cache_bytes_per_token: int
    cache_ratio: float
    quality: Quality
    gates: list[Gate]
    on_frontier: bool = False  # nothing with as small a cache has a lower KL


@dataclass(frozen=True, kw_only=True)
class SweepPoint:
    kv_heads: int
    head_dim: int | None = None
    cache_bytes_per_token: int
    decode_tokens_per_second: float | None  # None when the whole model does not fit in memory
    quality: Quality
    gates: list[Gate]


@dataclass(frozen=True, kw_only=True)
class SweepResult(Result):
    model: str
    out: str
    method: str
    kv_heads: list[int]
    wide_shapes: list[tuple[int, int]] = field(default_factory=list)  # KV heads and their width
    source_kv_heads: int
    source_head_dim: int
    source_cache_bytes_per_token: int
    source_decode_tokens_per_second: float | None = None
    needs: Needs
    dry_run: bool
    points: list[SweepPoint]  # of the plain shapes, as are `kv_heads` and `recommended`
    wide_points: list[SweepPoint] = field(default_factory=list)
    frontier: list[FrontierPoint] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    recommended: int | None = None
    reason: str = ""
    recommended_wide_kv_heads: int | None = None
    recommended_wide_head_dim: int | None = None
    wide_reason: str = ""
    seconds: float = 0.0


@dataclass(frozen=True, kw_only=True)
class FamilyRow:
    model_type: str
    becomes: str
    kv_heads: str
    llama_cpp: str
    wider_heads: str


@dataclass(frozen=True, kw_only=True)
class Families(Result):
    families: list[FamilyRow]
