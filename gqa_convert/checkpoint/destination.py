"""`Destination`: where an output goes, and the checks that writing it destroys nothing."""

import shutil
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from gqa_convert.checkpoint.companions import matches
from gqa_convert.checkpoint.documents import PARTIAL, require_creatable
from gqa_convert.checkpoint.manifest import (
    MANIFEST,
    SWEEP_FRONTIER,
    SWEEP_MODELS,
    SWEEP_PLOT,
    SWEEP_SUMMARY,
    SWEEP_TABLE,
    files_in,
    read_manifest,
)
from gqa_convert.errors import RefusedError

LOCK = "gqa-convert.lock"
_LITTER = (".DS_Store", "__pycache__", ".ipynb_checkpoints", f"*{PARTIAL}")


@dataclass(frozen=True)
class Destination:
    out: Path
    overwrite: bool

    @property
    def work(self) -> Path:
        return self.out.with_name(self.out.name + ".work")

    def check_apart_from(self, sources: Iterable[Path], other_inputs: Iterable[Path]) -> None:
        """Refuse a destination whose creation or replacement would touch an input."""
        if Path.cwd().is_relative_to(self.out):
            raise RefusedError(
                f"Writing {self.out} would replace the current folder.", "Give a new folder as OUT."
            )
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
        require_creatable(self.out)
        if self.work.exists() and not (
            self.work.is_dir() and ((self.work / LOCK).exists() or not any(self.work.iterdir()))
        ):
            raise RefusedError(
                f"{self.work} exists and is not this program's work folder.",
                "Move it or choose another OUT.",
            )

    def check_free(self) -> None:
        self.check_work_is_ours()
        if self.out.is_mount():
            raise RefusedError(
                f"{self.out} is a mount point, which cannot be replaced.",
                "Give a new folder inside it.",
            )
        if not self.out.exists() or (self.out.is_dir() and not any(self.out.iterdir())):
            return
        if not any((self.out / name).is_file() for name in (MANIFEST, SWEEP_SUMMARY)):
            raise RefusedError(
                f"{self.out} exists and is not an output of gqa-convert.", "Choose another OUT."
            )
        if not self.overwrite:
            raise RefusedError(f"{self.out} exists.", "Choose another OUT, or add --overwrite.")
        if added := _added_to(self.out):
            raise RefusedError(
                f"{self.out} also holds {', '.join(added[:5])}, which gqa-convert did not write.",
                "Move that out of the way, or choose another OUT.",
            )


def _added_to(output: Path) -> list[str]:
    """The files, at any depth, that the output's own record does not list."""
    others = set(files_in(output))
    if not (output / MANIFEST).is_file():
        others -= {SWEEP_SUMMARY, SWEEP_TABLE, SWEEP_FRONTIER, SWEEP_PLOT}
    for folder in ("", *SWEEP_MODELS):
        if (output / folder / MANIFEST).is_file():
            written = [MANIFEST, *read_manifest(output / folder / MANIFEST).files]
            others -= {str(Path(folder, name)) for name in written}
    return sorted(one for one in others if not any(matches(x, _LITTER) for x in Path(one).parts))


def nearest_folder(path: Path) -> Path:
    return next(folder for folder in (path, *path.parents) if folder.is_dir())


def free_disk(path: Path) -> int:
    return shutil.disk_usage(nearest_folder(path)).free


def require_disk(path: Path, needed: int) -> None:
    free = free_disk(path)
    if needed > free:
        raise RefusedError(
            f"This needs {needed / 1e6:,.0f} MB at {path}, and {free / 1e6:,.0f} MB are free.",
            "Free some space or use another disk.",
        )
