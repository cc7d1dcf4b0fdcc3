"""Per-token scores of a model, and of its reference, from their last hidden states."""

from dataclasses import dataclass

import torch
from torch import Tensor

from gqa_convert.evaluation.suite import EvalBatch
from gqa_convert.progress import Tick
from gqa_convert.runtime.lazy_model import LazyModel

_CHUNK_LOGITS = 2**23


@dataclass(frozen=True)
class TokenScores:
    """Each is (B, T), zero where a token is not scored."""

    nll: Tensor
    guess: Tensor
    kl: Tensor  # from the reference; zero for the reference itself
    stop: Tensor  # the probability of a token that ends a reply; zero outside conversations


def chunk_rows(network: LazyModel) -> int:
    """How many tokens' logits to hold at once."""
    budget = _CHUNK_LOGITS * (1 if network.device.type == "cpu" else 4)
    return max(budget // int(network.module.config.vocab_size), 32)


@torch.no_grad()
def score(
    item: EvalBatch, states: list[tuple[LazyModel, Tensor]], tick: Tick = lambda _: None
) -> list[TokenScores]:
    """`states` has the model first and any reference second. Their outer pieces are loaded."""
    tokens, shape = item.batch.tokens, item.batch.tokens.shape
    results = [
        TokenScores(
            torch.zeros(shape), torch.zeros_like(tokens), torch.zeros(shape), torch.zeros(shape)
        )
        for _ in states
    ]
    # Embedding tables are often padded to different sizes.
    vocabulary = min(network.module.config.vocab_size for network, _ in states)
    stops = [one for one in item.stops if 0 <= one < vocabulary]
    for chunk in item.scored.nonzero().split(chunk_rows(states[0][0])):
        rows, places = chunk.unbind(1)
        if not len(rows):
            continue
        logs = []
        for (network, hidden), result in zip(states, results, strict=True):
            logits = network.logits(hidden[rows, places - 1])[:, :vocabulary]
            logs.append(logits.log_softmax(-1, dtype=torch.float32))
            wanted = tokens[rows, places, None].to(logits.device)
            result.nll[rows, places] = -logs[-1].gather(1, wanted)[:, 0].cpu()
            result.guess[rows, places] = logs[-1].max(-1).indices.cpu()
            if stops:
                result.stop[rows, places] = logs[-1][:, stops].exp().sum(-1).cpu()
        if len(logs) == 2:
            gap = logs[0].neg_().add_(logs[1])
            results[0].kl[rows, places] = gap.mul_(logs[1].exp_()).sum(-1).clamp_min(0).cpu()
        tick(len(rows))
    return results
