"""`--task`, `--eval-data` and `--windows`."""

import json
import random
from statistics import stdev

import pytest
import torch
from lm_eval import evaluate
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager
from test_claims import card_of
from test_reference_cache import watched
from test_work import Interrupter
from tiny import cli, load, prose, read_json, same_weights, tiny_tokenizer

import gqa_convert
from gqa_convert import GateError, RefusedError
from gqa_convert.checkpoint.source import open_source
from gqa_convert.evaluation import tasks
from gqa_convert.hub.claims import manifest_to_publish

FIT = {"kv_heads": 2, "calibration_tokens": 4096}
FORMS = {
    "choices": {
        "output_type": "multiple_choice",
        "doc_to_choice": "choices",
        "doc_to_target": "label",
    },
    "answers": {"output_type": "loglikelihood", "doc_to_target": "answer"},
    "written": {
        "output_type": "generate_until",
        "doc_to_target": "answer",
        "generation_kwargs": {"until": ["</s>"], "max_gen_toks": 1},
        "metric_list": [{"metric": "exact_match", "aggregation": "mean", "higher_is_better": True}],
    },
    "unsafe": {"output_type": "loglikelihood", "doc_to_target": "answer", "unsafe_code": True},
    "fluency": {
        "output_type": "loglikelihood_rolling",
        "doc_to_target": "prompt",
        "metric_list": [{"metric": "word_perplexity"}],
    },
}


def jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@pytest.fixture(scope="module")
def files(llama, tmp_path_factory):
    """Two of three answers are the source's own. Some prompts are too long for the model."""
    folder, pick = tmp_path_factory.mktemp("tasks"), random.Random(0)
    model, tokenizer, answers, choices = load(llama), tiny_tokenizer(), [], []
    for seed in range(60):
        prompt = prose(3 + seed % 30, seed).rstrip()
        options = pick.sample(["cat", "dog", "42", "t", "the", "and"], 3)
        choices.append({"prompt": prompt, "choices": options, "label": pick.randrange(3)})
        ids = torch.tensor([tokenizer.encode(prompt + ":")])
        answer = tokenizer.decode(model(ids).logits[0, -1].argmax())
        if len(answer) == 1 and answer.isascii() and answer.strip() and ids.shape[1] < 120:
            answers.append({"prompt": prompt + ":", "answer": answer if len(answers) % 3 else "~"})
    jsonl(folder / "choices.jsonl", choices), jsonl(folder / "answers.jsonl", answers)
    for name, form in FORMS.items():
        data = folder / ("choices.jsonl" if name == "choices" else "answers.jsonl")
        task = {
            "task": name,
            "dataset_path": "json",
            "test_split": "train",
            "doc_to_text": "prompt",
        }
        task["dataset_kwargs"] = {"data_files": str(data), "cache_dir": str(folder / "cache")}
        task |= {"metric_list": [{"metric": "acc"}]} | form
        (folder / f"{name}.yaml").write_text(json.dumps(task))
    weighed = [{"metric": "acc", "weight_by_size": False}]
    group = {"group": "both", "task": ["choices", "answers"], "aggregate_metric_list": weighed}
    (folder / "both.yaml").write_text(json.dumps(group))
    return folder


@pytest.fixture
def manager(files, monkeypatch):
    own = TaskManager(include_path=str(files), include_defaults=False)
    monkeypatch.setattr(tasks, "_manager", lambda: own)
    return own


def in_harness(folder, manager, name, metric):
    loaded = manager.load([name])
    for task in loaded["tasks"].values():
        task.set_config("num_fewshot", 0)
    report = evaluate(HFLM(str(folder), device="cpu"), loaded, bootstrap_iters=0)
    values = [float(one[metric]) for rows in report["samples"].values() for one in rows]
    return report["results"][name][f"{metric},none"], values


