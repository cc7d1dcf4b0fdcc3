"""Every command, by the command line and from Python, at a usual size and at ten times that.

Usage: bench_scale.py SCRATCH_FOLDER [WORD ...]. With words, only the cases that hold one.
The models are very narrow, so that the program's own overheads show rather than the arithmetic.
"""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

from harness import cli, report, timed

TESTS = Path(__file__).parents[1] / "tests"
MAKE = """
import csv, json, sys
from pathlib import Path
from tiny import prose, save_tiny
import gqa_convert
root, line = Path(sys.argv[1]), prose(200)
save_tiny(root / "small", "llama")
for n in (1, 10):
    save_tiny(root / f"layers{n}", "llama", num_hidden_layers=24 * n)
    save_tiny(root / f"shards{n}", "llama", num_hidden_layers=60, shard=f"{110 // n}KB")
    for name in (f"layers{n}", f"shards{n}"):
        gqa_convert.convert(root / name, root / f"{name}-2", kv_heads=2, method="mean")
    rows = [{"id": i, "text": line} for i in range(20_000 * n)]
    (root / f"data{n}.txt").write_text(line * len(rows))
    (root / f"data{n}.json").write_text(json.dumps(rows))
    (root / f"data{n}.jsonl").write_text("\\n".join(map(json.dumps, rows)))
    with (root / f"data{n}.csv").open("w") as file:
        csv.writer(file).writerows([rows[0], *(row.values() for row in rows)])
    (root / f"files{n}").mkdir()
    for i in range(2000 * n):
        (root / f"files{n}" / f"{i}.txt").write_text(line)
    (root / f"r{n}.yaml").write_text(f"model: layers{n}\\nout: out\\nkv_heads: 2\\nmethod: mean")
    asked = ({"prompt": prose(8, i).rstrip(), "choices": ["cat", "the dog"], "label": i % 2}
             for i in range(500 * n))
    (root / f"task{n}.jsonl").write_text("\\n".join(map(json.dumps, asked)))
    gqa_convert.convert(root / f"layers{n}", root / f"fitted{n}", kv_heads=2, effort="quick",
                        calibration_tokens=1024, data=root / "data1.txt", max_ppl_ratio=1e9)
"""
# The first call pays for the imports, which a program that uses the API pays only once.
CALL = """
import json, shutil, sys, time
from gqa_convert.api import COMMANDS
name, (usual, large), seconds = sys.argv[1], json.loads(sys.argv[2]), []
for arguments, options in (usual, usual, large):
    for folder in ("out", "cache/samples", "cache/scores"):
        shutil.rmtree(folder, ignore_errors=True)
    start = time.perf_counter()
    COMMANDS[name].call(*arguments, **options)
    seconds.append(time.perf_counter() - start)
print(json.dumps(seconds[1:]))
"""


def cases(n):
    layers, shards, text = f"layers{n}", f"shards{n}", {"data": "data1.txt"}
    mean = {"kv_heads": 2, "method": "mean"}
    quick = {"effort": "quick", "calibration_tokens": 1024, **text}
    push = {"allow_poor": True}
    return {
        "inspect, layers": ([layers], {}),
        "inspect, shards": ([shards], {}),
        "convert, mean, layers": ([layers, "out"], mean),
        "convert, mean, shards": ([shards, "out"], mean),
        "convert, fit, layers": ([layers, "out"], {"kv_heads": 2, **quick}),
        "convert, fit, tokens": (
            ["small", "out"],
            {"kv_heads": 2, "calibration_tokens": 8000 * n, **text},
        ),
        "convert, wide, layers": ([layers, "out"], {"kv_heads": 1, "head_dim": 16, **quick}),
        "verify, layers": ([f"{layers}-2"], {"reference": layers}),
        "eval, layers": ([f"{layers}-2"], {"reference": layers, **text}),
        "eval, windows": (["small"], {"windows": 200 * n, **text}),
        "eval, --task, examples": (["small"], {"task": f"task{n}.jsonl", **text}),
        "eval, --cache-dtype, layers": ([layers], {"cache_dtype": "int4", **text}),
        "eval, sampled windows": (["small"], {"windows": 100 * n}),
        **{
            f"eval, {name}": (["small"], {"data": name.format(n)})
            for name in ("data{}.txt", "data{}.jsonl", "data{}.json", "data{}.csv", "files{}")
        },
        "bench, layers": ([f"{layers}-2"], {}),
        "uptrain, layers": ([f"{layers}-2", "out"], {"tokens": 512, **text}),
        "uptrain, tokens": (["small", "out"], {"tokens": 10_000 * n, "teacher": "small", **text}),
        "sweep, layers": ([layers, "out"], {"method": "mean", **text}),
        "run, layers": ([f"r{n}.yaml"], {}),
        "run, replay, layers": ([f"fitted{n}/gqa_convert.json"], {"out": "out"}),
        "chat, layers": ([layers], {"prompt": "the cat", "max_tokens": 16}),
        "chat, tokens": (["small"], {"prompt": "the cat", "max_tokens": 12 * n}),
        "push, shards": ([f"{shards}-2", "me/model"], push | {"overwrite": True}),
    }


def by_cli(command, arguments, options):
    for folder in ("out", "cache/samples", "cache/scores"):
        shutil.rmtree(folder, ignore_errors=True)
    flags = [
        f"--{key.replace('_', '-')}={value}".removesuffix("=True") for key, value in options.items()
    ]
    return cli(command, *arguments, *flags)


sys.path.insert(0, str(TESTS))
from loopback_hub import LoopbackHub  # noqa: E402

scratch = Path(sys.argv[1]).resolve()
if not scratch.exists():
    env = os.environ | {"GQA_CONVERT_CACHE": str(scratch / "cache")}
    subprocess.run([sys.executable, "-c", MAKE, scratch], cwd=TESTS, env=env, check=True)
os.chdir(scratch)
with LoopbackHub(scratch / "hf") as hub:
    os.environ.clear()
    os.environ.update(hub.env, GQA_CONVERT_CACHE=str(scratch / "cache"))
    for name, usual in cases(1).items():
        if sys.argv[2:] and not any(word in name for word in sys.argv[2:]):
            continue
        command, large = name.partition(",")[0], cases(10)[name]
        runs = [by_cli(command, *one) for one in (usual, large)]
        a, b = timed(sys.executable, "-c", CALL, command, json.dumps([usual, large])).result
        figures = f"CLI {runs[0]} to {runs[1]}; Python {a:.2f} to {b:.2f} s, {b / a:.1f}x"
        report(name.replace("{}", ""), figures, "at most 10x")
