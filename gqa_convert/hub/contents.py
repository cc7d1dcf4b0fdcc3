"""Which files of an output go to the Hub, and which files there they make stale."""

import json
import re
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from gqa_convert.architectures.families import GROUPED_BIGCODE
from gqa_convert.architectures.multimodal import NESTED
from gqa_convert.architectures.spec import CUSTOM_MODULE
from gqa_convert.checkpoint.companions import CARD, companion_names, is_legal, licence_of, matches
from gqa_convert.checkpoint.documents import read_object
from gqa_convert.checkpoint.manifest import MANIFEST, Manifest
from gqa_convert.checkpoint.source import Source
from gqa_convert.checkpoint.stores import open_store
from gqa_convert.errors import RefusedError
from gqa_convert.hub.card import model_card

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
_NOTED = re.compile(r".*(name_or_path|_file|cache_dir)|(use_auth_|hf_|hub_)?token")
_SECRET = re.compile(r"(~|[A-Za-z]:)?[/\\]\w[^\n]*[/\\][^\n]*|hf_[A-Za-z0-9]{30,}")


def files_to_push(source: Source, manifest: Manifest, repo: str) -> dict[str, Path | bytes]:
    folder, custom = source.store.folder, source.config.get("model_type") == GROUPED_BIGCODE
    names = [*source.shards, "config.json", MANIFEST, *companion_names(source.store.names)]
    names += ["model.safetensors.index.json"] * bool(source.index) + [
        f"{CUSTOM_MODULE}.py"
    ] * custom
    files: dict[str, Path | bytes] = {
        name: folder / name for name in names if (folder / name).is_file()
    }
    for name in [name for name in files if name.endswith("config.json")]:
        settings = read_object(folder / name)
        if (clean := _without_secrets(settings)) != settings:
            files[name] = json.dumps(clean, indent=2).encode()
    nested = source.config.get("model_type") in NESTED
    loader = "AutoModelForImageTextToText" if nested else "AutoModelForCausalLM"
    licence, legal = _source_terms(manifest)
    card = model_card(replace(manifest, licence=licence), repo, loader, custom)
    return {**legal, **files, CARD: card.encode()}


def _without_secrets(settings: dict[str, Any]) -> dict[str, Any]:
    """Libraries and training scripts note paths and tokens. Loading needs none of them."""
    return {
        key: _without_secrets(value) if isinstance(value, dict) else value
        for key, value in settings.items()
        if not (isinstance(value, str) and (_NOTED.fullmatch(key) or _SECRET.fullmatch(value)))
    }


def model_files(names: Collection[str]) -> list[str]:
    return sorted(name for name in names if name.endswith(_WEIGHTS) or name in _CONFIGS)


def stale_files(there: Collection[str], new: Collection[str]) -> list[str]:
    """An old `model.safetensors` would win over a new index, and an old template over none."""
    if not model_files(there):
        return []
    rivals = {name for name in there if "/" not in name and matches(name, _RIVALS + _CONFIGS)}
    companions = {name for name in companion_names(there) if not is_legal(name)}
    return sorted((rivals | companions) - {*new})


def _source_terms(manifest: Manifest) -> tuple[dict[str, str], dict[str, Path]]:
    """The licence of a Hub source that was converted from a cache which lacked it."""
    if manifest.source.on_hub and not manifest.licence:
        with suppress(RefusedError):  # the source may be gone, or closed to this token
            store = open_store(manifest.source.name, manifest.source.commit)
            return licence_of(store), {one: store.file(one) for one in store.names if is_legal(one)}
    return manifest.licence, {}
