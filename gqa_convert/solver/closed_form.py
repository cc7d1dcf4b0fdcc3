"""The best linear pooling of each group, and what it costs.

A group's keys become k = Σ A_h k_h, and each old key is read back as B_h k; B_h moves into the
query. Values likewise, into the output projection. Each is a weighted principal subspace, with as
many dimensions as the target's heads have.
"""

from collections.abc import Iterator
from itertools import chain

import torch
from torch import Tensor

from gqa_convert.solver.attention import Attention, AttentionSpec
from gqa_convert.solver.grouping import Cost
from gqa_convert.solver.key_layout import KeyLayout
from gqa_convert.solver.objective import Moments, Sensitivity
from gqa_convert.solver.rotary_keys import FrequencyProblem, pair_dims, write_complex
from gqa_convert.solver.shared_keys import SharedKeys
from gqa_convert.solver.subspace import TINY, SubspaceProblem, in_parallel

# Shared keys lose about as little as keys that nothing turns, and this much of what they would
# lose with each frequency apart.
_UNSHARED_COST = 0.05
_LARGE_SIDE = 1024  # from here, one group's matrices keep several cores busy


def _projected(attention: Attention, part: str, moments: Moments) -> tuple[Tensor, Tensor]:
    """The mean (K, d) and the covariances (K, K, d, d) of keys or values."""
    rows, shape = attention[part].flatten(0, 1), attention[part].shape[:2]
    mean = (rows @ moments.mean).view(shape) + attention.parts.get(f"{part}_bias", 0)
    return mean, (rows @ moments.covariance @ rows.T).view(*shape, *shape).transpose(1, 2)


def _own(moment: Tensor) -> Tensor:
    """From (K, K, d, d), each head with itself."""
    return moment.diagonal().movedim(-1, 0)


