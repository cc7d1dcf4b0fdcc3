"""The model card, written from the manifest alone, so it repeats none of the source's claims."""

from typing import Any

import yaml

from gqa_convert.checkpoint.manifest import Manifest, Step
from gqa_convert.report.blocks import Block, Table, markdown, scaled
from gqa_convert.report.quality import quality_table, verdict_line

_WARNINGS = {
    "collapsed": "This model has collapsed: it does not work, and is only a start for training.",
    "degraded": "This model is measurably worse than its source. Test it on your task before use.",
    "close": "This model stayed close to its source on the text that was measured.",
    None: "The quality of this model was not measured against its source, and may be very poor.",
}
_UNVERIFIED = "The figures below are unverified: nothing shows that they are of these very weights."


def model_card(manifest: Manifest, repo: str, loader: str, custom_code: bool) -> str:
    """The source that it describes is the original, before any earlier conversion."""
    original, quality = manifest.original, manifest.quality
    front: dict[str, Any] = {
        "library_name": "transformers",
        "tags": ["gqa-convert"],
        **manifest.licence,
    }
    if original.origin.on_hub:
        front["base_model"] = original.origin.name
    verdict = quality.verdict if quality else None
    warning = _WARNINGS[
        verdict if manifest.judged_against_original or verdict == "collapsed" else None
    ]
    if quality and not manifest.weights_hash:
        warning = _UNVERIFIED if verdict == "close" else f"{warning} {_UNVERIFIED}"
    rows = [
        ["KV heads", str(original.kv_heads), str(manifest.kv_heads)],
        ["Head width", str(original.head_dim or ""), str(manifest.head_dim or "")],
        ["Cache per token", *(scaled(one.cache_bytes_per_token) for one in (original, manifest))],
    ]
    through = f", by way of {manifest.source.name}" if manifest.ancestor else ""
    summary: list[Block] = [
        f"{original.origin.name} with fewer KV heads{through}, made by gqa-convert. "
        "The source's licence applies.",
        warning,
        Table(["", "Source", "This model"], [row for row in rows if row[1]]),
        "LoRA adapters made for the source no longer apply, and nor do its benchmark results.",
    ]
    sections = [
        f"---\n{yaml.safe_dump(front)}---\n",
        f"# {markdown([repo.rpartition('/')[2]])}",
        markdown(summary),
    ]
    if quality:
        against = [f"The reference is {one.name}." for one in (manifest.compared_with,) if one]
        sections += [
            "## Quality\n",
            markdown([*against, quality_table(quality), verdict_line(quality)]),
        ]
    steps = [[one.command, _settings(one)] for one in manifest.steps]
    trust = ", trust_remote_code=True" if custom_code else ""
    sections += [
        "## Settings\n",
        markdown([Table(["Step", "Settings"], steps, 2)]),
        "## Loading\n",
        f"```python\nfrom transformers import {loader}, AutoTokenizer\n\n"
        f'model = {loader}.from_pretrained("{repo}"{trust})\n'
        f'tokenizer = AutoTokenizer.from_pretrained("{repo}"{trust})\n```\n',
    ]
    return "\n".join(sections)


def _settings(step: Step) -> str:
    idle = {"max_shard_size", *(() if step.training else ("loss", "train"))}
    given = {key: value for key, value in step.settings.items() if value and key not in idle}
    if step.tokens_learned:
        given["data"] = " and ".join(one.name for one in step.data) or "sampled from the source"
    return ", ".join(f"{key} {value}" for key, value in given.items())
