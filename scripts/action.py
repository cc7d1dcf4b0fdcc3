"""The GitHub Action's last step: runs $RECIPE, writes the job summary and sets the outputs."""

import json
import os
import subprocess
import sys
import tempfile
import uuid
from pathlib import Path

from gqa_convert.report.blocks import markdown

with tempfile.TemporaryDirectory() as folder:
    report = Path(folder, "report.md")
    words = ["run", "--json", "--report", str(report), "--", os.environ["RECIPE"]]
    run = subprocess.run(
        [sys.executable, "-m", "gqa_convert", *words], stdout=subprocess.PIPE, check=False
    )
    result = json.loads(run.stdout or "{}")
    summary = (
        report.read_text("utf-8")
        if report.exists()
        else markdown([result.get("error", "gqa-convert was killed.")])
    )

with Path(os.environ["GITHUB_STEP_SUMMARY"]).open("a", encoding="utf-8") as file:
    file.write(summary)

figures = result | (result.get("quality") or {}) | (result.get("publication") or {})
with Path(os.environ["GITHUB_OUTPUT"]).open("a", encoding="utf-8") as file:
    for name in ("out", "verdict", "kl", "perplexity_ratio", "url"):
        # With a random delimiter, no value can end its own block and set another output.
        end, value = uuid.uuid4().hex, figures.get(name)
        file.write(f"{name}<<{end}\n{'' if value is None else value}\n{end}\n")
sys.exit(run.returncode)
