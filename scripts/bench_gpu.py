"""Speed on a GPU: of the fit and uptraining of a random Llama-2-7B, and of decoding by shape.

It needs 100 GB of disk in SCRATCH, and no Hub. The exit status is 1 if a target is missed.
"""

import argparse
import json
import os
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import torch
from baselines import random_checkpoint
from harness import report

import gqa_convert

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from tiny import prose, tiny_tokenizer

LLAMA_2 = {"model_type": "llama", "max_position_embeddings": 4096}
TINY = {"hidden_size": 128, "intermediate_size": 64, "num_attention_heads": 16}
TINY |= {"num_hidden_layers": 1, "vocab_size": 264, "max_position_embeddings": 128}
FIT_SECONDS, TOKENS_PER_SECOND, MEMORY = 300, 7000, 48 * 10**9
STEPS = 6
SMOL = {"model_type": "llama", "hidden_size": 2048, "intermediate_size": 8192}
SMOL |= {"num_hidden_layers": 24, "vocab_size": 49152, "max_position_embeddings": 8192}
SMOL |= {"num_attention_heads": 32, "tie_word_embeddings": True}
SHAPES = ((32, 64), (16, 64), (8, 128), (4, 256))


def fit(source, out, tokens, options):
    start = time.perf_counter()
    gqa_convert.convert(source, out, kv_heads=8, calibration_tokens=tokens, **options)
    seconds = time.perf_counter() - start
    report(f"`convert` on {tokens:,} tokens", f"{seconds:.0f} s", f"{FIT_SECONDS} on an H100")
    return seconds <= FIT_SECONDS


def uptrain(model, out, step, window, options):
    """The trainer fills what memory it finds, so all but 48 GB of the GPU is taken first."""
    if on_gpu := torch.cuda.is_available():
        torch.cuda.empty_cache()
        spare = max(torch.cuda.mem_get_info()[0] - MEMORY, 0)
        taken = torch.empty(spare, dtype=torch.uint8, device="cuda")
        torch.cuda.reset_peak_memory_stats()
    gqa_convert.uptrain(
        model, out, tokens=STEPS * step, batch_tokens=step, seq_len=window, **options
    )
    lines = map(json.loads, (out / "training_log.jsonl").read_text().splitlines())
    speed = median(one["tokens_per_second"] for one in lines if "tokens_per_second" in one)
    report("`uptrain`", f"{speed:,.0f} tokens/s", f"{TOKENS_PER_SECOND:,} on an H100")
    if on_gpu:
        peak = torch.cuda.max_memory_allocated() - taken.nbytes
        report("Its peak GPU memory", f"{peak / 1e9:.1f} GB", f"{MEMORY / 1e9:.0f}")
    return speed >= TOKENS_PER_SECOND


def decode(folder, config, shapes, batches):
    """Speed does not depend on the weights, so random ones stand in for each conversion."""
    for kv_heads, head_dim in shapes:
        shape = {"num_key_value_heads": kv_heads, "head_dim": head_dim}
        with tempfile.TemporaryDirectory(dir=folder) as model:
            random_checkpoint(model, json.dumps(config | shape))
            context = [config["max_position_embeddings"]]
            for one in gqa_convert.bench(model, context=context, batch=batches).timings:
                name = f"Decoding at {kv_heads} x {head_dim}, batch {one.batch}"
                peak = f"{one.peak_memory_bytes / 1e9:.1f} GB"
                report(name, f"{one.decode_tokens_per_second:,.0f} tokens/s, {peak}")


def main(folder, tiny):
    os.environ["GQA_CONVERT_CACHE"] = str(folder / "cache")  # nothing is reused from an earlier run
    tokens, window = (1024, 64) if tiny else (2**17, 2048)
    source, fitted, text = folder / "source", folder / "fitted", folder / "text.txt"
    random_checkpoint(source, json.dumps(LLAMA_2 | (TINY if tiny else {})))
    tiny_tokenizer().save_pretrained(source)
    text.write_text(prose(STEPS * tokens // 2), "utf-8")
    on_gpu = torch.cuda.is_available()
    name = torch.cuda.get_device_name() if on_gpu else "the CPU"
    report("Model", f"{'a tiny one, so the targets do not apply' if tiny else '7B'}, on {name}")
    options = {"data": [text], "device": "cuda:0" if on_gpu else "cpu", "max_kl": 1e9}
    met = [
        fit(source, fitted, tokens, options),
        uptrain(fitted, folder / "trained", tokens, window, options),
    ]
    if tiny:
        decode(folder, LLAMA_2 | TINY, [(4, 16)], [1])
    else:
        decode(folder, SMOL, SHAPES, [1, 16, 32])
    return tiny or all(met)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scratch", nargs="?", default=".", help="a folder for temporary files")
    parser.add_argument("--tiny", action="store_true", help="try the script itself, on any device")
    arguments = parser.parse_args()
    if not (arguments.tiny or torch.cuda.is_available()):
        parser.error("torch sees no GPU. Use --tiny to try the script without one.")
    with tempfile.TemporaryDirectory(dir=arguments.scratch) as scratch:
        sys.exit(0 if main(Path(scratch), arguments.tiny) else 1)
