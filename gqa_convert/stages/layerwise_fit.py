"""The fit stage: fits each block in turn, on the hidden states of source and student."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from gqa_convert import progress
from gqa_convert.architectures.calls import ModuleCall
from gqa_convert.architectures.model import Model
from gqa_convert.architectures.rotary import key_layout
from gqa_convert.architectures.spec import ModelSpec
from gqa_convert.architectures.translate import pack, read_attention, regrouped
from gqa_convert.checkpoint.tensors import Checkpoint, held, torch_dtype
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
from gqa_convert.runtime.cpu_attention import attention_by_products
from gqa_convert.runtime.cpu_products import onednn_products
from gqa_convert.runtime.denormals import without_denormals
from gqa_convert.runtime.lazy_model import LazyModel
from gqa_convert.solver.fit import FitSteps, fit
from gqa_convert.solver.key_layout import KeyLayout
from gqa_convert.stages.batching import batched
from gqa_convert.stages.fit_state import FitState
from gqa_convert.stages.pool import MergedHeads, layer_seed
from gqa_convert.stages.reconstruction import BlockReconstruction, DecoderBlock

# Rough shares of a block's time, for the ETA: the source, our inputs, the fit and our outputs.
_SOURCE, _OBSERVE, _FIT, _ADVANCE = 1.0, 0.2, 2.0, 0.8
# Hidden states are saved this rarely, and more rarely still where saving would take over a share
# of the time.
_SAVE_SECONDS, _SAVE_SHARE = 60.0, 0.05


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
    """In one pass, but for wide shapes of another class."""
    state = FitState(work.path(BLOCKS), model.spec)
    first = [one for one in targets if model.in_class_of(one) is model]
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
    if unfinished := [one for one in targets if state.finished(one) < layers]:
        data = _calibration_set(plan, layers)
        with open_activation_store(work.scratch, plan.check.device, plan.working_bytes) as store:
            _Calibration(model, unfinished, plan, data, state, store).run()
    state.discard_states()

    results = []
    for target in targets:
        blocks, groups = zip(*(state.read_block(n, target) for n in range(layers)), strict=True)
        shapes = _shapes_only(model, target)
        tensors = {name: model.checkpoint.tensors[name] for name in shapes.tensors}
        tensors |= {name: one for block in blocks for name, one in block.items()}
        results.append(MergedHeads(replace(shapes, tensors=tensors), target, list(groups)))
    return results


def _calibration_set(plan: FitPlan, layers: int) -> CalibrationSet:
    text, count = plan.check.text, plan.mixture.text_tokens
    text.prepare(plan.check.lengths.held_out, count)
    train = text.train_text(count)
    dataset = MixtureDataset(train.tokens, text.tokenizer.sampler, plan.mixture, train.roles)
    data, windows = calibration_set(dataset, layers), plan.batch_windows
    return batched(data, windows * plan.mixture.seq_len) if windows > 1 else data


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
        layers, key = self.model.spec.layers, self.data.digest
        finished = min(map(self.state.finished, self.targets))
        if finished:
            progress.note(f"Continuing after block {finished} of {layers}.")
        # States that are behind, or of other batches, are computed through the finished blocks.
        first = self.state.read_states(self.caches, key, self.network.device, self.network.dtype)
        cost = _SOURCE * bool(self.source) + len(self.students) * (_OBSERVE + _FIT + _ADVANCE)
        total, done = (cost * self.data.tokens(range(n)) for n in (layers, first))
        due = time.monotonic() + _SAVE_SECONDS
        with (
            progress.task("Fitting", total, done) as advance,
            attention_by_products(self.network.device, self.network.dtype),
            onednn_products(self.network.device),
            without_denormals(self.network.device),
        ):
            for layer in range(first, layers):
                with self.network.loaded(layer):
                    self._run_block(layer, partial(advance, detail=f"block {layer + 1}/{layers}"))
                if layer + 1 < layers and (start := time.monotonic()) >= due:
                    count = self.data.counts[layer + 1]
                    self.state.write_states(layer + 1, self.caches, key, count)
                    now = time.monotonic()
                    due = now + max(_SAVE_SECONDS, (now - start) / _SAVE_SHARE)

    def _run_block(self, layer: int, tick: progress.Tick) -> None:
        spec, count = self.model.spec, self.data.counts[layer]
        block = DecoderBlock(
            self.network.blocks[layer], [x[layer] for x in self.calls[:count]], spec
        )
        sizes = [batch.tokens.numel() for batch in self.data.batches[:count]]
        outputs, residuals = ActivationCache(self.store), ActivationCache(self.store)

        def aim(batch: int) -> tuple[Tensor, Tensor]:
            """The source runs once for each batch. Only a sweep has to keep what it gave."""
            if batch in outputs:
                return outputs[batch], residuals[batch]
            output, residual, self.source[batch] = block.step(self.source[batch], batch)
            if len(self.students) > 1:
                outputs[batch], residuals[batch] = output, residual
            tick(sizes[batch] * _SOURCE)
            return output, residual

        stored, onward = torch_dtype(self.model.checkpoint.dtype), self.data.counts[layer + 1]
        for student in self.students:
            module = student.meta_model.blocks[layer].get_submodule(spec.family.attention)
            calls = [one[layer] for one in student.calls[:count]]
            objective = BlockReconstruction(
                block, module, calls, student.hidden, self.store, self.data, stored, onward
            )
            for batch, size in enumerate(sizes):
                objective.observe(batch, aim(batch) if self.source else None)
                tick(size * _OBSERVE)
            if layer >= self.state.finished(student.spec):
                self._fit(layer, student, objective)
            tick(sum(sizes) * _FIT + sum(sizes[onward:]) * _ADVANCE)
            # The stream goes on with the weights as saved, whether or not this run fitted them.
            saved = Checkpoint({}, self.state.read_block(layer, student.spec)[0])
            for batch in objective.advance(read_attention(saved, student.spec, layer)):
                tick(sizes[batch] * _ADVANCE)
            objective.close()
        outputs.clear()
        residuals.clear()

    def _fit(self, layer: int, student: _Student, objective: BlockReconstruction) -> None:
        checkpoint, spec, target = self.model.checkpoint, self.model.spec, student.spec
        norms = [
            objective.target(n).norm(dtype=torch.float32) for n in range(self.data.counts[layer])
        ]
        if not torch.stack(norms).isfinite().all():
            in_fp16 = self.network.dtype == torch.float16
            raise GqaError(
                f"The activations in block {layer} are not finite{' in fp16' * in_fp16}.",
                "Check the source's weights with `gqa-convert verify`."
                + " If they are sound, use --device cpu, which computes in fp32." * in_fp16,
            )
        source = read_attention(checkpoint, spec, layer)
        source = source.map(lambda part: part.to(self.network.device).contiguous().float())
        generator = torch.Generator().manual_seed(layer_seed(self.plan.mixture.seed, layer))
        steps = FitSteps(epochs=self.plan.epochs)
        result = fit(source, target.attention, objective, steps, generator, student.layout)
        named = {
            spec.prefix(layer) + name: one for name, one in pack(result.attention, spec).items()
        }
        tensors = {name: held(one, checkpoint.tensors[name].dtype) for name, one in named.items()}
        self.state.write_block(layer, target, result.groups, tensors)
