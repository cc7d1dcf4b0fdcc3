"""Each job's estimate of its own time, beside the time that it then takes.

Usage: bench_estimates.py MODEL TEXT SCRATCH_FOLDER. The machine should be otherwise idle.
"""

import os
import sys
from pathlib import Path

from harness import cli, report

model, text, scratch = sys.argv[1], sys.argv[2], Path(sys.argv[3])
os.environ["GQA_CONVERT_CACHE"] = str(scratch / "cache")
half = ("--cache-ratio", 0.5)
jobs = {
    "convert, quick": ("convert", model, scratch / "quick", *half, "--effort", "quick"),
    "the same, cached": ("convert", model, scratch / "again", *half, "--effort", "quick"),
    "convert": ("convert", model, scratch / "normal", *half, "--data", text),
    "uptrain": (
        "uptrain",
        scratch / "quick",
        scratch / "trained",
        "--tokens",
        "20k",
        "--data",
        text,
    ),
    "sweep": ("sweep", model, scratch / "sweep", "--effort", "quick"),
}
for name, words in jobs.items():
    run = cli(*words, "--overwrite", "--restart")
    said = run.result["needs"]["seconds"]
    report(
        name, f"said {said} s, took {run.seconds:.0f} s, {run.seconds / said:.2f}x", "0.67x to 1.5x"
    )
