"""Text and tables as people save them, and the held-out split."""

import csv
import gzip
import io
import json

import pyarrow
import pyarrow.parquet
import pytest
from tiny import process, prose

import gqa_convert
from gqa_convert import RefusedError
from gqa_convert.checkpoint.source import open_source
from gqa_convert.data.corpus import Corpus
from gqa_convert.data.files import find_data
from gqa_convert.data.text_source import corpus_source
from gqa_convert.data.tokenizer import Tokenizer

ROWS = ['One, "two"; three.', "NA", "第二行\nwith a break", "007"]
CHAT = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]


def read(path, tokens, column=None):
    return tokens.decode(Corpus(find_data(path), column, tokens).first(10**7).tokens.tolist())


def as_csv(header="text", **dialect):
    buffer = io.StringIO()
    csv.writer(buffer, **dialect).writerows([["id", header], *enumerate(ROWS)])
    return buffer.getvalue()


def as_jsonl(end="\n"):
    return "".join(json.dumps({"url": "a" * 99, "text": row}) + end for row in ROWS)


FILES = {
    "a.csv": as_csv().encode(),
    "BOM.CSV": as_csv("TEXT").encode("utf-8-sig"),
    "semicolons.csv": as_csv(delimiter=";").encode(),
    "blank rows.csv": ("\r\n" + as_csv() + "\r\n,\r\n").encode(),
    "crlf.csv": as_csv(lineterminator="\n").replace("\n", "\r\n").encode(),
    "hint.csv": ("sep=;\n" + as_csv(delimiter=";")).encode(),
    "spaced.csv": as_csv(delimiter="|", quoting=csv.QUOTE_ALL).replace("|", ", ").encode(),
    "commas.tsv": as_csv().encode(),
    "a.tsv": as_csv("Review", delimiter="\t").encode(),
    "数据 [1].jsonl": as_jsonl().encode(),
    "windows.JSONL": as_jsonl("\r\n\r\n").encode("utf-8-sig"),
    "a.jsonl.gz": gzip.compress(as_jsonl().encode()),
    "a.csv.gz": gzip.compress(as_csv(delimiter=";").encode()),
    "a.json": json.dumps([{"text": row} for row in ROWS], indent=2).encode(),
    "BOM.JSON.gz": gzip.compress(json.dumps([{"text": row} for row in ROWS]).encode("utf-8-sig")),
    "nan.json": json.dumps(
        [{"id": 2**64, "text": row, "score": float("nan") if row == "007" else 1} for row in ROWS]
    ).encode(),
    "short.jsonl": "\n".join(json.dumps({"id": 1, "line": row}) for row in ROWS).encode(),
    "lines.json": as_jsonl().encode(),
    "strings.json": json.dumps(ROWS).encode(),
}


@pytest.mark.parametrize("name", FILES)
def test_tables_give_the_same_text(name, tokens, tmp_path):
    (tmp_path / name).write_bytes(FILES[name])
    assert read(tmp_path / name, tokens) == "</s>".join(ROWS)


def test_parquet_and_folders_give_the_same_text(tokens, tmp_path):
    pyarrow.parquet.write_table(pyarrow.table({"content": ROWS[:2]}), tmp_path / "a.parquet")
    (tmp_path / "b.TXT").write_text(ROWS[2], "utf-8-sig", newline="\r\n")
    (tmp_path / "more").mkdir()
    (tmp_path / "more" / "c.md").write_text(ROWS[3])
    (tmp_path / ".DS_Store").write_bytes(b"\0\xff")
    assert read(tmp_path, tokens) == "</s>".join(ROWS)


@pytest.mark.parametrize(
    "row",
    [
        {"messages": CHAT},
        {"messages": [CHAT[0] | {"role": "User ", "name": "Ann"}, CHAT[1] | {"weight": 1}]},
        {"conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Hello"}]},
    ],
)
def test_conversations_go_through_the_template(row, tokens, llama, tmp_path):
    (path := tmp_path / "chat.jsonl").write_text(f"{json.dumps(row)}\n" * 2)
    assert read(path, tokens) == "[u]Hi</s>[a]Hello</s>" * 2
    with pytest.raises(RefusedError, match="no chat template"):
        read(path, Tokenizer(open_source(llama)))


