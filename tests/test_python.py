"""Loaded models, texts and data sets as arguments, and how results display."""

import io

import pytest
from datasets import Dataset, DatasetDict
from rich.console import Console
from tiny import load, prose, same_weights, tiny_tokenizer

import gqa_convert
from gqa_convert import RefusedError
from gqa_convert.checkpoint.cache import cache_folder

TEXTS = [prose(60, seed) for seed in range(20)]


def test_a_loaded_model_converts_like_its_folder(llama, fitted, text, out, tmp_path, capfd):
    loaded = {"tokenizer": tiny_tokenizer(), "data": text}
    model = load(llama)
    capfd.readouterr()
    result = gqa_convert.convert(model, out, kv_heads=2, calibration_tokens=4096, **loaded)
    assert same_weights(out, fitted) and (result.model, result.next_command) == ("llama", None)
    trained = gqa_convert.uptrain(out, tmp_path / "more", tokens=999, teacher=model, **loaded)
    assert trained.quality.verdict is not None
    assert not list(cache_folder().glob("tmp*")) and capfd.readouterr() == ("", "")
    with pytest.raises(RefusedError, match="needs its tokenizer"):
        gqa_convert.evaluate(model)


def test_texts_rows_and_data_sets_are_read_alike(llama):
    rows = [{"text": one} for one in TEXTS]
    picked = Dataset.from_list([{"text": "left out"}, *rows]).select(range(1, 21))
    forms = (TEXTS, iter(TEXTS), [TEXTS], rows, picked, picked["text"], DatasetDict(train=picked))
    assert len({gqa_convert.evaluate(llama, data=one, windows=4).perplexity for one in forms}) == 1


def test_a_mistyped_path_is_not_taken_for_text(llama, text):
    for data in (["my notes"], [str(text), "my notes"], ["my notes.txt"] * 30):
        with pytest.raises(RefusedError, match="does not exist"):
            gqa_convert.evaluate(llama, data=data)
    with pytest.raises(RefusedError, match="both texts and the file"):
        gqa_convert.evaluate(llama, data=[*TEXTS, str(text)])
    with pytest.raises(RefusedError, match="first rows"):
        gqa_convert.evaluate(llama, data=Dataset.from_dict({"text": TEXTS}).to_iterable_dataset())


def test_results_display_as_tables_and_names_stay_text(llama, tmp_path):
    (data := tmp_path / "<b>[red].txt").write_text(prose(500))
    result = gqa_convert.evaluate(llama, data=data, windows=1)
    Console(file=(file := io.StringIO()), width=200).print(result)
    for shown in (repr(result), file.getvalue()):
        assert "Copy accuracy" in shown and data.name in shown and "perplexity_se" not in shown
    assert "<table>" in result._repr_html_() and "&lt;b&gt;[red]" in result._repr_html_()