@pytest.mark.parametrize("name", ["choices", "answers", "written", "both"])
def test_scores_equal_the_harnesss_own(name, llama, fitted, text, files, manager):
    places = [name, *filter(lambda path: path.exists(), [files / f"{name}.jsonl"])]
    result = gqa_convert.evaluate(fitted, reference=llama, data=text, windows=1, task=places)
    metric = result.tasks[0].metric
    (ours, a), (theirs, b) = (in_harness(one, manager, name, metric) for one in (fitted, llama))
    assert 0 < theirs < 1 and a != b
    error = stdev(x - y for x, y in zip(a, b, strict=True)) / len(a) ** 0.5
    assert len(result.tasks) == len(places)
    for one in result.tasks:
        found = (one.count, one.accuracy, one.reference_accuracy, one.paired_se)
        assert found == pytest.approx((len(a), ours, theirs, error))


def test_tasks_run_on_the_quantised_cache(llama, text, files, manager, capfd):
    options = {"data": text, "windows": 1, "task": ["written", files / "answers.jsonl"]}
    result = gqa_convert.evaluate(llama, cache_dtype="int2", **options)
    assert all(one.accuracy < one.reference_accuracy for one in result.tasks)
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("task", "why"),
    [
        ("choice", "Did you mean choices"),
        ("absent.jsonl", "is not a file"),
        ("unsafe", "runs code that the model writes"),
        ("fluency", "has no accuracy"),
        ([], "holds no example"),
        ([{"prompt": "a", "answer": "b"}, {"prompt": "a"}], "line 2: `answer` is missing"),
        ([{"prompt": "a", "choices": ["b", "c"], "label": 2}], "from 0 to 1"),
        ([{"prompt": "a", "choices": "bc", "label": 0}], "not a list"),
        ([["a"]], "not an object"),
    ],
)
def test_a_bad_task_is_refused_before_the_work(task, why, llama, manager, out, tmp_path):
    task = task if isinstance(task, str) else jsonl(tmp_path / "t.jsonl", task)
    with pytest.raises(RefusedError, match=why):
        gqa_convert.convert(llama, out, kv_heads=2, task=task)
    assert not list(tmp_path.glob("out*"))


def test_a_task_gate_needs_a_task_and_a_reference_that_scores(llama, text, tmp_path):
    with pytest.raises(RefusedError, match="Add --task"):
        gqa_convert.evaluate(llama, reference=llama, min_task_ratio=0.9)
    task = jsonl(tmp_path / "t.jsonl", [{"prompt": "a", "answer": "never this"}])
    with pytest.raises(GateError, match="scores nothing"):
        gqa_convert.evaluate(llama, reference=llama, data=text, task=task, min_task_ratio=0)


def test_other_judging_reuses_the_model_and_measures_again(
    llama, fitted, text, files, out, tmp_path
):
    (other := tmp_path / "other.txt").write_text(prose(3000, seed=9))
    (tmp_path / "own.jsonl").write_bytes((files / "answers.jsonl").read_bytes())
    start = f"model: {llama}\nout: out\nkv_heads: 2\ndata: {text}\ncalibration_tokens: 4096\n"

    def run(keys):
        (tmp_path / "r.yaml").write_text(start + keys)
        with gqa_convert.listening(Interrupter("Fitting", 0)):
            return gqa_convert.run(tmp_path / "r.yaml").quality

    with pytest.raises(GateError, match="min-task-ratio"):
        gqa_convert.convert(
            llama, out, data=text, task=files / "answers.jsonl", min_task_ratio=9, **FIT
        )
    assert run("task: own.jsonl\ntask_limit: 5\nwindows: 3").tasks[0].count == 5
    assert same_weights(out, fitted)
    keys = "task: own.jsonl\neval_data: other.txt\nwindows: 3\nreport: r.md"
    quality = run(keys)
    direct = gqa_convert.evaluate(out, reference=llama, data=other, windows=3)
    assert (quality.text, quality.windows, quality.kl) == ("other.txt", 3, direct.kl)
    assert "own.jsonl" in card_of(out) and "own.jsonl" in (tmp_path / "r.md").read_text()
    published = json.dumps(manifest_to_publish(open_source(out)).to_json())
    assert read_json(out / "gqa_convert.json")["measurement"] not in published
    assert str(tmp_path) not in published
    with gqa_convert.listening(Interrupter("Running the model", 0)):
        assert gqa_convert.run(tmp_path / "r.yaml").quality == quality
    other.write_text(prose(3000, seed=10))
    assert run(keys).kl != quality.kl


