"""The model card, written from the manifest alone, so it repeats none of the source's claims."""

from collections.abc import Sequence
from typing import Any

import yaml

from gqa_convert.checkpoint.manifest import Manifest, Step
from gqa_convert.report.blocks import Block, Table, markdown, scaled
from gqa_convert.report.quality import quality_table, task_table, verdict_line
from gqa_convert.results import Quality

_WARNINGS = {
    "collapsed": "This model has collapsed: it does not work, and is only a start for training.",
    "degraded": "This model is measurably worse than its source. Test it on your task before use.",
    "close": "This model stayed close to its source on the text that was measured.",
    None: "The quality of this model was not measured against its source, and may be very poor.",
}
_UNVERIFIED = "The figures below are unverified: nothing shows that they are of these very weights."
_MEANINGS = {
    "Perplexity": "Perplexity is how surprised a model is by text that it has not learned. Lower "
    "is better.",
    "KL": "KL is how far its predictions lie from the source's, in nats for each token. 0 means "
    "the same. A far KL is measured deep into one long text.",
    "Top-1": "Top-1 agreement is how often both models prefer the same next token.",
    "Copy": "Copy accuracy is how well it repeats random tokens that it has just read.",
    "Needles": "A needle is a code hidden far back in a long text, which the model must recall.",
    "Stops": "The figures on replies show whether it stops when an answer is complete.",
}
_TASKS = (
    "Both models answered the same examples of each task. A difference of less than twice its "
    "standard error may be chance."
)


def model_card(
    manifest: Manifest, repo: str, loader: str, custom_code: bool, limits: Sequence[str] = ()
) -> str:
    """The source that it describes is the original, before any earlier conversion."""
    original, quality = manifest.original, manifest.quality
    front: dict[str, Any] = {
        "library_name": "transformers",
        "pipeline_tag": "image-text-to-text" if "Image" in loader else "text-generation",
        "tags": ["gqa-convert", *["grouped-query-attention"] * manifest.merged],
        **manifest.licence,
    }
    if original.origin.on_hub:
        front["base_model"] = original.origin.name
    sections = [
        f"---\n{yaml.safe_dump(front)}---\n",
        f"# {markdown([repo.rpartition('/')[2]])}",
        markdown([_introduction(manifest), _warning(manifest)]),
        "## What changed\n",
        markdown(_changes(manifest)),
    ]
    if quality:
        sections += ["## What it cost\n", markdown(_cost(manifest, quality))]
    trust = ", trust_remote_code=True" if custom_code else ""
    sections += [
        "## Load it\n",
        f"```python\nfrom transformers import {loader}, AutoTokenizer\n\n"
        f'model = {loader}.from_pretrained("{repo}"{trust})\n'
        f'tokenizer = AutoTokenizer.from_pretrained("{repo}"{trust})\n```\n',
    ]
    if not custom_code:
        sections += ["## Serve it\n", *_serving(repo, limits)]
    steps = [[one.command, _settings(one)] for one in manifest.steps]
    sections += ["## How it was made\n", markdown([Table(["Step", "Settings"], steps, 2)])]
    return "\n".join(sections)


def _introduction(manifest: Manifest) -> str:
    name = manifest.original.origin.name
    if not manifest.merged:
        return f"This is {name} with its own attention heads, written by gqa-convert."
    through = f", by way of {manifest.source.name}" if manifest.ancestor else ""
    share = manifest.cache_bytes_per_token / manifest.original.cache_bytes_per_token
    return (
        f"This is {name}, converted by gqa-convert to grouped-query attention with fewer key-value "
        f"(KV) heads{through}. Several query heads share each KV head, so the cache that the "
        f"model keeps while it generates takes {share:.0%} of the source's memory."
    )


def _warning(manifest: Manifest) -> str:
    verdict = manifest.quality.verdict if manifest.quality else None
    known = manifest.judged_against_original or verdict == "collapsed"
    warning = _WARNINGS[verdict if known else None]
    if manifest.quality and not manifest.weights_hash:
        return _UNVERIFIED if verdict == "close" else f"{warning} {_UNVERIFIED}"
    return warning


def _changes(manifest: Manifest) -> list[Block]:
    original = manifest.original
    rows = [
        ["KV heads", str(original.kv_heads), str(manifest.kv_heads)],
        ["Head width", str(original.head_dim or ""), str(manifest.head_dim or "")],
        ["Cache per token", *(scaled(one.cache_bytes_per_token) for one in (original, manifest))],
    ]
    wider = (manifest.head_dim or 0) > (original.head_dim or manifest.head_dim or 0)
    return [
        Table(["", "Source", "This model"], [row for row in rows if row[1]]),
        *["Wider heads keep more quality at the same cache, but add weights and arithmetic."]
        * wider,
        "The source's licence applies. LoRA adapters made for the source no longer apply, and nor "
        "do its benchmark results.",
    ]


def _cost(manifest: Manifest, quality: Quality) -> list[Block]:
    label = "Source" if manifest.judged_against_original else "Reference"
    figures, tasks = quality_table(quality), task_table(quality)
    meanings = [
        text
        for start, text in _MEANINGS.items()
        if any(row[0].startswith(start) for row in figures.rows)
    ]
    return [
        *(f"The reference is {one.name}." for one in (manifest.compared_with,) if one),
        verdict_line(quality),
        _source_first(figures, label),
        " ".join([*meanings, "± gives one standard error."]),
        *(_source_first(one, label) for one in tasks),
        *[_TASKS] * bool(tasks and manifest.compared_with),
    ]


def _source_first(table: Table, label: str) -> Table:
    header, order = list(table.header), list(range(len(table.header)))
    if "Reference" in header:
        ours, theirs = header.index("Model"), header.index("Reference")
        order[ours], order[theirs] = theirs, ours
    names = {"Model": "This model", "Reference": label}
    rows = [[row[index] for index in order] for row in table.rows]
    return Table([names.get(header[index], header[index]) for index in order], rows)


def _serving(repo: str, limits: Sequence[str]) -> list[str]:
    commands = {
        "vLLM": f"vllm serve {repo}",
        "SGLang": f"python -m sglang.launch_server --model-path {repo}",
        "llama.cpp": f"hf download {repo} --local-dir model\n"
        "python llama.cpp/convert_hf_to_gguf.py model --outfile model.gguf\n"
        "llama-server -m model.gguf",
    }
    usable = [
        f"# {engine}\n{lines}\n"
        for engine, lines in commands.items()
        if not any(one.startswith(engine) and " cannot " in one for one in limits)
    ]
    text = "It is a stock checkpoint. These commands were not run on this particular model."
    return [markdown([text, *limits]), *["```sh\n" + "\n".join(usable) + "```\n"] * bool(usable)]


def _settings(step: Step) -> str:
    idle = {"max_shard_size", *(() if step.training else ("loss", "train"))}
    given = {key: value for key, value in step.settings.items() if value and key not in idle}
    if step.tokens_learned:
        given["data"] = " and ".join(one.name for one in step.data) or "sampled from the source"
    return ", ".join(f"{key} {value}" for key, value in given.items())
