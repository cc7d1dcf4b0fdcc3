"""Runs outputs in the programs that people use them in.

Usage:
  check_runtimes.py transformers SCRATCH PYTHON   every family, here and in PYTHON's transformers
  check_runtimes.py llama.cpp SCRATCH TEXT MODEL...   llama-type models; needs the gguf package
                                                      and llama.cpp's programs on the PATH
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


def write_gguf(folder, path):
    """Just enough for a llama with SmolLM2's tokenizer. Users run llama.cpp's own converter."""
    import gguf
    from safetensors.torch import load_file

    config = json.loads((folder / "config.json").read_text())
    bpe = json.loads((folder / "tokenizer.json").read_text("utf-8"))["model"]
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads["q_proj"])
    writer.add_head_count_kv(heads["k_proj"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(sorted(bpe["vocab"], key=bpe["vocab"].get))
    writer.add_token_merges(
        [one if isinstance(one, str) else " ".join(one) for one in bpe["merges"]]
    )
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, saved in load_file(folder / "model.safetensors").items():
        tensor, target = saved, names.get_name(name, try_suffixes=(".weight",))
        if count := heads.get(name.split(".")[-2]):  # llama.cpp's RoPE pairs neighbours
            tensor = saved.unflatten(0, (count, 2, -1)).transpose(1, 2).flatten(0, 2)
        if tensor.ndim == 1:
            writer.add_tensor(target, tensor.float().numpy())
        else:
            writer.add_tensor(
                target,
                tensor.bfloat16().view(torch.uint8).numpy(),
                raw_dtype=gguf.GGMLQuantizationType.BF16,
            )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def output_of(*words):
    run = subprocess.run(list(map(str, words)), capture_output=True, text=True, check=True)
    return run.stdout + run.stderr


@torch.no_grad()
def in_llama_cpp(scratch, text, *models):
    sample, path = scratch / "text.txt", scratch / "model.gguf"
    sample.write_text(Path(text).read_text("utf-8")[:20_000], "utf-8")
    for folder in map(Path, models):
        write_gguf(folder, path)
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
        speed = output_of(
            "llama-bench",
            "-m",
            path,
            "-p",
            0,
            "-n",
            16,
            "-d",
            2048,
            "-fa",
            0,
            "-r",
            1,
            "-o",
            "jsonl",
        )
        report("  tokens/s after 2,048", re.search(r'"avg_ts": ([0-9.]+)', speed)[1])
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
