"""The writer, and the readers' trust in nothing."""

import errno
import json
import os
from contextlib import suppress

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors import safe_open
from safetensors.torch import save, save_file
from tiny import read_json, tensors

from gqa_convert import GqaError, RefusedError
from gqa_convert.checkpoint.header import read_header
from gqa_convert.checkpoint.tensors import Checkpoint, held, joined, split_rows
from gqa_convert.checkpoint.writer import write_checkpoint

DTYPES = [torch.float32, torch.float16, torch.bfloat16, torch.int64, torch.uint8, torch.bool]
specs = st.tuples(st.lists(st.integers(0, 5), max_size=3), st.sampled_from(DTYPES), st.booleans())
json_values = st.recursive(
    st.none() | st.integers(-2, 2**70) | st.floats() | st.sampled_from(["F32", "x"]),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from(["dtype", "shape", "data_offsets"]), inner)
    ),
)


@given(specs=st.lists(specs, min_size=1, max_size=8), limit=st.integers(1, 600))
@settings(max_examples=60)
def test_safetensors_reads_back_what_was_written(specs, limit, tmp_path_factory):
    folder = tmp_path_factory.mktemp("written")
    wanted = {
        f"层.{i}": (torch.rand(shape) * 9).to(dtype) for i, (shape, dtype, _) in enumerate(specs)
    }
    save_file(wanted, folder / "source")
    stored = read_header(folder / "source")
    entries = {
        name: stored[name] if spec[2] else held(wanted[name])
        for name, spec in zip(wanted, specs, strict=True)
    }
    write_checkpoint(Checkpoint({"a": 1}, entries), folder, limit)

    torch.testing.assert_close(tensors(folder), wanted, atol=0, rtol=0)
    shards = list(folder.glob("*.safetensors"))
    for shard in shards:
        with safe_open(shard, "pt") as file:
            names = list(file.keys())
            assert file.metadata() == {"format": "pt"}
        assert len(names) == 1 or sum(wanted[name].nbytes for name in names) <= limit
        if len(shards) > 1:
            index = read_json(folder / "model.safetensors.index.json")["weight_map"]
            assert {index[name] for name in names} == {shard.name}


@given(counts=st.lists(st.integers(1, 4), min_size=2, max_size=6), data=st.data())
def test_rows_of_stored_and_computed_tensors_can_be_spliced(counts, data, tmp_path_factory):
    folder, whole = tmp_path_factory.mktemp("spliced"), torch.randn(sum(counts), 3)
    save_file({"a": whole}, folder / "source")
    stored = split_rows(read_header(folder / "source")["a"], counts)
    pairs = zip(stored, split_rows(held(whole), counts), strict=True)
    entry = joined([data.draw(st.sampled_from(pair)) for pair in pairs])
    start = data.draw(st.integers(0, len(whole) - 1))
    count = data.draw(st.integers(1, len(whole) - start))
    write_checkpoint(Checkpoint({}, {"a": entry.rows(start, count)}), folder, 10**6)
    assert torch.equal(tensors(folder)["a"], whole[start : start + count])
    assert torch.equal(entry.load(), whole)


def test_copying_works_across_file_systems(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EXDEV, "")

    monkeypatch.setattr(os, "copy_file_range", refuse, raising=False)
    wanted = {"a": torch.randn(50)}
    save_file(wanted, tmp_path / "source")
    write_checkpoint(Checkpoint({}, read_header(tmp_path / "source")), tmp_path, 10**6)
    torch.testing.assert_close(tensors(tmp_path), wanted)


def test_an_overflow_is_reported_not_saved(tmp_path):
    with pytest.raises(GqaError, match="big is not finite in float16"):
        write_checkpoint(Checkpoint({}, {"big": held(torch.tensor([1e6]), "F16")}), tmp_path, 99)


@given(place=st.integers(0, 130), byte=st.integers(0, 255), cut=st.integers(0, 3), row=json_values)
@settings(max_examples=300)
def test_a_damaged_header_is_refused_or_consistent(place, byte, cut, row, tmp_path_factory):
    path = tmp_path_factory.getbasetemp() / "fuzzed"
    flipped = bytearray(save({"a": torch.ones(2, 3), "b": torch.ones(4).half()}))
    flipped[place] = byte
    table = json.dumps({"a": row}).encode()
    for raw in (flipped[: len(flipped) - cut], len(table).to_bytes(8, "little") + table + bytes(4)):
        path.write_bytes(raw)
        with suppress(RefusedError):
            assert all(one.load().shape == one.shape for one in read_header(path).values())


@pytest.mark.parametrize(
    ("raw", "why"),
    [
        ((2**40).to_bytes(8, "little"), "at most 100,000,000 bytes"),
        ((200).to_bytes(8, "little") + b'{"a":' + b"[" * 97 + b"]" * 97 + b"}", "nests deeper"),
        ((10**5).to_bytes(8, "little") + b"[" * 10**5, "not valid JSON"),
        (b"", "cut short"),
    ],
    ids=["huge", "deep", "deeper", "empty"],
)
def test_limits_on_headers(raw, why, tmp_path):
    (tmp_path / "file").write_bytes(raw)
    with pytest.raises(RefusedError, match=why):
        read_header(tmp_path / "file")
