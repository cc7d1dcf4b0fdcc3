"""Quality and cost of `fit`.

Usage: bench_fit.py WIKI_FOLDER LAMBADA_JSONL SCRATCH_FOLDER [CASE ...], where the folder holds
WikiText-2's wiki.valid.raw and wiki.test.raw. Outputs stay in the scratch folder under the case's
name. The first case that samples text pays for it, and later ones find it in the cache.
"""

import json
import os
import sys
from dataclasses import dataclass
from pathlib import Path

from harness import PYTHIA, SMOL, baseline, cli, quality, report, timed, unit_seconds

wiki, lambada, scratch = map(Path, sys.argv[1:4])
test, valid = wiki / "wiki.test.raw", wiki / "wiki.valid.raw"
CONTEXTS = {SMOL: 8192, PYTHIA: 2048}
PASSAGES = 500
UNTIL_THE_CHECK = """
import json, os, sys, gqa_convert
class Stop(gqa_convert.Listener):
    def task(self, name, total, done):
        if name.startswith("Running the"):
            os._exit(0)
        return super().task(name, total, done)
with gqa_convert.listening(Stop()):
    gqa_convert.convert(*sys.argv[1:3], restart=True, **json.loads(sys.argv[3]))
"""


@dataclass(frozen=True)
class Case:
    model: str
    options: dict | None = None  # None measures the source
    target: str | None = None
    cost: str | None = None  # the target, where the time is reported in units
    checked: bool = False  # whether the closing check runs
    long: bool = True  # whether long windows and LAMBADA are measured


QUICK = {"kv_heads": 8, "head_dim": 128, "effort": "quick"}
CASES = {
    "smol-source": Case(SMOL),
    "smol-8x128": Case(
        SMOL,
        {"cache_ratio": 0.5},
        "wiki 16, other ratios 1.45, 75% of the source's LAMBADA and 85% of its needles",
        "15 units",
        checked=True,
    ),
    "smol-longer": Case(
        SMOL,
        {"cache_ratio": 0.5, "calibration_tokens": 36_864},
        "all ratios 1.25, 85% of the source's LAMBADA and 90% of its needles",
    ),
    "smol-quick": Case(SMOL, QUICK, "wiki 22.6", "3 units, with cached samples", long=False),
    "smol-data": Case(
        SMOL, QUICK | {"data": str(valid)}, cost="2,560 MiB", checked=True, long=False
    ),
    "smol-16x64": Case(SMOL, {"kv_heads": 16}, "wiki 22.6", "10 units", checked=True, long=False),
    "smol-4x256": Case(
        SMOL,
        {"kv_heads": 4, "head_dim": 256},
        "wiki 14.5, other ratios 1.35, 80% of the source's LAMBADA and 85% of its needles",
    ),
    "smol-4x128": Case(SMOL, {"kv_heads": 4, "head_dim": 128}, "wiki 38"),
    "pythia-source": Case(PYTHIA),
    "pythia-6x64": Case(PYTHIA, {"kv_heads": 6}),
    "pythia-3x128": Case(PYTHIA, {"kv_heads": 3, "head_dim": 128}),
}


def convert(name, case):
    out = scratch / name
    if case.checked:
        flags = [f"--{key.replace('_', '-')}={value}" for key, value in case.options.items()]
        run = cli("convert", case.model, out, *flags, "--overwrite", "--restart")
        shown = ("perplexity", "reference_perplexity", "kl", "retrieval", "verdict")
        report(f"{name}, its own check", {key: run.result["quality"][key] for key in shown})
    else:
        options = json.dumps(case.options)
        run = timed(sys.executable, "-c", UNTIL_THE_CHECK, case.model, out, options)
        out = scratch / f"{name}.work" / "model"
    label = f"{name}, cost" + ("" if case.checked else " up to the closing check")
    unit = unit_seconds(case.model, test) if case.cost else None
    units = f", {run.seconds / unit:.2f} units of {unit:.1f} s" if unit else ""
    report(label, f"{run}{units}", case.cost)
    return out


scratch.mkdir(parents=True, exist_ok=True)
# Sampling counts towards the cost, so the user's cache stays out of it.
os.environ["GQA_CONVERT_CACHE"] = str(scratch / "cache")
for name in sys.argv[4:] or CASES:
    case = CASES[name]
    model = convert(name, case) if case.options else case.model
    lengths, context = ((2048,), CONTEXTS[case.model]) if case.long else ((), 512)
    report(name, quality(model, test, scratch, lengths, context), case.target)
    if case.long:
        score = baseline("lambada", model, lambada, PASSAGES).result["accuracy"]
        report(f"{name}, LAMBADA on {PASSAGES} passages", f"{score:.1%}")