def test_an_unclear_column_is_named_not_guessed(tokens, tmp_path):
    (path := tmp_path / "a.csv").write_text(f"abstract,article\n{'q' * 50},{'a' * 50}\n")
    with pytest.raises(RefusedError, match=r"abstract, article.*--text-column"):
        read(path, tokens)
    assert read(path, tokens, "Article") == "a" * 50
    path.write_text(f"category,snippet\ncode,{'s' * 50}\n")
    assert read(path, tokens) == "s" * 50


@pytest.mark.parametrize(
    ("name", "content", "why"),
    [
        ("a.txt", "text".encode("utf-16"), "not UTF-8"),
        ("a.txt", "text".encode("utf-16-le"), "not UTF-8"),
        ("a.csv", "text\ncafé".encode("cp1252"), "not UTF-8"),
        ("a.csv", b"text\nunquoted, so shifted\nagain, here\n", "more cells"),
        ("a.jsonl", b'{"text": "a"}\n{"text": ', "cannot be read"),
        ("a.csv", b"Export,\nid,text\n1,words\n", "not its column names"),
        ("a.csv", b"date,text\n2024-03-15,\n", "no obvious text column"),
        ("a.csv", b"id,language\n1,en\n2,en\n", "no obvious text column"),
        ("a.csv", b"score\n1\n2\n", "no obvious text column"),
        ("a.json", b'[{"text": "a"}, {"text": ', "cannot be read"),
        ("a.parquet", b"no", "cannot be read"),
    ],
)
def test_unreadable_files_name_the_cause(name, content, why, tokens, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(RefusedError, match=why):
        read(tmp_path / name, tokens)


def test_reading_in_pieces_gives_the_whole_texts_tokens(tokens, text, monkeypatch):
    monkeypatch.setattr("gqa_convert.data.files._READ", 97)
    assert Corpus(find_data(text), None, tokens).first(10**7).tokens.tolist() == tokens.encode(
        text.read_text()
    )


def test_only_what_is_needed_is_read(tokens, tmp_path):
    (tmp_path / "a.txt").write_bytes(prose(80_000).encode() + b"\xff")
    assert len(Corpus(find_data(tmp_path / "a.txt"), None, tokens).first(100)) == 100


def test_a_hub_data_set_is_streamed(hub, llama, text):
    lines = "".join(json.dumps({"text": prose(100, seed)}) + "\n" for seed in range(20))
    hub.add("me/corpus", {"train.jsonl": lines.encode()})
    result = process("eval", llama, "--data", "me/corpus:default:train", "--json", env=hub.env)
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout)["text"] == "me/corpus:default:train"


def test_heads_and_bodies_are_apart_and_corpora_share_equally(tokens, tmp_path):
    for name, size in (("a", 4000), ("b", 400), ("c", 4000)):
        (tmp_path / name).write_text(name * (size // 4) + name.upper() * (3 * size // 4))
    text_source = corpus_source([find_data(tmp_path / name) for name in "abc"], None, tokens)
    assert (
        tokens.decode(text_source.validation_windows(5, 100).flatten())
        == "a" * 200 + "b" * 100 + "c" * 200
    )
    assert tokens.decode(text_source.train_tokens(1300)) == "A" * 500 + "B" * 300 + "C" * 500
    with pytest.raises(RefusedError, match=r"has 6,300 tokens after.*needs 9,000 \(about 12,000"):
        text_source.require(100, 9000, 100)


def test_eval_never_scores_text_that_was_learned_from(llama, fitted, text, tmp_path):
    assert gqa_convert.evaluate(llama, data=[text], windows=150).windows == 150
    (grown := tmp_path / "grown.txt").write_text(text.read_text() + "more")
    for corpus in (text, grown):
        with pytest.raises(RefusedError, match="held-out tokens"):
            gqa_convert.evaluate(fitted, data=[corpus], windows=150)
