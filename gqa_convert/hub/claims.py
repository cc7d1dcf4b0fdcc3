"""What a published model may claim about itself, and whether it is fit to publish."""

from gqa_convert.checkpoint.manifest import MANIFEST, Manifest, manifest_of
from gqa_convert.checkpoint.source import Source
from gqa_convert.errors import RefusedError


def manifest_to_publish(source: Source) -> Manifest:
    if (manifest := manifest_of(source)) is None:
        raise RefusedError(f"{source.name} has no {MANIFEST}.", "Give an output of gqa-convert.")
    return manifest


def unmeasured() -> RefusedError:
    return RefusedError(
        "A model that was pooled but neither measured nor uptrained most likely talks nonsense.",
        "Use --method fit, or add --allow-poor to push it all the same.",
    )


def require_usable(manifest: Manifest) -> None:
    if manifest.quality is None and manifest.only_pooled:
        raise unmeasured()
    if manifest.quality is not None and manifest.quality.verdict == "collapsed":
        raise RefusedError("This model has collapsed.", "Uptrain it, or add --allow-poor.")
