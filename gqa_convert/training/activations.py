"""Which windows keep their activations for the backward pass, and which recompute them."""

from dataclasses import dataclass

import torch
from torch import Tensor

from gqa_convert.runner.network import Network

_PROBE_TOKENS = 16


@dataclass(frozen=True)
class Allowance:
    free: int  # bytes that activations can take
    modest: int  # bytes that a window longer than `usual` may take
    usual: int  # the length of most windows
    scores: int  # bytes a token for attention's scores, of which a short probe sees few

    def longest_kept(self, bytes_per_token: int) -> int:
        """Long windows are rare, so recomputing them costs little and they do not set the peak."""
        cost = bytes_per_token + self.scores
        return min(self.free // cost, max(self.modest // cost, self.usual))


def kept_per_token(network: Network, text: Tensor) -> int:
    """Measured, since it varies sixfold with the MLP, the experts and what is trained.

    One more copy of the same window adds its activations, and no weights.
    """
    window = text[:1, :_PROBE_TOKENS]
    fewer, more = (_kept(network, window.repeat(copies, 1)) for copies in (2, 3))
    return (more - fewer) // window.numel()


def _kept(network: Network, tokens: Tensor) -> int:
    storages = {}

    def note(tensor: Tensor) -> None:
        storage = tensor.untyped_storage()
        storages[storage.device, storage.data_ptr()] = storage

    with torch.autograd.graph.saved_tensors_hooks(note, lambda packed: packed):
        network.final_hidden(tokens, None)
    return sum(storage.nbytes() for storage in storages.values())
