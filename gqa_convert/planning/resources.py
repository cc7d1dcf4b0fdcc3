"""The memory and disk that each stage needs, from config and headers. Too little is refused."""

from collections.abc import Sequence

lazy import torch

from gqa_convert.architectures.model import Model
from gqa_convert.architectures.spec import ModelSpec
from gqa_convert.checkpoint.destination import nearest_folder, require_disk
from gqa_convert.plan import CheckPlan, FitPlan, Plan
lazy from gqa_convert.data.mixture import MixturePlan
lazy from gqa_convert.runtime import hardware
lazy from gqa_convert.runtime.activations import PASS_VALUES_PER_WIDTH
lazy from gqa_convert.training.job import launched, launcher_asks_for_sharding, processes
lazy from gqa_convert.training.models import ActivationBudget

_LIBRARY_BYTES = 500 * 2**20
_ACTIVATIONS_PER_WIDTH = 26  # values that a usual block keeps for each token, in hidden sizes
_TRAINING_BYTES = 2**30  # the libraries, and a chunk of logits
_ACTIVATION_SHARE = 0.8  # of the memory that training's weights leave


def added_parameters(source: ModelSpec, target: ModelSpec) -> int:
    """Negative where the target is smaller."""
    return (target.attention_parameters - source.attention_parameters) * source.layers


def output_bytes(model: Model, target: ModelSpec) -> int:
    size = model.checkpoint.itemsize
    whole = model.whole(model.checkpoint).nbytes or model.parameters * size
    return whole + added_parameters(model.spec, target) * size + 20 * 10**6  # and the tokenizer


def _itemsize(model: Model, device: torch.device) -> int:
    return hardware.compute_dtype(model.checkpoint.dtype, device).itemsize


def _pass_bytes(model: Model, tokens: int, device: torch.device, itemsize: int = 0) -> int:
    """Peak activations of one window in one block, without gradients."""
    rows = (
        PASS_VALUES_PER_WIDTH * tokens * model.spec.hidden * (itemsize or _itemsize(model, device))
    )
    return rows + hardware.attention_matrix_bytes(model, tokens, device)


def layerwise_bytes(model: Model, device: torch.device, context: int, fitted: int = 0) -> int:
    """Peak memory with one block, or two models' embeddings. `fitted` counts a layer's weights."""
    spec, size = model.spec, hardware.measuring_dtype(model.checkpoint.dtype, device).itemsize
    block = model.parameters // spec.layers * size + max(
        _pass_bytes(model, context, device, size), 56 * fitted
    )
    return _LIBRARY_BYTES + max(block, 4 * model.vocabulary * spec.hidden * size)


def decoding_bytes(model: Model, cached_tokens: int, device: torch.device) -> int:
    size = _itemsize(model, device)
    return model.parameters * size + model.spec.cache_bytes_per_token(size) * cached_tokens


def fit_working_bytes(model: Model, targets: Sequence[ModelSpec], fit: FitPlan) -> int:
    """Peak memory of a fit, apart from the activations that it keeps."""
    device, mixture = fit.check.device, fit.mixture
    fitted = max(one.attention_parameters for one in (model.spec, *targets))
    # Beyond the first window, with the fp32 copies that the losses make.
    batch = (
        2 * (fit.batch_windows - 1) * mixture.seq_len * _pass_bytes(model, mixture.longest, device)
    )
    return layerwise_bytes(model, device, mixture.context, fitted) + batch // mixture.longest


def activation_bytes(model: Model, targets: Sequence[ModelSpec], device: torch.device) -> int:
    """What a fit keeps for each token: the streams, and one attention's inputs, aims and heads."""
    spec = model.spec
    streams, shared = 1 + len(targets), 2 * (len(targets) > 1)
    widths = streams + shared + 2 + (spec.attention.join == "normed")
    heads = max(one.heads * one.head_dim for one in targets)
    return (widths * spec.hidden + heads) * _itemsize(model, device)


def fit_disk_per_token(model: Model, targets: Sequence[ModelSpec], device: torch.device) -> int:
    """The activations, which may spill, and the saved streams with their successors."""
    saved = 2 * (1 + len(targets)) * model.spec.hidden * _itemsize(model, device)
    return activation_bytes(model, targets, device) + saved


