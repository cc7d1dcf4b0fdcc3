"""An output of another class has its source's token ids, and computes what its own code does."""

import io
import json

import pytest
import sentencepiece
import torch
from own_code_models import OWN_CODE_ROWS, reference_logits, save_own_code
from safetensors.torch import save_file
from tiny import edit_json, logits, prose, read_json, some_tokens
from tiny_models import tiny_model
from tokenizers import ByteLevelBPETokenizer
from torch.testing import assert_close
from transformers import AutoTokenizer, PreTrainedTokenizerFast

import gqa_convert
from gqa_convert import RefusedError
from gqa_convert.architectures import tokenizer_files
from gqa_convert.architectures.model import model_at

END = "<|endoftext|>"
TEXTS = ["the cat sees 42 4242 stones", " naïve  river\n\n代码 DOG'S", f"a{END}the</s> cat<s>dog"]


def write_settings(folder, **settings):
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def byte_level(folder, whole_file=False, **settings):
    core = ByteLevelBPETokenizer()
    core.train_from_iterator([prose(500)], 300, show_progress=False, special_tokens=[END, "</s>"])
    core.save(str(folder / "tokenizer.json")) if whole_file else core.save_model(str(folder))
    if settings:
        write_settings(folder, **settings)


def pieces(folder, whole_file=False, prefix=True, **settings):
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(prose(500).splitlines()),
        model_writer=(model := io.BytesIO()),
        model_type="bpe",
        vocab_size=320,
        byte_fallback=True,
        add_dummy_prefix=prefix,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
    )
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    if whole_file:
        loaded = PreTrainedTokenizerFast.from_pretrained(folder, add_bos_token=True)
        loaded.backend_tokenizer.save(str(folder / "tokenizer.json"))
    write_settings(folder, **settings)


OPT = {"add_bos_token": True, "bos_token": "</s>", "eos_token": "</s>", "unk_token": "</s>"}
LLAMA = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True, "legacy": False}
SHIPPED = [
    ("gpt2", {}, byte_level, {}),
    ("gpt2", {}, byte_level, {"whole_file": True, "model_max_length": 1024}),
    ("opt", {}, byte_level, OPT),
    ("gptj", {}, byte_level, {}),
    ("codegen", {}, byte_level, {"tokenizer_class": "CodeGenTokenizer"}),
    ("gpt_neox", {}, byte_level, {"whole_file": True, "tokenizer_class": "GPTNeoXTokenizer"}),
    ("gpt_neox/sequential", {}, byte_level, {"whole_file": True}),
    ("gpt_neox/partial", {}, byte_level, {"tokenizer_class": "GPTNeoXTokenizer"}),
    ("qwen2", {}, byte_level, {"tokenizer_class": "Qwen2Tokenizer"}),
    ("qwen2", {}, byte_level, {"whole_file": True, "tokenizer_class": "LlamaTokenizerFast"}),
    ("phi3", {}, pieces, LLAMA),
    ("phi3", {}, pieces, LLAMA | {"whole_file": True}),
    ("phi3", {"sliding_window": 8}, pieces, LLAMA | {"whole_file": True}),
]


def seen(folder):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    ids = tokenizer(TEXTS)["input_ids"]
    return ids, tokenizer.batch_decode(ids), tokenizer.special_tokens_map


def rewritten(source, out):
    model = model_at(source).widenable
    out.mkdir()
    model.save(model.checkpoint, out, 10**9)
    return out


@pytest.mark.parametrize(("row", "changes", "write", "settings"), SHIPPED)
def test_the_output_has_the_sources_token_ids(row, changes, write, settings, tmp_path, out):
    tiny_model(row, **changes).save_pretrained(source := tmp_path / "source")
    write(source, **settings)
    assert seen(rewritten(source, out)) == seen(source)
    assert read_json(out / "config.json")["model_type"] != row


def test_files_that_already_work_are_left_alone(tmp_path, out):
    tiny_model("gpt_neox").save_pretrained(source := tmp_path / "source")
    byte_level(source, whole_file=True, tokenizer_class="GPTNeoXTokenizer")
    gqa_convert.convert(source, out, kv_heads=2, method="mean")
    assert all(one.read_bytes() == (out / one.name).read_bytes() for one in source.glob("token*"))


