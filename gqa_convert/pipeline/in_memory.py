"""Loaded models, lists of texts and data sets, saved as files for as long as a call lasts.

Everything below the API then reads one kind of input, and knows it by its contents.
"""

import json
import os
import re
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

lazy from pyarrow import parquet

from gqa_convert.checkpoint.cache import scratch_folder
from gqa_convert.checkpoint.manifest import MANIFEST, read_manifest
from gqa_convert.checkpoint.stores import open_store
from gqa_convert.errors import GqaError, RefusedError, first_line
lazy from gqa_convert.architectures.stock import quiet

_MODELS, _TEXTS = ("model", "reference", "teacher"), ("data", "eval_data")
_FILE_NAME = re.compile(r"[!-~]*|.*\.[A-Za-z]\w{0,7}|[/~].*")
_FEWEST_CHARACTERS = 200


@dataclass
class StagedInputs:
    """A call's arguments, with a path in place of each object."""

    arguments: dict[str, Any]
    _stack: ExitStack
    _writers: list[Callable[[], None]] = field(default_factory=list)

    @property
    def temporary(self) -> bool:
        return bool(self._writers)

    def save(self) -> None:
        for write in self._writers:
            write()

    def stage(self, name: str, write: Callable[[Path], None]) -> Path:
        scratch_folder().mkdir(parents=True, exist_ok=True)
        folder = self._stack.enter_context(tempfile.TemporaryDirectory(dir=scratch_folder()))
        self._writers.append(partial(write, Path(folder, name)))
        return Path(folder, name)


@contextmanager
def as_files(arguments: Mapping[str, Any], needs_tokenizer: bool) -> Iterator[StagedInputs]:
    """Nothing is written before `save`, so that a wrong option is refused first."""
    with ExitStack() as stack:
        inputs = StagedInputs(dict(arguments), stack)
        tokenizer = inputs.arguments.pop("tokenizer", None)
        loaded = [key for key in _MODELS if hasattr(arguments.get(key), "save_pretrained")]
        if tokenizer is not None and not (loaded and hasattr(tokenizer, "save_pretrained")):
            raise RefusedError(
                "`tokenizer` is a loaded tokenizer that goes with a loaded model.",
                "Pass both, or neither: a folder or a Hub id brings its own.",
            )
        if loaded and tokenizer is None and needs_tokenizer:
            raise RefusedError("A loaded model needs its tokenizer.", "Pass it as `tokenizer=`.")
        for key in loaded:
            model = arguments[key]
            name = Path(str(getattr(model, "name_or_path", ""))).name.strip(".")
            write = partial(_save_model, model, tokenizer)
            inputs.arguments[key] = inputs.stage(name or type(model).__name__, write)
        column = arguments.get("text_column") or "text"
        for key in filter(arguments.__contains__, _TEXTS):
            inputs.arguments[key] = [_place(x, column, inputs) for x in _corpora(arguments[key])]
        yield inputs


def _save_model(model: Any, tokenizer: Any, folder: Path) -> None:
    with quiet():
        model.save_pretrained(folder)
        if tokenizer is not None:
            tokenizer.save_pretrained(folder)
    # A converted model keeps its original and the record of what it learned, but not its figures.
    if name := str(getattr(model, "name_or_path", "")):
        with suppress(GqaError):  # where it was loaded from may be gone
            if MANIFEST in (store := open_store(name, None)).names:
                manifest = read_manifest(store.file(MANIFEST))
                replace(manifest, quality=None, weights_hash=None).write(folder)


def _is_dataset(value: Any, *kinds: str) -> bool:
    datasets = sys.modules.get("datasets")
    return datasets is not None and isinstance(value, tuple(getattr(datasets, x) for x in kinds))


def _is_any_dataset(value: Any) -> bool:
    return _is_dataset(value, "Dataset", "DatasetDict", "IterableDataset", "IterableDatasetDict")


def _corpora(value: Any) -> list[Any]:
    """`value` as a list in which each entry is one corpus."""
    if value is None:
        return []
    if _is_any_dataset(value):
        return [value]
    many = isinstance(value, Iterable) and not isinstance(value, str | Mapping)
    items = list(value) if many else [value]
    rows = items and all(isinstance(one, Mapping) and not _is_any_dataset(one) for one in items)
    return [items] if rows or _are_texts(items) else items


def _are_texts(items: list[Any]) -> bool:
    """A mistyped path must be refused as one, so only a list that is mostly prose counts."""
    if not all(isinstance(one, str) for one in items):
        return False
    filled = [one for one in items if one.strip()]
    prose = [one for one in filled if len(one) > 255 or not _FILE_NAME.fullmatch(one)]
    prose = [one for one in prose if not os.path.exists(one)]  # noqa: PTH110
    if 2 * len(prose) <= len(filled) or sum(map(len, prose)) < _FEWEST_CHARACTERS:
        return False
    if path := next(filter(os.path.isfile, filled), None):
        raise RefusedError(
            f"The list holds both texts and the file {path}.",
            "Put the texts in a list of their own: `data=[texts, path]` or `data=[texts]`.",
        )
    return True


def _place(corpus: Any, column: str, inputs: StagedInputs) -> Any:
    if _is_dataset(corpus, "DatasetDict") and "train" in corpus:
        corpus = corpus["train"]
    if _is_dataset(corpus, "Dataset"):
        return inputs.stage("dataset.parquet", partial(_save_dataset, corpus))
    if _is_any_dataset(corpus):
        raise RefusedError(
            f"This {type(corpus).__name__} is not one split of a known length.",
            "Pass one split, and of a stream its first rows: `list(stream.take(10_000))`.",
        )
    if isinstance(corpus, Iterable) and not isinstance(corpus, str | bytes | Mapping):
        return inputs.stage("texts.jsonl", partial(_save_rows, corpus, column))
    return corpus


def _save_dataset(dataset: Any, path: Path) -> None:
    # Not `to_parquet`, which draws a progress bar.
    with parquet.ParquetWriter(path, dataset.features.arrow_schema) as writer:
        for table in dataset.with_format("arrow").iter(1000):
            writer.write_table(table)


def _save_rows(rows: Iterable[Any], column: str, path: Path) -> None:
    with path.open("w", encoding="utf-8") as file:
        for number, row in enumerate(rows, start=1):
            try:
                file.write(json.dumps(dict(row) if isinstance(row, Mapping) else {column: row}))
            except TypeError as error:
                cause = f"Entry {number} of the texts is not text: {first_line(error)}."
                raise RefusedError(cause, "Pass strings, or rows of plain values.") from None
            file.write("\n")
