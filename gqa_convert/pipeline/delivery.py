"""The end that `convert` and `uptrain` share: build, measure, gate, rename and push."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from gqa_convert import plan, progress
from gqa_convert.checkpoint.destination import Destination
from gqa_convert.checkpoint.manifest import MANIFEST, Manifest, read_manifest
from gqa_convert.checkpoint.source import open_source
from gqa_convert.checkpoint.work import Work, locked_work
from gqa_convert.errors import GqaError
from gqa_convert.families.model import Model, open_model
from gqa_convert.measure.gates import apply_gates, enforce
from gqa_convert.pipeline.advice import advice
from gqa_convert.pipeline.preparation import Identity, require_space
from gqa_convert.recipe import Convert, Job, Push, Uptrain
from gqa_convert.results import Output, Quality

if TYPE_CHECKING:
    from gqa_convert.text.supply import Supply

MODEL = "model"


@dataclass(frozen=True)
class Check:
    """The held-out measurement that ends a job."""

    reference: Model | None
    supply: Supply
    lengths: plan.Lengths

    @contextmanager
    def judging(self, settings: Job, scratch: Path) -> Iterator[Callable[[Model], Quality]]:
        from gqa_convert.measure.quality import Judge
        from gqa_convert.measure.suite import build_suite
        from gqa_convert.runner.hardware import pick_device
        from gqa_convert.runner.stream import open_shelf

        device = pick_device(settings.device)
        suite = build_suite(self.supply, self.lengths, self.lengths.held_out, settings.seed)
        reference = self.reference.fetched().as_saved if self.reference else None
        with open_shelf(scratch, device) as shelf:
            judge = Judge(suite, reference, device, shelf)
            yield lambda model: judge.measure(model.as_saved)


@dataclass(frozen=True)
class Order:
    settings: Convert | Uptrain
    identity: Identity
    destination: Destination
    planned: Output
    finished: bool  # OUT is already this job's output, which is then only gated and pushed
    build: Callable[[Work], Manifest]  # leaves a complete output as MODEL in the work folder
    check: Check | None
    reject_collapse: bool


def deliver(order: Order) -> Output:
    settings, destination, start = order.settings, order.destination, time.monotonic()
    finished, planned = order.finished, order.planned
    if not finished:
        require_space(planned.needs, destination, order.identity.sources[0])
    publication = None
    if settings.push:
        from gqa_convert.hub.upload import check_before_work

        sources = [one.store.repo for one in order.identity.sources if one.store.repo]
        raw = order.check is None and planned.kv_heads != planned.source_kv_heads
        publication = check_before_work(_push_settings(order), sources, raw, finished)
    if settings.dry_run:
        return replace(planned, publication=publication)

    with locked_work(destination, order.identity.record, settings.restart) as work:
        if finished:
            progress.note(f"{destination.out} is already finished.")
            work.clear()
        else:
            destination.check_free()  # another run may have finished since the plan was made
        folder = destination.out if finished else work.path(MODEL)
        manifest = read_manifest(folder / MANIFEST) if folder.exists() else order.build(work)
        manifest = _measured(order, manifest, folder, work)
        result = replace(
            planned,
            quality=manifest.quality,
            training=manifest.steps[-1].training,
            gates=apply_gates(settings, manifest.quality, order.reject_collapse),
            seconds=time.monotonic() - start,
        )
        passed = all(gate.passed for gate in result.gates)
        result = replace(result, notes=result.notes + advice(settings, manifest, folder, passed))
        kept = f"It is kept in {folder}, and the same command with another gate reuses it."
        enforce(result.gates, result, kept)
        if not finished:
            work.publish(MODEL)
    return _pushed(order, result) if settings.push else result


def _measured(order: Order, manifest: Manifest, folder: Path, work: Work) -> Manifest:
    if manifest.quality is None and order.check is not None:
        with order.check.judging(order.settings, work.scratch) as measure:
            manifest = replace(manifest, quality=measure(open_model(open_source(folder))))
        manifest.write(folder)
    return manifest


def _push_settings(order: Order) -> Push:
    settings = order.settings
    return Push(
        order.destination.out,
        str(settings.push),
        public=settings.public,
        overwrite=settings.overwrite,
        allow_poor=settings.allow_poor,
        create_pr=settings.create_pr,
    )


def _pushed(order: Order, result: Output) -> Output:
    from gqa_convert.hub.upload import push

    try:
        return replace(result, publication=push(_push_settings(order), in_passing=True))
    except GqaError as error:
        step = (
            f"{error.next_step} The model is safe in {order.destination.out}; `gqa-convert push` "
            "sends it."
        )
        raise type(error)(error.cause, step, result) from error