class ClosedForm:
    def __init__(
        self,
        source: Attention,
        target: AttentionSpec,
        attended: Moments,
        sensitivity: Sensitivity,
        layout: KeyLayout,
        shared_keys: SharedKeys | None = None,
    ) -> None:
        self._source, self._target = source, target
        self._layout, self._shared_keys = layout, shared_keys
        self._attended, self._device = attended, attended.mean.device
        # Each frequency is a tiny problem of its own, for which a GPU would only wait on launches.
        self._sensitivity = Sensitivity(*(one.cpu() for one in vars(sensitivity).values()))
        self._key_mean, self._keys = (one.cpu() for one in _projected(source, "k", attended))
        self._value_mean, values = _projected(source, "v", attended)
        self._values = self._value_problem(values, sensitivity)
        statistics = source.spec, self._key_mean, self._keys, self._sensitivity
        self._frequencies = [
            FrequencyProblem(pair, pairs, *statistics) for pair, pairs in enumerate(layout.pairs)
        ]
        self._plain = None
        if source.spec.rotary_dims < source.spec.head_dim:
            # Softmax ignores a shift of all keys, so unrotated dimensions are centred.
            rest, kept = slice(source.spec.rotary_dims, None), target.head_dim - target.rotary_dims
            self._plain = SubspaceProblem.of(
                sensitivity.keys[:, rest, rest], self._keys[..., rest, rest], kept
            )

    def _value_problem(self, values: Tensor, sensitivity: Sensitivity) -> SubspaceProblem:
        source, mean = self._source, self._value_mean
        output = source["o"].unflatten(0, (source.kv_heads, -1))
        gram, written = output @ output.mT, sensitivity.outputs.unflatten(0, output.shape[:2])
        # An output bias can restore the values' mean, which then needs no dimension.
        if "o_bias" in source.parts:
            constant = sensitivity.output_means.unflatten(0, output.shape[:2])
            written = written - constant[..., None] * constant[..., None, :]
        else:
            values = values + mean[:, None, :, None] * mean[None, :, None, :]
        # A head counts by how much it really writes, which is far less than its values suggest.
        possible = (gram * _own(values)[:, None]).sum((2, 3), keepdim=True)
        share = (gram * written).sum((2, 3), keepdim=True).clamp_min(0) / (possible + TINY)
        return SubspaceProblem.of((gram * share).sum(1), values, self._target.head_dim)

    def cost(self) -> Cost:
        """Of merging each row of (N, n) heads. Keys and values are in the same unit."""
        apart = [self._plain, *(one.problem for one in self._frequencies)]
        share = _UNSHARED_COST if self._shared_keys else 1
        terms = [(1.0, self._values), *((share, one) for one in apart if one)]
        if self._shared_keys:
            whole = SubspaceProblem.of(self._sensitivity.keys, self._keys, self._target.head_dim)
            terms.append((1, whole))
        size = self._source.kv_heads // self._target.kv_heads

        def total(groups: Tensor) -> Tensor:
            return torch.stack([weight * one.cost(groups, size) for weight, one in terms]).sum(0)

        return total

    def merged(self, groups: Tensor) -> Iterator[Attention]:
        """One attention for each way to merge the keys. They have the same values."""
        source = self._source.reordered(groups.flatten().to(self._device))
        into, read = self._real_maps(self._values, "v", groups, slice(None))
        shared = _mapped(source, "v", "o", into, read)
        if "o_bias" in source.parts:
            mean = self._value_mean[groups][..., None]
            lost = (mean - read @ (into @ mean).sum(1, keepdim=True)).flatten(0, 1)
            by_kv_head = source["o"].unflatten(0, (len(lost), -1)).sum(1)
            shared["o_bias"] = source["o_bias"] + (by_kv_head * lost).sum((0, 1))
        if "k_gain" in source.parts:
            shared["k_gain"] = source["k_gain"].unflatten(0, groups.shape).mean(1)
        gains = self._layout.query_gains(source.spec, self._target)
        for into, read, shift in self._key_maps(groups):
            keys = _mapped(source, "k", "q", into.to(self._device), (read * gains).to(self._device))
            if "k_bias" in keys:
                keys["k_bias"] += shift.to(self._device)
            merged = self._centred(source.updated(shared | keys, self._target))
            if "q_common_gain" in source.parts and self._target.head_dim != source.spec.head_dim:
                merged = merged.updated(self._common_gains(merged))
            yield merged

    def _centred(self, merged: Attention) -> Attention:
        """Without the unrotated keys' mean, which softmax ignores.

        It can be thousands of times their spread, which a cache of 16 bits or fewer would lose.
        """
        if "k_bias" not in merged.parts or not merged.spec.linear:
            return merged
        bias, rest = merged["k_bias"].clone(), slice(merged.spec.rotary_dims, None)
        bias[:, rest] = -merged["k"][:, rest] @ self._attended.mean
        return merged.updated({"k_bias": bias})

    def _common_gains(self, merged: Attention) -> dict[str, Tensor]:
        """A norm erases the sizes that the maps gave queries and keys, so its gains take them."""
        source, origin = self._source, torch.zeros(self._target.head_dim, dtype=torch.long)
        for pair, pairs in enumerate(self._layout.pairs):
            old, new = pair_dims(source.spec, (pair,)), pair_dims(self._target, pairs)
            origin[new[0]], origin[new[1]] = old
        gains = {}
        for part in "qk":
            before, after = (self._typical_size(one, part) for one in (source, merged))
            name = f"{part}_common_gain"
            gains[name] = source[name][origin.to(before.device)] * after / (before + TINY)
        return gains

    def _typical_size(self, attention: Attention, part: str) -> Tensor:
        """The root mean square of a head's queries or keys, for the median head."""
        rows, moments = attention[part], self._attended
        mean = rows @ moments.mean + attention.parts.get(f"{part}_bias", 0)
        squares = (rows @ moments.covariance * rows).sum(-1) + mean.square()
        return squares.mean(1).median().sqrt()

    def _key_maps(self, groups: Tensor) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """(G, n, w, d) and (G, n, d, w), and a shift (G, w) of the keys' bias.

        Only the first is exact for heads that fit exactly.
        """
        into, read = self._maps_by_frequency(groups)
        yield into, read, into.new_zeros(len(groups), self._target.head_dim)
        if keys := self._shared_keys:
            biased = "k_bias" in self._source.parts

            def improve(indices: Tensor) -> list[tuple[Tensor, Tensor, Tensor]]:
                return [
                    keys.improved(
                        one, self._key_mean[one], self._keys[one[:, None], one], start, biased
                    )
                    for one, start in zip(groups[indices], read[indices], strict=True)
                ]

            side = groups.shape[1] * self._source.spec.head_dim
            indices = torch.arange(len(groups))
            few = side >= _LARGE_SIDE and len(groups) < torch.get_num_threads()
            found = improve(indices) if few else chain(*in_parallel(improve, indices, side))
            into, read, shift = map(torch.stack, zip(*found, strict=True))
            if all(one.isfinite().all() for one in (into, read, shift)):
                yield into, read, shift

    def _maps_by_frequency(self, groups: Tensor) -> tuple[Tensor, Tensor]:
        spec, target = self._source.spec, self._target
        into = self._key_mean.new_zeros(*groups.shape, target.head_dim, spec.head_dim)
        read = torch.zeros_like(into.mT)
        old, new = slice(spec.rotary_dims, None), slice(target.rotary_dims, None)
        if self._plain:
            if spec.linear:
                a, b = (one.cpu() for one in self._real_maps(self._plain, "k", groups, old))
            else:  # a norm lets no general map through, so these keep the plain mean
                b = torch.eye(*read[0, 0, old, new].shape)
                a = b.T / groups.shape[1]
            into[..., new, old], read[..., old, new] = a, b
        for problem in self._frequencies:
            a, b = problem.solve(groups)
            before, after = pair_dims(spec, (problem.pair,)), pair_dims(target, problem.pairs)
            write_complex(into, after, before, a)
            write_complex(read, before, after, b)
        return into, read

    def _real_maps(
        self, problem: SubspaceProblem, part: str, groups: Tensor, rows: slice
    ) -> tuple[Tensor, Tensor]:
        """Every new row gets the length of a typical old one, which suits 16-bit storage."""
        into, read = (one.to(self._device) for one in problem.solve(groups))
        old = self._source[part][groups][:, :, rows]
        typical = old.square().sum(-1).mean((1, 2), keepdim=True).sqrt()
        length = (into @ old).sum(1, keepdim=True).norm(dim=-1)
        # A row that is next to nothing is not blown up, as its bias would be too.
        least = 0.01 * typical * into.abs().amax((1, 3))[:, None]
        scale = typical / (torch.maximum(length, least) + TINY)
        # Rows of zeros have no length to keep, so there the reader keeps its own.
        scale = torch.where(typical > 0, scale, read.abs().amax((1, 2))[:, None] + TINY)
        return into * scale[..., None], read / scale[..., None, :]


def _mapped(
    source: Attention, pooled: str, reader: str, into: Tensor, read: Tensor
) -> dict[str, Tensor]:
    """The `pooled` projection merged by `into`, and `read` folded into its `reader`."""
    groups, size, width, d = into.shape
    parts = {}
    for name in {pooled, f"{pooled}_bias"} & source.parts.keys():
        rows = source[name].reshape(groups, size, d, -1)
        parts[name] = (into @ rows).sum(1).view(groups, width, *source[name].shape[2:])
    for name in {reader, f"{reader}_bias"} & source.parts.keys() - {"o_bias"}:
        part = source[name]
        rows = part.reshape(groups, size, -1, d, part[0, 0].numel())
        parts[name] = (read.mT[:, :, None] @ rows).view(len(part), width, *part.shape[2:])
    return parts
