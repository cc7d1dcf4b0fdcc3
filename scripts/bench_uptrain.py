"""Quality and cost of `uptrain` on pythia-160m at 6 KV heads, beside two baselines.

Usage: bench_uptrain.py WIKI_FOLDER SCRATCH_FOLDER [quality|paper|plain|plot ...]
It starts from the scratch folder's pythia-6, which bench_fit.py makes.
"""

import json
import sys
from pathlib import Path

from harness import PYTHIA, baseline, cli, quality, report

wiki, scratch = Path(sys.argv[1]), Path(sys.argv[2])
parts = sys.argv[3:] or ["quality", "paper", "plain", "plot"]
test, valid, fitted = wiki / "wiki.test.raw", wiki / "wiki.valid.raw", scratch / "pythia-6"
FLAGS = ("--data", valid, "--overwrite", "--restart")


def test_perplexity(model):
    return cli("eval", model, "--data", test, "--windows", 8, "--seq-len", 512).result["perplexity"]


def paper(tokens, rate):
    words = (
        "--kv-heads",
        6,
        "--method",
        "mean",
        "--loss",
        "lm",
        "--train",
        "all",
        "--context",
        512,
        "--effort",
        "quick",
    )
    run = cli(
        "convert",
        PYTHIA,
        scratch / "paper",
        *words,
        "--uptrain-tokens",
        tokens,
        "--learning-rate",
        rate,
        "--max-kl",
        99,
        *FLAGS,
    )
    return run.result["quality"]["perplexity"]


def curve(name):
    lines = map(json.loads, (scratch / name / "training_log.jsonl").read_text().splitlines())
    return [(one["tokens"], one["held_out_perplexity"]) for one in lines if "held_out_kl" in one]


if "quality" in parts:
    run = cli("uptrain", fitted, scratch / "uptrained", "--tokens", "200k", *FLAGS)
    report("200k tokens", f"{run}, {run.result['training']}")
    report("its quality", quality(scratch / "uptrained", test, scratch), "wiki 41, copy 0.88")
if "paper" in parts:
    trials = {rate: paper("12k", rate) for rate in (3e-5, 1e-4, 3e-4)}
    report("the paper's recipe, held-out perplexity after 12k tokens by rate", trials)
    paper("200k", min(trials, key=trials.get))
    report("the paper's recipe, 200k tokens", test_perplexity(scratch / "paper"))
    cli(
        "convert",
        PYTHIA,
        scratch / "tenth",
        "--kv-heads",
        6,
        "--calibration-tokens",
        "8k",
        "--context",
        512,
        *FLAGS,
    )
    report("fit alone, 8k tokens", test_perplexity(scratch / "tenth"), "the same with 20k")
if "plain" in parts:
    plain = baseline("distill", fitted, PYTHIA, valid, 48, 2e-5)
    report("plain loop, 24k tokens", f"{plain}, held-out KL {plain.result['kl']:.4f}")
    ours = cli("uptrain", fitted, scratch / "short", "--tokens", 48 * 512, "--context", 512, *FLAGS)
    report(
        "uptrain, 24k tokens",
        f"{ours}, held-out KL {ours.result['training']['held_out_after']:.4f}",
        "half the memory, and half the time to that KL",
    )
if "plot" in parts:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6.5, 3.6), layout="constrained")
    axes = figure.subplots()
    calibrated = json.loads((fitted / "gqa_convert.json").read_text())["steps"][0]["tokens_learned"]
    for name, label, before in (
        ("paper", "mean, then --loss lm --train all", 0),
        ("uptrained", "fit, then uptrain", calibrated),
    ):
        tokens, values = zip(*curve(name), strict=True)
        axes.plot([(before + one) / 1000 for one in tokens], values, "o-", label=label)
    axes.set(
        xlabel="Thousands of tokens, calibration counted",
        ylabel="Held-out perplexity",
        yscale="log",
        title="pythia-160m at 6 KV heads",
    )
    axes.grid(alpha=0.3, which="both")
    axes.legend()
    figure.savefig(scratch / "uptraining.png", dpi=130)
