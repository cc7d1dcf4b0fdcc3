"""Keys that share their dimensions between frequencies, against sums over every distance."""

import oracle
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from test_solver import SPEC, OracleObjective, layout_for, random_attention, specs, wider
from torch.testing import assert_close

from gqa_convert.solver.attention import AttentionSpec
from gqa_convert.solver.key_layout import ScoreSpec
from gqa_convert.solver.key_use import KeyUse, measure_key_use
from gqa_convert.solver.shared_keys import Rotation, SharedKeys


def rope(spec, frequencies, distance):
    """What RoPE does to a key that lies this far before its query."""
    re, im = (torch.arange(spec.head_dim)[one] for one in spec.rotary_pairs())
    angles, matrix = -distance * torch.tensor(frequencies), torch.eye(spec.head_dim)
    matrix[re, re] = matrix[im, im] = angles.cos()
    matrix[im, re], matrix[re, im] = angles.sin(), -angles.sin()
    return matrix


@given(spec=specs, queries=st.integers(1, 2), biased=st.booleans(), seed=st.integers(0, 999))
def test_a_pair_counts_by_the_derivative_of_the_output(spec, queries, biased, seed):
    torch.manual_seed(seed)
    source = random_attention(spec, 2, queries, biased)
    objective, score = OracleObjective(source), layout_for(source.spec, source.spec).scores[0]
    objective.probed, objective.x = [0], objective.x[:, :1]
    objective.weights = lambda _: torch.arange(1.0, 13).view(1, 12, 1)
    q, k, v = (oracle.project(source, name, objective.x[0])[0] for name in "qkv")
    turns = torch.stack([rope(source.spec, score.frequencies, one) for one in range(12)])
    moment, distances = torch.zeros(2, 4, 4), torch.zeros(2, 5)
    for head in range(2 * queries):
        own, outputs = head // queries, []
        for place in range(12):
            query = q[head, place] * score.softmax_scale
            scores = (turns[: place + 1].flip(0) @ k[own, : place + 1, :, None])[..., 0] @ query
            shares, written = scores.softmax(0), v[own, : place + 1] @ source["o"][head]
            outputs.append(shares @ v[own, : place + 1])
            jacobian = (shares.diag() - shares.outer(shares)) @ written
            effects = jacobian.square().sum(1) * (place + 1) ** 2
            moment[own] += effects.sum() * query.outer(query)
            for key in range(1, place + 1):
                distances[own, (place - key).bit_length()] += effects[key]
        assert_close(torch.stack(outputs), oracle.heads(source, objective.x[0])[0, head])
    use = measure_key_use(objective, source, score, 12)
    assert_close(use.queries, moment, rtol=1e-3, atol=1e-2)
    assert_close(use.distances, distances, rtol=1e-3, atol=1e-2)


def score_errors(keys, maps, specs, scores, distances):
    """(n, distances, tokens, d): what each head's key lacks, but for what softmax ignores."""
    into, read, shift = maps
    merged = torch.einsum("nwd,tnd->tw", into, keys) + shift
    old, new = (
        torch.stack([rope(spec, score.frequencies, one) for one in distances])
        for spec, score in zip(specs, scores, strict=True)
    )
    errors = torch.einsum("ndw,awv,tv->natd", read, new, merged)
    errors = errors - torch.einsum("ade,tne->natd", old, keys)
    assert into.shape == read.mT.shape
    return errors - errors.mean((1, 2), keepdim=True)


def solved(keys, specs, scores, distances, positions, biased=False, queries=None):
    count, d, width = keys.shape[1], specs[0].head_dim, specs[1].head_dim
    use = KeyUse(
        (torch.eye(d) if queries is None else queries).expand(count, d, d),
        distances.expand(count, -1),
    )
    shared = SharedKeys(use, *map(Rotation.of, specs, scores, strict=False), positions)
    centred = keys - keys.mean(0)
    covariance = torch.einsum("tnd,tme->nmde", centred, centred) / len(keys)
    start = torch.eye(d, width).repeat(count, 1, 1) + 0.1 * torch.randn(count, d, width)
    return shared.improved(torch.arange(count), keys.mean(0), covariance, start, biased)


@given(spec=specs, factor=st.sampled_from([1, 1.5]), biased=st.booleans(), seed=st.integers(0, 999))
def test_no_other_queries_read_the_merged_keys_better(spec, factor, biased, seed):
    torch.manual_seed(seed)
    source = random_attention(spec, 3, 1, False)
    shapes, keys = (source.spec, wider(source, 1, factor)), torch.randn(60, 3, 4) + 1
    scores = layout_for(*shapes).scores
    into, read, shift = solved(keys, shapes, scores, torch.tensor([1.0, 1, 2, 4]), 8, biased)
    assert biased or not shift.any()
    read.requires_grad_()
    loss = score_errors(keys, (into, read, shift), shapes, scores, range(8)).square().mean()
    loss.backward()
    steps = (read.detach() - size * read.grad for size in (0.1, 0.3, 1, 3))
    after = (score_errors(keys, (into, one, shift), shapes, scores, range(8)) for one in steps)
    assert min(one.square().mean() for one in after) > 0.99 * loss


def test_only_heads_that_read_nearby_share_fast_frequencies():
    """Two heads have one complex number each, copied into both of their frequencies."""
    torch.manual_seed(0)
    shapes, scores = [SPEC(rotary_dims=4, interleaved=True)] * 2, [ScoreSpec((0.1, 0.03), 1)] * 2
    keys = torch.randn(200, 2, 2).repeat(1, 1, 2)
    near, far = (solved(keys, shapes, scores, torch.eye(8)[one], 128) for one in (1, 7))

    def error(maps, distances):
        return score_errors(keys, maps, shapes, scores, distances).square().mean()

    assert error(near, [1]) < 0.01
    assert error(far, range(64, 128)) < 0.6 * error(near, range(64, 128))


@pytest.mark.parametrize("biased", [False, True])
def test_a_large_mean_does_not_favour_near_keys_over_far_ones(biased):
    """Real heads keep a large constant in their slowest pair, where it moves no score."""
    torch.manual_seed(0)
    spec = AttentionSpec(0, 0, 8, 8, interleaved=True)
    shapes, scores = [spec] * 2, [ScoreSpec((1e-3, 5e-4, 2e-4, 1e-6), 1)] * 2
    keys = torch.randn(400, 2, 8)
    keys[:, :, 6] += 30
    maps = solved(keys, shapes, scores, torch.eye(11)[10], 1024, biased)
    by_distance = score_errors(keys, maps, shapes, scores, range(0, 1024, 64)).mean(2)
    assert by_distance.abs().max() < 0.2


def test_a_bias_leaves_no_large_mean_in_pairs_that_barely_turn():
    """Queries and keys both have a large constant there, as those of Pythia do."""
    torch.manual_seed(0)
    spec = AttentionSpec(0, 0, 8, 8, interleaved=True)
    shapes, scores = [spec] * 2, [ScoreSpec((0.1, 1e-3, 1e-7, 1e-8), 1)] * 2
    keys, queries = torch.randn(400, 2, 8), torch.eye(8)
    keys[:, :, 6], queries[6, 6] = 30 + 0.01 * keys[:, :, 6], 1e4
    into, _, shift = solved(keys, shapes, scores, torch.ones(11), 1024, True, queries)
    merged = torch.einsum("nwd,tnd->tw", into, keys)
    assert merged.mean(0).norm() > 5 * merged.std(0).norm()
    assert (merged + shift).mean(0).norm() < merged.std(0).norm()
