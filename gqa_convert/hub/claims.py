"""What a published model may claim about itself, and whether it is fit to publish."""

from dataclasses import replace

from gqa_convert.checkpoint.manifest import MANIFEST, Manifest, Origin, manifest_of
from gqa_convert.checkpoint.source import Source
from gqa_convert.errors import RefusedError
from gqa_convert.evaluation.verdict import verdict_of

_ALLOW = "or add --allow-poor to push it all the same."


def manifest_to_publish(source: Source) -> Manifest:
    """Without figures of other weights, or any hash against which text could be tested."""
    if (manifest := manifest_of(source)) is None:
        raise RefusedError(f"{source.name} has no {MANIFEST}.", "Give an output of gqa-convert.")

    def unhashed(data: Origin) -> Origin:
        return data if data.on_hub else replace(data, identity="", contents=None)

    steps = [
        replace(one, fingerprint="", data=[*map(unhashed, one.data)]) for one in manifest.steps
    ]
    quality = manifest.quality
    if manifest.weights_hash and manifest.weights_hash != source.weights_hash:
        quality = None
    elif quality and quality.verdict:  # it may have been given under a more lenient rule
        quality = replace(quality, verdict=verdict_of(quality))
    return replace(
        manifest,
        steps=steps,
        inherited_data=[""] * len(manifest.inherited_data),
        quality=quality,
        measurement=manifest.measurement and "",
    )


def unmeasured() -> RefusedError:
    return RefusedError(
        "A model with merged heads that is not measured against its original may talk nonsense.",
        f"Use --method fit or a gate, with the original at hand, {_ALLOW}",
    )


def require_usable(manifest: Manifest) -> None:
    if manifest.quality is None and manifest.weights_hash:
        raise RefusedError(
            "The weights, config or vocabulary have changed since this model was measured.",
            f"Run the job that made it with --push, which measures it again, {_ALLOW}",
        )
    if manifest.quality is not None and manifest.quality.verdict == "collapsed":
        raise RefusedError("This model has collapsed.", f"Uptrain it, {_ALLOW}")
    if manifest.merged and not manifest.judged_against_original:
        raise unmeasured()
