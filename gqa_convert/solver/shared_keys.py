"""Lets every dimension of a merged key serve every frequency, at the distances that matter.

A query meets a key that has turned by their distance Δ. With maps A and B, a head is therefore
off by B R'(Δ) A k - R(Δ) k, where R and R' are the source's and the target's RoPE. The mean square
of that, over keys and over each head's own distances, is minimised by alternating least squares.
Slow frequencies stay in phase for every head, and fast ones do for a head that reads nearby.

In the basis of a `Rotation` R is diagonal, so a mean over Δ is a product with fixed numbers.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from gqa_convert.solver.attention import AttentionSpec
from gqa_convert.solver.key_layout import ScoreSpec
from gqa_convert.solver.key_use import KeyUse
from gqa_convert.solver.rotary_keys import pair_dims
from gqa_convert.solver.subspace import TINY

_COMPLEX = torch.complex128
_ROUNDS = 10
# A calibration shows few far reads, and none beyond its context. So a head that reads from this
# many tokens away is taken to read anywhere half as often, and any head to do so a little.
_FAR, _FAR_SPREAD, _ANYWHERE = 256, 0.5, 0.01
_READ_RIDGE = 1e-3  # keeps queries from relying on differences that rounding would blur
_FLOOR = 1e-4
_MOST_CONSTANT = 0.999  # bounds the mean that a key can be given, for the same reason
_ROUNDING = 1e-5  # the share of a key's square that a cache of 16 bits turns into noise


@dataclass(frozen=True)
class Rotation:
    """RoPE at distance Δ, as `basis.mH @ diag(exp(-i Δ speeds)) @ basis`."""

    basis: Tensor
    speeds: Tensor

    @classmethod
    def of(cls, spec: AttentionSpec, score: ScoreSpec) -> Rotation:
        re, im = pair_dims(spec, tuple(range(spec.rotary_dims // 2)))
        basis = torch.eye(spec.head_dim, dtype=_COMPLEX)
        basis[re, re] = basis[im, re] = 0.5**0.5
        basis[re, im], basis[im, im] = 0.5**0.5 * 1j, -(0.5**0.5) * 1j
        speeds = torch.zeros(spec.head_dim, dtype=torch.float64)
        speeds[re] = torch.tensor(score.frequencies, dtype=torch.float64)
        speeds[im] = -speeds[re]
        return cls(basis, speeds)


class SharedKeys:
    def __init__(self, use: KeyUse, source: Rotation, target: Rotation, positions: int) -> None:
        self._source, self._target = source, target
        queries = use.queries.double()
        size = queries.diagonal(dim1=1, dim2=2).mean(1)
        floor = _FLOOR * (size + _FLOOR * size.mean()) + TINY
        queries = queries + floor[:, None, None] * torch.eye(len(source.speeds))
        self._queries = source.basis @ queries.to(_COMPLEX) @ source.basis.mH
        # Each bin is a range of distances. The last one is all of them.
        ends = 2 ** torch.arange(use.distances.shape[1], dtype=torch.float64)
        starts = (ends / 2).floor()
        shares = use.distances.double() + TINY
        shares *= 1 / shares.sum(1, keepdim=True)
        shares *= (1 - _ANYWHERE) * (1 - _FAR_SPREAD * (starts >= _FAR))
        self._shares = torch.cat([shares, 1 - shares.sum(1, keepdim=True)], 1).to(_COMPLEX)
        starts, ends = (
            torch.cat([starts, starts[:1]]),
            torch.cat([ends, ends[:1] * positions]).clamp_max(positions),
        )
        middles, widths = (starts + ends - 1) / 2, ends - starts

        def phases(speeds: Tensor) -> Tensor:
            """The mean of exp(-i Δ speeds) over each bin's whole numbers."""
            turns = speeds[..., None] / (2 * torch.pi)
            spread = torch.sinc(turns * widths) / torch.sinc(turns)
            return spread * torch.exp(-1j * speeds[..., None] * middles)

        old, new = source.speeds[:, None], target.speeds[:, None]
        self._phases = [phases(one) for one in (old, new, old - new.T, new - new.T)]

    def improved(
        self, heads: Tensor, mean: Tensor, covariance: Tensor, read: Tensor, biased: bool
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The maps (n, w, d) and (n, d, w) of one group, starting from the second, and a shift.

        `mean` (n, d) and `covariance` (n, n, d, d) are those of its keys. The shift (w,) is added
        to the merged key, so it is zero unless that is `biased`.
        """
        old, new = self._source.basis, self._target.basis
        weight, size = self._queries[heads], len(heads)
        turn, new_turn, cross, own = (
            (one @ self._shares[heads].T).movedim(-1, 0).contiguous() for one in self._phases
        )
        means = old @ mean.to(_COMPLEX)[..., None]
        mean, wanted = means.flatten(0, 1), turn * means
        blocks = old @ covariance.to(_COMPLEX) @ old.mH
        covariance = blocks.transpose(1, 2).flatten(2).flatten(0, 1)
        if biased:  # nothing but rounding would bound a mean that barely turns
            closeness: Tensor | float = 1.0
            rounding = _ROUNDING
        else:  # a key's mean is set through the mixture that is closest to one
            constant = _MOST_CONSTANT * _solved(covariance + mean @ mean.mH, mean, _FLOOR).mH
            closeness, rounding = (constant @ mean).real + TINY, 0.0
        read = old @ read.to(_COMPLEX) @ new.mH
        for _ in range(_ROUNDS):
            weighted = weight @ read
            products = read.mH @ weighted
            gram = (products * own.conj()).sum(0)
            aim = (weighted * cross.conj()).flatten(0, 1).mH
            into = _solved(gram, aim, _FLOOR**1.5)
            # Softmax ignores an error that all keys share, so the keys' mean has its own optimum.
            free_gram = (products * new_turn.conj() * new_turn.mT).sum(0)
            free_aim = (new_turn.conj() * (weighted.mH @ wanted)).sum(0)
            centre = _solved(
                gram - closeness * free_gram + rounding * gram.diag().diag(),
                aim @ mean - closeness * free_aim,
                _FLOOR**1.5,
            )
            if not biased:
                into += (centre - into @ mean) / closeness * constant
                centre = into @ mean

            mixed, centres = covariance @ into.mH, new_turn * centre
            spread = (into @ mixed + centre @ centre.mH) * own - centres @ centres.mH
            mixed += mean @ centre.mH
            shared = mixed.unflatten(0, (size, -1)) * cross - wanted @ centres.mH
            read = _solved(spread, shared.mH, _READ_RIDGE).mH
            # Readers of unit size keep the merged keys as large as the old ones.
            scale = read.abs().square().sum(1).mean(0).sqrt()
            scale = torch.where(scale > 0, scale, 1)
            into, centre, read = into * scale[:, None], centre * scale[:, None], read / scale
        shift = (new.mH @ (centre - into @ mean))[:, 0] * biased
        into = new.mH @ into.unflatten(1, (size, -1)).transpose(0, 1) @ old
        return into.real.float(), (old.mH @ read @ new).real.float(), shift.real.float()


def _solved(gram: Tensor, aim: Tensor, ridge: float) -> Tensor:
    """Ridge regression, in each unknown's own unit. It raises nothing on an overflow."""
    diagonal = gram.diagonal(dim1=-2, dim2=-1).abs()
    damping = ridge * (diagonal + _FLOOR**2 * diagonal.mean(-1, keepdim=True)) + TINY
    root = torch.linalg.cholesky_ex(gram + damping.diag_embed()).L
    return torch.cholesky_solve(aim, root)
