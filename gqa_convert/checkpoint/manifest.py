"""`gqa_convert.json`: where an output came from and what it measured. It holds no path."""

import math
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

lazy from pydantic import TypeAdapter, ValidationError

from gqa_convert.checkpoint.companions import Licence, licence_of
from gqa_convert.checkpoint.documents import read_object, write_object
from gqa_convert.errors import RefusedError
from gqa_convert.results import Quality, TrainingSummary
from gqa_convert.version import versions
lazy from gqa_convert.checkpoint.source import Source

MANIFEST = "gqa_convert.json"
SWEEP_SUMMARY = "gqa_sweep.json"
SWEEP_TABLE = "sweep.csv"
SWEEP_FRONTIER = "frontier.csv"
SWEEP_PLOT = "sweep.png"
SWEEP_MODELS = ("model", "wide_model")
FORMAT_VERSION = 1
_LIBRARIES = ("torch", "transformers", "safetensors", "accelerate")


@dataclass(frozen=True, kw_only=True)
class Origin:
    """A model or a corpus that went into an output."""

    name: str
    identity: str
    on_hub: bool
    commit: str | None = None
    contents: str | None = None  # of a local corpus: the hash of every byte


@dataclass(frozen=True, kw_only=True)
class Ancestor:
    origin: Origin
    kv_heads: int
    head_dim: int | None
    cache_bytes_per_token: int


@dataclass(frozen=True, kw_only=True)
class Step:
    command: str
    settings: dict[str, Any]
    fingerprint: str
    data: list[Origin]
    tokens_learned: int  # 0 if `data` was only measured on
    data_tokens: int | None = None  # how many of them were read from `data`, if that was recorded
    plan: dict[str, Any] = field(default_factory=dict)  # what the settings were resolved to
    text_records: list[str] = field(default_factory=list)  # see data/overlap.py
    teacher: Origin | None = None
    training: TrainingSummary | None = None
    versions: dict[str, str] = field(default_factory=lambda: versions(*_LIBRARIES))

    @property
    def tokens_read(self) -> int:
        return self.tokens_learned if self.data_tokens is None else self.data_tokens

    @property
    def learned_records(self) -> list[str]:
        """An empty name stands for text that was learned and not recorded."""
        return self.text_records or [""] * bool(self.tokens_learned and self.data)


@dataclass(frozen=True, kw_only=True)
class Manifest:
    format_version: int = FORMAT_VERSION
    source: Origin
    licence: Licence
    source_kv_heads: int
    kv_heads: int
    source_head_dim: int | None = None  # a manifest without widths is of a plain shape
    head_dim: int | None = None
    cache_bytes_per_token: int
    steps: list[Step]
    inherited_data: list[str]  # identities of the corpora that the source had learned from
    inherited_records: list[str] = field(default_factory=list)
    ancestor: Ancestor | None = None  # the original, where the source was itself converted
    earlier_sources: list[str] = field(default_factory=list)  # Hub repos behind the source
    files: list[str] = field(default_factory=list)  # what was written beside the manifest
    quality: Quality | None = None
    weights_hash: str | None = None  # of what `quality` was measured on
    reference: Origin | None = None  # and what it was measured against
    measurement: str | None = None  # and a hash of any text, windows and tasks chosen for it
    head_groups: list[list[list[int]]]  # for each layer and new KV head, the source's KV heads

    @property
    def learned(self) -> bool:
        return any(step.tokens_learned for step in self.steps)

    @property
    def original(self) -> Ancestor:
        """The model that this one descends from, before any heads were merged."""
        ratio = (
            self.source_kv_heads * (self.source_head_dim or 1),
            self.kv_heads * (self.head_dim or 1),
        )
        return self.ancestor or Ancestor(
            origin=self.source,
            kv_heads=self.source_kv_heads,
            head_dim=self.source_head_dim,
            cache_bytes_per_token=self.cache_bytes_per_token * ratio[0] // ratio[1],
        )

    @property
    def merged(self) -> bool:
        return self.kv_heads != self.original.kv_heads

    @property
    def only_pooled(self) -> bool:
        return self.kv_heads != self.source_kv_heads and not self.learned

    @property
    def compared_with(self) -> Origin | None:
        """The reference of `quality`. Where unrecorded, it was the teacher or the source."""
        if self.quality is None or self.quality.reference_perplexity is None:
            return None
        return self.reference or self.steps[-1].teacher or self.source

    @property
    def judged_against_original(self) -> bool:
        reference = self.compared_with
        return reference is not None and reference.identity == self.original.origin.identity

    @property
    def hub_sources(self) -> list[str]:
        origins = [self.source, self.original.origin, *(step.teacher for step in self.steps)]
        return sorted({*self.earlier_sources, *(one.name for one in origins if one and one.on_hub)})

    @property
    def learned_from(self) -> set[str]:
        own = {one.identity for step in self.steps if step.tokens_learned for one in step.data}
        return own | set(self.inherited_data)

    @property
    def learned_records(self) -> list[str]:
        inherited = self.inherited_records or [""] * bool(self.inherited_data)
        return [*inherited, *(name for step in self.steps for name in step.learned_records)]

    def complete(self, folder: Path) -> Manifest:
        """Write it as the last file of a new output."""
        manifest = replace(self, files=sorted(files_in(folder)))
        manifest.write(folder)
        return manifest

    def write(self, folder: Path) -> None:
        write_object(folder / MANIFEST, self.to_json())

    def to_json(self) -> dict[str, Any]:
        return strict_json(self)


