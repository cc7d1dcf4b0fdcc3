"""What people do without gqa-convert, in stock transformers. Each runs as its own process."""

import json
import sys
import time
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

# Lazy, so that a baseline which does not need it is not timed with our imports.
lazy from gqa_convert.runtime.hardware import has_fast_bf16


def load(name):
    model = AutoModelForCausalLM.from_pretrained(name)
    # A CPU without instructions for a 16-bit type runs it many times slower than fp32.
    return model if model.dtype == torch.bfloat16 and has_fast_bf16(model.device) else model.float()


def windows_of(name, path, length=512):
    ids = AutoTokenizer.from_pretrained(name)(
        Path(path).read_text("utf-8"), add_special_tokens=False, verbose=False
    )["input_ids"]
    return torch.tensor(ids[: len(ids) // length * length]).view(-1, length)


@torch.no_grad()
def pool(source, out, kv_heads):
    model, kv_heads = AutoModelForCausalLM.from_pretrained(source), int(kv_heads)
    for block in model.model.layers:
        for layer in (block.self_attn.k_proj, block.self_attn.v_proj):
            heads = layer.weight.float().view(
                kv_heads, -1, block.self_attn.head_dim, layer.in_features
            )
            layer.weight.data = heads.mean(1).flatten(0, 1).to(model.dtype)
    model.config.num_key_value_heads = kv_heads
    model.save_pretrained(out)


@torch.no_grad()
def perplexity(name, path, count):
    model, windows = load(name), windows_of(name, path)[: int(count)]
    model(windows[:1])  # brings the mapped weights in
    start = time.perf_counter()
    losses = [model(one[None], labels=one[None], use_cache=False).loss for one in windows]
    return {
        "perplexity": torch.stack(losses).mean().exp().item(),
        "seconds": time.perf_counter() - start,
    }


@torch.no_grad()
def lambada(name, path, count):
    """The share of passages whose last word greedy decoding would give."""
    model, tokenizer, rows = load(name), AutoTokenizer.from_pretrained(name), []
    for line in Path(path).read_text("utf-8").splitlines()[: int(count)]:
        start, space, word = json.loads(line)["text"].rpartition(" ")
        answer = tokenizer(space + word, add_special_tokens=False)["input_ids"]
        rows.append((tokenizer(start)["input_ids"], answer))
    rows.sort(key=lambda row: len(row[0] + row[1]))
    right = 0
    for first in range(0, len(rows), 16):
        batch = rows[first : first + 16]
        # Padding on the right needs no mask, as nothing that is scored can see it.
        inputs = [torch.tensor(start + answer[:-1]) for start, answer in batch]
        padded = torch.nn.utils.rnn.pad_sequence(inputs, batch_first=True)
        skipped = min(len(start) for start, _ in batch) - 1
        logits = model(padded, use_cache=False, logits_to_keep=padded.shape[1] - skipped).logits
        for chosen, (start, answer) in zip(logits.argmax(-1).tolist(), batch, strict=True):
            right += chosen[len(start) - 1 - skipped :][: len(answer)] == answer
    return {"accuracy": right / len(rows)}


def distill(student_name, teacher_name, path, steps, rate):
    """Two whole models, full logits and AdamW on everything. Holds out what `uptrain` does."""
    student, teacher, windows = (
        load(student_name),
        load(teacher_name),
        windows_of(teacher_name, path),
    )
    optimizer = torch.optim.AdamW(student.parameters(), float(rate), weight_decay=0)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, float(rate), int(steps), pct_start=0.1, anneal_strategy="linear"
    )

    def kl(window):
        with torch.no_grad():
            teacher_output = teacher(window[None]).logits[0, :-1].log_softmax(-1)
        learned = student(window[None]).logits[0, :-1].log_softmax(-1)
        return torch.nn.functional.kl_div(
            learned, teacher_output, reduction="batchmean", log_target=True
        )

    start, body = time.perf_counter(), windows[32:]
    for window in body[
        torch.randperm(len(body), generator=torch.Generator().manual_seed(0))[: int(steps)]
    ]:
        kl(window).backward()
        torch.nn.utils.clip_grad_norm_(student.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    seconds = time.perf_counter() - start
    with torch.no_grad():
        return {
            "kl": torch.stack([kl(one) for one in windows[:4]]).mean().item(),
            "seconds": seconds,
        }


def random_checkpoint(folder, settings):
    """A checkpoint of any size from its config. Every tensor is cut from one block of noise."""
    from safetensors.torch import save_file
    from transformers import AutoConfig
    from transformers.core_model_loading import revert_weight_conversion

    config, folder = AutoConfig.for_model(**json.loads(settings), dtype="bfloat16"), Path(folder)
    config.save_pretrained(folder)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    shapes = revert_weight_conversion(model, model.state_dict())
    noise = torch.randn(max(one.numel() for one in shapes.values())).mul(0.02).bfloat16()
    names, index = list(shapes), {}
    for shard in range(3):
        part = {
            name: noise[: shapes[name].numel()].view(shapes[name].shape).clone()
            for name in names[shard * len(names) // 3 : (shard + 1) * len(names) // 3]
        }
        save_file(part, folder / f"model-{shard}.safetensors", {"format": "pt"})
        index |= dict.fromkeys(part, f"model-{shard}.safetensors")
    (folder / "model.safetensors.index.json").write_text(
        json.dumps({"metadata": {}, "weight_map": index})
    )


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
