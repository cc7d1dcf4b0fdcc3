"""Finds the models and corpora that a manifest names, and only if they have not changed."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from gqa_convert.checkpoint.cache import recall_paths
from gqa_convert.checkpoint.documents import digest
from gqa_convert.checkpoint.hashes import file_hashes
from gqa_convert.checkpoint.manifest import Origin, manifest_of
from gqa_convert.checkpoint.source import Source, open_source
from gqa_convert.data.files import DataFiles, find_data
from gqa_convert.errors import GqaError, RefusedError


def locate_model(origin: Origin) -> Source | None:
    if origin.on_hub:
        return open_source(origin.name, origin.commit)
    for path in recall_paths(origin.identity):
        with suppress(RefusedError):
            if (source := open_source(path)).identity == origin.identity:
                return source
    return None


def location_of(source: Source) -> str | Path:
    """What to give a command to name it."""
    return source.store.repo or source.store.folder


def locate_original(source: Source, at_hand: Sequence[Source]) -> Source | Origin:
    """The model that `source` descends from, before any heads were merged, or else its name."""
    seen = set()
    while (manifest := manifest_of(source)) and manifest.merged and source.identity not in seen:
        seen.add(source.identity)
        origin = manifest.original.origin
        found = next((one for one in at_hand if one.identity == origin.identity), None)
        with suppress(GqaError):  # it may be gone or closed to this token, or the Hub down
            found = found or locate_model(origin)
        if found is None:
            return origin
        source = found
    return source


def data_origin(data: DataFiles) -> Origin:
    contents = digest(file_hashes(data.files)) if data.files else None
    return Origin(
        name=data.name, identity=data.identity, on_hub=data.path is None, contents=contents
    )


def is_same_data(data: DataFiles, origin: Origin) -> bool:
    same = data.identity == origin.identity
    return same and origin.contents in (None, data_origin(data).contents)


def locate_data(origin: Origin) -> str | Path | None:
    if origin.on_hub:
        return origin.name
    paths = recall_paths(origin.identity)
    return next((path for path in paths if is_same_data(find_data(path), origin)), None)
