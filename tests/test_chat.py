"""`chat`."""

import json

import pytest
import torch
from tiny import cli, load, save_tiny, tiny_tokenizer
from typer.testing import CliRunner

import gqa_convert
from gqa_convert.cli.app import app
from gqa_convert.report.blocks import printable


def greedy(folder, text, count):
    tokenizer = tiny_tokenizer()
    ids = torch.tensor([tokenizer.encode(text)])
    new = load(folder).generate(ids, max_new_tokens=count, do_sample=False)[0, ids.shape[1] :]
    return tokenizer.decode([one for one in new.tolist() if one != tokenizer.eos_token_id])


def test_base_models_continue_each_prompt_side_by_side(llama, pooled):
    result = gqa_convert.chat(pooled, reference=llama, prompt=["a cat", "the dog"], max_tokens=6)
    for turn in result.turns:
        assert turn.reply == greedy(pooled, turn.prompt, 6) != turn.reference_reply
        assert turn.reference_reply == greedy(llama, turn.prompt, 6)
    screen = cli("chat", pooled, "--reference", llama, "--prompt", "[red]a", "--max-tokens", 3)
    assert "> [red]a" in screen.stdout
    assert any(line.split() == ["pooled", "llama"] for line in screen.stdout.splitlines())


def test_a_chat_keeps_its_turns_until_they_no_longer_fit(tmp_path):
    source = save_tiny(tmp_path, "llama", chat=True)
    prompts = ["hi", "more", "x" * 100]
    first, second, third = gqa_convert.chat(source, prompt=prompts, system="s", max_tokens=6).turns
    start = "[s]s</s>[u]"
    assert second.reply == greedy(source, f"{start}hi</s>[a]{first.reply}</s>[u]more</s>[a]", 6)
    assert third.reply == greedy(source, f"{start}{prompts[2]}</s>[a]", 6)
    with pytest.raises(gqa_convert.RefusedError, match="shorter prompt"):
        gqa_convert.chat(source, prompt="x" * 200)


def test_standard_input_gives_one_turn_for_each_line(llama):
    def piped(*flags):
        words = ["chat", str(llama), "--max-tokens", "9", *flags]
        return CliRunner().invoke(app, words, input="a cat\n\nthe dog\n").stdout

    turns = json.loads(piped("--json"))["turns"]
    assert [one["prompt"] for one in turns] == ["a cat", "the dog"]
    assert piped() == "".join(printable(one["reply"].expandtabs(4)) + "\n" for one in turns)


def test_sampling_follows_the_seed_and_the_cache_can_be_quantised(llama):
    def reply(**options):
        return gqa_convert.chat(llama, prompt="a", max_tokens=20, **options).turns[0].reply

    assert reply(temperature=1) == reply(temperature=1) != reply(temperature=1, seed=1)
    assert reply(cache_dtype="int2") != reply()
