"""Which files of an output go to the Hub, and which files there they make stale."""

import json
from collections.abc import Collection
from pathlib import Path
from typing import Any

from gqa_convert.checkpoint.companions import companion_names
from gqa_convert.checkpoint.documents import read_object
from gqa_convert.checkpoint.manifest import MANIFEST, Manifest
from gqa_convert.checkpoint.source import Source
from gqa_convert.families.layout import CUSTOM_MODULE
from gqa_convert.families.nested import NESTED
from gqa_convert.families.table import GROUPED_BIGCODE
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
        if (clean := _without_paths(settings)) != settings:
            files[name] = json.dumps(clean, indent=2).encode()
    nested = source.config.get("model_type") in NESTED
    loader = "AutoModelForImageTextToText" if nested else "AutoModelForCausalLM"
    return files | {"README.md": model_card(manifest, repo, loader, custom).encode()}


def _without_paths(settings: dict[str, Any]) -> dict[str, Any]:
    """transformers notes where it loaded files from. Nothing needs that to load them again."""
    return {
        key: _without_paths(value) if isinstance(value, dict) else value
        for key, value in settings.items()
        if not (isinstance(value, str) and key.endswith(("name_or_path", "_file", "cache_dir")))
    }


def model_files(names: Collection[str]) -> list[str]:
    return sorted(name for name in names if name.endswith(_WEIGHTS) or name in _CONFIGS)


def stale_files(there: Collection[str], new: Collection[str]) -> list[str]:
    """An old `model.safetensors` would win over a new index, and an old template over none."""
    models = model_files(there)
    return sorted({*models, *(companion_names(there) if models else ())} - {*new})
