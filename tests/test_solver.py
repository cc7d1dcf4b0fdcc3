"""Properties of the maths, against a plain attention."""

import itertools
from dataclasses import replace
from functools import partial

import oracle
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tiny_models import tiny_model
from torch.testing import assert_close

from gqa_convert.architectures.families import FAMILIES
from gqa_convert.architectures.spec import resolve
from gqa_convert.architectures.translate import read_attention
from gqa_convert.checkpoint.tensors import Checkpoint, held
from gqa_convert.solver import pool
from gqa_convert.solver.attention import KV_PARTS, Attention, AttentionSpec
from gqa_convert.solver.fit import FitSteps, fit
from gqa_convert.solver.grouping import best_groups
from gqa_convert.solver.key_layout import KeyLayout, ScoreSpec
from gqa_convert.solver.muon import Muon
from gqa_convert.solver.objective import held_out_error
from gqa_convert.solver.refit import refit_output

D, HEAD = 24, 4
SPEC = partial(AttentionSpec, 0, 0, HEAD)  # `random_attention` fills in the numbers of heads
specs = st.builds(SPEC, rotary_dims=st.sampled_from([0, 2, 4]), interleaved=st.booleans())
shapes = st.sampled_from([(1, 2, 1), (2, 2, 1), (2, 3, 1), (2, 2, 2), (2, 4, 1), (2, 6, 1)])
cases = given(spec=specs, shape=shapes, biased=st.booleans(), seed=st.integers(0, 999))


def random_attention(spec, kv_heads, queries, biased):
    counts = {"q": kv_heads * queries, "k": kv_heads, "v": kv_heads, "o": kv_heads * queries}
    parts = {name: torch.randn(count, HEAD, D) / D**0.5 for name, count in counts.items()}
    if biased:
        parts |= {f"{name}_bias": torch.randn(counts[name], HEAD) for name in "qkv"}
        parts["o_bias"] = torch.randn(D)
    return Attention(parts, replace(spec, heads=counts["q"], kv_heads=kv_heads))


def fewer(attention, kv_heads):
    return replace(attention.spec, kv_heads=kv_heads)


def equal_in_groups(spec, shape, biased):
    groups, size, queries = shape
    small = random_attention(spec, groups, size * queries, biased)
    return small.updated(
        {n: p.repeat_interleave(size, 0) for n, p in small.parts.items() if n in KV_PARTS},
        fewer(small, groups * size),
    )


