"""Lets a pair that would train in fp32 multiply in bf16, where its predictions survive that."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from gqa_convert.runner.network import Network
from gqa_convert.training.pair import Pair

# Far below the KL of any conversion, and above what rounding costs a model that is saved in bf16.
_HARMLESS_KL = 0.005
_PROBE_TOKENS = 128


@torch.no_grad()
def narrow(pair: Pair, text: Tensor) -> bool:
    """Round the frozen matrices and return True, or change nothing and return False."""
    networks = [one for one in (pair.student, pair.teacher) if one]
    heads = [one.module.get_output_embeddings() for one in networks]
    if any(weight.requires_grad for head in heads for weight in head.parameters()):
        return False
    tokens = text[:1, :_PROBE_TOKENS]
    exact = [_predictions(one, tokens) for one in networks]
    earlier = [dict(head.named_parameters()) for head in heads]
    # Some models add hundreds to every logit, which leaves bf16 no digits for their differences.
    # A softmax does not see that shift. A cap on the logits does, and then the probe fails.
    centred: dict[int, nn.Parameter] = {}
    for head, weights in zip(heads, earlier, strict=True):
        for name, weight in weights.items():
            if weight.data_ptr() not in centred:
                rounded = torch.sub(
                    weight, weight.mean(0), out=torch.empty_like(weight, dtype=torch.bfloat16)
                )
                centred[weight.data_ptr()] = nn.Parameter(rounded, requires_grad=False)
            setattr(head, name, centred[weight.data_ptr()])
    with torch.autocast(pair.student.device.type, torch.bfloat16):
        gaps = [
            nn.functional.kl_div(
                _predictions(one, tokens), wanted, reduction="batchmean", log_target=True
            )
            for one, wanted in zip(networks, exact, strict=True)
        ]
    if not all(gap <= _HARMLESS_KL for gap in gaps):
        for head, weights in zip(heads, earlier, strict=True):
            for name, weight in weights.items():
                setattr(head, name, weight)
        return False
    for twins in _frozen_matrices(networks):
        rounded = twins[0].data.bfloat16()
        for weight in twins:
            weight.data = rounded
    return True


def _predictions(network: Network, tokens: Tensor) -> Tensor:
    hidden = network.final_hidden(tokens, None)[0]
    return network.logits(hidden).log_softmax(-1, dtype=torch.float32)


def _frozen_matrices(networks: list[Network]) -> Iterator[list[Tensor]]:
    """Grouped by storage, so that what teacher and student share stays shared."""
    groups: dict[int, list[Tensor]] = {}
    for network in networks:
        for layer in network.blocks.modules():
            if type(layer) is nn.Linear and not layer.weight.requires_grad:
                groups.setdefault(layer.weight.data_ptr(), []).append(layer.weight)
    yield from groups.values()
