"""Fits a model block by block, carrying the source's hidden states and each converted model's."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch

from gqa_convert import plan, progress
from gqa_convert.calibrate.block import Block, BlockLesson
from gqa_convert.calibrate.saved import Saved
from gqa_convert.calibrate.syllabus import Syllabus, make_syllabus
from gqa_convert.checkpoint.tensors import Checkpoint, held
from gqa_convert.checkpoint.work import Work
from gqa_convert.errors import GqaError
from gqa_convert.families.calls import Call
from gqa_convert.families.model import Model
from gqa_convert.families.translate import pack, read_attention, regrouped
from gqa_convert.heads.fit import Steps, fit
from gqa_convert.recipe import Convert, Sweep
from gqa_convert.runner.hardware import pick_device
from gqa_convert.runner.network import Network
from gqa_convert.runner.passes import embed
from gqa_convert.runner.stream import Shelf, Stream, open_shelf
from gqa_convert.text.mixture import Mixture, cycle_for, natural_tokens
from gqa_convert.text.supply import Supply

# Rough shares of a block's time, for the ETA: the source, our inputs, the fit and our outputs.
_SOURCE, _OBSERVE, _FIT, _ADVANCE = 1.0, 0.2, 2.0, 1.0


@dataclass(frozen=True)
class _Student:
    kv_heads: int
    outline: Network  # no weights: it lends its attention modules
    hidden: Stream


def calibrate(
    model: Model, counts: Sequence[int], settings: Convert | Sweep, supply: Supply, work: Work
) -> dict[int, tuple[Checkpoint, list[list[list[int]]]]]:
    """For each count of KV heads, the fitted checkpoint and its groups."""
    layout, saved, device = model.layout, Saved(work.path("blocks")), pick_device(settings.device)
    if device.type == "cuda" and settings.effort != "thorough":
        progress.note("On a GPU, --effort thorough takes little longer and gives a better model.")
    if saved.finished < layout.layers:
        lengths = plan.check_lengths(layout, settings.context, settings.effort)
        total = plan.calibration_tokens(model, settings)
        reach = plan.reach(model, lengths.context)
        cycle = cycle_for(layout.form, total, reach, lengths.seq_len)
        body = natural_tokens(total, cycle)
        supply.prepare(lengths.held_out, body)
        mixture = Mixture(
            supply.body_stream(body),
            supply.tokens.palette,
            total,
            lengths.seq_len,
            lengths.context,
            reach,
            settings.seed,
            cycle,
        )
        with open_shelf(work.scratch, device) as shelf:
            syllabus = make_syllabus(mixture, layout.layers)
            _Pass(model, counts, syllabus, settings, saved, shelf).run()

    results = {}
    for count in counts:
        outline, groups = _outline(model, count), []
        tensors = dict(outline.tensors)
        for layer in range(layout.layers):
            block, grouped = saved.read_block(layer, count)
            tensors |= block
            groups.append(grouped)
        results[count] = replace(outline, tensors=tensors), groups
    return results


def _outline(model: Model, kv_heads: int) -> Checkpoint:
    """The converted model's config and shapes. Its attention tensors are never read."""
    return regrouped(model.checkpoint, model.layout, kv_heads, lambda _: NotImplemented)


class _Pass:
    def __init__(
        self,
        model: Model,
        counts: Sequence[int],
        syllabus: Syllabus,
        settings: Convert | Sweep,
        saved: Saved,
        shelf: Shelf,
    ) -> None:
        self.model, self.syllabus, self.settings, self.saved, self.shelf = (
            model,
            syllabus,
            settings,
            saved,
            shelf,
        )
        device = pick_device(settings.device)
        self.network = Network(model.checkpoint, device)
        embedded, self.calls = embed(self.network, syllabus.batches, shelf)
        self.students = [
            _Student(n, Network(_outline(model, n), device), Stream(shelf)) for n in counts
        ]
        self.streams = {str(one.kv_heads): one.hidden for one in self.students}
        for index in range(len(embedded)):
            for student in self.students:
                student.hidden[index] = embedded[index]
        # Without the source's stream, each layer aims at its own old output and repairs no drift.
        self.source = embedded if settings.effort != "quick" else None
        if self.source is None:
            embedded.clear()
        else:
            self.streams["source"] = self.source
        if saved.finished:
            progress.note(f"Continuing after block {saved.finished} of {model.layout.layers}.")
            saved.read_streams(self.streams, device, self.network.dtype)

    @torch.no_grad()
    def run(self) -> None:
        layers, first = self.model.layout.layers, self.saved.finished
        cost = _SOURCE * bool(self.source) + len(self.students) * (_OBSERVE + _FIT + _ADVANCE)
        total, done = (cost * self.syllabus.tokens(range(n)) for n in (layers, first))
        with progress.task("Fitting", total, done) as advance:
            for layer in range(first, layers):
                calls = [one[layer] for one in self.calls[: self.syllabus.counts[layer]]]
                with self.network.holding(layer):
                    self._fit_block(
                        layer, calls, partial(advance, detail=f"block {layer + 1}/{layers}")
                    )
                self.saved.write_streams(layer + 1, self.streams, self.syllabus.counts[layer + 1])

    def _fit_block(self, layer: int, calls: list[Call], tick: progress.Tick) -> None:
        layout, checkpoint = self.model.layout, self.model.checkpoint
        block = Block(self.network.blocks[layer], calls, layout)
        sizes = [batch.tokens.numel() for batch in self.syllabus.batches[: len(calls)]]
        outputs, residuals = Stream(self.shelf), Stream(self.shelf)
        if self.source is not None:
            for batch, size in enumerate(sizes):
                outputs[batch], residuals[batch], self.source[batch] = block.step(
                    self.source[batch], batch
                )
                tick(size * _SOURCE)
        source = read_attention(checkpoint, layout, layer).map(
            lambda part: part.to(self.network.device, torch.float32)
        )
        for student in self.students:
            twin = student.outline.blocks[layer].get_submodule(layout.family.attention)
            lesson = BlockLesson(block, twin, student.hidden, self.shelf, self.syllabus)
            for batch, size in enumerate(sizes):
                lesson.observe(batch, (outputs[batch], residuals[batch]) if self.source else None)
                tick(size * _OBSERVE)
            if not math.isfinite(
                sum(
                    float(lesson.target(batch).norm(dtype=torch.float32))
                    for batch in range(len(sizes))
                )
            ):
                raise GqaError(
                    f"The activations in block {layer} are not finite.",
                    "Check the source's weights with `gqa-convert verify`.",
                )
            seed = plan.layer_seed(self.settings.seed, layer)
            steps = Steps(epochs=plan.budget(self.model, self.settings.effort).epochs)
            fitted = fit(
                source, student.kv_heads, lesson, steps, torch.Generator().manual_seed(seed)
            )
            tick(sum(sizes) * _FIT)
            named = {
                layout.prefix(layer) + name: one
                for name, one in pack(fitted.attention, layout).items()
            }
            entries = {
                name: held(one, checkpoint.tensors[name].dtype) for name, one in named.items()
            }
            self.saved.write_block(layer, fitted.groups, entries)
            rounded = fitted.attention.map(lambda part: part.to(self.network.dtype))
            for batch, size in enumerate(sizes):
                if batch < self.syllabus.counts[layer + 1]:
                    lesson.advance(rounded, batch)
                tick(size * _ADVANCE)
            lesson.close()
        outputs.clear()
        residuals.clear()
