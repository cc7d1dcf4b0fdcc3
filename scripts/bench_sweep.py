"""The cost of one `sweep` against a `convert` and a `bench` for each number of KV heads.

Usage: bench_sweep.py SCRATCH_FOLDER. The plot stays there, in sweep/.
"""

import os
import sys
import tempfile
from pathlib import Path

from harness import PYTHIA, cli, report

scratch, flags = Path(sys.argv[1]), ("--effort", "quick", "--overwrite", "--restart")
with tempfile.TemporaryDirectory() as empty:
    os.environ["GQA_CONVERT_CACHE"] = f"{empty}/sweep"
    swept = cli("sweep", PYTHIA, scratch / "sweep", *flags)
    report("sweep", f"{swept}, for {swept.result['kv_heads']}")

    # The separate runs share their samples too, as they would for a user.
    os.environ["GQA_CONVERT_CACHE"] = f"{empty}/separate"
    seconds = cli("bench", PYTHIA, "--context", 2048).seconds
    for count in swept.result["kv_heads"]:
        out = scratch / "separate"
        seconds += cli("convert", PYTHIA, out, "--kv-heads", count, "--max-kl", 99, *flags).seconds
        seconds += cli("bench", out, "--context", 2048).seconds
    report("separate runs", f"{seconds:.0f} s")
