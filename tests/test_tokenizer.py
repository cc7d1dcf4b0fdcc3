"""Tokenizers and chat templates as checkpoints ship them."""

import io
import json
import shutil

import pytest
import sentencepiece
from tiny import TEMPLATE, prose

import gqa_convert
from gqa_convert import RefusedError
from gqa_convert.checkpoint.source import open_source
from gqa_convert.data.corpus import Corpus
from gqa_convert.data.files import find_data
from gqa_convert.data.tokenizer import Tokenizer

SYSTEM = {"role": "system", "content": "Be brief."}
CHAT = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
HELPFUL = "[s]You are a helpful assistant.</s>"
NEEDS_SYSTEM = "{% if messages[0].role != 'system' %}{{ raise_exception('No system') }}{% endif %}"
REJECTS_SYSTEM = NEEDS_SYSTEM.replace("!=", "==")
# Given a string, the first writes nothing and the second raises.
LOOPS_OVER_PARTS = TEMPLATE.replace(
    "{{ m.content }}", "{% for part in m.content %}{{ part.text }}{% endfor %}"
)
ADDS_A_PART = TEMPLATE.replace("m.content", "'' + m.content[0].text")
SKIPS = TEMPLATE.replace("in messages", "in messages if m.role in ('user', 'assistant')")


@pytest.fixture
def with_template(llama, tmp_path):
    def make(template):
        folder = shutil.copytree(llama, tmp_path / "model")
        (folder / "chat_template.jinja").write_text(template)
        return folder

    return make


@pytest.mark.parametrize(
    ("template", "start"),
    [
        (NEEDS_SYSTEM + TEMPLATE, HELPFUL),
        (LOOPS_OVER_PARTS, ""),
        (ADDS_A_PART, ""),
        (NEEDS_SYSTEM + LOOPS_OVER_PARTS, HELPFUL),
    ],
)
def test_a_template_gets_the_form_that_it_needs(template, start, with_template):
    tokenizer = Tokenizer(open_source(with_template(template)))
    assert tokenizer.chats
    assert tokenizer.decode(tokenizer.question("Hi")) == f"{start}[u]Hi</s>[a]"
    assert tokenizer.render(CHAT) == f"{start}[u]Hi</s>[a]Hello</s>"
    assert tokenizer.render([SYSTEM, *CHAT]) == "[s]Be brief.</s>[u]Hi</s>[a]Hello</s>"


@pytest.mark.parametrize("template", [REJECTS_SYSTEM + TEMPLATE, SKIPS])
def test_a_system_message_with_no_place_opens_the_first_turn(template, with_template):
    tokenizer = Tokenizer(open_source(with_template(template)))
    assert tokenizer.render([SYSTEM, *CHAT]) == "[u]Be brief.\n\nHi</s>[a]Hello</s>"


def test_a_turn_that_the_template_skips_is_refused(with_template):
    tokenizer = Tokenizer(open_source(with_template(SKIPS)))
    with pytest.raises(RefusedError, match="leaves out a turn whose role is 'bot'"):
        tokenizer.render([CHAT[0], {"role": "bot", "content": "Hello"}])


def test_a_rows_tools_reach_the_template(with_template, tmp_path):
    tokenizer = Tokenizer(open_source(with_template("{{ tools[0].name }}" + TEMPLATE)))
    (path := tmp_path / "a.jsonl").write_text(
        json.dumps({"messages": CHAT, "tools": [{"name": "add"}]})
    )
    tokens = Corpus(find_data(path), None, tokenizer).first(100).tokens.tolist()
    assert tokenizer.decode(tokens) == "add[u]Hi</s>[a]Hello</s>"


def test_a_broken_template_never_stops_a_job_late(with_template, text, out, tmp_path):
    model = with_template("{{ raise_exception('Broken') }}")
    (chats := tmp_path / "a.jsonl").write_text(json.dumps({"messages": CHAT}))
    with pytest.raises(RefusedError, match=r"row 1: .*Broken"):
        gqa_convert.convert(model, out, kv_heads=2, data=[chats], dry_run=True)
    assert gqa_convert.evaluate(model, reference=model, data=[text], windows=1).kl < 1e-6


@pytest.mark.parametrize(
    "settings", [None, {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True}]
)
def test_a_sentencepiece_model_alone_gives_its_own_tokens(settings, llama, tmp_path):
    folder = shutil.copytree(llama, tmp_path / "model", ignore=shutil.ignore_patterns("tokenizer*"))
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(prose(2000).splitlines()),
        model_writer=(model := io.BytesIO()),
        model_type="bpe",
        vocab_size=60,
        normalization_rule_name="identity",
        minloglevel=2,
    )
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    if settings:
        (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    own = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    sample = "the tall cat sees a naïve river and then 42"
    tokenizer = Tokenizer(open_source(folder))
    assert tokenizer.encode(sample) == own.encode(sample)
    assert tokenizer.separator == [own.eos_id()]
    assert not settings or tokenizer.bos == own.bos_id()
