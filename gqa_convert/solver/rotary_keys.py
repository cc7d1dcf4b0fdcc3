"""Merges keys one frequency at a time. Each pair is a complex number, whose phase RoPE turns."""

import torch
from torch import Tensor

from gqa_convert.solver.attention import AttentionSpec
from gqa_convert.solver.objective import Sensitivity
from gqa_convert.solver.subspace import TINY, SubspaceProblem

# The pairs that a wider head adds turn at other frequencies, so a group is better without them.
_OFF_FREQUENCY_LOSS = 0.05
_EMPTY = 1e-6  # an eigenvalue this far below the first is rounding


def pair_dims(spec: AttentionSpec, pairs: tuple[int, ...]) -> tuple[Tensor, Tensor]:
    """The dimensions that hold the real and the imaginary parts of these pairs."""
    re, im = (torch.arange(spec.head_dim)[one][list(pairs)] for one in spec.rotary_pairs())
    return re, im


class FrequencyProblem:
    def __init__(
        self,
        pair: int,
        pairs: tuple[int, ...],
        spec: AttentionSpec,
        mean: Tensor,
        covariance: Tensor,
        sensitivity: Sensitivity,
    ) -> None:
        """The source's `pair` goes into these `pairs` of the target.

        `mean` (K, d) and `covariance` (K, K, d, d) are those of the source's keys.
        """
        self.pair, self.pairs = pair, pairs
        # A query for a key that is empty anyway would still change what a norm divides by.
        self._least = 0 if spec.linear else _EMPTY
        re, im = pair_dims(spec, (pair,))

        def hermitian(real: Tensor) -> Tensor:
            def block(rows: Tensor, columns: Tensor) -> Tensor:
                return real[..., rows[:, None], columns]

            return torch.complex(block(re, re) + block(im, im), block(im, re) - block(re, im))

        weight, shifts = hermitian(sensitivity.keys), sensitivity.key_shifts.sum(0)
        # A slow frequency barely turns the keys' mean, so there the mean matters little.
        turned = (shifts[re] + shifts[im]) / (weight.sum(0).diagonal().real + TINY)
        mean = torch.complex(mean[:, re], mean[:, im]) * turned.clamp(1e-3, 4).sqrt()
        moment = hermitian(covariance) + mean[:, None, :, None] * mean[None, :, None, :].conj()
        self.problem = SubspaceProblem.of(weight / 2, moment, len(pairs), _OFF_FREQUENCY_LOSS)

    def solve(self, groups: Tensor) -> tuple[Tensor, Tensor]:
        """Complex maps (G, n, m, 1) and (G, n, 1, m), for the m pairs of the target."""
        into, read = self.problem.solve(groups, self._least)
        # Of all equivalent solutions, take the one that stays closest to the old keys in size
        # and phase. That suits 16-bit storage, and any norm that follows.
        closest = (into.mT * read).abs().flatten(1, 2).argmax(1, keepdim=True)
        phase = torch.exp(1j * read.flatten(1, 2).gather(1, closest).angle())
        size = read.abs().square().sum(2).mean(1, keepdim=True).sqrt()
        gauge = (phase * torch.where(size > 0, size, 1))[:, None]
        return into * gauge.mT, read / gauge


def write_complex(
    maps: Tensor, rows: tuple[Tensor, Tensor], columns: tuple[Tensor, Tensor], values: Tensor
) -> None:
    """Write a complex matrix into a real one, at these real and imaginary dimensions."""
    re, im = (one[:, None] for one in rows)
    maps[..., re, columns[0]] = maps[..., im, columns[1]] = values.real
    maps[..., re, columns[1]], maps[..., im, columns[0]] = -values.imag, values.imag
