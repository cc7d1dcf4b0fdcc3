"""The types that training computes in: a model's own, or bf16 products where it survives them."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from gqa_convert.checkpoint.tensors import torch_dtype
from gqa_convert.runtime.lazy_model import LazyModel
from gqa_convert.training.models import StudentTeacher

# Far below the KL of any conversion, and near what rounding costs a model that is saved in bf16.
_HARMLESS_KL = 0.005
_PROBE_TOKENS = 128


def autocast(network: LazyModel) -> torch.autocast:
    """Rounds the fp32 master weights to the model's own type for each product."""
    enabled = network.dtype != torch.float32
    return torch.autocast(network.device.type, network.dtype if enabled else None, enabled)


@contextmanager
def rounded_as_saved(models: StudentTeacher) -> Iterator[None]:
    """Saving can round small updates away, so a state is judged without them.

    The masters wait in the memory that gradients take during a step.
    """
    stored = torch_dtype(models.student.checkpoint.dtype)
    by_autocast = stored == models.student.dtype
    matrices = [one.detach() for one in models.trained.values() if one.ndim > 1 and not by_autocast]
    masters = [one.clone() for one in matrices]
    try:
        for weight in matrices:
            weight.copy_(weight.to(stored))
        yield
    finally:
        for weight, master in zip(matrices, masters, strict=True):
            weight.copy_(master)


class _Bf16Linear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        output = nn.functional.linear(input.bfloat16(), self.weight.bfloat16()).float()
        return output if self.bias is None else output.add_(self.bias)


@torch.no_grad()
def use_bf16_matmuls(models: StudentTeacher, text: Tensor) -> bool:
    """Switch fp32 linear layers to bf16 and return True, or change nothing and return False.

    Autocast would also round attention's scores and the logits, which models trained in fp16 or
    fp32 often cannot bear.
    """
    networks, tokens = (
        [one for one in (models.student, models.teacher) if one],
        text[:1, :_PROBE_TOKENS],
    )
    exact = [_predictions(one, tokens) for one in networks]
    layers = [
        layer for one in networks for layer in one.blocks.modules() if type(layer) is nn.Linear
    ]
    heads = [one.module.get_output_embeddings() for one in networks]
    frozen = {head: head.weight for head in heads if not head.weight.requires_grad}
    # Some models add hundreds to every logit, which leaves bf16 no digits for their differences.
    # A softmax does not see that shift. A cap on the logits does, and then the probe fails.
    for sharing in _by_storage(list(frozen)):
        weight = sharing[0].weight
        centred = torch.sub(
            weight, weight.mean(0), out=torch.empty_like(weight, dtype=torch.bfloat16)
        )
        for head in sharing:
            head.weight = nn.Parameter(centred, requires_grad=False)
    _become(_Bf16Linear, [*layers, *frozen])
    gaps = [
        nn.functional.kl_div(
            _predictions(one, tokens), wanted, reduction="batchmean", log_target=True
        )
        for one, wanted in zip(networks, exact, strict=True)
    ]
    if not all(gap <= _HARMLESS_KL for gap in gaps):
        _become(nn.Linear, [*layers, *frozen])
        for head, weight in frozen.items():
            head.weight = weight
        return False
    for sharing in _by_storage([layer for layer in layers if not layer.weight.requires_grad]):
        rounded = sharing[0].weight.data.bfloat16()
        for layer in sharing:
            layer.weight.data = rounded
    return True


def _become(kind: type[nn.Linear], layers: list[nn.Linear]) -> None:
    for layer in layers:
        layer.__class__ = kind


def _predictions(network: LazyModel, tokens: Tensor) -> Tensor:
    return network.logits(network.final_hidden(tokens, None)[0]).log_softmax(-1)


def _by_storage(layers: list[nn.Linear]) -> list[list[nn.Linear]]:
    """What teacher and student share has to stay shared."""
    groups: dict[int, list[nn.Linear]] = {}
    for layer in layers:
        groups.setdefault(layer.weight.data_ptr(), []).append(layer)
    return list(groups.values())
