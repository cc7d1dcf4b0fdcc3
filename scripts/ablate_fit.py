"""What each step and each kind of text buys, on pythia-160m at 3 heads of 128 and 8,192 tokens.

Usage: ablate_fit.py WIKI_VALID SCRATCH_FOLDER [NUMBER ...]
"""

import argparse
import re
import sys
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

from harness import PYTHIA, report

import gqa_convert
from gqa_convert.data.mixture import _FAR_CYCLE, MixtureDataset
from gqa_convert.solver.fit import FitSteps

wiki, scratch = Path(sys.argv[1]), Path(sys.argv[2])
scratch.mkdir(parents=True, exist_ok=True)
(code := scratch / "code.txt").write_text(Path(argparse.__file__).read_text("utf-8")[70_000:])


def steps(**changes):
    return setting("stages.layerwise_fit.FitSteps", lambda **usual: FitSteps(**usual | changes))


def setting(name, value):
    return mock.patch(f"gqa_convert.{name}", value)


def cycle(kinds):
    return setting("data.mixture._FAR_CYCLE", re.sub(f"[{kinds}]", "T", _FAR_CYCLE))


VARIANTS = {
    "everything": [],
    "closed form and grouping only": [steps(epochs=0, refit=False)],
    "no grouping": [steps(grouping=False)],
    "no sharing between frequencies": [steps(sharing=False)],
    "no compensation for shrinkage": [steps(compensation=False)],
    "no refinement": [steps(epochs=0)],
    "no output refit": [steps(refit=False)],
    "no drift repair": [setting("stages.reconstruction._TOKENS_FOR_HALF", 1e12)],
    "no repeated spans": [cycle("RF"), mock.patch.object(MixtureDataset, "_echo")],
    "no openings or rare tokens": [cycle("O"), setting("data.calibration._MOST_EXTRA", 0)],
    "no spread positions": [
        mock.patch.object(MixtureDataset, name, return_value=None)
        for name in ("_spread", "_scattered")
    ],
    "WikiText in place of samples": [],
}

for number, (name, patches) in enumerate(VARIANTS.items()):
    if sys.argv[3:] and str(number) not in sys.argv[3:]:
        continue
    with ExitStack() as stack:
        for patch in patches:
            stack.enter_context(patch)
        data = [wiki] * name.startswith("WikiText")
        gqa_convert.convert(
            PYTHIA,
            scratch / "out",
            kv_heads=3,
            head_dim=128,
            calibration_tokens=8192,
            data=data,
            max_kl=99,  # some variants collapse, and are still to be measured
            overwrite=True,
            restart=True,
        )
    short = gqa_convert.evaluate(scratch / "out", data=[wiki], context=2048)
    coded = gqa_convert.evaluate(scratch / "out", data=[code], windows=4, seq_len=512, context=32)
    report(
        name,
        (
            f"wiki {short.perplexity:.1f}, at 2,048 {short.long_perplexity:.1f}, code "
            f"{coded.perplexity:.2f}, copy {short.copy_accuracy:.0%}"
        ),
    )
