"""Step 1: the best linear pooling of each group, and what it costs.

A group's keys become k = Σ A_h k_h, and each old key is read back as B_h k; B_h moves into the
query. Values likewise, into the output projection. Each is a weighted principal subspace.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from gqa_convert.solver.attention import Attention, AttentionSpec
from gqa_convert.solver.objective import Moments, Sensitivity

_FLOOR = 1e-4  # keeps the weight of an idle direction, or an idle head, invertible
_TINY = 1e-30
_COST_CHUNK = 2**22
_MOST_MATRICES = 8192  # cuSOLVER rejects very large batches


def matrix_power(matrix: Tensor, power: float, floor: float) -> Tensor:
    """Of Hermitian matrices, with `floor` times the mean eigenvalue added to each."""
    values, vectors = torch.linalg.eigh(_wide(matrix))
    values = values.clamp_min(0) + floor * values.mean(-1, keepdim=True).abs() + _TINY
    result: Tensor = (vectors * values[..., None, :] ** power) @ vectors.mH
    return result.to(matrix.dtype)


def _wide(matrix: Tensor) -> Tensor:
    return matrix.to(torch.complex128 if matrix.is_complex() else torch.float64)


@dataclass(frozen=True)
class _Problem:
    """F separate problems of merging K vectors of e numbers each, real or complex."""

    root: Tensor  # (F, K, e, e): the root of the weight on each vector's error
    moment: Tensor  # (F, K, K, e, e): second moments of the weighted vectors

    @classmethod
    def of(cls, weight: Tensor, moment: Tensor) -> "_Problem":
        size = weight.diagonal(dim1=-2, dim2=-1).abs().mean()
        eye = torch.eye(weight.shape[-1], device=weight.device)
        root = matrix_power(weight + _FLOOR**2 * size * eye, 0.5, _FLOOR)
        return cls(root, root[:, :, None] @ moment @ root[:, None].mH)

    def _stacked(self, groups: Tensor) -> Tensor:
        """(F, G, n·e, n·e)"""
        blocks = self.moment[:, groups[:, :, None], groups[:, None, :]]
        return blocks.transpose(3, 4).flatten(4).flatten(2, 3)

    def cost(self, groups: Tensor) -> Tensor:
        """The weighted error that each group is left with: its discarded eigenvalues."""
        count, e = len(self.root), self.root.shape[-1]
        fitting = min(_COST_CHUNK // (groups.shape[1] * e) ** 2, _MOST_MATRICES)
        chunks = groups.split(max(fitting // count, 1))
        values = [torch.linalg.eigvalsh(_wide(self._stacked(chunk))) for chunk in chunks]
        return torch.cat(values, dim=1)[..., :-e].sum((0, 2))

    def solve(self, groups: Tensor) -> tuple[Tensor, Tensor]:
        """(F, G, n, e, e) each: the maps into the merged vector, and back out of it."""
        e, root = self.root.shape[-1], _wide(self.root[:, groups])
        top = torch.linalg.eigh(_wide(self._stacked(groups))).eigenvectors[..., -e:]
        top = top.unflatten(2, (-1, e))
        return (top.mH @ root).to(self.root.dtype), torch.linalg.solve(root, top).to(
            self.root.dtype
        )


def _projected(attention: Attention, part: str, moments: Moments) -> tuple[Tensor, Tensor]:
    """The mean (K, d) and the covariances (K, K, d, d) of keys or values."""
    rows, shape = attention[part].flatten(0, 1), attention[part].shape[:2]
    mean = (rows @ moments.mean).view(shape) + attention.parts.get(f"{part}_bias", 0)
    return mean, (rows @ moments.covariance @ rows.T).view(*shape, *shape).transpose(1, 2)


def _own(moment: Tensor) -> Tensor:
    """From (K, K, d, d), each head with itself."""
    return moment.diagonal().movedim(-1, 0)


class ClosedForm:
    def __init__(self, attention: Attention, attended: Moments, sensitivity: Sensitivity) -> None:
        self._attention = attention
        spec, d = attention.spec, attention["k"].shape[1]
        self._key_mean, keys = _projected(attention, "k", attended)
        self._value_mean, values = _projected(attention, "v", attended)
        # An output bias can restore the values' mean, which then needs no dimension.
        if "o_bias" not in attention.parts:
            values = (
                values + self._value_mean[:, None, :, None] * self._value_mean[None, :, None, :]
            )

        # A head counts by how much it really writes, which is far less than its values suggest.
        output = attention["o"].unflatten(0, (attention.kv_heads, -1))
        gram, written = output @ output.mT, sensitivity.outputs.unflatten(0, output.shape[:2])
        if "o_bias" in attention.parts:
            mean = sensitivity.output_means.unflatten(0, output.shape[:2])
            written = written - mean[..., None] * mean[..., None, :]
        possible = (gram * _own(values)[:, None]).sum((2, 3), keepdim=True)
        share = (gram * written).sum((2, 3), keepdim=True).clamp_min(0) / (possible + _TINY)
        self._values = _Problem.of((gram * share).sum(1)[None], values[None])

        # Softmax ignores a shift of all keys, so unrotated dimensions are centred.
        rest = slice(spec.rotary_dims, d)
        self._plain = self._rotary = None
        if spec.rotary_dims < d:
            self._plain = _Problem.of(
                sensitivity.keys[None, :, rest, rest], keys[None, :, :, rest, rest]
            )
        if spec.rotary_dims:
            self._rotary = self._rotary_problem(keys, sensitivity)

    def _rotary_problem(self, keys: Tensor, sensitivity: Sensitivity) -> _Problem:
        """Each frequency is one complex number, as RoPE commutes only with complex scalars."""
        re, im = self._attention.spec.rotary_pairs()

        def pair(rows: slice, columns: slice) -> Tensor:
            return keys[..., rows, columns].diagonal(dim1=2, dim2=3).movedim(-1, 0)

        def both(values: Tensor) -> Tensor:
            return (values[:, re] + values[:, im]).T

        weight = both(sensitivity.keys.diagonal(dim1=1, dim2=2))
        # A slow frequency barely turns the keys' mean, so there the mean matters little.
        turned = (both(sensitivity.key_shifts).sum(1) / (weight.sum(1) + _TINY)).clamp(1e-3, 4)
        mean = torch.complex(self._key_mean[:, re], self._key_mean[:, im]).T
        moment = torch.complex(pair(re, re) + pair(im, im), pair(im, re) - pair(re, im))
        moment += turned[:, None, None] * mean[:, :, None] * mean[:, None].conj()
        return _Problem.of((weight / 2).to(moment.dtype)[..., None, None], moment[..., None, None])

    def cost(self, groups: Tensor) -> Tensor:
        """Of merging each row of (N, n) heads. Keys and values are in the same unit."""
        groups = groups.to(self._key_mean.device)
        problems = (self._values, self._plain, self._rotary)
        return torch.stack([one.cost(groups) for one in problems if one]).sum(0).cpu()

    def merged(self, groups: Tensor, target: AttentionSpec) -> Attention:
        groups = groups.to(self._key_mean.device)
        source = self._attention.reordered(groups.flatten())
        pool_k, read_k = self._key_maps(groups)
        pool_v, read_v = (one[0] for one in self._values.solve(groups))
        pool_v, read_v = self._rescaled(pool_v, read_v, "v", groups, slice(None))

        def pooled(maps: Tensor, part: Tensor) -> Tensor:
            rows = part.reshape(*maps.shape[:3], -1)
            return (maps @ rows).sum(1).view(len(maps), *part.shape[1:])

        def corrected(maps: Tensor, part: Tensor) -> Tensor:
            rows = part.reshape(*maps.shape[:2], -1, maps.shape[2], part[0, 0].numel())
            return (maps.mT[:, :, None] @ rows).view(part.shape)

        rules = {
            "k": (pooled, pool_k),
            "v": (pooled, pool_v),
            "q": (corrected, read_k),
            "o": (corrected, read_v),
        }
        parts = {
            name: rule(maps, source[name])
            for part, (rule, maps) in rules.items()
            for name in (part, f"{part}_bias")
            if name in source.parts and name != "o_bias"
        }
        if "o_bias" in source.parts:
            mean = self._value_mean[groups][..., None]
            lost = (mean - read_v @ (pool_v @ mean).sum(1, keepdim=True)).flatten(0, 1)
            by_kv_head = source["o"].unflatten(0, (len(lost), -1)).sum(1)
            parts["o_bias"] = source["o_bias"] + (by_kv_head * lost).sum((0, 1))
        if "k_gain" in source.parts:
            parts["k_gain"] = source["k_gain"].unflatten(0, groups.shape).mean(1)
        return source.updated(parts, target)

    def _key_maps(self, groups: Tensor) -> tuple[Tensor, Tensor]:
        """(G, n, d, d) each."""
        spec, d = self._attention.spec, self._key_mean.shape[1]
        read = torch.eye(d, device=groups.device).repeat(*groups.shape, 1, 1)
        into, rest = read / groups.shape[1], slice(spec.rotary_dims, d)
        # A norm lets no general map through, so its unrotated dimensions keep the plain mean.
        if self._plain and spec.linear:
            a, b = (one[0] for one in self._plain.solve(groups))
            into[..., rest, rest], read[..., rest, rest] = self._rescaled(a, b, "k", groups, rest)
        if self._rotary:
            a, b = (one[..., 0, 0].movedim(0, -1) for one in self._rotary.solve(groups))
            re, im = (torch.arange(d)[one] for one in spec.rotary_pairs())
            # Of all equivalent solutions, take the one that stays closest to the old keys in
            # size and phase. That suits 16-bit storage, and any norm that follows.
            phase = torch.exp(1j * b.gather(1, (a * b).abs().argmax(1, keepdim=True)).angle())
            gauge = phase * b.abs().square().mean(1, keepdim=True).sqrt()
            for maps, scalars in ((into, a * gauge), (read, b / gauge)):
                maps[..., re, re] = maps[..., im, im] = scalars.real
                maps[..., re, im], maps[..., im, re] = -scalars.imag, scalars.imag
        return into, read

    def _rescaled(
        self, into: Tensor, read: Tensor, part: str, groups: Tensor, rows: slice
    ) -> tuple[Tensor, Tensor]:
        """Give every new row the length of a typical old one, which suits 16-bit storage."""
        old = self._attention[part][groups][:, :, rows]
        typical = old.square().sum(-1).mean((1, 2), keepdim=True).sqrt()
        scale = (typical + _TINY) / (
            (into @ old).sum(1, keepdim=True).norm(dim=-1) + 1e-12 * typical + _TINY
        )
        return into * scale[..., None], read / scale[..., None, :]
