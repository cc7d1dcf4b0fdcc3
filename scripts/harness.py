"""What the benchmarks share: timed processes, the unit of cost, and the texts to report on."""

import json
import os
import subprocess
import sys
import tarfile
import time
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics

SMOL = "HuggingFaceTB/SmolLM2-1.7B"
PYTHIA = "EleutherAI/pythia-160m"
CLI = Path(sys.executable).with_name("gqa-convert")

# The command line sets this for itself, so baselines get it too.
os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")


@dataclass(frozen=True)
class Timed:
    seconds: float
    mebibytes: float
    output: str

    @property
    def result(self):
        return json.loads(self.output)

    def __str__(self):
        return f"{self.seconds:.2f} s, {self.mebibytes:,.0f} MiB"


def timed(*words):
    """Wall time and peak resident memory of a whole process. Call it before importing torch:
    a child's peak starts at its parent's size."""
    start = time.perf_counter()
    child = subprocess.Popen(list(map(str, words)), stdout=subprocess.PIPE, text=True)
    output = child.stdout.read()
    _, status, usage = os.wait4(child.pid, 0)
    if os.waitstatus_to_exitcode(status):
        sys.exit(f"{words} failed:\n{output}")
    return Timed(time.perf_counter() - start, usage.ru_maxrss / 1024, output)


def cli(*words):
    return timed(CLI, *words, "--json")


def baseline(*words):
    return timed(sys.executable, Path(__file__).with_name("baselines.py"), *words)


def unit_seconds(model, wiki):
    """One plain forward pass over 8,192 tokens, in windows of 512, without loading."""
    return baseline("perplexity", model, wiki, 16).result["seconds"]


def report(name, measured, target=None):
    print(f"{name}: {measured}" + (f"  (target: {target})" if target else ""), flush=True)


def quality(model, wiki, folder, lengths=(2048,), context=512):
    """Code and technical prose are Python's tarfile module and its language reference.

    Needles are those at the full `context`.
    """

    def evaluate(data, windows, length, context=32):
        options = ("--windows", windows, "--seq-len", length, "--context", context)
        return cli("eval", model, "--data", data, *options).result

    texts = {
        "code": Path(tarfile.__file__).read_text("utf-8")[20_000:],
        "prose": topics["specialnames"],
    }
    first = evaluate(wiki, 8, 512, context)
    figures = {"wiki": first["perplexity"], "copy": first["copy_accuracy"]}
    for name, text in texts.items():
        (path := folder / f"{name}.txt").write_text(text, "utf-8")
        figures[name] = evaluate(path, 4, 512)["perplexity"]
    for length in lengths:
        figures[f"wiki at {length}"] = evaluate(wiki, max(4096 // length, 1), length)["perplexity"]
    if first["long_perplexity"]:
        figures[f"wiki around needles at {context}"] = first["long_perplexity"]
    found = [one["found"] for one in first["needles"] if one["length"] == context]
    rounded = {name: round(value, 3) for name, value in figures.items()}
    return rounded | {f"needles at {context}": f"{sum(found)} of {len(found)}"}
