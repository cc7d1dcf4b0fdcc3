"""The fit stage: fits each block in turn, on the hidden states of source and student."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch

from gqa_convert import progress
from gqa_convert.architectures.calls import ModuleCall
from gqa_convert.architectures.model import Model
from gqa_convert.architectures.rotary import key_layout
from gqa_convert.architectures.spec import ModelSpec
from gqa_convert.architectures.translate import pack, read_attention, regrouped
from gqa_convert.checkpoint.tensors import Checkpoint, held
from gqa_convert.checkpoint.work import BLOCKS, WIDE_BLOCKS, WorkFolder
from gqa_convert.data.calibration import CalibrationSet, calibration_set
from gqa_convert.data.mixture import MixtureDataset
from gqa_convert.errors import GqaError
from gqa_convert.plan import FitPlan
from gqa_convert.runtime.activations import (
    ActivationCache,
    ActivationStore,
    embed,
    open_activation_store,
)
from gqa_convert.runtime.lazy_model import LazyModel
from gqa_convert.solver.attention import Attention
from gqa_convert.solver.fit import FitSteps, fit
from gqa_convert.solver.key_layout import KeyLayout
from gqa_convert.stages.fit_state import FitState
from gqa_convert.stages.pool import MergedHeads, layer_seed
from gqa_convert.stages.reconstruction import BlockReconstruction, DecoderBlock

# Rough shares of a block's time, for the ETA: the source, our inputs, the fit and our outputs.
_SOURCE, _OBSERVE, _FIT, _ADVANCE = 1.0, 0.2, 2.0, 1.0


@dataclass(frozen=True)
class _Student:
    spec: ModelSpec
    meta_model: LazyModel  # has no weights, and lends its attention modules
    hidden: ActivationCache
    calls: list[list[ModuleCall]]  # its own, as rotary tables depend on the width of its heads
    layout: KeyLayout


def fit_layerwise(
    model: Model, targets: Sequence[ModelSpec], plan: FitPlan, work: WorkFolder
) -> list[MergedHeads]:
    """In one pass, but for wide shapes of another class, or that an earlier run did not fit."""
    state = FitState(work.path(BLOCKS), model.spec)
    first = [one for one in targets if model.in_class_of(one) is model and state.can_fit(one)]
    results = _fit_together(model, first, plan, work, state) if first else []
    if rest := [one for one in targets if one not in first]:
        wide = model.in_class_of(rest[0])
        results += _fit_together(
            wide, rest, plan, work, FitState(work.path(WIDE_BLOCKS), wide.spec)
        )
    return results


def _fit_together(
    model: Model, targets: Sequence[ModelSpec], plan: FitPlan, work: WorkFolder, state: FitState
) -> list[MergedHeads]:
    layers = model.spec.layers
    if state.finished < layers:
        text, count = plan.check.text, plan.mixture.text_tokens
        text.prepare(plan.check.lengths.held_out, count)
        train = text.train_text(count)
        dataset = MixtureDataset(train.tokens, text.tokenizer.sampler, plan.mixture, train.roles)
        with open_activation_store(work.scratch, plan.check.device) as store:
            _Calibration(model, targets, plan, calibration_set(dataset, layers), state, store).run()

    results = []
    for target in targets:
        blocks, groups = zip(*(state.read_block(n, target) for n in range(layers)), strict=True)
        shapes = _shapes_only(model, target)
        tensors = {name: model.checkpoint.tensors[name] for name in shapes.tensors}
        tensors |= {name: one for block in blocks for name, one in block.items()}
        results.append(MergedHeads(replace(shapes, tensors=tensors), target, list(groups)))
    return results


def _shapes_only(model: Model, target: ModelSpec) -> Checkpoint:
    """The converted model's config and shapes. Its attention tensors are never read."""
    return regrouped(model.checkpoint, model.spec, target.attention, lambda _: NotImplemented)


