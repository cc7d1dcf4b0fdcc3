"""What to tell the user about a finished model, and the command that would improve it."""

import shlex
from pathlib import Path

from gqa_convert.checkpoint.manifest import Manifest
from gqa_convert.options import Convert, Uptrain
from gqa_convert.validation import flag

_FIRST_UPTRAINING = 2 * 10**6


def advice(options: Convert | Uptrain, manifest: Manifest, folder: Path, passed: bool) -> list[str]:
    if not manifest.merged and not manifest.learned:
        return ["No heads were merged, so this is the source's function in a new folder."]
    notes = ["LoRA adapters made for the source no longer apply."]
    quality, trained = manifest.quality, manifest.steps[-1].training
    out = str(options.out)
    tokens = max(_FIRST_UPTRAINING, 10 * trained.tokens if trained else 0)
    words = [
        "gqa-convert",
        "uptrain",
        out if passed else str(folder),
        f"{out.rstrip('/')}-uptrained",
    ]
    words += [word for one in options.data for word in ("--data", str(one))]
    for name in ("text_column", "context"):
        if (value := getattr(options, name)) is not None:
            words += [flag(name), str(value)]
    uptrain = shlex.join([*words, "--tokens", f"{tokens // 10**6}M"])
    if manifest.only_pooled and (quality is None or quality.verdict != "close"):
        state = "It was not measured, and will" if quality is None else "It will"
        notes.append(
            f"This is only a starting point for uptraining. {state} most likely talk nonsense. "
            f"Convert with --method fit instead, or run: {uptrain}"
        )
    elif quality is not None and quality.verdict in ("degraded", "collapsed"):
        notes.append(f"To improve it, run: {uptrain}")
    if not passed and isinstance(options, Convert):
        notes.append("Or repeat the job with more --uptrain-tokens, which reuses the merged heads.")
    return notes
