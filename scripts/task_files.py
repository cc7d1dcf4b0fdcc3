"""LAMBADA and PIQA as published, and in the forms that `--task FILE` reads."""

import json


def rows(path):
    return list(map(json.loads, path.read_text("utf-8").splitlines()))


def write(path, records):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(one) + "\n" for one in records), "utf-8")
    return path


def piqa_goals(folder):
    pairs = zip(rows(folder / "valid.jsonl"), rows(folder / "valid-labels.lst"), strict=True)
    return [one | {"label": label} for one, label in pairs]


def write_tasks(lambada, piqa, scratch):
    split = (one["text"].rpartition(" ") for one in rows(lambada))
    answers = ({"prompt": start, "answer": f" {word}"} for start, _, word in split)
    choices = (
        {
            "prompt": f"Question: {one['goal']}\nAnswer:",
            "choices": [one["sol1"], one["sol2"]],
            "label": one["label"],
        }
        for one in piqa_goals(piqa)
    )
    return write(scratch / "lambada.jsonl", answers), write(scratch / "piqa.jsonl", choices)
