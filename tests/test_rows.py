"""Each row is understood whole, or refused with the cause."""

import bz2
import csv
import gzip
import json
import lzma
from compression import zstd

import datasets
import pandas
import pytest
from tiny import process, save_tiny

from gqa_convert import RefusedError
from gqa_convert.checkpoint.source import open_source
from gqa_convert.data.corpus import Corpus, first_document
from gqa_convert.data.documents import documents
from gqa_convert.data.files import find_data, starts_alike
from gqa_convert.data.tokenizer import Tokenizer

ASKED, REPLY = 'Say "it\'s {ok} {now}".\n\nIn array(French', "C'est bon, dtype=object."
USER, ASSISTANT = {"role": "user", "content": ASKED}, {"role": "assistant", "content": REPLY}
SYSTEM = {"role": "system", "content": "Be brief."}
CHAT = f"[u]{ASKED}</s>[a]{REPLY}</s>"
PROSE = "A sentence that is long enough to be the text of a row."
LINES = [f"Row {number} says something." for number in range(50)]


@pytest.fixture(scope="module")
def chatty(tmp_path_factory):
    folder = save_tiny(tmp_path_factory.mktemp("chat") / "model", "llama", chat=True)
    return Tokenizer(open_source(folder))


@pytest.fixture(scope="module")
def base(llama):
    return Tokenizer(open_source(llama))


