"""`OUT.work/`: all unfinished state of a job, locked, and turned into OUT by one rename."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

lazy from filelock import FileLock, Timeout

from gqa_convert.checkpoint.destination import LOCK, Destination
from gqa_convert.checkpoint.documents import PARTIAL, flush, read_object, write_object
from gqa_convert.errors import RefusedError

# The folders of the fit, of a merged model that awaits uptraining, of uptraining and of the result.
BLOCKS, CONVERTED, TRAINING, MODEL = "blocks", "converted", "training", "model"
WIDE_BLOCKS = "wide-blocks"  # of a sweep's shapes that need a pass of their own
_JOB = "job.json"
_SCRATCH = "scratch"
_REPLACED = "replaced"
_FORMAT_VERSION = 1


@dataclass(frozen=True)
class WorkFolder:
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
            if path.name not in (LOCK, _JOB, _SCRATCH)
            and path.suffix != PARTIAL
            and (path.is_file() or any(one.suffix != PARTIAL for one in path.iterdir()))
        ]

    def job(self) -> dict[str, Any] | None:
        """What decides the meaning of the saved state, or None if there is no such state."""
        if not (self.destination.work.exists() and self.saved()):
            return None
        job = read_object(self.path(_JOB)) if self.path(_JOB).exists() else {}
        if (version := job.pop("format_version", _FORMAT_VERSION)) != _FORMAT_VERSION:
            cause = f"{self.destination.work} has the unknown format {version}."
            raise RefusedError(cause, "Upgrade gqa-convert.")
        job.pop("plan", None)
        return job

    def plan(self) -> dict[str, Any]:
        """What the settings of the saved state were resolved to."""
        plan = read_object(self.path(_JOB)).get("plan") if self.job() else None
        return plan if isinstance(plan, dict) else {}

    def record_job(self, job: dict[str, Any], plan: dict[str, Any]) -> None:
        write_object(self.path(_JOB), {"format_version": _FORMAT_VERSION, **job, "plan": plan})

    def clear(self) -> None:
        for name in self.saved():
            self.discard(name)


@contextmanager
def locked_work(destination: Destination, restart: bool) -> Iterator[WorkFolder]:
    root, work = destination.work, WorkFolder(destination)
    destination.check_work_is_ours()
    root.mkdir(parents=True, exist_ok=True)
    lock = FileLock(root / LOCK, preserve_lock_file=True)
    try:
        lock.acquire(blocking=False)
    except Timeout, FileNotFoundError:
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
        yield work
    finally:
        shutil.rmtree(work.scratch, ignore_errors=True)
        if not work.saved():
            _remove(root)
        lock.release()


def _remove(root: Path) -> None:
    # The lock goes last: it is what marks the folder as ours after a kill.
    for path in sorted(root.iterdir(), key=lambda path: path.name == LOCK):
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    if not any(root.iterdir()):
        root.rmdir()
