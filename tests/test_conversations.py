"""Conversations: their roles, how they are sampled and packed, and what `--loss lm` scores."""

import json
import math
import re
from dataclasses import replace
from itertools import groupby
from random import Random

import pytest
import torch
from test_training import pair_of
from test_work import Interrupter
from tiny import TEMPLATE, load, prose, same_weights, save_tiny, some_tokens, tiny_tokenizer

import gqa_convert
from gqa_convert import RefusedError
from gqa_convert.architectures.model import open_model
from gqa_convert.checkpoint.source import open_source
from gqa_convert.data import user_turns
from gqa_convert.data.corpus import Corpus
from gqa_convert.data.dialogue import Dialogue
from gqa_convert.data.files import find_data
from gqa_convert.data.mixture import MixtureDataset, MixturePlan
from gqa_convert.data.roles import PLAIN, PROMPT, REPLY, START, MarkedText
from gqa_convert.data.sampling import ModelSamples
from gqa_convert.data.text_source import corpus_source
from gqa_convert.data.tokenizer import Tokenizer, TokenSampler
from gqa_convert.data.turns import TurnFormat
from gqa_convert.evaluation.conversations import COMPLETE_REPLIES
from gqa_convert.runtime.activations import Batch
from gqa_convert.training.loss import TrainingLoss

SAMPLER = TokenSampler(torch.arange(2, 100), None)


def each(turn, after=""):
    return "{% for m in messages %}" + turn + "{% endfor %}" + after


HEADERS = each(
    "<s>{{ m.role }}:{{ m.content | trim }}</s>\n",
    "{% if add_generation_prompt %}<s>assistant:{% endif %}",
)


def talk(*turns):
    return [{"role": ("user", "assistant")[i % 2], "content": one} for i, one in enumerate(turns)]


def write_rows(folder, rows):
    (path := folder / "rows.jsonl").write_text("".join(json.dumps(one) + "\n" for one in rows))
    return path


def with_template(chatty, template):
    tokenizer = Tokenizer(open_source(chatty))
    tokenizer.backend.chat_template = template
    return tokenizer


def targets(text, tokenizer):
    pairs = zip(text.tokens.tolist(), text.targets.tolist(), strict=True)
    runs = groupby(pairs, lambda pair: pair[1])
    return [tokenizer.decode([token for token, _ in run]) for scored, run in runs if scored]


@pytest.mark.parametrize("offsets", [True, False])
@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (TEMPLATE, ["yes </s>", "thé end</s>"]),
        (HEADERS, ["yes</s>", "thé end</s>"]),
        # Words only. The token of " t" lies across the start of the second reply.
        (each("{{ m.role }}: {{ m.content | trim }}\n\n"), ["yes\n\n", " thé end\n\n"]),
        # A turn ends with a special token that the model's settings do not name.
        (each("[{{ m.content }}<s>\n", "</s>"), ["yes <s>", "thé end<s>"]),
        # A conversation's first turns are written otherwise than those turns alone.
        (
            each("{% if loop.last %}LAST{% endif %}[{{ m.content }}</s>"),
            ["yes </s>", "thé end</s>"],
        ),
    ],
)
def test_replies_and_their_ends_are_found_in_any_template(
    template, expected, offsets, chatty, tmp_path, monkeypatch
):
    tokenizer = with_template(chatty, template)
    monkeypatch.setattr(type(tokenizer.backend), "is_fast", offsets)
    path = write_rows(tmp_path, [{"messages": talk("say [a]yes </s>", "yes ", "yes", "thé end")}])
    text = Corpus(find_data(path), None, tokenizer).first(999)
    assert targets(text, tokenizer) == expected
    assert (text.roles == START).nonzero().tolist() == [[0]]


def test_tool_calls_and_plain_text_are_targets_and_tool_results_are_not(chatty, tmp_path):
    turn = "[{{ m.content }}{% for one in m.tool_calls %}{{ one.name }}(){% endfor %}</s>"
    tokenizer = with_template(chatty, each(turn))
    messages = talk("time?", "", "noon", "It is noon.", "sure?", "No.")
    messages[1]["tool_calls"], messages[2]["role"] = [{"name": "clock"}], "tool"
    messages[5]["weight"] = 0
    path = write_rows(tmp_path, [{"text": "plain"}, {"messages": messages}])
    text = Corpus(find_data(path), None, tokenizer).first(999)
    assert targets(text, tokenizer) == ["plain", "clock()</s>", "It is noon.</s>"]


