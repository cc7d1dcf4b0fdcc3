"""Text that a model learned is never scored as held out, whatever file it comes in."""

import json

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tiny import prose

import gqa_convert
from gqa_convert import RefusedError
from gqa_convert.checkpoint.manifest import read_manifest
from gqa_convert.checkpoint.source import open_source
from gqa_convert.data import overlap
from gqa_convert.data.files import find_data
from gqa_convert.data.text_source import corpus_source
from gqa_convert.data.tokenizer import Tokenizer

PARTS = [prose(size, seed) for seed, size in enumerate((700, 500, 900))]
FIT = {"kv_heads": 2, "calibration_tokens": 9000, "effort": "quick"}


@pytest.fixture(scope="module")
def tokenizer(llama):
    return Tokenizer(open_source(llama))


@pytest.fixture(scope="module")
def learned(llama, tmp_path_factory):
    """A fit on a folder, which learned all of its second file."""
    (corpus := tmp_path_factory.mktemp("learned") / "corpus").mkdir()
    for number, part in enumerate(PARTS):
        (corpus / f"part{number}.txt").write_text(part)
    gqa_convert.convert(llama, corpus.with_name("model"), data=corpus, **FIT)
    return corpus.with_name("model")


def shares_a_passage(a, b):
    return any(a[start : start + 80] in b for start in range(len(a) - 80))


@given(start=st.integers(0, 300), length=st.integers(overlap.SPAN, 90), seed=st.integers(0, 99))
def test_exactly_the_shared_tokens_are_covered(start, length, seed):
    generator = torch.Generator().manual_seed(seed)
    ours, theirs = (torch.randint(low, low + 999, (400,), generator=generator) for low in (1, 2000))
    theirs[7 : 7 + length] = ours[start : start + length]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(overlap, "_CHUNK", 50)
        found = overlap.covered(ours, overlap.span_hashes(theirs, 0), 0)
    assert found.nonzero()[:, 0].tolist() == list(range(start, start + length))


def test_short_documents_are_found_in_any_order():
    a, b, c = (list(range(first, first + 10)) for first in (1, 20, 40))
    known = overlap.span_hashes(torch.tensor([*a, 0, *b]), 0)
    tokens = torch.tensor([*b, 0, *c, 0, *a])
    assert tokens[overlap.covered(tokens, known, 0)].tolist() == b + a


def test_a_learned_file_is_refused(learned):
    with pytest.raises(RefusedError, match="that the model has not learned"):
        gqa_convert.evaluate(learned, data=learned.parent / "corpus" / "part1.txt")
    with pytest.raises(RefusedError, match="that the model has not learned"):
        gqa_convert.uptrain(
            learned,
            learned.with_name("more"),
            tokens=999,
            data=learned.parent / "corpus" / "part1.txt",
        )


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_learned_passages_of_another_file_are_skipped(newline, learned, tokenizer, tmp_path):
    fresh = prose(600, 9)
    (path := tmp_path / "a.txt").write_text(fresh[:300] + PARTS[1] + fresh[300:], newline=newline)
    manifests = [read_manifest(learned / "gqa_convert.json")]
    source = corpus_source([find_data(path)], None, tokenizer, manifests, learns=False)
    scored = tokenizer.decode(source.validation_tokens(2000))
    assert not shares_a_passage(scored, PARTS[1])
    assert fresh[400:1800] in scored
    assert gqa_convert.evaluate(learned, data=path).learned_share == 0


def test_one_corpus_is_not_trained_on_anothers_validation_text(tokenizer, tmp_path):
    (whole := tmp_path / "all.txt").write_text("".join(PARTS))
    (part := tmp_path / "part.txt").write_text(PARTS[2])
    source = corpus_source([find_data(whole), find_data(part)], None, tokenizer)
    train = tokenizer.decode(source.train_tokens(10**6))
    assert not shares_a_passage(tokenizer.decode(source.validation_tokens(10**6)), train)
    assert PARTS[1] in train


def test_a_system_prompt_stays_in_both_splits_and_is_reported(llama, tokenizer, out, tmp_path):
    prompt = "You are a careful assistant who answers in whole sentences. "
    rows = (json.dumps({"text": prompt + prose(40, seed)}) for seed in range(60))
    (path := tmp_path / "rows.jsonl").write_text("\n".join(rows))
    train = corpus_source([find_data(path)], None, tokenizer).train_tokens(10**6)
    assert tokenizer.decode(train).count(prompt) >= 44
    quality = gqa_convert.convert(llama, out, data=path, **FIT).quality
    assert 0.15 < quality.learned_share < 0.35


def test_a_machine_without_the_record_says_that_it_cannot_tell(
    learned, text, tmp_path, monkeypatch
):
    monkeypatch.setenv("GQA_CONVERT_CACHE", str(tmp_path))
    assert gqa_convert.evaluate(learned, data=text).learned_share is None
    assert not list(learned.glob("*.npy"))


def test_eval_data_may_be_the_first_file_of_the_corpus(llama, out, tmp_path):
    (corpus := tmp_path / "corpus").mkdir()
    (corpus / "test.txt").write_text(PARTS[1])
    (corpus / "train.txt").write_text(prose(4000, 7))
    judged = {"eval_data": corpus / "test.txt", "windows": 12}
    quality = gqa_convert.convert(llama, out, data=corpus, **judged, **FIT).quality
    assert (quality.windows, quality.learned_share) == (12, 0)