def merge_needs(
    model: Model, targets: Sequence[ModelSpec], fit: FitPlan | None, check: CheckPlan | None
) -> tuple[int, int]:
    """Disk and memory of pooling or fitting, and of the check that follows."""
    disk = sum(output_bytes(model, target) for target in targets)
    if check is None:
        return disk, _LIBRARY_BYTES + 4 * model.spec.attention_parameters
    device, lengths = check.device, check.lengths
    memory = (
        fit_working_bytes(model, targets, fit)
        if fit
        else layerwise_bytes(model, device, lengths.context)
    )
    hardware.require_memory(
        memory, device, "One layer", "Lower --context, or use a larger device.", False
    )
    if fit:
        blocks = sum(one.attention_parameters * one.layers for one in targets)
        disk += blocks * model.checkpoint.itemsize
        disk += fit.mixture.total * fit_disk_per_token(model, targets, device)
    learned = fit.mixture.text_tokens if fit else 0
    return disk, max(memory, check.text.require(lengths.held_out, learned, lengths.seq_len))


def training_needs(
    model: Model,
    student: ModelSpec,
    teacher: Model | None,
    train: str,
    mixture: MixturePlan,
    device: torch.device,
) -> tuple[int, int, float, ActivationBudget, bool]:
    """Disk, a process's memory, the student's share of it, activations' room, whether to shard."""
    size, layers, longest = _itemsize(model, device), student.layers, mixture.longest
    total = model.parameters + added_parameters(model.spec, student)
    trained = total if train == "all" else student.attention_parameters * layers
    whole = _TRAINING_BYTES + (teacher.parameters if teacher else total - trained) * size
    # Masters, gradients and two moments in fp32, and autocast's rounded copy. Data parallelism
    # holds the gradients twice.
    weights = whole + trained * (16 + size % 4 + 4 * launched())
    per_token = _ACTIVATIONS_PER_WIDTH * student.hidden * size
    scores = hardware.attention_matrix_bytes(model, longest, device) // longest
    # FSDP gathers one block at a time, and the embeddings for a whole pass. With their gradients
    # and the buffers that carry both, each of those weights takes about 24 bytes.
    outer = 2 * model.vocabulary * student.hidden * (train == "all")
    in_shards = whole + trained * 16 // processes() + 24 * (trained // layers + outer)
    # Gathering costs less than recomputing every window would.
    window = mixture.seq_len * (per_token + scores) * layers
    sharded = processes() > 1 and (
        launcher_asks_for_sharding()
        or (
            in_shards < weights
            and weights + window / _ACTIVATION_SHARE > hardware.free_memory(device)
        )
    )
    weights = in_shards if sharded else weights
    # Each block keeps its input and output, and the gradient of its hidden states' loss.
    recomputing = longest * (per_token + scores + layers * student.hidden * (2 * size + 4))
    least = weights + max(recomputing, _pass_bytes(model, mixture.context, device))
    smaller = "--train attention" if train == "all" else "a lower --seq-len"
    remedy = f"Use more or larger GPUs, or {smaller}."
    if launched() and whole > hardware.free_memory(device):
        remedy = "Use no launcher, so that one copy of the model is spread over the GPUs."
    hardware.require_memory(least, device, "Uptraining", remedy, spread=not launched())
    spread = least > hardware.free_memory(device)  # one GPU is faster, where one is enough
    room = int((hardware.free_memory(device, spread) - weights) * _ACTIVATION_SHARE)
    activations = ActivationBudget(room, total * size, mixture.seq_len, scores * layers)
    kept = min(activations.longest_kept(per_token * layers), longest)
    memory = max(least, weights + kept * (per_token + scores) * layers)
    # The output, two best states, and a checkpoint with its successor.
    disk = output_bytes(model, student) + trained * (2 * model.checkpoint.itemsize + 24)
    return disk + 4 * mixture.total, memory, total * size / least, activations, sharded


def require_space(plan: Plan) -> None:
    work, cache = plan.destination.work, plan.model.source.store.folder
    written = sum(file.stat().st_size for file in work.rglob("*.safetensors"))
    disk = max(plan.needs.disk_bytes - written, 0)
    if download := plan.needs.download_bytes:
        require_disk(cache, download)
        disk += download * (nearest_folder(work).stat().st_dev == cache.stat().st_dev)
    require_disk(plan.destination.out, disk)
