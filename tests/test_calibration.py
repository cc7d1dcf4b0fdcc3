"""Sampled text, and the mixture of windows that `fit` and `uptrain` learn from."""

import pytest
import torch

from gqa_convert import RefusedError
from gqa_convert.architectures.model import open_model
from gqa_convert.checkpoint.source import open_source
from gqa_convert.data import sampling
from gqa_convert.data.calibration import calibration_set
from gqa_convert.data.mixture import MixtureDataset, MixturePlan
from gqa_convert.data.tokenizer import Tokenizer, TokenSampler


def test_samples_are_seeded_cached_and_varied(chatty, tokens, monkeypatch, tmp_path):
    def samples(seed):
        return sampling.ModelSamples(
            open_model(open_source(chatty)), tokens, seed, torch.device("cpu")
        )

    def take(seed, part, count):
        text = samples(seed).take(part, count)
        return torch.stack([text.tokens, text.roles])

    body = take(0, "body", 1280)
    assert len({tuple(row[:40].tolist()) for row in body[0].view(10, -1)}) == 10
    assert tokens.decode(body[0]).startswith(("[u]", "[s]"))
    assert not torch.equal(body, take(1, "body", 1280))
    assert not torch.equal(body, take(0, "head", 1280))
    with monkeypatch.context() as patch:
        patch.setenv("GQA_CONVERT_CACHE", str(tmp_path))
        assert torch.equal(take(0, "body", 384), body[:, :384])
    monkeypatch.setattr("gqa_convert.runtime.hardware.free_memory", lambda *_: 0)
    assert torch.equal(take(0, "body", 1280), body)
    with pytest.raises(RefusedError, match="--data"):
        samples(2).take("body", 128)


def test_a_plain_sample_never_ends_its_document_and_a_chat_may(chatty, tokens):
    model = open_model(open_source(chatty))
    rows = sampling.ModelSamples(model, tokens, 3, torch.device("cpu")).take("body", 60 * 128)
    ends = (rows.tokens.view(60, 128)[:, 64:] == tokens.separator[0]).sum(1)
    assert ends[1::2].sum() == 0 < ends[0::2].sum()


def test_rows_of_a_base_model_differ_where_they_share_an_opening(llama):
    source = open_source(llama)
    samples = sampling.ModelSamples(open_model(source), Tokenizer(source), 0, torch.device("cpu"))
    text = samples.take("body", 80 * 128)
    rows = text.tokens.view(80, 128)
    assert text.is_plain
    assert len(rows[:, :2].unique(dim=0)) < len(rows[:, -20:].unique(dim=0)) == 80


@pytest.mark.parametrize(("rotary", "recall"), [(True, "F"), (False, "R")])
def test_heads_are_weighed_on_text_and_some_recall(rotary, recall, tokens):
    plan = MixturePlan(8192, 512, 8192, 8192, 0, rotary)
    mixture = MixtureDataset(torch.arange(plan.text_tokens) % 200 + 2, tokens.sampler, plan)
    data = calibration_set(mixture, 24)
    assert [plan.cycle[index].replace("L", "T") for index in data.probed] == ["T"] * 8 + [
        recall
    ] * 2
    assert not set(data.probed) & set(data.held_out)
    assert not data.natural & set(mixture.indices("FRO"))


@pytest.mark.parametrize("rotary_dims", [0, 8])
def test_the_mixture_has_repeats_openings_and_long_positions(rotary_dims, tokens):
    plan = MixturePlan(40_000, 256, 4096, 4096, 0, bool(rotary_dims))
    assert ("F" in plan.cycle) == bool(rotary_dims)
    text = torch.arange(plan.text_tokens) % 200 + 2
    batches = list(MixtureDataset(text, tokens.sampler, plan))
    assert 40_000 - 256 < sum(batch.tokens.numel() for batch in batches) <= 40_000
    assert {batch.tokens.shape[1] for batch in batches} >= {8, 256, 1024}
    assert (
        1024
        < max(int(batch.positions.max()) for batch in batches if batch.positions is not None)
        < 4096
    )
    row = batches[plan.cycle.index("R")].tokens[0]
    assert any(torch.equal(row[:span], row[span : 2 * span]) for span in range(16, 128))


@pytest.mark.parametrize("seed", range(3))
def test_a_short_calibration_shows_recall_at_every_distance(seed):
    plan = MixturePlan(8192, 512, 8192, 8192, seed, rotary=True)
    ends = torch.arange(plan.text_tokens) % 100 == 0
    text = torch.arange(2, 2 + len(ends)).masked_fill(ends, 1)
    sampler = TokenSampler(torch.arange(2, 50_000), None)
    mixture = MixtureDataset(text, sampler, plan)
    distances = []
    for batch in mixture:
        if batch.positions is not None:
            row, positions, seen = batch.tokens[0].tolist(), batch.positions[0].tolist(), {}
            assert positions == sorted(set(positions)) and positions[-1] < 8192
            for place, position in enumerate(positions):
                if row[place] == 1:  # nothing is recalled across the end of a document
                    seen.clear()
                distances.append(position - seen.setdefault(tuple(row[place:][:4]), position))
    assert torch.tensor(distances).float().histc(4, 1, 8192).min() >= 30


@pytest.mark.parametrize("windows", range(2, 10))
def test_the_smallest_budgets_still_show_copying_at_short_range(windows):
    assert "R" in MixturePlan(windows * 512, 512, 8192, 8192, 0, rotary=True).cycle[:windows]


@pytest.mark.parametrize("length", [16, 63, 64, 65, 100, 129])
@pytest.mark.parametrize("reach", [8, 64, 65, 130])
def test_windows_of_any_length_stay_within_reach(length, reach, tokens):
    text = torch.arange(4000) % 200 + 2
    plan = MixturePlan(21 * length, length, 200, reach, 0, rotary=True)
    for batch in MixtureDataset(text, tokens.sampler, plan):
        if batch.positions is not None:
            assert batch.positions.shape == batch.tokens.shape
            assert batch.positions.diff().min() >= 1 and batch.positions.max() < reach
