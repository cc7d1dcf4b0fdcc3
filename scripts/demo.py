"""Source, `mean` and `fit` side by side. `scripts/demo` runs this.

Usage: demo.py [MODEL]
"""

import sys
from pathlib import Path

from rich.console import Console
from rich.table import Table
from rich.text import Text

import gqa_convert
from gqa_convert.cli.screen import listener

MODEL = sys.argv[1] if sys.argv[1:] else "EleutherAI/pythia-160m"

with gqa_convert.listening(listener(None)):
    results = {}
    for method in ("mean", "fit"):
        out = f"out/{Path(MODEL).name}-{method}"
        made = gqa_convert.convert(
            MODEL, out, cache_ratio=0.5, method=method, effort="quick", overwrite=True, restart=True
        )
        results[method] = gqa_convert.evaluate(
            out, reference=MODEL, windows=2, seq_len=512, samples=True
        )

mean, fit = results.values()
table = Table("", "source", "mean", "fit", title=f"{MODEL}, on {fit.text}", show_lines=True)
sizes = (made.source_cache_bytes_per_token, made.cache_bytes_per_token, made.cache_bytes_per_token)
table.add_row("Cache per token", *(f"{size / 1000:.1f} kB" for size in sizes))
table.add_row(
    "Perplexity",
    *(f"{one:,.1f}" for one in (fit.reference_perplexity, mean.perplexity, fit.perplexity)),
)
table.add_row(
    "Copy accuracy",
    *(f"{one:.0%}" for one in (fit.reference_copy_accuracy, mean.copy_accuracy, fit.copy_accuracy)),
)
table.add_row("Verdict", "", mean.verdict, fit.verdict)
texts = (
    fit.samples[0].reference_continuation,
    mean.samples[0].continuation,
    fit.samples[0].continuation,
)
table.add_row(
    Text(fit.samples[0].prompt + " ..."), *(Text(" ".join(one.split())[:90]) for one in texts)
)
Console().print(table)
print("The models are in out/. This was --effort quick; the default does better.")
