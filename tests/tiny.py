"""Tiny checkpoints on disk, text to run them on, and ways to run the command line."""

import json
import os
import random
import subprocess
import sys

import torch
from safetensors.torch import load_file
from tiny_models import tiny_model
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import (
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    LlamaConfig,
    PreTrainedTokenizerFast,
)
from typer.testing import CliRunner

from gqa_convert.cli.app import app

TEMPLATE = (
    "{% for m in messages %}[{{ m.role[0] }}]{{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}[a]{% endif %}"
)


def tiny_tokenizer(bos=False, chat=False, extra=()):
    symbols = ["<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet()), "Ġt", "ĠĊ", *extra]
    core = Tokenizer(
        models.BPE({one: i for i, one in enumerate(symbols)}, [("Ġ", "t"), ("Ġ", "Ċ")])
    )
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    if bos:
        core.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    template = TEMPLATE if chat else None
    return PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="</s>", chat_template=template
    )


def save_tiny(folder, row, dtype=torch.float32, bos=False, chat=False, shard="5GB", **changes):
    tiny_model(row, **changes).to(dtype).save_pretrained(folder, max_shard_size=shard)
    tiny_tokenizer(bos, chat).save_pretrained(folder)
    return folder


def save_sparse_llama(folder, **changes):
    """Llama-2-7B's config and header, in a sparse file. Planning reads no weight."""
    config, header, end = LlamaConfig(max_position_embeddings=4096, **changes), {}, 0
    with torch.device("meta"):
        weights = AutoModelForCausalLM.from_config(config).state_dict()
    for name, one in weights.items():
        start, end = end, end + 2 * one.numel()
        header[name] = {"dtype": "F16", "shape": list(one.shape), "data_offsets": [start, end]}
    table = json.dumps(header).encode()
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(table).to_bytes(8, "little") + table)
        file.truncate(file.tell() + end)
    config.save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return folder


def load(folder, **options):
    config = read_json(folder / "config.json")
    auto = AutoModelForImageTextToText if "vision_config" in config else AutoModelForCausalLM
    model, info = auto.from_pretrained(
        folder,
        dtype=torch.float32,
        output_loading_info=True,
        trust_remote_code="auto_map" in config,
        **options,
    )
    assert not any(info.values()), info
    return model.requires_grad_(False)


def some_tokens(*shape):
    return torch.randint(2, 258, shape, generator=torch.Generator().manual_seed(1))


def logits(folder):
    return load(folder)(some_tokens(2, 24)).logits


def tensors(folder):
    return {k: v for file in folder.glob("model*.safetensors") for k, v in load_file(file).items()}


def same_weights(a, b):
    ours, theirs = tensors(a), tensors(b)
    return (
        bool(ours)
        and ours.keys() == theirs.keys()
        and all(torch.equal(ours[k], theirs[k]) for k in ours)
    )


def read_json(path):
    return json.loads(path.read_text())


def edit_json(path, **changes):
    path.write_text(json.dumps(read_json(path) | changes))


def prose(words, seed=0):
    pick = random.Random(seed)
    known = "the a cat dog sees finds takes river stone tall green and then naïve 42".split()  # noqa: SIM905
    return "".join(
        pick.choice(known) + pick.choice([" "] * 9 + [" \n", ".\n"]) for _ in range(words)
    )


def cli(*words):
    return CliRunner().invoke(app, list(map(str, words)))


def command(*words):
    return [sys.executable, "-m", "gqa_convert", *map(str, words)]


def process(*words, env=None, **options):
    return subprocess.run(
        command(*words), capture_output=True, text=True, env=env, check=False, **options
    )


def launch(*words):
    launcher = "-m torch.distributed.run --nproc-per-node=2 --rdzv-backend=c10d"
    loopback = "--rdzv-endpoint=127.0.0.1:0 --local-addr=127.0.0.1"
    return subprocess.run(
        [sys.executable, *launcher.split(), *loopback.split(), *words],
        capture_output=True,
        text=True,
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
        timeout=300,
        check=False,
    )
