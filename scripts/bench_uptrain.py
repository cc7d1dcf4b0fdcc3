"""Quality and cost of `uptrain` on pythia-160m at 6 KV heads, beside two baselines.

Usage: bench_uptrain.py WIKI_FOLDER SCRATCH_FOLDER [quality|paper|plain|plot ...]
It starts from the scratch folder's pythia-6x64, which bench_fit.py makes.
"""

import json
import sys
from pathlib import Path

from harness import PYTHIA, baseline, cli, quality, report

PLAIN_STEPS = 48
PLAIN_RATE = 4e-6  # the best of 4e-6, 1e-5 and 3e-5

wiki, scratch = Path(sys.argv[1]), Path(sys.argv[2])
parts = sys.argv[3:] or ["quality", "paper", "plain", "plot"]
FITTED = "pythia-6x64.work/model"
test, valid, fitted = wiki / "wiki.test.raw", wiki / "wiki.valid.raw", scratch / FITTED
FLAGS = ("--data", valid, "--overwrite", "--restart")


def test_perplexity(name):
    words = ("--data", test, "--windows", 8, "--seq-len", 512)
    return cli("eval", scratch / name, *words).result["perplexity"]


def convert(name, *words):
    cli("convert", PYTHIA, scratch / name, "--kv-heads", 6, "--context", 512, *words, *FLAGS)


def paper(tokens, rate):
    """Its last held-out perplexity, whichever state was closest to the source."""
    recipe = ("--method", "mean", "--loss", "lm", "--train", "all", "--max-kl", 99)
    convert("paper", *recipe, "--uptrain-tokens", tokens, "--learning-rate", rate)
    return curve("paper")[-1][1]


def manifest(name):
    return json.loads((scratch / name / "gqa_convert.json").read_text())


def curve(name):
    lines = map(json.loads, (scratch / name / "training_log.jsonl").read_text().splitlines())
    return [(one["tokens"], one["held_out_perplexity"]) for one in lines if "held_out_kl" in one]


if "quality" in parts:
    run = cli("uptrain", fitted, scratch / "uptrained", "--tokens", "200k", *FLAGS)
    report("200k tokens", f"{run}, {run.result['training']}")
    report("its quality", quality(scratch / "uptrained", test, scratch), "wiki 41, copy 0.88")
if "paper" in parts:
    trials = {rate: paper("24k", rate) for rate in (1e-5, 3e-5, 1e-4)}
    report("the paper's recipe, held-out perplexity after 24k tokens by rate", trials)
    paper("200k", min(trials, key=trials.get))
    report("the paper's recipe, 200k tokens", test_perplexity("paper"))
    convert("tenth", "--calibration-tokens", "8k")
    report("fit alone, 8k tokens", test_perplexity("tenth"), "the same with 20k")
if "plain" in parts:
    plain = baseline("distill", fitted, PYTHIA, valid, PLAIN_STEPS, PLAIN_RATE)
    report(f"plain loop, {PLAIN_STEPS} windows", f"{plain}, held-out KL {plain.result['kl']:.4f}")
    for steps in range(PLAIN_STEPS, 3 * PLAIN_STEPS, PLAIN_STEPS // 4):
        words = ("--tokens", steps * 512, "--context", 512)
        ours = cli("uptrain", fitted, scratch / "short", *words, *FLAGS)
        report(
            f"uptrain, {steps} windows", f"{ours}, held-out KL {ours.result['quality']['kl']:.4f}"
        )
        if ours.result["quality"]["kl"] <= plain.result["kl"]:
            shares = ours.seconds / plain.seconds, ours.mebibytes / plain.mebibytes
            report("share of its time and memory", "{:.2f}, {:.2f}".format(*shares), "0.5, 0.5")
            break
if "plot" in parts:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6.5, 3.6), layout="constrained")
    axes = figure.subplots()
    calibrated, tenth = manifest(FITTED)["steps"][0]["tokens_learned"], manifest("tenth")
    lines = {
        "mean, then --loss lm --train all": curve("paper"),
        "fit on samples, then uptrain": [
            (calibrated + n, value) for n, value in curve("uptrained")
        ],
        "fit alone": [(tenth["steps"][0]["tokens_learned"], tenth["quality"]["perplexity"])],
    }
    for label, points in lines.items():
        axes.plot([n / 1000 for n, _ in points], [value for _, value in points], "o-", label=label)
    axes.axhline(tenth["quality"]["reference_perplexity"], color="grey", ls="--", label="source")
    axes.set(
        xlabel="Thousands of tokens, calibration counted",
        ylabel="Held-out perplexity",
        yscale="log",
        title="pythia-160m at 6 KV heads",
    )
    axes.grid(alpha=0.3, which="both")
    axes.legend()
    figure.savefig(scratch / "uptraining.png", dpi=130)
