"""Quality and cost of `fit`.

Usage: bench_fit.py WIKI_FOLDER SCRATCH_FOLDER [CASE ...], where the folder holds WikiText-2's
wiki.valid.raw and wiki.test.raw. Outputs stay in the scratch folder under the case's name.
"""

import os
import sys
from pathlib import Path

from harness import PYTHIA, SMOL, cli, quality, report, timed, unit_seconds

CASES = {
    "smol-source": (SMOL, None, None),
    "smol-16": (SMOL, 16, "wiki 17, copy 0.93, 12 units"),
    "smol-8": (SMOL, 8, "wiki 45, copy 0.40"),
    "smol-quick": (SMOL, 16, "wiki 41.8, 1.25 units without the check, 2,355 MiB"),
    "pythia-source": (PYTHIA, None, None),
    "pythia-6": (PYTHIA, 6, "wiki 48, copy 0.88"),
}
wiki, scratch = Path(sys.argv[1]), Path(sys.argv[2])
test, valid = wiki / "wiki.test.raw", wiki / "wiki.valid.raw"
scratch.mkdir(parents=True, exist_ok=True)
# Sampling counts towards the cost, so the user's cache stays out of it.
os.environ["GQA_CONVERT_CACHE"] = str(scratch / "cache")
UNTIL_THE_CHECK = """
import contextlib, os, sys, gqa_convert
class Stop(gqa_convert.Listener):
    def task(self, name, total, done):
        if name == "Running the reference":
            os._exit(0)
        return super().task(name, total, done)
with gqa_convert.listening(Stop()):
    model, out, count, effort, *data = sys.argv[1:]
    gqa_convert.convert(model, out, kv_heads=int(count), effort=effort, data=data, restart=True)
"""

for case in sys.argv[3:] or CASES:
    (model, kv_heads, target), out = CASES[case], scratch / case
    if case in ("smol-quick", "smol-8"):
        settings = ("quick", valid) if case == "smol-quick" else ("normal",)
        run = timed(sys.executable, "-c", UNTIL_THE_CHECK, model, out, kv_heads, *settings)
        out = scratch / f"{case}.work" / "model"
    elif kv_heads:
        run = cli("convert", model, out, "--kv-heads", kv_heads, "--overwrite", "--restart")
        report(
            f"{case}, its own check",
            {
                key: run.result["quality"][key]
                for key in ("perplexity_ratio", "kl", "retrieval", "verdict")
            },
        )
    if case in ("smol-16", "smol-quick"):
        unit = unit_seconds(model, test)
        report(f"{case}, cost", f"{run}, {run.seconds / unit:.2f} units of {unit:.0f} s")
    lengths = (2048, 8192) if case in ("smol-source", "smol-16") else (2048,) * (model == PYTHIA)
    report(case, quality(out if kv_heads else model, test, scratch, lengths), target)
