"""What serving each shape takes with each type of cache, and the mildest change that fits."""

from dataclasses import dataclass

from gqa_convert.architectures.cache_types import CACHE_TYPES, CacheType, unquantised
from gqa_convert.architectures.model import Model
from gqa_convert.architectures.spec import ModelSpec
from gqa_convert.planning.resources import added_parameters
from gqa_convert.planning.shapes import best_shape, cache_share, plain_shapes
from gqa_convert.results import MemoryUse


@dataclass(frozen=True)
class MemoryBudget:
    model: Model
    memory: int
    context: int
    batch: int

    def use(self, shape: ModelSpec, cache: CacheType) -> MemoryUse:
        model, size = self.model, self.model.checkpoint.itemsize
        weights = model.whole(model.checkpoint).nbytes or model.parameters * size
        weights += added_parameters(model.spec, shape) * size
        sequence = cache.bytes_per_token(shape) * self.context
        total = weights + sequence * self.batch
        return MemoryUse(
            kv_heads=shape.kv_heads,
            head_dim=shape.head_dim,
            cache_dtype=cache.name,
            weight_bytes=weights,
            cache_bytes=sequence * self.batch,
            total_bytes=total,
            fits=total <= self.memory,
            max_batch=max((self.memory - weights) // sequence, 0),
        )

    def mildest(self, caches: list[CacheType]) -> MemoryUse | None:
        """The first that fits, trying each of `caches` before any smaller shape.

        A cache of 8 or 4 bits usually costs less quality than halving the heads, and no conversion.
        """
        uses = (
            self.use(shape, cache)
            for shape in self._shapes()
            for cache in caches
            if cache.takes(shape)
        )
        return next((one for one in uses if one.fits), None)

    def _shapes(self) -> list[ModelSpec]:
        """Those that `convert` makes with no further flag, from the best to the worst."""
        shapes = [self.model.spec]
        for plain in plain_shapes(self.model.spec)[1:]:
            if not plain.needs_custom_code:
                share = cache_share(self.model, plain)
                shapes += [best_shape(self.model, share, "fit", custom_code=False)[0], plain]
        return shapes


def usual_caches(model: Model) -> list[CacheType]:
    """The model's own type, and then ever smaller ones."""
    own = unquantised(model.checkpoint.dtype)
    halved = [CACHE_TYPES["fp16"]] * (own.bits > 16)
    return [own, *halved, *(CACHE_TYPES[name] for name in ("int8", "fp8", "int4", "int2"))]
