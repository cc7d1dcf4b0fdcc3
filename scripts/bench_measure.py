"""Cost and accuracy of `eval` and of sampling, and decoding speed by KV heads.

Usage: bench_measure.py WIKI_TEST SCRATCH_FOLDER [eval|sampling|decoding ...]
"""

import os
import shutil
import sys
import tempfile
from pathlib import Path

from harness import SMOL, baseline, cli, report, timed

wiki, scratch, parts = (
    sys.argv[1],
    Path(sys.argv[2]),
    sys.argv[3:] or ["eval", "sampling", "decoding"],
)
# The cost of `eval` includes the reference's pass, in every run.
os.environ["GQA_CONVERT_SCORES_SIZE"] = "0"
SAMPLE = f"""
import time, torch
from gqa_convert.checkpoint.source import open_source
from gqa_convert.architectures.model import open_model
from gqa_convert.data.sampling import ModelSamples
from gqa_convert.data.tokenizer import Tokenizer
model = open_model(open_source({SMOL!r}))
samples = ModelSamples(model, Tokenizer(model.source), 0, torch.device("cpu"))
start = time.perf_counter()
samples.prepare(body=16384)
print(time.perf_counter() - start)
"""


def pooled(kv_heads):
    shutil.rmtree(scratch / "pooled", ignore_errors=True)
    cli("convert", SMOL, scratch / "pooled", "--kv-heads", kv_heads, "--method", "mean")
    return scratch / "pooled"


if {"eval", "sampling"} & {*parts}:
    plain = baseline("perplexity", SMOL, wiki, 8).result
    per_token = plain["seconds"] / 4096
    report("plain pass over 4,096 tokens", plain)
if "eval" in parts:
    run = cli(
        "eval", pooled(16), "--reference", SMOL, "--data", wiki, "--windows", 8, "--seq-len", 512
    )
    tokens, found = run.result["tokens_run"], run.result["reference_perplexity"]
    report(
        f"eval of {tokens:,} tokens",
        f"{run}, {run.seconds / (2 * tokens * per_token):.2f}x",
        "1.1x, 1,536 MiB",
    )
    report("its perplexity", f"{found:.3f}, {found / plain['perplexity'] - 1:+.2%}", "within 0.5%")
    report(
        "mean at 16", {key: run.result[key] for key in ("perplexity", "copy_accuracy", "verdict")}
    )
if "sampling" in parts:
    with tempfile.TemporaryDirectory() as empty:
        os.environ["GQA_CONVERT_CACHE"] = empty
        seconds = timed(sys.executable, "-c", SAMPLE).result
    report("sampling 16,384 tokens", f"{seconds:.0f} s, {seconds / (16384 * per_token):.2f}x", "2x")
for kv_heads in (32, 16, 8, 1) if "decoding" in parts else ():
    timings = cli("bench", SMOL if kv_heads == 32 else pooled(kv_heads)).result["timings"]
    report(
        f"decoding, {kv_heads} KV heads",
        {one["context"]: round(one["decode_tokens_per_second"], 1) for one in timings},
    )
shutil.rmtree(scratch / "pooled", ignore_errors=True)