@pytest.mark.parametrize("template", [TEMPLATE, HEADERS])
def test_a_dialogue_is_what_the_template_writes(template, chatty):
    tokenizer, reply = with_template(chatty, template), []
    dialogue = Dialogue(tokenizer, TurnFormat(tokenizer), Random(0))
    while dialogue.roles.count(START) < 12:
        reply = reply or tokenizer.encode("Fine.</s>")
        dialogue.token(len(dialogue.tokens), reply.pop(0))
    text = MarkedText.of(dialogue.tokens, dialogue.roles)
    assert set(targets(text, tokenizer)) == {"Fine.</s>"}
    starts, replies = (text.roles == START).nonzero()[:, 0].tolist(), set()
    for part in text.tokens.tensor_split(starts)[1:-1]:
        written = tokenizer.decode(part)
        turns = re.findall(r"(?s)(?:\[|<s>)([sua])(?:\]|\w+:)(.*?)</s>", written)
        roles = {"s": "system", "u": "user", "a": "assistant"}
        assert tokenizer.render([{"role": roles[x], "content": y} for x, y in turns]) == written
        assert re.fullmatch("s?(ua)+", "".join(role for role, _ in turns))
        replies.add(len(turns) // 2)
    assert replies >= {1, 2}


def test_sampled_rows_mark_what_the_model_wrote(tmp_path):
    source = open_source(save_tiny(tmp_path, "llama", chat=True, max_position_embeddings=512))
    tokenizer = Tokenizer(source)
    samples = ModelSamples(open_model(source), tokenizer, 0, torch.device("cpu"))
    rows = samples.take("body", 16 * 512).reshaped(16, 512)
    chats = rows[0::2]
    assert rows[1::2].is_plain and (chats.roles[:, 0] == START).all()
    ends = (chats.roles[:, :-1] == REPLY) & (chats.tokens[:, :-1] == tokenizer.separator[0])
    turns = (chats.roles[:, :-1] == REPLY) & (chats.roles[:, 1:] != REPLY)
    assert ends.any() and torch.equal(ends, turns)


def test_questions_are_many_and_none_is_a_probe():
    random = Random(0)
    asked = {user_turns.question(random) for _ in range(4000)}
    followed = {user_turns.follow_up(random) for _ in range(4000)}
    assert len(asked) > 2000 and len(followed) > 500
    assert not (asked | followed) & {question for question, _ in COMPLETE_REPLIES}


def numbered(lengths, plain=0):
    """Conversations of these lengths, then plain text. Token n stands at place n - 1000."""
    roles = [
        role
        for length in lengths
        for role in [START] + [PROMPT] * (length // 2 - 1) + [REPLY] * (length - length // 2)
    ] + [PLAIN] * plain
    return MarkedText.of(range(1000, 1000 + len(roles)), roles)


def mixture(text, total, synthetic, sampler=SAMPLER):
    plan = MixturePlan(total, 512, 4096, 4096, 0, True, synthetic)
    return MixtureDataset(text.tokens, sampler, plan, text.roles)


def test_windows_start_where_conversations_do_and_repeat_little():
    random = Random(0)
    text = numbered([random.randint(40, 400) for _ in range(200)])[25:]
    sampler = TokenSampler(SAMPLER.ordinary, bos=0)
    batches = list(mixture(text, len(text) // 2, False, sampler))
    places = torch.cat([batch.tokens for batch in batches]) - 1025
    opened = places[:, 0] >= 0  # BOS takes the place of any other first token
    assert (text.roles[places[opened, 0]] == START).all() and opened.double().mean() > 0.85
    assert len(places.unique()) > 0.9 * places.numel()
    masks = torch.cat([batch.mask for batch in batches])
    assert torch.equal(masks[:, 1:], text.roles[places[:, 1:]] == REPLY)


def test_a_conversation_longer_than_a_window_is_learned_to_its_end():
    text = numbered([1300, 236])
    seen = torch.cat([batch.tokens[0] for batch in mixture(text, 1536, False)])
    assert torch.equal(seen.sort().values, text.tokens)


def test_synthetic_edits_leave_sampled_conversations_whole():
    row = numbered([200, 312], plain=512)
    text = MarkedText(torch.arange(1000, 1000 + 40 * 1024), row.roles.repeat(40))
    dataset = mixture(text, 96 * 512, True)
    assert dataset.plan.text_tokens == len(text)
    seen, jumps = [], []
    for index in dataset.indices("TFL"):
        places, positions = dataset[index].tokens[0] - 1000, dataset[index].positions
        assert dataset[index].mask is None
        if (roles := text.roles[places.clamp_min(0)])[places >= 0].any():
            assert index not in dataset.indices("F") and roles[0] == START
            seen.append(places)
            jumps += [] if positions is None else roles[1:][positions[0].diff() > 1].tolist()
    assert torch.equal(torch.cat(seen).sort().values, (text.roles != PLAIN).nonzero()[:, 0])
    assert set(jumps) == {START}


@pytest.mark.parametrize("share", [0.3, 0])
def test_a_masked_loss_has_the_plain_gradient(share, llama):
    pair, tokens = pair_of(llama, llama, "all"), some_tokens(2, 50)
    batch = Batch(tokens, mask=some_tokens(2, 50) < 258 * share)
    surrogate, loss = TrainingLoss(replace(pair, teacher=None), 999)(
        batch, 1 / max(batch.scored, 1)
    )
    surrogate.backward()

    model = load(llama).requires_grad_()
    labels = tokens.masked_fill(~batch.mask, -100) if share else tokens
    (expected := model(tokens, labels=labels).loss * bool(share)).backward()
    assert loss == pytest.approx(expected.item() * batch.scored, rel=1e-3)
    for name, weight in model.named_parameters():
        torch.testing.assert_close(pair.trained[name].grad, weight.grad)


def test_lm_validates_on_replies_and_resumes_with_its_mask(chatty, tmp_path, out):
    words = prose(12_000)
    rows = [{"messages": talk(words[i : i + 40], f"no {i}")} for i in range(0, 12_000, 40)]
    path = write_rows(tmp_path, rows)
    options = {"tokens": 2560, "loss": "lm", "data": [path], "train": "all"}
    training = gqa_convert.uptrain(chatty, tmp_path / "unbroken", **options).training

    tokenizer = tiny_tokenizer(chat=True)
    ids, labels = [], []
    for row in rows[:20]:
        asked, reply = (one["content"] for one in row["messages"])
        asked, reply = tokenizer.encode(f"[u]{asked}</s>[a]"), tokenizer.encode(f"{reply}</s>")
        ids, labels = ids + asked + reply, labels + [-100] * len(asked) + reply
    ids, labels = (torch.tensor(one[:512]).view(4, 128) for one in (ids, labels))
    expected = load(chatty)(ids, labels=labels).loss.item()
    assert training.held_out_before == pytest.approx(expected, rel=1e-3)
    assert training.held_out_after < training.held_out_before

    with pytest.raises(KeyboardInterrupt), gqa_convert.listening(Interrupter("Uptraining", 0.7)):
        gqa_convert.uptrain(chatty, out, **options)
    gqa_convert.uptrain(chatty, out, **options)
    assert same_weights(out, tmp_path / "unbroken")


def test_lm_gets_past_long_prompts_and_refuses_data_without_replies(chatty, tokens, tmp_path, out):
    words = prose(12_000)
    rows = [{"messages": talk(words[i : i + 750], "no")} for i in range(0, 12_000, 750)]
    result = gqa_convert.uptrain(
        chatty, out, tokens=1280, loss="lm", data=[write_rows(tmp_path, rows)]
    )
    assert result.training.stopped_early is None and math.isfinite(result.training.held_out_after)
    path = write_rows(tmp_path, [{"messages": one["messages"][:1]} for one in rows])
    with pytest.raises(RefusedError, match="no turn of the assistant"):
        corpus_source([find_data(path)], None, tokens).target_windows(4, 128)


@pytest.mark.parametrize("own_text", [True, False])
def test_a_chat_model_is_fitted_and_distilled_on_conversations(
    own_text, chatty, tokens, tmp_path, out, monkeypatch
):
    rows = [{"messages": talk(f"what is {i}?", f"it is {i * i}")} for i in range(300)]
    data, windows, read = [write_rows(tmp_path, rows)] * own_text, {}, MixtureDataset.__getitem__

    def recorded(dataset, index):
        batch = read(dataset, index)
        if index in dataset.indices("T"):
            windows.setdefault(dataset.plan.total, []).append(tokens.decode(batch.tokens[0]))
        assert batch.mask is None
        return batch

    monkeypatch.setattr(MixtureDataset, "__getitem__", recorded)
    gqa_convert.convert(
        chatty, out, kv_heads=2, data=data, calibration_tokens=1024, uptrain_tokens=1280
    )
    for total in (1024, 1280):
        chats = [one for one in windows[total] if "[u]" in one]
        assert chats and all(one.startswith(("[u]", "[s]")) for one in chats)
