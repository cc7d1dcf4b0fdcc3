"""Finds the models and corpora that a manifest names, and only if they have not changed."""

from contextlib import suppress

from gqa_convert.checkpoint.cache import recall_paths
from gqa_convert.checkpoint.manifest import Origin
from gqa_convert.checkpoint.source import Source, open_source
from gqa_convert.data.files import find_data
from gqa_convert.errors import RefusedError
from gqa_convert.options import Location


def locate_model(origin: Origin) -> Source | None:
    if origin.on_hub:
        return open_source(origin.name, origin.commit)
    for path in recall_paths(origin.identity):
        with suppress(RefusedError):
            if (source := open_source(path)).identity == origin.identity:
                return source
    return None


def locate_data(origin: Origin) -> Location | None:
    if origin.on_hub:
        return origin.name
    paths = recall_paths(origin.identity)
    return next((path for path in paths if find_data(path).identity == origin.identity), None)
