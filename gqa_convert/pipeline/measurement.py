"""A job's closing check, which reuses stored figures where they are of the same measurement."""

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from gqa_convert import progress
from gqa_convert.architectures.model import model_at
from gqa_convert.checkpoint.manifest import Ancestor, Manifest, origin_of
from gqa_convert.checkpoint.work import WorkFolder
from gqa_convert.plan import CheckPlan
lazy from gqa_convert.evaluation.evaluator import Measure, evaluating


class ClosingCheck(ExitStack):
    """The reference runs once, and only if something has to be measured."""

    def __init__(
        self, check: CheckPlan | None, outputs: Mapping[Path, Manifest], work: WorkFolder
    ) -> None:
        super().__init__()
        self._check = check
        self._outputs = outputs
        self._work = work

    @cached_property
    def measure(self) -> Measure:
        check, long_scored = self._check, 0
        assert check is not None
        if check.eval_text:
            # Only now is it known what the outputs have learned.
            text = check.eval_text([*self._outputs.values()])
            check, long_scored = replace(check, text=text), check.lengths.context
        return self.enter_context(evaluating(check, self._work.scratch, long_scored))

    def manifest(self, folder: Path) -> Manifest:
        """With figures only of the weights that are in the folder now."""
        manifest, check = self._outputs[folder], self._check
        if manifest.quality and manifest.weights_hash != model_at(folder).source.weights_hash:
            manifest = replace(manifest, quality=None)
            progress.note(f"The figures stored in {folder} cannot be shown to be of its weights.")
        if check is None or _has_figures_of(manifest, check):
            return manifest
        model = model_at(folder)
        weights_hash = model.source.weights_hash
        manifest = replace(
            _with_reference(manifest, check),
            quality=self.measure(model),
            weights_hash=weights_hash,
            measurement=check.measurement,
        )
        manifest.write(folder)
        return manifest


def _has_figures_of(manifest: Manifest, check: CheckPlan) -> bool:
    """An original that was missing may since have been found."""
    same = manifest.quality is not None and manifest.measurement == check.measurement
    if not same or manifest.judged_against_original or check.reference is None:
        return same
    earlier = manifest.compared_with
    return earlier is not None and earlier.identity == check.reference.source.identity


def _with_reference(manifest: Manifest, check: CheckPlan) -> Manifest:
    if check.reference is None:
        return manifest
    origin, spec = origin_of(check.reference.source), check.reference.spec
    # The line of descent may go further back than an earlier manifest recorded.
    further = origin.identity != manifest.original.origin.identity and not check.missing_original
    if manifest.merged and further:
        cache = spec.cache_bytes_per_token(check.reference.checkpoint.itemsize)
        shape = {"kv_heads": spec.kv_heads, "head_dim": spec.head_dim}
        manifest = replace(
            manifest, ancestor=Ancestor(origin=origin, cache_bytes_per_token=cache, **shape)
        )
    return replace(manifest, reference=origin)
