"""`Fingerprint`: decides whether saved work, or a finished output, belongs to a job."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from pathlib import Path
from typing import Any

from gqa_convert.checkpoint.cache import remember_path
from gqa_convert.checkpoint.documents import digest
from gqa_convert.checkpoint.hashes import PROBED_WHOLE
from gqa_convert.checkpoint.manifest import MANIFEST, Origin, Step, read_manifest
from gqa_convert.checkpoint.source import Source
from gqa_convert.checkpoint.work import MODEL, TRAINING, WorkFolder
from gqa_convert.data.files import DataFiles, starts_alike
from gqa_convert.errors import RefusedError
from gqa_convert.options import Gates, Job, Publishing, Training
from gqa_convert.planning.origins import data_origin
from gqa_convert.validation import flag

# These never change the weights. Inputs are left out too: they are known by their contents.
NOT_RECORDED = {
    *(item.name for kind in (Gates, Publishing) for item in fields(kind)),
    *("model", "revision", "teacher", "data", "out", "report", "push", "device", "tracker"),
    *("overwrite", "restart", "dry_run"),
    *("eval_data", "windows", "task", "task_limit", "cache_dtype"),
}
_UPTRAINING = {"uptrain_tokens", *(item.name for item in fields(Training))}
_SOURCE, _TEXT = "its source", "its text"
TEXT_RECORDS = "text_records"  # kept beside a job's record, and no part of it


@dataclass(frozen=True)
class Fingerprint:
    command: str
    settings: dict[str, Any]
    defaults: dict[str, Any]  # stand in for options that were added after a record was written
    sources: Sequence[Source]
    data: Sequence[DataFiles]

    @classmethod
    def of(
        cls, command: str, options: Job, sources: Sequence[Source], data: Sequence[DataFiles]
    ) -> Fingerprint:
        def plain(values: dict[str, Any]) -> dict[str, Any]:
            names = sorted(values.keys() - NOT_RECORDED)
            return {
                n: list(values[n]) if isinstance(values[n], tuple) else values[n] for n in names
            }

        defaults = {item.name: item.default for item in fields(options)}
        return cls(command, plain(vars(options)), plain(defaults), sources, data)

    @property
    def _inputs(self) -> dict[str, Any]:
        # A job that learns is worth resuming on a fresh copy of its source; the others are as
        # fast as the hash that would recognise one.
        learns = self.settings.get("method", "fit") == "fit" or self.settings.get("uptrain_tokens")
        return {
            "its command": self.command,
            _SOURCE: [source.contents if learns else source.stamp for source in self.sources],
            "data": [one.identity for one in self.data],
        }

    @cached_property
    def _corpora(self) -> list[Origin]:
        return [data_origin(one) for one in self.data]

    @property
    def record(self) -> dict[str, Any]:
        return self._inputs | {_TEXT: [one.contents for one in self._corpora]} | self.settings

    def made(self, out: Path) -> bool:
        if not (out / MANIFEST).is_file():
            return False
        step = read_manifest(out / MANIFEST).steps[-1]
        same = self.defaults | step.settings == self.settings
        if not same or step.fingerprint != digest(self._inputs | step.settings):
            return False
        if any(one.contents for one in step.data):
            return [one.contents for one in step.data] == [one.contents for one in self._corpora]
        # Without hashes, only its age shows that a large file was not edited in an unread place.
        files = [file.stat() for one in self.data for file in one.files]
        written = (out / MANIFEST).stat().st_mtime
        return all(one.st_size <= PROBED_WHOLE or one.st_mtime <= written for one in files)

    def check_work(self, work: WorkFolder) -> bool:
        """Refuses another job's work. True if only its uptraining differs, and may be redone."""
        if (saved := work.job()) is None:
            return False
        saved.pop(TEXT_RECORDS, None)
        ours = self.record
        earlier = self.defaults | {_TEXT: ours[_TEXT]} | saved
        if earlier.get(_SOURCE) == [source.stamp for source in self.sources]:
            earlier[_SOURCE] = ours[_SOURCE]
        changed = [key for key in ours | earlier if ours.get(key) != earlier.get(key)]
        tokens = ours.get("uptrain_tokens", 0)
        if changed and tokens and _UPTRAINING.issuperset(changed):
            failed_gate = work.path(MODEL).exists() and tokens > earlier["uptrain_tokens"]
            if failed_gate or not work.path(TRAINING).exists():
                return True
        if changed:
            names = ", ".join(key if " " in key else flag(key) for key in changed)
            raise RefusedError(
                f"{work.destination.work} is from an unfinished run that differs in {names}.",
                "Repeat that run's command, or add --restart to discard its work.",
            )
        return False

    def tokens_read(self, steps: Sequence[Step]) -> int:
        """By those of these earlier steps that had any of this job's text."""

        def is_ours(corpus: Origin) -> bool:
            return any(starts_alike(corpus.identity, one.identity) for one in self.data)

        return sum(step.tokens_read for step in steps if any(map(is_ours, step.data)))

    def step(self, data_tokens: int, **outcome: Any) -> Step:
        """This job as an entry of a manifest."""
        for one in self.data:
            if one.path is not None:
                remember_path(one.identity, one.path)
        fingerprint = digest(self._inputs | self.settings)
        return Step(
            command=self.command,
            settings=self.settings,
            fingerprint=fingerprint,
            data=self._corpora,
            data_tokens=data_tokens if self.data else 0,
            **outcome,
        )
