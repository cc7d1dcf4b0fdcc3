"""Speed and memory of `convert --method mean`, `--help` and `inspect`, beside their baselines.

Usage: bench_convert.py SCRATCH_FOLDER [CASE ...]. The 7B case needs 30 GB there.
"""

import json
import os
import shutil
import sys
from pathlib import Path

from harness import CLI, SMOL, baseline, cli, report, timed
from huggingface_hub import snapshot_download

SHAPES = {
    "llama-7b": {"model_type": "llama"},
    "llama": {"model_type": "llama", "num_hidden_layers": 9},
    "fused": {"model_type": "phi3", "num_hidden_layers": 16},
    "experts": {"model_type": "olmoe", "num_hidden_layers": 4, "intermediate_size": 1024},
}
scratch, cases = Path(sys.argv[1]), sys.argv[2:] or ["start", "smol", *SHAPES]
scratch.mkdir(parents=True, exist_ok=True)
out = scratch / "out"
smol = Path(snapshot_download(SMOL, allow_patterns=["*.json", "*.txt", "model.safetensors"]))


def medians(jobs, rounds=3):
    """The jobs take turns, so that a slow spell of the disk hits them all."""
    runs = {name: [] for name in jobs}
    for _ in range(rounds):
        for name, job in jobs.items():
            shutil.rmtree(out, ignore_errors=True)
            os.sync()
            runs[name].append(job())
    shutil.rmtree(out, ignore_errors=True)
    return [sorted(found, key=lambda one: one.seconds)[rounds // 2] for found in runs.values()]


def against_copy(source, kv_heads):
    api = (
        f"import gqa_convert as g; g.convert({str(source)!r}, {str(out)!r}, kv_heads={kv_heads}, "
        "method='mean')"
    )
    return {
        "cp": lambda: timed("sh", "-c", 'cp -rL "$0" "$1" && sync "$1"/*', source, out),
        "cli": lambda: cli("convert", source, out, "--kv-heads", kv_heads, "--method", "mean"),
        **({"api": lambda: timed(sys.executable, "-c", api)} if source == smol else {}),
    }


for case in cases:
    if case == "start":
        jobs = {
            "torch": lambda: timed(sys.executable, "-c", "import torch"),
            "help": lambda: timed(CLI, "--help"),
            "inspect": lambda: timed(CLI, "inspect", smol),
        }
        torch, helped, inspected = medians(jobs, rounds=5)
        report("import torch", torch)
        report("--help", f"{helped}, {helped.seconds / torch.seconds:.2f}x", "0.25x")
        report("inspect", f"{inspected}, {inspected.seconds / torch.seconds:.2f}x", "0.5x")
    elif case == "smol":
        copied, ours, called, plain = medians(
            against_copy(smol, 16) | {"plain": lambda: baseline("pool", smol, out, 16)}
        )
        report("SmolLM2-1.7B, cp and sync", copied)
        report("load, pool, save_pretrained", plain)
        report("convert", f"{ours}, {plain.seconds / ours.seconds:.2f}x as fast", "2.5x, 600 MiB")
        report("convert against cp", f"{ours.seconds / copied.seconds:.2f}x", "1.15x")
        report("convert from Python", called)
    else:
        baseline("random_checkpoint", scratch / case, json.dumps(SHAPES[case]))
        copied, ours = medians(against_copy(scratch / case, 8))
        report(f"{case}, cp and sync", copied)
        report(
            f"{case}, convert", f"{ours}, {ours.seconds / copied.seconds:.2f}x", "1.15x, 1,024 MiB"
        )
        shutil.rmtree(scratch / case)