def disguised(attention):
    """The same function, each head in its own basis and the heads in a random order."""
    count, spec, parts = attention.kv_heads, attention.spec, dict(attention.parts)
    values = torch.linalg.qr(torch.randn(count, HEAD, HEAD)).Q * (0.5 + torch.rand(count, 1, HEAD))
    keys, rest = torch.zeros(count, HEAD, HEAD), HEAD - spec.rotary_dims
    keys[:, HEAD - rest :, HEAD - rest :] = torch.linalg.qr(torch.randn(count, rest, rest)).Q * 1.5
    re, im = (torch.arange(HEAD)[one] for one in spec.rotary_pairs())
    scalars = torch.polar(0.5 + torch.rand(count, len(re)), 6 * torch.rand(count, len(re)))
    keys[:, re, re] = keys[:, im, im] = scalars.real
    keys[:, re, im], keys[:, im, re] = -scalars.imag, scalars.imag
    for name, maps in {
        "k": keys,
        "v": values,
        "q": keys.inverse().mT,
        "o": values.inverse().mT,
    }.items():
        for part in {name, f"{name}_bias"} & parts.keys() - {"o_bias"}:
            repeated = maps.repeat_interleave(len(parts[part]) // count, 0)
            parts[part] = torch.einsum("hab,hb...->ha...", repeated, parts[part])
    return Attention(parts, spec).reordered(torch.randperm(count))


def wider(attention, kv_heads, factor):
    spec = attention.spec
    width, rotary_dims = int(spec.head_dim * factor), int(spec.rotary_dims * factor) // 2 * 2
    return replace(spec, kv_heads=kv_heads, head_dim=width, rotary_dims=rotary_dims)


def layout_for(source, target, positions=12):
    old, new = (
        ScoreSpec(tuple(oracle.frequencies(one).tolist()), one.head_dim**-0.5)
        for one in (source, target)
    )
    return KeyLayout.between(old, new, positions)


def fitted_to(target, objective, **steps):
    source, generator = objective.source, torch.Generator().manual_seed(0)
    layout = layout_for(source.spec, target)
    return fit(source, target, objective, FitSteps(**steps), generator, layout)


class OracleObjective:
    learn = natural = probed = range(6)
    held_out = (6,)

    def __init__(self, source):
        self.source, self.x = source, torch.randn(7, 4, 12, source["q"].shape[2]) + 0.5

    def inputs(self, batch):
        return self.x[batch]

    def positions(self, batch):
        return torch.arange(12)[None]

    def target(self, batch):
        return oracle.attend(self.source, self.x[batch])

    def weights(self, batch):
        return torch.ones(4, 12, 1)

    def run(self, attention, inputs, batch):
        return oracle.attend(attention, inputs)

    def head_outputs(self, attention, batch):
        heads = oracle.heads(attention, self.x[batch]).transpose(1, 2).flatten(2)
        return heads, self.target(batch) - oracle.attend(attention, self.x[batch])

    @torch.enable_grad()
    def vjp(self, attention, batch, cotangent):
        keys = oracle.project(attention, "k", self.x[batch]).requires_grad_()
        oracle.attend(attention, self.x[batch], keys).backward(cotangent)
        return keys.grad, oracle.heads(attention, self.x[batch])


@pytest.mark.parametrize("row", ["llama", "llama/biased", "phi", "phi3", "glm"])
def test_the_oracle_is_transformers_attention(row):
    model, x = tiny_model(row, num_key_value_heads=2), torch.randn(2, 9, 32)
    checkpoint = Checkpoint(
        model.config.to_dict(), {n: held(t) for n, t in model.state_dict().items()}
    )
    attention = read_attention(
        checkpoint, resolve(FAMILIES[model.config.model_type], checkpoint), 1
    )
    turns = model.model.rotary_emb(x, torch.arange(9)[None])
    expected = model.model.layers[1].self_attn(x, position_embeddings=turns, attention_mask=None)[0]
    assert_close(oracle.attend(attention, x), expected)


@cases
def test_pooling_loses_nothing_on_equal_heads(spec, shape, biased, seed):
    torch.manual_seed(seed)
    source, x = equal_in_groups(spec, shape, biased), torch.randn(2, 7, D)
    for method in (pool.mean, pool.first):
        merged = method(source, fewer(source, shape[0]))
        assert merged.kv_heads == shape[0]
        assert_close(oracle.attend(merged, x), oracle.attend(source, x))


@cases
def test_keeping_every_head_changes_nothing(spec, shape, biased, seed):
    torch.manual_seed(seed)
    source = random_attention(spec, shape[1], shape[2], biased)
    fitted = fit(
        source, fewer(source, shape[1]), OracleObjective(source), FitSteps(), torch.Generator()
    ).attention
    for merged in (
        pool.mean(source, fewer(source, shape[1])),
        pool.first(source, fewer(source, shape[1])),
        fitted,
    ):
        assert_close(dict(merged.parts), dict(source.parts), atol=0, rtol=0)


@cases
def test_fit_sees_through_disguises(spec, shape, biased, seed):
    torch.manual_seed(seed)
    source, x = disguised(equal_in_groups(spec, shape, biased)), torch.randn(2, 20, D)
    merged = fit(
        source, fewer(source, shape[0]), OracleObjective(source), FitSteps(), torch.Generator()
    ).attention
    assert merged.kv_heads == shape[0]
    assert_close(oracle.attend(merged, x), oracle.attend(source, x), atol=2e-3, rtol=1e-3)


@cases
def test_no_kept_step_makes_held_out_error_worse(spec, shape, biased, seed):
    torch.manual_seed(seed)
    source = random_attention(spec, shape[0] * shape[1], shape[2], biased)
    objective, errors = OracleObjective(source), []
    for steps in (FitSteps(epochs=0, refit=False), FitSteps(refit=False), FitSteps()):
        steps = replace(steps, compensation=False)  # noqa: PLW2901  # it aims at other targets
        fitted = fit(
            source, fewer(source, shape[0]), objective, steps, torch.Generator().manual_seed(0)
        )
        errors.append(held_out_error(objective, fitted.attention))
    assert errors[2] <= errors[1] <= errors[0]


@given(
    spec=specs,
    shape=shapes,
    biased=st.booleans(),
    factor=st.sampled_from([1.5, 2, 4]),
    seed=st.integers(0, 999),
)
def test_heads_that_fit_a_wider_shape_lose_nothing(spec, shape, biased, factor, seed):
    torch.manual_seed(seed)
    source, x = random_attention(spec, shape[0] * shape[1], shape[2], biased), torch.randn(2, 20, D)
    target = wider(source, shape[0], factor)
    old, new = (oracle.frequencies(one) for one in (source.spec, target))
    source = oracle.fitting_a_width(source, target, torch.isclose(old[:, None], new).any(1))
    merged = fitted_to(target, OracleObjective(source)).attention
    assert merged["k"].shape == (shape[0], target.head_dim, D)
    assert_close(oracle.attend(merged, x), oracle.attend(source, x), atol=2e-3, rtol=1e-3)


@given(spec=specs, biased=st.booleans(), seed=st.integers(0, 999))
def test_a_wider_head_loses_less(spec, biased, seed):
    torch.manual_seed(seed)
    objective = OracleObjective(random_attention(spec, 4, 1, biased))
    plain, double, quadruple = (
        fitted_to(wider(objective.source, 1, factor), objective, epochs=0, refit=False).attention
        for factor in (1, 2, 4)
    )
    errors = [held_out_error(objective, one) for one in (quadruple, double, plain)]
    assert errors == sorted(errors)


@given(
    rotary_dims=st.sampled_from([0, 2]), factor=st.sampled_from([1, 2]), seed=st.integers(0, 999)
)
def test_merged_keys_keep_no_mean_that_softmax_ignores(rotary_dims, factor, seed):
    """A cache of 16 bits would spend all its digits on it."""
    torch.manual_seed(seed)
    source = random_attention(SPEC(rotary_dims=rotary_dims), 4, 1, True)
    source["k_bias"][:, rotary_dims:] *= 100
    objective = OracleObjective(source)
    merged = fitted_to(wider(source, 1, factor), objective).attention
    keys = oracle.project(merged, "k", objective.x[6])[..., merged.spec.rotary_dims :]
    assert keys.mean((0, 2)).norm() < keys.std((0, 2)).norm()


@given(pairs=st.integers(1, 48), extra=st.integers(0, 80))
def test_every_frequency_gets_a_close_pair_and_every_pair_one_frequency(pairs, extra):
    old, new = (SPEC(rotary_dims=2 * count) for count in (pairs, pairs + extra))
    layout, step = layout_for(old, new, 8192), 10_000 ** (1 / pairs)
    assert sorted(itertools.chain(*layout.pairs)) == list(range(pairs + extra))
    closest = oracle.frequencies(new)[[one[0] for one in layout.pairs]]
    assert (closest / oracle.frequencies(old)).log().abs().exp().max() < step**0.61


def test_twice_the_width_gives_each_frequency_its_own_pair_and_the_next():
    layout = layout_for(SPEC(rotary_dims=64), SPEC(rotary_dims=128))
    assert list(layout.pairs) == [(2 * i, 2 * i + 1) for i in range(32)]


@pytest.mark.parametrize("interleaved", [False, True])
def test_sharing_keeps_what_slow_frequencies_have_in_common(interleaved):
    """Each head has one complex number in all its slow pairs, so those have room for all heads."""
    torch.manual_seed(0)
    spec = AttentionSpec(4, 4, 16, 16, interleaved)
    parts = {name: torch.randn(4, 16, D) / D**0.5 for name in "qvo"} | {"k": torch.zeros(4, 16, D)}
    parts["v"] = parts["v"][:1].repeat(4, 1, 1)
    for dims in spec.rotary_pairs():
        parts["k"][:, dims][:, 4:] = torch.randn(4, 1, D) / D**0.5
    objective, target = OracleObjective(Attention(parts, spec)), replace(spec, kv_heads=1)
    apart, pooled = (
        fitted_to(target, objective, epochs=0, refit=False, compensation=False, sharing=sharing)
        for sharing in (False, True)
    )
    assert pooled.errors["closed form"] < 0.05 * apart.errors["closed form"]


def test_the_output_refit_finds_what_the_output_projection_lacks():
    torch.manual_seed(0)
    source = random_attention(SPEC(rotary_dims=2), 4, 1, False)
    objective = OracleObjective(source)
    spoiled = source.updated({"o": source["o"] + torch.randn(4, HEAD, D) / D**0.5})
    before = held_out_error(objective, spoiled)
    assert held_out_error(objective, refit_output(spoiled, objective)) < 0.3 * before
    errors = fit(spoiled, fewer(source, 2), objective, FitSteps(epochs=0), torch.Generator()).errors
    assert errors["output refit"] < 0.8 * errors["closed form"]


def test_compensation_undoes_some_of_the_shrinkage():
    torch.manual_seed(0)
    objective = OracleObjective(random_attention(SPEC(rotary_dims=2), 4, 1, False))
    x = objective.inputs(objective.held_out[0])

    def centred(attention):
        output = oracle.attend(attention, x)[:, 1:]
        return output - output.mean((0, 1))

    def slope(compensation):
        merged = fitted_to(fewer(objective.source, 2), objective, compensation=compensation)
        wanted = centred(objective.source)
        return (centred(merged.attention) * wanted).sum() / wanted.square().sum()

    assert 1.05 * slope(False) < slope(True) < 1


@pytest.mark.parametrize("shape", [(3, 8, 20), (3, 20, 8)])
def test_muon_moves_alike_in_every_direction_of_the_gradient(shape):
    torch.manual_seed(0)
    u, _, v = torch.linalg.svd(torch.randn(shape), full_matrices=False)
    stack = torch.zeros(shape)
    stack.grad = u * torch.logspace(-6, -7, 8) @ v
    Muon([stack], 0.8, torch.float32).step(0.1)
    assert_close(
        -u.mT @ stack @ v.mT / (0.1 * 20**0.5), torch.eye(8).expand(3, 8, 8), atol=0.35, rtol=0
    )


def test_a_harmful_step_is_dropped_and_a_useful_one_kept(monkeypatch):
    torch.manual_seed(0)
    source = random_attention(SPEC(rotary_dims=2), 4, 1, True)
    arguments = (
        source,
        fewer(source, 2),
        OracleObjective(source),
        FitSteps(epochs=8),
        torch.Generator(),
    )
    assert "refinement" in fit(*arguments).errors
    monkeypatch.setattr("gqa_convert.solver.refine._MIXING_RATE", 50.0)
    assert "refinement" not in fit(*arguments).errors


def test_ordered_heads_stay_in_place():
    torch.manual_seed(0)
    source = disguised(equal_in_groups(SPEC(ordered=True), (3, 2, 1), False))
    fitted = fit(source, fewer(source, 3), OracleObjective(source), FitSteps(), torch.Generator())
    assert fitted.groups.tolist() == [[0, 1], [2, 3], [4, 5]]


@given(seed=st.integers(0, 999))
def test_pairs_are_matched_at_the_lowest_cost(seed):
    table = torch.rand(6, 6, generator=torch.Generator().manual_seed(seed))
    table = table + table.T

    def cost(pairs):
        return table[pairs[:, 0], pairs[:, 1]]

    lowest = min(
        cost(torch.tensor(order).view(3, 2)).sum() for order in itertools.permutations(range(6))
    )
    assert_close(cost(best_groups(cost, 6, 2)).sum(), lowest)


def test_the_refit_does_not_depend_on_its_blocks(monkeypatch):
    source = random_attention(SPEC(rotary_dims=2), 4, 1, biased=False)
    objective, spoiled = OracleObjective(source), source.updated({"o": 0.5 * source["o"]})
    whole = refit_output(spoiled, objective)["o"]
    monkeypatch.setattr("gqa_convert.solver.refit._BLOCK", 5)
    assert_close(refit_output(spoiled, objective)["o"], whole)


def test_eigenproblems_give_the_same_in_threads(monkeypatch):
    source = random_attention(SPEC(rotary_dims=2), 8, 1, biased=False)
    objective = OracleObjective(source)
    alone = fitted_to(fewer(source, 2), objective, epochs=0)
    monkeypatch.setattr("gqa_convert.solver.subspace._CHUNK", 1)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    monkeypatch.setattr(torch, "set_num_threads", lambda _: None)
    assert_close(fitted_to(fewer(source, 2), objective, epochs=0).errors, alone.errors)