@dataclass
class _Calibration:
    model: Model
    targets: Sequence[ModelSpec]
    plan: FitPlan
    data: CalibrationSet
    state: FitState
    store: ActivationStore

    def __post_init__(self) -> None:
        device, batches = self.plan.check.device, self.data.batches
        self.network = LazyModel(self.model.checkpoint, device)
        self.source, self.calls = embed(self.network, batches, self.store)
        # Without the source's states, each layer aims at its own old output and repairs no drift.
        self.caches = {"source": self.source} if self.plan.repairs_drift else {}
        if not self.plan.repairs_drift:
            self.source.clear()
        self.students = []
        for target in self.targets:
            meta_model = LazyModel(_shapes_only(self.model, target), device)
            hidden, calls = embed(meta_model, batches, self.store)
            self.caches[self.state.label(target)] = hidden
            layout = key_layout(self.network.module, self.model.spec, meta_model.module, target)
            self.students.append(_Student(target, meta_model, hidden, calls, layout))

    @torch.no_grad()
    def run(self) -> None:
        layers, finished, key = self.model.spec.layers, self.state.finished, self.data.digest
        if finished:
            progress.note(f"Continuing after block {finished} of {layers}.")
        # States that were saved for other batches are computed again through the finished blocks.
        first = self.state.read_states(self.caches, key, self.network.device, self.network.dtype)
        cost = _SOURCE * bool(self.source) + len(self.students) * (_OBSERVE + _FIT + _ADVANCE)
        total, done = (cost * self.data.tokens(range(n)) for n in (layers, first))
        with progress.task("Fitting", total, done) as advance:
            for layer in range(first, layers):
                with self.network.loaded(layer):
                    self._run_block(layer, partial(advance, detail=f"block {layer + 1}/{layers}"))
                if layer >= finished:
                    self.state.write_states(
                        layer + 1, self.caches, key, self.data.counts[layer + 1]
                    )

    def _run_block(self, layer: int, tick: progress.Tick) -> None:
        spec, count = self.model.spec, self.data.counts[layer]
        block = DecoderBlock(
            self.network.blocks[layer], [x[layer] for x in self.calls[:count]], spec
        )
        sizes = [batch.tokens.numel() for batch in self.data.batches[:count]]
        outputs, residuals = ActivationCache(self.store), ActivationCache(self.store)
        for batch, size in enumerate(sizes if self.source else ()):
            outputs[batch], residuals[batch], self.source[batch] = block.step(
                self.source[batch], batch
            )
            tick(size * _SOURCE)
        for student in self.students:
            module = student.meta_model.blocks[layer].get_submodule(spec.family.attention)
            calls = [one[layer] for one in student.calls[:count]]
            objective = BlockReconstruction(
                block, module, calls, student.hidden, self.store, self.data
            )
            for batch, size in enumerate(sizes):
                objective.observe(
                    batch, (outputs[batch], residuals[batch]) if self.source else None
                )
                tick(size * _OBSERVE)
            fitted = self._fitted(layer, student, objective)
            tick(sum(sizes) * _FIT)
            rounded = fitted.map(lambda part: part.to(self.network.device, self.network.dtype))
            for batch, size in enumerate(sizes):
                if batch < self.data.counts[layer + 1]:
                    objective.advance(rounded, batch)
                tick(size * _ADVANCE)
            objective.close()
        outputs.clear()
        residuals.clear()

    def _fitted(self, layer: int, student: _Student, objective: BlockReconstruction) -> Attention:
        checkpoint, spec, target = self.model.checkpoint, self.model.spec, student.spec
        if layer < self.state.finished:
            saved = {**checkpoint.tensors, **self.state.read_block(layer, target)[0]}
            return read_attention(replace(checkpoint, tensors=saved), target, layer)
        norms = (
            objective.target(n).norm(dtype=torch.float32) for n in range(self.data.counts[layer])
        )
        if not math.isfinite(sum(map(float, norms))):
            raise GqaError(
                f"The activations in block {layer} are not finite.",
                "Check the source's weights with `gqa-convert verify`.",
            )
        source = read_attention(checkpoint, spec, layer)
        source = source.map(lambda part: part.to(self.network.device, torch.float32))
        generator = torch.Generator().manual_seed(layer_seed(self.plan.mixture.seed, layer))
        steps = FitSteps(epochs=self.plan.epochs, bands=not self.data.scarce)
        result = fit(source, target.attention, objective, steps, generator, student.layout)
        named = {
            spec.prefix(layer) + name: one for name, one in pack(result.attention, spec).items()
        }
        tensors = {name: held(one, checkpoint.tensors[name].dtype) for name, one in named.items()}
        self.state.write_block(layer, target, result.groups, tensors)
        return result.attention
