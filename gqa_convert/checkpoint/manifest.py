"""`gqa_convert.json`: where an output came from and what it measured. It holds no path."""

import math
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gqa_convert.checkpoint.companions import licence_of
from gqa_convert.checkpoint.documents import read_object, write_object
from gqa_convert.errors import RefusedError
from gqa_convert.results import Quality, TrainingSummary

if TYPE_CHECKING:
    from gqa_convert.checkpoint.source import Source

MANIFEST = "gqa_convert.json"
SWEEP_SUMMARY = "gqa_sweep.json"
SWEEP_TABLE = "sweep.csv"
SWEEP_PLOT = "sweep.png"
FORMAT_VERSION = 1
_LIBRARIES = ("gqa-convert", "torch", "transformers", "safetensors", "accelerate")


@dataclass(frozen=True, kw_only=True)
class Origin:
    """A model or a corpus that went into an output."""

    name: str
    identity: str
    on_hub: bool
    commit: str | None = None


@dataclass(frozen=True, kw_only=True)
class Step:
    command: str
    settings: dict[str, Any]
    fingerprint: str
    data: list[Origin]
    tokens_learned: int  # 0 if `data` was only measured on
    plan: dict[str, Any] = field(default_factory=dict)  # what the settings were resolved to
    teacher: Origin | None = None
    training: TrainingSummary | None = None
    versions: dict[str, str] = field(default_factory=lambda: _versions())  # noqa: PLW0108


@dataclass(frozen=True, kw_only=True)
class Manifest:
    format_version: int = FORMAT_VERSION
    source: Origin
    licence: dict[str, str]
    source_kv_heads: int
    kv_heads: int
    source_head_dim: int | None = None  # a manifest without widths is of a plain shape
    head_dim: int | None = None
    cache_bytes_per_token: int
    steps: list[Step]
    inherited_data: list[str]  # identities of the corpora that the source had learned from
    earlier_sources: list[str] = field(default_factory=list)  # Hub repos behind the source
    files: list[str] = field(default_factory=list)  # what was written beside the manifest
    quality: Quality | None = None
    head_groups: list[list[list[int]]]  # for each layer and new KV head, the source's KV heads

    @property
    def learned(self) -> bool:
        return any(step.tokens_learned for step in self.steps)

    @property
    def source_cache_bytes_per_token(self) -> int:
        before = self.source_kv_heads * (self.source_head_dim or 1)
        return self.cache_bytes_per_token * before // (self.kv_heads * (self.head_dim or 1))

    @property
    def only_pooled(self) -> bool:
        return self.kv_heads != self.source_kv_heads and not self.learned

    @property
    def hub_sources(self) -> list[str]:
        origins = [self.source, *(step.teacher for step in self.steps)]
        return [*self.earlier_sources, *(one.name for one in origins if one and one.on_hub)]

    @property
    def learned_from(self) -> set[str]:
        own = {one.identity for step in self.steps if step.tokens_learned for one in step.data}
        return own | set(self.inherited_data)

    def complete(self, folder: Path) -> "Manifest":
        """Write it as the last file of a new output."""
        manifest = replace(self, files=sorted(path.name for path in folder.iterdir()))
        manifest.write(folder)
        return manifest

    def write(self, folder: Path) -> None:
        write_object(folder / MANIFEST, self.to_json())

    def to_json(self) -> dict[str, Any]:
        return asdict(self, dict_factory=_strict_json)


def begin_manifest(source: "Source", **shapes: Any) -> Manifest:
    """The manifest of something made from `source`, before its first step."""
    earlier = manifest_of(source)
    return Manifest(
        source=origin_of(source),
        licence=earlier.licence if earlier else licence_of(source.store),
        steps=[],
        inherited_data=sorted(earlier.learned_from) if earlier else [],
        earlier_sources=earlier.hub_sources if earlier else [],
        head_groups=[],
        **shapes,
    )


def origin_of(source: "Source") -> Origin:
    store = source.store
    return Origin(
        name=source.name, identity=source.identity, on_hub=bool(store.repo), commit=store.commit
    )


def read_manifest(path: Path) -> Manifest:
    from pydantic import TypeAdapter, ValidationError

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


def manifest_of(source: "Source") -> Manifest | None:
    return read_manifest(source.store.file(MANIFEST)) if MANIFEST in source.store.names else None


def _strict_json(items: list[tuple[str, Any]]) -> dict[str, Any]:
    """NaN and infinity become strings, which strict JSON readers accept."""
    return {k: str(v) if isinstance(v, float) and not math.isfinite(v) else v for k, v in items}


def _versions() -> dict[str, str]:
    from importlib.metadata import version

    return {name: version(name) for name in _LIBRARIES}