@pytest.fixture
def jsonl(tmp_path):
    def write(*rows):
        (path := tmp_path / "a.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
        return path

    return write


def read(path, tokenizer, column=None):
    return tokenizer.decode(Corpus(find_data(path), column, tokenizer).first(10**7).tokens.tolist())


def texts(path, column=None, note=lambda _: None):
    return ["".join(one.text) for one in documents(find_data(path), column, note)]


def parts(turn):
    halves = turn["content"][:4], turn["content"][4:]
    return turn | {"content": [{"type": "text", "text": half} for half in halves]}


INSTRUCTION, INPUT = ASKED.split("\n\n")
PAIRS = [
    {"instruction": INSTRUCTION, "input": INPUT, "output": REPLY},
    {"instruction": ASKED, "input": "", "output": REPLY},
    {"instruction": INSTRUCTION, "context": INPUT, "response": REPLY, "category": "open_qa"},
    {"Prompt": ASKED, "Completion": REPLY},
    {"id": 1, "question": ASKED, "answer": REPLY},
    {"prompt": [USER], "completion": [ASSISTANT]},
    {"prompt": ASKED, "completion": [USER, ASSISTANT]},
]
CHATS = [
    {"messages": [USER, ASSISTANT]},
    {"prompt": ASKED, "messages": [USER, ASSISTANT]},
    {"messages": [parts(USER), parts(ASSISTANT)]},
    {"messages": [{"role": "user", "text": ASKED}, {"role": "assistant", "text": REPLY}]},
]


@pytest.mark.parametrize(
    "row", [*PAIRS, *CHATS, [USER, ASSISTANT], {"messages": [parts(USER), ASSISTANT]}]
)
def test_every_form_of_a_conversation_is_the_same_one(row, jsonl, chatty):
    assert read(jsonl(row, row), chatty) == CHAT * 2


@pytest.mark.parametrize("row", PAIRS)
def test_a_model_with_no_template_gets_the_joined_text(row, jsonl, base):
    assert read(jsonl(row, row), base) == "</s>".join([f"{ASKED}\n\n{REPLY}"] * 2)


def test_a_completion_continues_its_prompt(jsonl):
    assert texts(jsonl({"prompt": "The sky is", "completion": " blue."})) == ["The sky is blue."]


@pytest.mark.parametrize(
    "row",
    [
        {"system": "Be brief.", "messages": [USER, ASSISTANT] * 2},
        {"system": "Be brief.", "messages": [SYSTEM, *[USER, ASSISTANT] * 2]},
        PAIRS[0] | {"system": "Be brief.", "history": [[ASKED, REPLY]]},
    ],
)
def test_a_system_message_and_a_history_are_kept(row, jsonl, chatty):
    assert read(jsonl(row), chatty) == f"[s]Be brief.</s>{CHAT * 2}"


@pytest.mark.parametrize("row", [*CHATS, *PAIRS[-2:]])
def test_conversations_saved_by_pandas_and_datasets(row, tmp_path, chatty):
    rows = datasets.Dataset.from_list([row] * 2)
    pandas.DataFrame([row] * 2).to_csv(tmp_path / "pandas.csv")
    rows.to_csv(tmp_path / "datasets.csv")
    rows.to_parquet(tmp_path / "a.parquet")
    rows.save_to_disk(tmp_path / "saved")
    assert [read(path, chatty) for path in tmp_path.iterdir()] == [CHAT * 2] * 4


def test_turns_of_unlike_shapes_saved_by_datasets(tmp_path, chatty):
    turn = {"role": datasets.Value("string"), "content": datasets.Json()}
    for name, feature in (("turns", datasets.Json()), ("contents", turn)):
        features = datasets.Features({"messages": datasets.List(feature)})
        rows = datasets.Dataset.from_list([{"messages": [parts(USER), ASSISTANT]}], features)
        rows.to_parquet(tmp_path / f"{name}.parquet")
        rows.save_to_disk(tmp_path / name)
    assert [read(path, chatty) for path in tmp_path.iterdir()] == [CHAT] * 4


def test_a_prompt_and_its_reply_can_be_named(jsonl, chatty):
    path = jsonl({"prompt": ASKED * 2, "chosen": REPLY * 2, "rejected": PROSE})
    with pytest.raises(RefusedError, match=r"prompt, chosen, rejected.*--text-column A,B"):
        read(path, chatty)
    assert read(path, chatty, "prompt,chosen") == f"[u]{ASKED * 2}</s>[a]{REPLY * 2}</s>"


def test_rows_of_several_forms_are_all_read(jsonl, chatty):
    rows = [{"text": "hi"}, *[CHATS[0]] * 120, PAIRS[0], {"content": PROSE}, {"text": "bye"}]
    assert read(jsonl(*rows), chatty) == f"hi{CHAT * 121}</s>{PROSE}</s>bye"


@pytest.mark.parametrize("column", [None, "text"])
def test_a_key_that_changes_late_is_refused(column, jsonl):
    with pytest.raises(RefusedError, match=r"row 101: .*no text in text, but some in story"):
        texts(jsonl(*[{"text": PROSE}] * 100, {"story": PROSE}), column)


def test_what_is_not_read_is_said_once(jsonl):
    notes, rows = [], [{"title": PROSE, "text": "Some words."}, {"title": PROSE, "text": ""}]
    assert texts(jsonl(*rows * 2), note=notes.append) == ["Some words."] * 2
    assert notes == [
        "In a.jsonl, only text is read, not title.",
        "In a.jsonl, rows with nothing in text are skipped.",
    ]


@pytest.mark.parametrize(
    "row",
    [
        {"code": "en", "article": PROSE},
        {"url": f"https://example.org/{'a' * 90}", "doc": {"text": PROSE}},
        {"id": "ab12" * 16, "date": "2024-03-15T10:00:00Z", "story": PROSE},
        {"content": [{"type": "text", "text": PROSE}]},
        {"instruction": "A sentence", "output": "of a row.", "text": PROSE},
        {"code": PROSE, "language": "Common Lisp"},
    ],
)
def test_labels_and_urls_are_not_the_text(row, jsonl):
    assert texts(jsonl(row, row)) == [PROSE] * 2


@pytest.mark.parametrize(
    ("row", "why"),
    [
        ({"url": f"https://example.org/{'a' * 90}", "size": 1}, "it has url, size"),
        ({"code": "en", "url": "https://example.org"}, "it has code, url"),
        ({"code": "ICD 10", "article": PROSE}, "it has code, article"),
        ({"id": "ab12" * 16, "paragraphs": [PROSE]}, "paragraphs holds neither"),
        (PAIRS[0] | {"reasoning": PROSE}, "text in reasoning beside"),
        ({"instruction": "Go on.", "text": "A start", "output": PROSE}, "text in text beside"),
        ({"messages": [{"speaker": "Ann", "says": "Hi"}]}, "messages holds neither"),
        ({"messages": [{"role": "user", "says": "Hi"}]}, "no content, only .*says"),
        ({"messages": [USER | {"content": [{"type": "image"}]}]}, "part of type 'image'"),
        ({"messages": str([USER, ASSISTANT])[:-9]}, "cut short"),
        ({"text": "Half an emoji \ud83d"}, "row 1: .*surrogate"),
    ],
)
def test_a_row_that_is_not_understood_is_refused(row, why, jsonl):
    with pytest.raises(RefusedError, match=why):
        texts(jsonl(row))


@pytest.mark.parametrize("second", ['"Another opens.', 'A board of 12"', "No other quote."])
def test_stray_quotes_in_a_tsv_are_text(second, tmp_path):
    lines = [*LINES[:5], '"One opens.', *LINES[5:40], second, *LINES[40:]]
    rows = "".join(f"{number}\t{line}\n" for number, line in enumerate(lines))
    (path := tmp_path / "a.tsv").write_text(f"id\ttext\n{rows}")
    assert texts(path) == lines


def test_a_quoted_tsv_keeps_its_tabs_and_line_breaks(tmp_path):
    cells = ["all:\n\tmake it\n\ttest it", 'He said "no".', "a\tb"]
    with (path := tmp_path / "a.tsv").open("w", newline="") as file:
        csv.writer(file, delimiter="\t").writerows([("id", "text"), *enumerate(cells)])
    assert texts(path) == cells


@pytest.mark.parametrize(
    ("name", "content", "why"),
    [
        ("a.csv", b'id,text\n1,fine\n2,"opens\n3,"again\n', "line 3 has a stray quote"),
        ("a.csv", b"id,text\n1,cut in\nthe middle\n", "row 2: .*some in id"),
        ("a.csv", f"{PROSE}\n{PROSE}\n".encode(), "not its column names"),
        ("a.jsonl", b'{"text": "a"}\n\n{"text": "b}\n{"text": "c"}\n', "line 3 is not JSON"),
        ("a.txt.zst", zstd.compress(PROSE.encode())[:-9], "cannot be read"),
        ("a.txt", b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("a.tar.gz", b"", "Unpack it"),
    ],
)
def test_a_damaged_file_is_refused(name, content, why, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(RefusedError, match=why):
        texts(tmp_path / name)


def test_a_row_of_a_megabyte_is_read(jsonl, tmp_path):
    lines = ["Short.", PROSE * 20_000, "Short again."]
    (tmp_path / "a.csv").write_text("\n".join(["text", *lines]))
    assert texts(jsonl(*({"text": one} for one in lines))) == texts(tmp_path / "a.csv") == lines


def test_indented_objects_are_rows(tmp_path):
    (path := tmp_path / "a.json").write_text(
        "".join(json.dumps({"text": one}, indent=1) for one in LINES)
    )
    assert texts(path) == LINES


@pytest.mark.parametrize(
    ("suffix", "codec"), [("gz", gzip), ("bz2", bz2), ("xz", lzma), ("zst", zstd)]
)
def test_compressed_files_are_read_to_the_end(suffix, codec, tmp_path):
    rows = b"".join(codec.compress(f"{json.dumps({'text': one})}\n".encode()) for one in LINES[:3])
    (tmp_path / f"a.jsonl.{suffix}").write_bytes(rows)
    (tmp_path / f"b.txt.{suffix}").write_bytes(codec.compress(PROSE.encode()))
    assert texts(tmp_path) == [*LINES[:3], PROSE]


def test_a_downloaded_data_set_gives_its_data_files(tmp_path):
    about = ["LICENSE", "LICENSE-APACHE", "README.md", "dataset_infos.json", "load.py", "logo.png"]
    for name in about:
        (tmp_path / name).write_text(f"About {name}")
    (tmp_path / "data").mkdir()
    for name in ("data/train.jsonl", "license_texts.jsonl"):
        (tmp_path / name).write_text(json.dumps({"text": name}))
    notes = []
    assert texts(tmp_path, note=notes.append) == ["license_texts.jsonl", "data/train.jsonl"]
    assert all(name in notes[0] for name in about)
    # Work folders and manifests store the identity, which covers every file.
    assert find_data(tmp_path).identity == "277de8f90354b9237ed45356af487068ef39"
    assert starts_alike(find_data(tmp_path).identity, find_data(tmp_path / "LICENSE").identity)


def test_saved_splits_give_the_train_split(tmp_path):
    splits = {name: datasets.Dataset.from_dict({"text": [name] * 3}) for name in ("test", "train")}
    datasets.DatasetDict(splits).save_to_disk(tmp_path, num_shards={"test": 1, "train": 2})
    datasets.load_from_disk(tmp_path)["train"].map(lambda _: {"text": "cached"})
    assert texts(tmp_path) == ["train"] * 3
    assert texts(tmp_path / "test") == ["test"] * 3


def test_files_need_no_cache_and_the_hub_names_its_own(hub, llama, jsonl, tmp_path):
    path = jsonl(*[{"text": PROSE}] * 100)
    hub.add("me/corpus", {"train.jsonl": path.read_bytes()})
    # Not even root can make a folder inside a file.
    env = hub.env | {"HF_HOME": str(path / "home")}
    result = process("eval", llama, "--data", path, "--data", "me/corpus", env=env)
    said = " ".join(result.stderr.split())
    assert result.returncode == 2
    assert "me/corpus needs the Hugging Face cache" in said
    assert "HF_HOME" in said


def test_the_first_document_is_shown_on_one_line(jsonl, chatty, base, tmp_path):
    data = find_data(jsonl({"instruction": "Add.", "input": "1 \x1b 2", "output": "3"}))
    used = "a.jsonl, row 1, from instruction, input, output"
    assert first_document(data, None, chatty) == (
        rf"{used}, as a conversation: '[u]Add.\n\n1 \x1b 2</s>[a]3</s>'"
    )
    assert first_document(data, None, base) == rf"{used}, as text: 'Add.\n\n1 \x1b 2\n\n3'"
    (path := tmp_path / "b.txt").write_text("x" * 500)
    assert first_document(find_data(path), None, base) == f"b.txt, as text: '{'x' * 80}...'"
