"""Runs outputs in the programs that people use them in.

Usage:
  check_runtimes.py transformers SCRATCH PYTHON   every family, here and in PYTHON's transformers
  check_runtimes.py llama.cpp SCRATCH CONVERTER TEXT MODEL...
      needs llama.cpp's programs on the PATH; CONVERTER is its convert_hf_to_gguf.py
  check_runtimes.py harness SCRATCH MODEL         needs lm-evaluation-harness
"""

import json
import re
import subprocess
import sys
from pathlib import Path

import torch
from harness import report
from transformers import AutoModelForCausalLM, AutoTokenizer

DEPTH = 4096
LOGITS = """
import json, sys, torch, transformers as t
found = {}
for folder in sys.argv[2:]:
    config = json.load(open(folder + "/config.json"))
    auto = t.AutoModelForImageTextToText if "vision_config" in config else t.AutoModelForCausalLM
    try:
        model = auto.from_pretrained(folder, trust_remote_code="auto_map" in config)
        tokens = torch.arange(2, 50).view(2, 24)
        steps = model.generate(
            tokens, attention_mask=tokens > 6, min_new_tokens=3, max_new_tokens=3,
            output_logits=True, return_dict_in_generate=True,
        ).logits
        found[folder] = torch.cat([model(tokens).logits.detach(), torch.stack(steps, 1)], 1)
    except Exception as error:
        print(folder, repr(error)[:200])
torch.save((t.__version__, found), sys.argv[1])
"""
# Sources are saved by the other version, as a checkpoint that it can read would have been.
SAVE = """
import sys
sys.path.insert(0, sys.argv[2])
from tiny_models import ROWS, tiny_model
for row in ROWS:
    try:
        tiny_model(row).save_pretrained(sys.argv[1] + "/" + row.replace("/", "-"))
    except AttributeError as error:
        print("Left out, as that version cannot build the source:", row, error)
"""


def across_versions(scratch, python):
    import gqa_convert

    tests = Path(__file__).parents[1] / "tests"
    subprocess.run([python, "-c", SAVE, scratch / "sources", tests], check=True)
    sources, made_from = sorted((scratch / "sources").iterdir()), {}
    for source in sources:
        for choice in gqa_convert.inspect(source).choices[1:]:
            made_from[out := scratch / f"{source.name}-{choice.kv_heads}"] = source
            gqa_convert.convert(
                source,
                out,
                kv_heads=choice.kv_heads,
                method="mean",
                custom_code=True,
                overwrite=True,
            )
    runs = []
    for interpreter in (sys.executable, python):
        subprocess.run(
            [interpreter, "-c", LOGITS, scratch / "logits", *sources, *made_from], check=True
        )
        runs.append(torch.load(scratch / "logits", weights_only=True))
    (ours, a), (theirs, b) = runs

    def differs(folder):
        name = str(folder)
        return name not in a.keys() & b.keys() or not (a[name] - b[name]).abs().max() < 1e-4

    report("sources on which the versions disagree", [one.name for one in sources if differs(one)])
    faults = [out.name for out, source in made_from.items() if differs(out) and not differs(source)]
    report(f"{ours} against {theirs}", f"{len(made_from)} outputs; others that differ: {faults}")
    sys.exit(bool(faults))


def output_of(*words):
    run = subprocess.run(list(map(str, words)), capture_output=True, text=True, check=True)
    return run.stdout + run.stderr


@torch.no_grad()
def in_llama_cpp(scratch, converter, text, *models):
    sample, path = scratch / "text.txt", scratch / "model.gguf"
    sample.write_text(Path(text).read_text("utf-8")[:20_000], "utf-8")
    for folder in map(Path, models):
        output_of(sys.executable, converter, folder, "--outfile", path, "--outtype", "f16")
        log = output_of(
            "llama-perplexity", "-m", path, "-f", sample, "-c", 512, "-b", 512, "--chunks", 2, "-v"
        )
        # llama.cpp scores only the second half of each window.
        ids = torch.tensor(
            AutoTokenizer.from_pretrained(folder)(sample.read_text("utf-8")).input_ids[:1024]
        ).view(2, 512)
        logits = AutoModelForCausalLM.from_pretrained(folder)(ids).logits[:, 256:-1].float()
        ours = torch.nn.functional.cross_entropy(logits.mT, ids[:, 257:]).exp()
        report(
            f"{folder.name}, perplexity",
            f"{re.search(r'PPL = ([0-9.]+)', log)[1]}; transformers {ours:.4f}",
        )
        report("  cache at 512 tokens", re.search(r"kv_cache: size = +([0-9.]+ MiB)", log)[1])
        words = f"-p 0 -n 24 -d 0,{DEPTH} -r 3 -t {torch.get_num_threads()} -o jsonl".split()
        speeds = re.findall(r'"avg_ts": ([0-9.]+)', output_of("llama-bench", "-m", path, *words))
        report(f"  tokens/s after 0 and {DEPTH:,} tokens", ", ".join(speeds))
        path.unlink()


def in_harness(scratch, model):
    pairs = [
        ("The capital of France is", " Paris", " banana"),
        ("Two plus two is", " four", " green"),
    ]
    rows = [json.dumps({"text": text, "choices": choices}) for text, *choices in pairs]
    (scratch / "rows.jsonl").write_text("\n".join(rows))
    task = {
        "task": "local",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": str(scratch / "rows.jsonl")},
        "test_split": "train",
        "output_type": "multiple_choice",
        "doc_to_text": "text",
        "doc_to_choice": "choices",
        "doc_to_target": 0,
        "target_delimiter": "",
        "metric_list": [{"metric": "acc"}],
    }
    (scratch / "local.yaml").write_text(json.dumps(task))
    flags = [
        "--model_args",
        f"pretrained={model},dtype=float32",
        "--device",
        "cpu",
        "--tasks",
        "local",
        "--include_path",
        scratch,
    ]
    report(
        "lm-evaluation-harness",
        re.search(r"\|local.*", output_of(sys.executable, "-m", "lm_eval", *flags))[0],
    )


(folder := Path(sys.argv[2])).mkdir(parents=True, exist_ok=True)
{"transformers": across_versions, "llama.cpp": in_llama_cpp, "harness": in_harness}[sys.argv[1]](
    folder, *sys.argv[3:]
)
