"""`OUT.work/`: all unfinished state of a job, locked, and turned into OUT by one rename."""

import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gqa_convert.checkpoint.documents import PARTIAL, flush, read_object, write_object
from gqa_convert.checkpoint.manifest import MANIFEST, SWEEP_SUMMARY
from gqa_convert.errors import RefusedError
from gqa_convert.recipe import flag

_LOCK = "gqa-convert.lock"
_JOB = "job.json"
_SCRATCH = "scratch"
_REPLACED = "replaced"
_FORMAT_VERSION = 1


@dataclass(frozen=True)
class Destination:
    out: Path
    overwrite: bool

    @property
    def work(self) -> Path:
        return self.out.with_name(self.out.name + ".work")

    def check_apart_from(self, sources: Iterable[Path], other_inputs: Iterable[Path]) -> None:
        """Refuse a destination whose creation or replacement would touch an input."""
        folders = list(sources)
        linked = [file for folder in folders for file in folder.iterdir() if file.is_symlink()]
        for path in (*folders, *linked, *other_inputs):
            for ours in (self.out, self.work):
                if path.resolve().is_relative_to(ours):
                    raise RefusedError(
                        f"Writing {ours} would replace the input {path}.", "Choose another OUT."
                    )
        for folder in folders:
            if self.out.is_relative_to(folder):
                raise RefusedError(
                    f"{self.out} is inside the source {folder}.", "Choose an OUT beside it."
                )

    def check_work_is_ours(self) -> None:
        if self.work.exists() and not (
            self.work.is_dir() and ((self.work / _LOCK).exists() or not any(self.work.iterdir()))
        ):
            raise RefusedError(
                f"{self.work} exists and is not this program's work folder.",
                "Move it or choose another OUT.",
            )

    def check_free(self) -> None:
        self.check_work_is_ours()
        if not self.out.exists():
            return
        if self.out.is_mount():
            raise RefusedError(
                f"{self.out} is a mount point, which cannot be replaced.",
                "Give a new folder inside it.",
            )
        ours = self.out.is_dir() and (
            any((self.out / name).is_file() for name in (MANIFEST, SWEEP_SUMMARY))
            or not any(self.out.iterdir())
        )
        if not ours:
            raise RefusedError(
                f"{self.out} exists and is not an output of gqa-convert.", "Choose another OUT."
            )
        if not self.overwrite:
            raise RefusedError(f"{self.out} exists.", "Choose another OUT, or add --overwrite.")


@dataclass(frozen=True)
class Work:
    destination: Destination

    def path(self, name: str) -> Path:
        """A place for state that a later run may reuse."""
        return self.destination.work / name

    @property
    def scratch(self) -> Path:
        """A place for state that dies with this run."""
        return self.path(_SCRATCH)

    @contextmanager
    def staging(self, name: str) -> Iterator[Path]:
        """Yield an empty folder that becomes `path(name)` once the block has succeeded."""
        folder = self.scratch / "staged"
        folder.mkdir()
        yield folder
        flush(folder)
        folder.rename(self.path(name))

    def discard(self, name: str) -> None:
        # Renamed first, so that a kill never leaves half a folder under a trusted name.
        if self.path(name).exists():
            doomed = self.path(name).rename(self.scratch / name)
            shutil.rmtree(doomed) if doomed.is_dir() else doomed.unlink()

    def publish(self, name: str) -> None:
        out = self.destination.out
        self.destination.check_free()
        if out.exists():
            out.rename(self.path(_REPLACED))
        try:
            self.path(name).rename(out)
        finally:
            self.restore()
        flush(out.parent)
        self.clear()

    def restore(self) -> None:
        """Put back an earlier output that was moved aside and never got its successor."""
        if self.path(_REPLACED).exists() and not self.destination.out.exists():
            self.path(_REPLACED).rename(self.destination.out)
        self.discard(_REPLACED)

    def saved(self) -> list[str]:
        """What an earlier run left that is worth keeping."""
        root = self.destination.work
        return [
            path.name
            for path in root.iterdir()
            if path.name not in (_LOCK, _JOB, _SCRATCH)
            and path.suffix != PARTIAL
            and (path.is_file() or any(one.suffix != PARTIAL for one in path.iterdir()))
        ]

    def clear(self) -> None:
        for name in self.saved():
            self.discard(name)


@contextmanager
def locked_work(destination: Destination, job: dict[str, Any], restart: bool) -> Iterator[Work]:
    """Hold the work folder. `job` is everything that decides what saved state means."""
    from filelock import FileLock, Timeout

    root, work = destination.work, Work(destination)
    destination.check_work_is_ours()
    root.mkdir(parents=True, exist_ok=True)
    lock = FileLock(root / _LOCK, preserve_lock_file=True)
    try:
        lock.acquire(blocking=False)
    except (Timeout, FileNotFoundError):
        raise RefusedError(
            f"Another run is writing {destination.out}.", "Wait for it, or choose another OUT."
        ) from None
    try:
        shutil.rmtree(work.scratch, ignore_errors=True)
        for stray in list(root.rglob(f"*{PARTIAL}")):
            stray.unlink()
        work.scratch.mkdir()
        work.restore()
        if restart:
            work.clear()
        record = {"format_version": _FORMAT_VERSION, **job}
        if work.saved():
            _require_same(work.path(_JOB), record)
        write_object(work.path(_JOB), record)
        yield work
    finally:
        shutil.rmtree(work.scratch, ignore_errors=True)
        if not work.saved():
            _remove(root)
        lock.release()


def _remove(root: Path) -> None:
    # The lock goes last: it is what marks the folder as ours after a kill.
    for path in sorted(root.iterdir(), key=lambda path: path.name == _LOCK):
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    if not any(root.iterdir()):
        root.rmdir()


def _require_same(path: Path, job: dict[str, Any]) -> None:
    earlier = read_object(path) if path.exists() else {}
    changed = [key for key in job | earlier if job.get(key) != earlier.get(key)]
    if changed:
        names = ", ".join(key if " " in key else flag(key) for key in changed)
        raise RefusedError(
            f"{path.parent} holds unfinished work from a run that differs in {names}.",
            "Repeat that run's command, or add --restart to discard its work.",
        )


def nearest_folder(path: Path) -> Path:
    return next(folder for folder in (path, *path.parents) if folder.is_dir())


def require_disk(path: Path, needed: int) -> None:
    free = shutil.disk_usage(nearest_folder(path)).free
    if needed > free:
        raise RefusedError(
            f"This needs {needed / 1e6:,.0f} MB at {path}, and {free / 1e6:,.0f} MB are free.",
            "Free some space or use another disk.",
        )
