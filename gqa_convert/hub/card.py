"""The model card, written from the manifest alone, so it repeats none of the source's claims."""

from typing import Any

import yaml

from gqa_convert.checkpoint.manifest import Manifest, Step
from gqa_convert.report.blocks import Block, Table, markdown, scaled
from gqa_convert.report.quality import quality_table, verdict_line

_WARNINGS = {
    "collapsed": (
        "This model has collapsed: its output is nonsense. It is only a start for training."
    ),
    "degraded": "This model is measurably worse than its source. Test it on your task before use.",
    "close": "This model stayed close to its source on the text that was measured.",
    None: "The quality of this model was not measured against its source, and may be very poor.",
}


def model_card(manifest: Manifest, repo: str, loader: str, custom_code: bool) -> str:
    source, quality = manifest.source, manifest.quality
    front: dict[str, Any] = {
        "library_name": "transformers",
        "tags": ["gqa-convert"],
        **manifest.licence,
    }
    if source.on_hub:
        front["base_model"] = source.name
    before = manifest.cache_bytes_per_token * manifest.source_kv_heads // manifest.kv_heads
    verdict, teacher = quality.verdict if quality else None, manifest.steps[-1].teacher
    reference = teacher or source
    if reference.identity != source.identity and verdict != "collapsed":
        verdict = None
    against = [f"The reference is {reference.name}."] if quality and quality.kl is not None else []
    summary: list[Block] = [
        f"{source.name} with fewer KV heads, made by gqa-convert. The source's licence applies.",
        _WARNINGS[verdict],
        Table(
            ["", "Source", "This model"],
            [
                ["KV heads", str(manifest.source_kv_heads), str(manifest.kv_heads)],
                ["Cache per token", scaled(before), scaled(manifest.cache_bytes_per_token)],
            ],
        ),
        "LoRA adapters made for the source no longer apply, and nor do its benchmark results.",
    ]
    trust = ", trust_remote_code=True" if custom_code else ""
    sections = [
        f"---\n{yaml.safe_dump(front)}---\n",
        f"# {markdown([repo.rpartition('/')[2]])}",
        markdown(summary),
        *(
            ["## Quality\n", markdown([*against, quality_table(quality), verdict_line(quality)])]
            if quality
            else []
        ),
        "## Settings\n",
        markdown(
            [
                Table(
                    ["Step", "Settings"],
                    [[one.command, _settings(one)] for one in manifest.steps],
                    2,
                )
            ]
        ),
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
