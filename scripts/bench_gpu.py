"""Memory and speed of `uptrain` on a GPU: a random model shaped like Llama-2-7B, at 8 KV heads.

Usage: bench_gpu.py TEXT SCRATCH_FOLDER [TOKENS [CONFIG_JSON]]. It needs 45 GB of disk, and no Hub.
"""

import json
import sys
from pathlib import Path
from statistics import median

import torch
from baselines import random_checkpoint
from harness import report

import gqa_convert

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from tiny import tiny_tokenizer

text, scratch, *rest = sys.argv[1:]
tokens, config = [*rest, *["200k", "{}"][len(rest) :]]
source, out = Path(scratch, "source"), Path(scratch, "out")
llama_2 = {"model_type": "llama", "max_position_embeddings": 4096}
random_checkpoint(source, json.dumps(llama_2 | json.loads(config)))
tiny_tokenizer().save_pretrained(source)
gqa_convert.convert(
    source, out, kv_heads=8, method="mean", uptrain_tokens=tokens, seq_len=2048, data=text,
    device="cuda", max_kl=1e9, overwrite=True, restart=True,
)  # fmt: skip
steps = map(json.loads, (out / "training_log.jsonl").read_text().splitlines())
speed = median(one["tokens_per_second"] for one in steps if "loss" in one)
report(f"tokens/s on {torch.cuda.get_device_name()}", f"{speed:,.0f}", "7,000 on an H100")
report("peak GPU memory", f"{torch.cuda.max_memory_allocated() / 1e9:.1f} GB", "48")
