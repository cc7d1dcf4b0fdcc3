"""The types that engines store a KV cache in, and what each takes. Needs no torch."""

from dataclasses import dataclass

from gqa_convert.architectures.spec import ModelSpec

_STORED = {"F16": "fp16", "BF16": "bf16"}


@dataclass(frozen=True)
class CacheType:
    name: str
    bits: int
    scheme: str = ""  # whose quantisation it is; empty for a plain floating-point type
    block: int = 1  # the values of one head and token that share their scales
    scale_bytes: int = 0  # of each block
    flags: str = ""  # how engines are asked for it

    def bytes_per_token(self, spec: ModelSpec) -> int:
        blocks = -(-spec.head_dim // self.block)
        head = -(-spec.head_dim * self.bits // 8) + blocks * self.scale_bytes
        return 2 * spec.layers * spec.kv_heads * head

    def takes(self, spec: ModelSpec) -> bool:
        """Whether its engine accepts heads of this width."""
        return spec.head_dim % self.block == 0


CACHE_TYPES = {
    one.name: one
    for one in (
        CacheType("fp32", 32),
        CacheType("fp16", 16),
        CacheType("bf16", 16),
        CacheType(
            "fp8",
            8,
            "E4M3 with a scale of 1, as in vLLM and SGLang",
            flags="--kv-cache-dtype fp8_e4m3 in vLLM or SGLang",
        ),
        CacheType("int8", 8, "llama.cpp's q8_0", 32, 2, "-ctk q8_0 -ctv q8_0 in llama.cpp"),
        CacheType("int4", 4, "llama.cpp's q4_0", 32, 2, "-ctk q4_0 -ctv q4_0 in llama.cpp"),
        CacheType(
            "int2",
            2,
            "the groups of transformers' quanto cache, but with the newest tokens quantised too",
            64,
            4,
        ),
    )
}


def unquantised(stored_dtype: str) -> CacheType:
    """The cache that weights of this safetensors type get by default."""
    return CACHE_TYPES[_STORED.get(stored_dtype, "fp32")]
