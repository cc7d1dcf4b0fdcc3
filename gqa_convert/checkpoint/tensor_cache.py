"""Computed tensors that are kept between jobs: bounded, checked, and private to the user."""

import os
import shutil
import stat
import uuid
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from gqa_convert.checkpoint.cache import cache_folder
from gqa_convert.checkpoint.documents import PARTIAL
from gqa_convert.checkpoint.hashes import sha256
from gqa_convert.checkpoint.header import read_header
from gqa_convert.checkpoint.tensors import LazyTensor
from gqa_convert.checkpoint.writer import write_file
from gqa_convert.errors import GqaError, RefusedError
from gqa_convert.validation import parse_count

SIZE_VARIABLE = "GQA_CONVERT_SCORES_SIZE"
_SIZE = "4GB"
_FREE_DISK_SHARE = 0.1  # the most that one entry takes, as the job's outputs need the rest


class TensorCache:
    """Each entry is a safetensors file that is named after its key and the hash of its bytes."""

    def __init__(self) -> None:
        self._folder = cache_folder() / "scores"
        try:
            self.limit = parse_count(os.environ.get(SIZE_VARIABLE) or _SIZE)
        except ValueError as error:
            raise RefusedError(f"{SIZE_VARIABLE}: {error}.", "Correct it.") from None

    def has_key_starting(self, start: str) -> bool:
        with suppress(OSError):
            return bool(self.limit) and any(self._folder.glob(f"{start}*.safetensors"))
        return False

    def get(self, key: str) -> Mapping[str, LazyTensor] | None:
        """Load the tensors at once, as another job may evict them."""
        with suppress(OSError, GqaError):
            for path in self._folder.glob(f"{key}-*.safetensors") if self.limit else ():
                if path.name == _name(key, path):
                    with suppress(OSError):
                        os.utime(path)
                    return read_header(path)
                path.unlink()
        return None

    def put(self, key: str, tensors: Mapping[str, LazyTensor]) -> None:
        """Does nothing if the tensors do not fit, are not finite, or cannot be written."""
        size, folder = sum(one.nbytes for one in tensors.values()), self._folder
        with suppress(OSError, GqaError):
            if size < self.limit:
                folder.mkdir(stat.S_IRWXU, parents=True, exist_ok=True)
                folder.chmod(folder.stat().st_mode & stat.S_IRWXU)
                if size < _FREE_DISK_SHARE * shutil.disk_usage(folder).free:
                    self._write(key, tensors)
            self._evict()

    def _write(self, key: str, tensors: Mapping[str, LazyTensor]) -> None:
        scratch = self._folder / (uuid.uuid4().hex + PARTIAL)
        try:
            write_file(scratch, tensors)
            scratch.chmod(stat.S_IRUSR | stat.S_IWUSR)
            scratch.replace(self._folder / _name(key, scratch))
        finally:
            scratch.unlink(missing_ok=True)

    def _evict(self) -> None:
        """The least recently used go first, and so in time does whatever a killed job left."""
        files, room = {path: path.stat() for path in self._folder.iterdir()}, self.limit
        for path in sorted(files, key=lambda path: -files[path].st_mtime_ns):
            if (room := room - files[path].st_size) < 0:
                path.unlink(missing_ok=True)


def _name(key: str, contents: Path) -> str:
    return f"{key}-{sha256(contents)[:24]}.safetensors"
