"""Opens a folder or a Hub id as a `Checkpoint`, from its config and headers."""

import re
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from gqa_convert.checkpoint.companions import companion_names, has_tokenizer
from gqa_convert.checkpoint.documents import FETCH_AGAIN, digest, read_object
from gqa_convert.checkpoint.hashes import file_hashes, probe
from gqa_convert.checkpoint.header import require_real_file
from gqa_convert.checkpoint.stores import FileStore, gguf_refusal, open_store
from gqa_convert.checkpoint.tensors import Checkpoint, Config, LazyTensor
from gqa_convert.errors import RefusedError
lazy from gqa_convert.checkpoint.pickled import read_pickle

_COMPUTING_KEY = re.compile(
    r"^rope_|^(model_type|layer_types|text_config|hidden_act\w*|activation\w*)$"
)
_DECODING_KEY = re.compile(r"token_id$|^use_cache$")


@dataclass(frozen=True)
class Source:
    store: FileStore
    config: Config
    shards: tuple[str, ...]
    index: Mapping[str, str] | None
    tensors: Mapping[str, LazyTensor]  # empty for `.bin` files until they are fetched

    @property
    def name(self) -> str:
        """A name that is safe to publish: never a path."""
        return self.store.repo or self.store.folder.name

    @property
    def checkpoint(self) -> Checkpoint:
        return Checkpoint(self.config, self.tensors)

    @property
    def download_bytes(self) -> int:
        return self.store.download_bytes(self.shards)

    def with_companions(self) -> Path:
        """The folder, once the tokenizer and the other small files are in it."""
        self.store.fetch(companion_names(self.store.names))
        return self.store.folder

    def fetched(self) -> Source:
        """This source with every tensor readable."""
        self.with_companions()
        self.store.fetch(self.shards)
        return replace(self, tensors=_tensors(self.store, self.shards, self.index))

    @cached_property
    def identity(self) -> str:
        """Tells one model from another, wherever it lies, without reading all of it."""
        if self.store.commit:
            return digest(self.store.repo, self.store.commit)
        return digest(self.config, [probe(self.store.folder / name) for name in self.shards])

    @property
    def stamp(self) -> str:
        """Also changes with any edit that `identity` is too coarse to see."""
        if self.store.commit:
            return self.identity
        return digest(self.identity, [path.stat().st_mtime_ns for path in self._files])

    @cached_property
    def contents(self) -> str:
        """As fine as `stamp`, but the same for a fresh copy. The first call reads every byte."""
        if self.store.commit:
            return self.identity
        return digest(self.config, file_hashes(self._files))

    @property
    def weights_hash(self) -> str:
        """Stands for all that a measurement depends on. It is the same for a published copy."""
        names = [*self.shards, *sorted(name for name in self.store.names if has_tokenizer([name]))]
        hashes = file_hashes(self.store.folder / name for name in names)
        return digest(_computation(self.config), self.index, hashes)

    @property
    def companions_hash(self) -> str:
        return digest(file_hashes(path for path in self._files if path.name not in self.shards))

    @property
    def _files(self) -> list[Path]:
        names = [*self.shards, *companion_names(self.store.names)]
        return [path for name in names if (path := self.store.folder / name).is_file()]


def _computation(config: Config) -> Config:
    """The entries of a config that can change a model's predictions, unlike paths and notes."""
    return {
        key: _computation(value) if key == "text_config" and isinstance(value, dict) else value
        for key, value in config.items()
        if _COMPUTING_KEY.search(key)
        or (isinstance(value, int | float) and not _DECODING_KEY.search(key))
    }


def open_source(location: str | Path, revision: str | None = None) -> Source:
    store = open_store(location, revision)
    label = str(location)
    if "config.json" not in store.names:
        raise _not_a_checkpoint(store, label, "config.json")
    config = read_object(store.file("config.json"))
    if config.get("quantization_config") or config.get("quantization"):
        raise RefusedError(
            f"{label} is quantised.",
            "Convert the unquantised checkpoint, then quantise the result.",
        )
    shards, index = _find_weights(store, config, label)
    for name in shards:
        if not store.lacks(name):
            require_real_file(store.folder / name)
    readable = shards[0].endswith(".safetensors")
    return Source(store, config, shards, index, _tensors(store, shards, index) if readable else {})


def _find_weights(
    store: FileStore, config: Config, label: str
) -> tuple[tuple[str, ...], dict[str, str] | None]:
    # transformers' order: a single file wins over an index, and safetensors over pickles.
    usual = ("model.safetensors", "pytorch_model.bin")
    candidates = [name + suffix for name in usual for suffix in ("", ".index.json")]
    if named := config.get("transformers_weights"):
        candidates = [str(named)]
    found = next((name for name in candidates if name in store.names), None)
    if found is None:
        raise _not_a_checkpoint(store, label, candidates[0])
    if not found.endswith(".index.json"):
        return (found,), None
    index = read_object(store.file(found)).get("weight_map")
    if not isinstance(index, dict) or {type(name) for name in index.values()} != {str}:
        raise RefusedError(f"{found} in {label} has no usable weight_map.", FETCH_AGAIN)
    shards = tuple(sorted(set(index.values())))
    for name in shards:
        if name != Path(name).name or not name.isprintable():
            raise RefusedError(f"{found} points outside its folder, to {name}.", FETCH_AGAIN)
        if name not in store.names:
            raise RefusedError(f"The shard {name} is missing from {label}.", FETCH_AGAIN)
    return shards, index


def _not_a_checkpoint(store: FileStore, label: str, missing: str) -> RefusedError:
    if "adapter_config.json" in store.names:
        return RefusedError(
            f"{label} holds only an adapter.",
            "Merge it into its base model with peft's merge_and_unload, then convert that.",
        )
    if any(name.lower().endswith(".gguf") for name in store.names):
        return gguf_refusal(label)
    return RefusedError(f"{label} has no {missing}.", "Give a complete transformers checkpoint.")


def _tensors(
    store: FileStore, shards: tuple[str, ...], index: Mapping[str, str] | None
) -> dict[str, LazyTensor]:
    def table(name: str) -> Mapping[str, LazyTensor]:
        if name.endswith(".safetensors"):
            return store.header(name)
        return read_pickle(store.folder / name)

    # Threads hide the round trips to the Hub. A copied context lets each say that it is waiting.
    with ThreadPoolExecutor(8 if store.download_bytes(shards) else 1) as pool:
        reads = {name: pool.submit(copy_context().run, table, name) for name in shards}
    tables = {name: read.result() for name, read in reads.items()}
    tensors = {key: entry for found in tables.values() for key, entry in found.items()}
    for key, shard in (index or {}).items():
        if key not in tables[shard]:
            raise RefusedError(f"The index puts {key} in {shard}, which lacks it.", FETCH_AGAIN)
        tensors[key] = tables[shard][key]
    if not tensors:
        raise RefusedError(f"{shards[0]} holds no tensors.", FETCH_AGAIN)
    return tensors
