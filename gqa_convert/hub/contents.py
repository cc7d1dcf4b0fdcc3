"""Which files of an output go to the Hub, and which files there they make stale."""

import json
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from gqa_convert.architectures.engines import engine_limits
from gqa_convert.architectures.families import GROUPED_BIGCODE
from gqa_convert.architectures.model import open_model
from gqa_convert.architectures.multimodal import auto_class
from gqa_convert.architectures.spec import CUSTOM_MODULE
from gqa_convert.checkpoint.companions import (
    CARD,
    Licence,
    companion_names,
    is_legal,
    licence_of,
    matches,
)
from gqa_convert.checkpoint.manifest import MANIFEST, Manifest
from gqa_convert.checkpoint.source import Source
from gqa_convert.checkpoint.stores import open_hub_repo
from gqa_convert.errors import RefusedError
from gqa_convert.hub.card import model_card
from gqa_convert.hub.scrubbing import redacted, scrubbed

_WEIGHTS = (
    ".safetensors",
    ".bin",
    ".gguf",
    ".onnx",
    ".onnx_data",
    ".pt",
    ".pth",
    ".h5",
    ".msgpack",
    ".index.json",
)
_CONFIGS = ("config.json", "adapter_config.json", f"{CUSTOM_MODULE}.py")
# What a runtime could load in place of the new files.
_RIVALS = (
    "model*.safetensors*",
    "pytorch_model*.bin*",
    "adapter_model*",
    "consolidated*",
    "tf_model*",
    "flax_model*",
)


def files_to_push(source: Source, manifest: Manifest, repo: str) -> dict[str, Path | bytes]:
    folder, custom = source.store.folder, source.config.get("model_type") == GROUPED_BIGCODE
    names = ["config.json", *companion_names(source.store.names)]
    names += ["model.safetensors.index.json"] * bool(source.index)
    names += [f"{CUSTOM_MODULE}.py"] * custom
    loader = auto_class(source.config)
    licence, legal = _source_terms(manifest)
    # Before the card is written, since Markdown's escapes would disguise a secret.
    spec, original = open_model(source).spec, manifest.original
    limits = engine_limits(spec, spec.with_shape(original.kv_heads, original.head_dim))
    card = model_card(redacted(replace(manifest, licence=licence)), repo, loader, custom, limits)
    texts: dict[str, Path | bytes] = {
        **legal,
        **{name: folder / name for name in names if (folder / name).is_file()},
        MANIFEST: (json.dumps(redacted(manifest).to_json(), indent=2) + "\n").encode(),
        CARD: card.encode(),
    }
    files = {name: scrubbed(name, content, folder) for name, content in texts.items()}
    return files | {name: folder / name for name in source.shards}


def model_files(names: Collection[str]) -> list[str]:
    return sorted(name for name in names if name.endswith(_WEIGHTS) or name in _CONFIGS)


def stale_files(there: Collection[str], new: Collection[str]) -> list[str]:
    """An old `model.safetensors` would win over a new index, and an old template over none."""
    if not model_files(there):
        return []
    rivals = {name for name in there if "/" not in name and matches(name, _RIVALS + _CONFIGS)}
    companions = {name for name in companion_names(there) if not is_legal(name)}
    return sorted((rivals | companions) - {*new})


def _source_terms(manifest: Manifest) -> tuple[Licence, dict[str, Path]]:
    """The licence of a Hub source that was converted from a cache which lacked it."""
    if manifest.source.on_hub and not manifest.licence:
        with suppress(RefusedError):  # the source may be gone, or closed to this token
            store = open_hub_repo(manifest.source.name, manifest.source.commit)
            return licence_of(store), {one: store.file(one) for one in store.names if is_legal(one)}
    return manifest.licence, {}
