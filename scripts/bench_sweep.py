"""The cost of one `sweep` against a `convert` and a `bench` for each shape.

Usage: bench_sweep.py SCRATCH_FOLDER.
"""

import os
import sys
import tempfile
from pathlib import Path

from harness import PYTHIA, cli, report

scratch, flags = Path(sys.argv[1]), ("--effort", "quick", "--overwrite", "--restart")
with tempfile.TemporaryDirectory() as empty:
    os.environ["GQA_CONVERT_CACHE"] = f"{empty}/sweep"
    swept = cli("sweep", PYTHIA, scratch / "sweep", "--cache-dtype", "none", *flags)
    points = [*swept.result["points"], *swept.result["wide_points"]]
    report("sweep", f"{swept}, for {len(points)} shapes")

    # The separate runs share their samples too, as they would for a user.
    os.environ["GQA_CONVERT_CACHE"] = f"{empty}/separate"
    seconds, out = cli("bench", PYTHIA, "--context", 2048).seconds, scratch / "separate"
    for point in points:
        shape = ("--kv-heads", point["kv_heads"], "--head-dim", point["head_dim"])
        seconds += cli("convert", PYTHIA, out, *shape, "--max-kl", 99, *flags).seconds
        seconds += cli("bench", out, "--context", 2048).seconds
    report("separate runs", f"{seconds:.0f} s")