def test_an_output_with_other_ids_is_never_published(tmp_path, out, monkeypatch):
    tiny_model("gpt2").save_pretrained(source := tmp_path / "source")
    byte_level(source)
    monkeypatch.setattr(tokenizer_files, "_write_generic", lambda *_: None)
    with pytest.raises(RefusedError, match="would get other token ids"):
        gqa_convert.convert(source, out, kv_heads=1, method="mean")
    assert not out.exists()


@pytest.mark.parametrize(("kind", "changes"), OWN_CODE_ROWS)
def test_own_code_is_matched_by_a_stock_class(kind, changes, tmp_path, out):
    config, weights = save_own_code(tmp_path / "source", kind, **changes)
    result = gqa_convert.convert(tmp_path / "source", out, kv_heads=4, method="mean")
    assert result.output_type == ("granite" if kind == "minicpm" else "llama")
    expected = reference_logits(config, weights, some_tokens(2, 24))
    assert_close(logits(out), expected, atol=1e-4, rtol=1e-4)
    assert not list(out.glob("*.py"))


def own_tokenizer(folder, name, **settings):
    code = {"AutoTokenizer": [f"tokenization_own.{name}", None]}
    pieces(folder, tokenizer_class=name, auto_map=code, **settings)
    (folder / "tokenization_own.py").write_text("raise SystemExit('the checkpoint ran')")


@pytest.mark.parametrize("settings", [{}, {"prefix": False, "add_bos_token": False}])
def test_their_sentencepiece_code_becomes_a_stock_tokenizer(settings, text, tmp_path, out):
    save_own_code(source := tmp_path / "source", "internlm")
    own_tokenizer(source, "InternLMTokenizer", **settings)
    options = {"data": [text], "context": 64, "calibration_tokens": 1024, "max_kl": 1e9}
    gqa_convert.convert(source, out, kv_heads=2, **options)
    original = sentencepiece.SentencePieceProcessor(model_file=str(source / "tokenizer.model"))
    expected = original.encode(TEXTS[:2], add_bos=settings.get("add_bos_token", True))
    assert seen(out)[0][:2] == expected
    assert not list(out.glob("*.py"))
    assert gqa_convert.verify(out, reference=source).ok
    with pytest.raises(RefusedError, match="with this model as --reference"):
        gqa_convert.verify(source)


@pytest.mark.parametrize("name", ["OtherTokenizer", "InternLMTokenizer"])
def test_a_tokenizer_that_cannot_be_matched_is_refused(name, tmp_path, out):
    save_own_code(source := tmp_path / "source", "internlm")
    byte_level(source, whole_file=True)
    own_tokenizer(source, name)
    with pytest.raises(RefusedError, match="needs its own code"):
        gqa_convert.convert(source, out, kv_heads=2, method="mean")


def test_minicpm_may_name_only_its_class(tmp_path, out):
    save_own_code(source := tmp_path / "source", "minicpm", model_type=None)
    pieces(source, whole_file=True, **LLAMA)
    assert gqa_convert.convert(source, out, kv_heads=2, method="mean").output_type == "granite"
    assert gqa_convert.verify(out, reference=source).ok


@pytest.mark.parametrize(
    ("kind", "changes", "why"),
    [
        ("baichuan", {"hidden_size": 5120}, "ALiBi.*Convert the 7B"),
        ("baichuan", {}, "whether that code normalises"),
        ("minicpm", {"num_experts": 8}, "its experts"),
        ("minicpm", {"rope_scaling": {"type": "dynamic"}}, "scaled RoPE"),
        ("internlm", {"auto_map": {"AutoModelForCausalLM": "a.InternLMXForCausalLM"}}, "published"),
        ("internlm", {"model_type": "qwen"}, "Qwen1.5"),
    ],
)
def test_own_code_that_no_class_matches_is_refused(kind, changes, why, tmp_path):
    save_own_code(tmp_path, kind)
    edit_json(tmp_path / "config.json", **changes)
    with pytest.raises(RefusedError, match=why):
        gqa_convert.inspect(tmp_path)


def test_own_code_with_a_tensor_of_its_own_is_refused(tmp_path):
    _, weights = save_own_code(tmp_path, "minicpm")
    save_file(weights | {"model.gate": torch.ones(1)}, tmp_path / "model.safetensors")
    with pytest.raises(RefusedError, match=r"has no model\.gate"):
        gqa_convert.inspect(tmp_path)