def files_in(folder: Path) -> list[str]:
    return [
        str(one.relative_to(folder))
        for one in folder.rglob("*")
        if one.is_symlink() or not one.is_dir()
    ]


def begin_manifest(source: Source, **shapes: Any) -> Manifest:
    """The manifest of something made from `source`, before its first step."""
    earlier = manifest_of(source)
    return Manifest(
        source=origin_of(source),
        licence=earlier.licence if earlier else licence_of(source.store),
        steps=[],
        inherited_data=sorted(earlier.learned_from) if earlier else [],
        inherited_records=earlier.learned_records if earlier else [],
        ancestor=earlier.original if earlier and earlier.merged else None,
        earlier_sources=earlier.hub_sources if earlier else [],
        head_groups=[],
        **shapes,
    )


def origin_of(source: Source) -> Origin:
    store = source.store
    return Origin(
        name=source.name, identity=source.identity, on_hub=bool(store.repo), commit=store.commit
    )


def read_manifest(path: Path) -> Manifest:
    values, remedy = read_object(path), "Restore it or convert again."
    version = values.get("format_version")
    if version is None:
        raise RefusedError(f"{path} is not a manifest.", f"Give an output's {MANIFEST}.")
    if version != FORMAT_VERSION:
        raise RefusedError(f"{path} has the unknown format {version}.", "Upgrade gqa-convert.")
    try:
        manifest = TypeAdapter(Manifest).validate_python(values)
    except ValidationError as error:
        place = ".".join(map(str, error.errors()[0]["loc"]))
        raise RefusedError(f"{path} is damaged at {place}.", remedy) from None
    if not manifest.steps or manifest.kv_heads < 1:
        raise RefusedError(f"{path} is damaged.", remedy)
    return manifest


def manifest_of(source: Source) -> Manifest | None:
    return read_manifest(source.store.file(MANIFEST)) if MANIFEST in source.store.names else None


def manifests_of(sources: Iterable[Source]) -> list[Manifest]:
    return [manifest for manifest in map(manifest_of, sources) if manifest]


def steps_of(source: Source) -> list[Step]:
    """The steps that made this model, which are none if it has no manifest."""
    return manifest.steps if (manifest := manifest_of(source)) else []


def tokens_learned(steps: Iterable[Step]) -> int:
    return sum(step.tokens_learned for step in steps)


def strict_json(record: Manifest | Quality) -> dict[str, Any]:
    """NaN and infinity become strings, which strict JSON readers accept."""

    def plain(value: Any) -> Any:
        return str(value) if isinstance(value, float) and not math.isfinite(value) else value

    return asdict(record, dict_factory=lambda items: {key: plain(one) for key, one in items})
