"""Launches, copies and syncs of the fit, `eval` and uptraining, counted on an emulated H100.

Usage: bench_launches.py [STEP_TOKENS]. Put another tree on PYTHONPATH to count that one.
The model is a llama of two narrow layers, so memory never limits a batch as it may for a real one.
"""

import os
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import torch

import gqa_convert
from gqa_convert.progress import Listener, listening

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from emulated_gpu import emulated_gpus
from tiny import prose, save_tiny

FIT_TOKENS, EVAL_WINDOWS, WINDOW = 32768, 32, 512


class FirstStep(Listener):
    """Counts from the start of the training loop to its first report."""

    def __init__(self, counts):
        self.counts, self.found = counts, None

    @contextmanager
    def task(self, name, total, done):
        start = self.counts.snapshot()

        def advance(amount=1, detail=""):
            if name == "Uptraining" and self.found is None:
                self.found = amount, self.counts - start

        yield advance


def show(name, tokens, counts):
    copies = counts.uploads + counts.downloads
    figures = (f"{one:,} ({one / tokens:.5f})" for one in (counts.launches, copies, counts.syncs))
    print(f"| {name} | {tokens:,.0f} | {' | '.join(figures)} |", flush=True)


def main(folder, step):
    os.environ["GQA_CONVERT_CACHE"] = str(folder / "cache")
    source = save_tiny(folder / "source", "llama", torch.bfloat16, max_position_embeddings=WINDOW)
    (text := folder / "text.txt").write_text(prose(step // 2 + FIT_TOKENS), "utf-8")
    fitted, usual = folder / "fitted", {"data": [text], "max_kl": 99, "device": "cuda"}
    print(f"{Path(gqa_convert.__file__).parent}; in brackets, for each token\n")
    print("| Work | Tokens | Launches | Copies | Syncs |\n|---|--:|--:|--:|--:|")
    with emulated_gpus() as counts:
        gqa_convert.convert(source, fitted, kv_heads=2, calibration_tokens=FIT_TOKENS, **usual)
    show("`convert`", FIT_TOKENS, counts)
    with emulated_gpus() as counts:
        gqa_convert.evaluate(fitted, reference=source, windows=EVAL_WINDOWS, **usual)
    show("`eval`", EVAL_WINDOWS * WINDOW, counts)
    with emulated_gpus() as counts, listening(first := FirstStep(counts)):
        gqa_convert.uptrain(fitted, folder / "trained", tokens=step, batch_tokens=step, **usual)
    show("One step of `uptrain`", *first.found)
    show("All of that `uptrain`", step, counts)


with tempfile.TemporaryDirectory() as scratch:
    main(Path(scratch), int(sys.argv[1]) if sys.argv[1:] else 2**17)
