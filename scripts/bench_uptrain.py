"""Quality and cost of `uptrain`, beside its baselines.

Usage: bench_uptrain.py WIKI_FOLDER SCRATCH_FOLDER PART [ARGUMENT ...], where PART is one of:

  recipe RECIPE LAMBADA_JSONL PIQA_FOLDER   runs a recipe, and prints its curve and its figures
  figures MODEL LAMBADA_JSONL PIQA_FOLDER   prints those figures for any model
  release FITTED CHECKOUT                   compares the trainer with that of another checkout
  plain FITTED                              compares it with a plain distillation loop
  paper                                     runs the GQA paper's recipe

FITTED is a conversion of pythia-160m, such as SCRATCH/pythia-3x128.work/model from bench_fit.py.
For `release` it can be of any model on the Hub.
"""

import json
import os
import shutil
import sys
from pathlib import Path

from harness import PYTHIA, baseline, cli, quality, report, timed
from task_files import write_tasks

PLAIN_STEPS = 48
PLAIN_RATE = 4e-6  # the best of 4e-6, 1e-5 and 3e-5
EXAMPLES = 500

wiki, scratch = Path(sys.argv[1]), Path(sys.argv[2]).resolve()
test, valid = wiki / "wiki.test.raw", wiki / "wiki.valid.raw"
FLAGS = ("--data", valid, "--overwrite", "--restart")


def curve(folder, figure):
    lines = map(json.loads, (folder / "training_log.jsonl").read_text().splitlines())
    name = f"held_out_{figure}"
    return {one["tokens"]: round(one[name], 4) for one in lines if name in one}


def figures(model, lambada, piqa):
    files = write_tasks(Path(lambada), Path(piqa), scratch)
    tasks = [word for one in files for word in ("--task", one)]
    least = ("--data", test, "--windows", 1, "--seq-len", 32)
    result = cli("eval", model, *tasks, "--task-limit", EXAMPLES, *least).result
    report(f"{model}, tasks", {one["name"]: one["accuracy"] for one in result["tasks"]})
    context = 2048 if "pythia" in str(model) else 8192
    report(model, quality(model, test, scratch, context=context))


def recipe(path, *tasks):
    out = scratch / Path(path).stem
    run = cli("run", path, "--out", out)
    report(path, f"{run}, {run.result['training']}")
    for figure in ("kl", "needle_accuracy"):
        report(f"held-out {figure} by tokens", curve(out, figure))
    figures(out, *tasks)


def release(fitted, checkout):
    """The other checkout starts from the weights alone, as it cannot read every manifest."""
    start, runs = scratch / "start", {}
    teacher = json.loads(Path(fitted, "gqa_convert.json").read_text())["source"]["name"]
    ignored = shutil.ignore_patterns("gqa_convert.json")
    shutil.copytree(fitted, start, ignore=ignored, dirs_exist_ok=True)
    models = [start]
    ours, theirs = (Path(__file__).parents[1], fitted, "65k"), (Path(checkout), start, "200k")
    for tree, student, tokens in (ours, theirs):
        models.append(scratch / f"after-{tokens}")
        command = ("env", f"PYTHONPATH={tree.resolve()}", sys.executable, "-P", "-m", "gqa_convert")
        words = ("uptrain", student, models[-1], "--tokens", tokens, "--teacher", teacher)
        runs[tokens] = timed(*command, *words, *FLAGS)
        report(f"{tree}, {tokens} tokens", runs[tokens])
    report("share of its time", f"{runs['65k'].seconds / runs['200k'].seconds:.2f}", "0.5")
    for model in models:
        words = ("--data", valid, "--windows", 16, "--seq-len", 512, "--context", 2048)
        result = cli("eval", model, "--reference", teacher, *words).result
        report(model.name, {name: round(result[name], 4) for name in ("kl", "needle_accuracy")})


def plain(fitted):
    theirs = baseline("distill", fitted, PYTHIA, valid, PLAIN_STEPS, PLAIN_RATE)
    report(f"plain loop, {PLAIN_STEPS} windows", f"{theirs}, held-out KL {theirs.result['kl']:.4f}")
    for steps in range(PLAIN_STEPS, 3 * PLAIN_STEPS, PLAIN_STEPS // 4):
        words = ("--tokens", steps * 512, "--context", 512)
        ours = cli("uptrain", fitted, scratch / "short", *words, *FLAGS)
        kl = ours.result["quality"]["kl"]
        report(f"uptrain, {steps} windows", f"{ours}, held-out KL {kl:.4f}")
        if kl <= theirs.result["kl"]:
            shares = ours.seconds / theirs.seconds, ours.mebibytes / theirs.mebibytes
            report("share of its time and memory", "{:.2f}, {:.2f}".format(*shares), "0.5, 0.5")
            break


def paper():
    out = scratch / "paper"

    def held_out_perplexity(tokens, rate):
        shape = ("--kv-heads", 6, "--context", 512, "--max-kl", 99)
        words = ("--method", "mean", "--loss", "lm", "--train", "all", "--learning-rate", rate)
        cli("convert", PYTHIA, out, *shape, *words, "--uptrain-tokens", tokens, *FLAGS)
        return min(curve(out, "perplexity").values())

    trials = {rate: held_out_perplexity("24k", rate) for rate in (1e-5, 3e-5, 1e-4)}
    report("held-out perplexity after 24k tokens, by rate", trials)
    held_out_perplexity("200k", min(trials, key=trials.get))
    report("after 200k tokens", quality(out, test, scratch))


scratch.mkdir(parents=True, exist_ok=True)
os.environ["GQA_CONVERT_CACHE"] = str(scratch / "cache")
PARTS = {one.__name__: one for one in (recipe, figures, release, plain, paper)}
PARTS[sys.argv[3]](*sys.argv[4:])