@pytest.fixture
def overlapping(text, tmp_path):
    """The start of what a fit would learn, and then new text."""
    tokenizer = tiny_tokenizer()
    ids = tokenizer.encode(text.read_text())
    (path := tmp_path / "e.txt").write_text(
        tokenizer.decode(ids[len(ids) // 4 :][:600]) + prose(3000, seed=9)
    )
    return path


def test_eval_data_is_not_learned(llama, fitted, text, overlapping, out):
    quality = gqa_convert.convert(llama, out, data=text, eval_data=overlapping, **FIT).quality
    assert not same_weights(out, fitted)
    whole = gqa_convert.evaluate(llama, data=overlapping, windows=4)
    assert quality.reference_perplexity == pytest.approx(whole.perplexity)


def test_eval_data_that_an_earlier_run_learned_is_not_scored(llama, fitted, text, overlapping, out):
    with pytest.raises(KeyboardInterrupt), gqa_convert.listening(Interrupter("Fitting", 0.9)):
        gqa_convert.convert(llama, out, data=text, **FIT)
    quality = gqa_convert.convert(llama, out, data=text, eval_data=overlapping, **FIT).quality
    unlearned = gqa_convert.evaluate(fitted, reference=llama, data=overlapping, windows=4)
    whole = gqa_convert.evaluate(llama, data=overlapping, windows=4)
    assert quality.reference_perplexity == unlearned.reference_perplexity != whole.perplexity


def test_uptraining_is_judged_on_eval_data(pooled, text, overlapping, out):
    options = {"data": text, "eval_data": overlapping, "windows": 2}
    quality = gqa_convert.uptrain(pooled, out, tokens=999, **options).quality
    assert (quality.text, quality.windows, quality.learned_share) == ("e.txt", 2, 0)


@pytest.mark.parametrize(
    "words", [("convert", "--kv-heads", 2), ("uptrain", "--tokens", 999), ("sweep",)]
)
def test_a_dry_run_shows_the_first_row_only_in_its_notes(words, pooled, out, tmp_path):
    data = jsonl(tmp_path / "rows.jsonl", [{"id": 1, "text": "Secret " + prose(12_000)}])
    flags = ("--data", data, "--dry-run", "--json")
    flags += ("--calibration-tokens", 1024) * (words[0] != "uptrain")
    result = json.loads(cli(words[0], pooled, out, *words[1:], *flags).stdout)
    assert "--data starts with rows.jsonl, row 1" in result["notes"][-1]
    assert "Secret" in result.pop("notes")[-1] and "Secret" not in json.dumps(result)


def test_a_references_task_scores_are_kept_until_the_task_changes(
    llama, pooled, text, files, manager, tmp_path, monkeypatch
):
    monkeypatch.setenv("GQA_CONVERT_CACHE", str(tmp_path))
    options = {"reference": llama, "data": text, "windows": 1, "task_limit": 6}

    def measure():
        places = ["both", "written", files / "choices.jsonl"]
        result, stages = watched(gqa_convert.evaluate, pooled, task=places, **options)
        return result.tasks, stages.count("Tasks, llama")

    first, runs = measure()
    assert runs and measure() == (first, 0)
    load_tasks = manager.load

    def edited(names):
        found = load_tasks(names)
        if task := found["tasks"].get("written"):
            task.dataset["train"] = task.dataset["train"].select(range(1, 8))
        return found

    monkeypatch.setattr(manager, "load", edited)
    assert measure()[1] == 1
