"""What every writing job settles before its long work: text, memory, disk and identity."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gqa_convert import plan
from gqa_convert.checkpoint.cache import remember_path
from gqa_convert.checkpoint.destination import Destination, nearest_folder, require_disk
from gqa_convert.checkpoint.documents import digest
from gqa_convert.checkpoint.manifest import MANIFEST, Origin, Step, read_manifest
from gqa_convert.checkpoint.source import Source
from gqa_convert.checkpoint.work import Work
from gqa_convert.families.layout import Layout
from gqa_convert.families.model import Model
from gqa_convert.recipe import Convert, Gates, Job, Publishing, Restartable, Sweep
from gqa_convert.results import Needs
from gqa_convert.text.data import Data

if TYPE_CHECKING:
    from gqa_convert.text.supply import Supply

# These never change the weights. Inputs are left out too: they are known by their contents.
NOT_RECORDED = {
    *(item.name for kind in (Gates, Publishing, Restartable) for item in fields(kind)),
    *("model", "revision", "teacher", "data", "out", "report", "push", "device", "tracker"),
}


def destination_for(
    settings: Job, out: str | Path, sources: Sequence[Source], data: Sequence[Data]
) -> Destination:
    destination = Destination(Path(out).expanduser().resolve(), settings.overwrite)
    folders = [source.store.folder for source in sources]
    destination.check_apart_from(folders, [file for one in data for file in one.files])
    return destination


@dataclass(frozen=True)
class Identity:
    """What decides whether saved work, or a finished output, belongs to this job."""

    command: str
    settings: dict[str, Any]
    sources: Sequence[Source]
    data: Sequence[Data]

    @classmethod
    def of(
        cls, command: str, settings: Job, sources: Sequence[Source], data: Sequence[Data]
    ) -> Identity:
        values = {key: value for key, value in vars(settings).items() if key not in NOT_RECORDED}
        plain = {
            key: list(value) if isinstance(value, tuple) else value for key, value in values.items()
        }
        return cls(command, dict(sorted(plain.items())), sources, data)

    @property
    def record(self) -> dict[str, Any]:
        # A job that learns is worth resuming on a fresh copy of its source; the others are as
        # fast as the hash that would recognise one.
        learns = self.settings.get("method", "fit") == "fit" or self.settings.get("uptrain_tokens")
        return {
            "its command": self.command,
            "its source": [source.contents if learns else source.stamp for source in self.sources],
            "data": [one.identity for one in self.data],
            **self.settings,
        }

    def made(self, out: Path) -> bool:
        path = out / MANIFEST
        return path.is_file() and read_manifest(path).steps[-1].fingerprint == digest(self.record)

    def step(self, tokens_learned: int, teacher: Origin | None = None) -> Step:
        for one in self.data:
            if one.path is not None:
                remember_path(one.identity, one.path)
        return Step(
            command=self.command,
            settings=self.settings,
            fingerprint=digest(self.record),
            data=[
                Origin(name=one.name, identity=one.identity, on_hub=one.path is None)
                for one in self.data
            ],
            tokens_learned=tokens_learned,
            teacher=teacher,
        )


def claim(destination: Destination, identity: Identity, settings: Job, reuse: bool) -> bool:
    """Whether OUT is this very job's finished output. If not, refuses unless it can be made."""
    # A work folder beside a finished OUT means a kill during the last clean-up.
    started = destination.work.exists()
    if (reuse or started) and not settings.restart and identity.made(destination.out):
        return True
    destination.check_free()
    if started and not settings.restart:
        Work(destination).require_made_by(identity.record)
    return False


def open_supply(model: Model, settings: Job, data: Sequence[Data]) -> Supply:
    """The user's text as `model` reads it, or else its samples. Nothing is read or sampled yet."""
    from gqa_convert.runner.hardware import pick_device
    from gqa_convert.text.sampling import Samples
    from gqa_convert.text.supply import data_supply, sampled_supply
    from gqa_convert.text.tokens import Tokens

    tokens, device = Tokens(model.source), pick_device(settings.device)
    if data:
        return data_supply(data, settings.text_column, tokens)
    return sampled_supply(Samples(model, tokens, settings.seed, device), tokens, model.source.name)


def conversion_needs(
    model: Model, targets: Sequence[Layout], settings: Convert | Sweep, supply: Supply | None
) -> Needs:
    """Refuses a job that lacks text or memory. `supply` is None when nothing is measured."""
    disk = sum(plan.output_bytes(model, target) for target in targets)
    memory = plan.streaming_bytes(model)
    if supply is not None:
        from gqa_convert.runner.hardware import compute_dtype, pick_device, require_memory
        from gqa_convert.text.mixture import cycle_for, natural_tokens

        device, budget = pick_device(settings.device), plan.calibration_tokens(model, settings)
        lengths = plan.check_lengths(model.layout, settings.context, settings.effort)
        itemsize = compute_dtype(model.checkpoint.dtype, device).itemsize
        memory = plan.blockwise_bytes(model, device, lengths.context, fitting=budget > 0)
        require_memory(
            memory, device, "One layer", "Lower --context, or use a larger device.", False
        )
        reach = plan.reach(model, lengths.context)
        cycle = cycle_for(model.layout.form, budget, reach, lengths.seq_len)
        body = natural_tokens(budget, cycle)
        memory = max(memory, supply.check(lengths.held_out, body, lengths.seq_len))
        if budget:
            # Finished blocks, and the activations that may spill.
            blocks = sum(plan.attention_parameters(one) * one.layers for one in targets)
            disk += blocks * plan.element_bytes(model.checkpoint)
            disk += (len(targets) + 7) * budget * model.layout.hidden * itemsize
    return Needs(download_bytes=model.source.download_bytes, disk_bytes=disk, memory_bytes=memory)


def require_space(needs: Needs, destination: Destination, source: Source) -> None:
    work, download = destination.work, needs.download_bytes
    written = sum(file.stat().st_size for file in work.rglob("*.safetensors"))
    disk = max(needs.disk_bytes - written, 0)
    if download:
        require_disk(source.store.folder, download)
        same_disk = nearest_folder(work).stat().st_dev == source.store.folder.stat().st_dev
        disk += download * same_disk
    require_disk(destination.out, disk)
