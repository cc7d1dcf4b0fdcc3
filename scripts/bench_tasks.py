"""Scores LAMBADA and PIQA with `eval --task` and with lm-evaluation-harness, and times both.

Usage: bench_tasks.py MODEL LAMBADA_JSONL PIQA_FOLDER SCRATCH [LIMIT]

It also leaves lambada.jsonl and piqa.jsonl in SCRATCH, in the forms that `--task FILE` reads.
"""

import os
import sys
from pathlib import Path

from harness import report, timed
from task_files import piqa_goals, rows, write, write_tasks

model, lambada, piqa, scratch = sys.argv[1], *(Path(one).resolve() for one in sys.argv[2:5])
limit = sys.argv[5] if sys.argv[5:] else 200

passages, goals = rows(lambada), piqa_goals(piqa)
write_tasks(lambada, piqa, scratch)
# The datasets library prefers a folder to the Hub repo of the same name.
write(scratch / "EleutherAI/lambada_openai/test.jsonl", passages)
for name in ("train", "validation"):
    write(scratch / f"baber/piqa/{name}.jsonl", goals)
(scratch / "text.txt").write_text("\n".join(one["text"] for one in passages[-50:]), "utf-8")
model = Path(model).resolve() if Path(model).exists() else model
os.chdir(scratch)

flags = ["--model_args", f"pretrained={model},dtype=float32", "--device", "cpu", "--limit", limit]
theirs = timed(sys.executable, "-m", "lm_eval", *flags, "--tasks", "lambada_openai,piqa")
lines = [one for one in theirs.output.splitlines() if "|acc " in one]
report("lm_eval", f"{theirs}; " + "; ".join(" ".join(one.split()) for one in lines))
for first, second in (("lambada_openai", "piqa"), ("lambada.jsonl", "piqa.jsonl")):
    flags = ["--task", first, "--task", second, "--task-limit", limit, "--device", "cpu"]
    flags += ["--data", "text.txt", "--windows", 1, "--seq-len", 512, "--json"]
    ours = timed(sys.executable, "-m", "gqa_convert", "eval", model, *flags)
    scores = {one["name"]: one["accuracy"] for one in ours.result["tasks"]}
    report("eval", f"{ours}, {ours.seconds / theirs.seconds:.2f} times; {scores}", "1.1 times")
