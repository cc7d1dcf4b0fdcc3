"""What serving engines can do with each family, and the list of families."""

from gqa_convert.architectures.families import ENGINES, FAMILIES, GROUPED_BIGCODE
from gqa_convert.architectures.model import Model
from gqa_convert.architectures.multimodal import NESTED
from gqa_convert.architectures.reexpress import OWN_CODE, REEXPRESSIONS, WIDE_REEXPRESSIONS
from gqa_convert.architectures.spec import ModelSpec
from gqa_convert.results import Families, FamilyRow

_TENSOR_PARALLEL = (1, 2, 3, 4, 8, 16)
_NO_SGLANG = "SGLang 0.5.23 cannot load {} with grouped heads."
_GROUPED_LIMITS = {
    "phi": (
        "vLLM up to 0.30 ignores the KV heads of phi: use 0.33 or later.",
        _NO_SGLANG.format("phi"),
    ),
    "olmo": (
        "vLLM up to 0.24 ignores the KV heads of olmo: use 0.28 or later.",
        _NO_SGLANG.format("olmo"),
    ),
    "olmoe": (_NO_SGLANG.format("olmoe"), "llama.cpp cannot load olmoe with grouped heads."),
}


def _kernels(spec: ModelSpec) -> set[str]:
    width, group = spec.head_dim, spec.heads // spec.kv_heads
    takes = {
        "FlashAttention": width % 8 == 0 and width <= 256,
        "FlashInfer": width in (64, 128, 256, 512) and group in (1, 2, 3, 4, 8),
        "llama.cpp's flash attention": width in (64, 80, 96, 128, 256),
    }
    return {name for name, taken in takes.items() if taken}


def lost_support(wide: ModelSpec, plain: ModelSpec) -> list[str]:
    """The engines and fast kernels that are known to run `plain` but not `wide`."""
    # No engine's own code is known to load grouped phi as it stands, so it has none to lose.
    engines = () if plain.family.model_type == "phi" else ENGINES
    lost = [name for name in engines if name not in (wide.family.wide_engines or ())]
    return lost + sorted(_kernels(plain) - _kernels(wide))


def tensor_parallel_sizes(spec: ModelSpec) -> list[int]:
    """The sizes that vLLM accepts and at which no GPU holds a copy of another's cache."""
    return [size for size in _TENSOR_PARALLEL if spec.kv_heads % size == 0]


def engine_notes(spec: ModelSpec, model: Model) -> list[str]:
    family, source_type, notes = spec.family, model.source_type, []
    if source_type in OWN_CODE:
        notes.append(
            f"The source's own code is never run. The output is a {family.model_type} model, "
            f"which computes what the published code of {source_type} does."
        )
    elif model.source.config.get("auto_map") and source_type != GROUPED_BIGCODE:
        notes.append(
            f"The source names its own code, which is ignored: it is read as stock {source_type}."
        )
    if source_type in REEXPRESSIONS:
        target = GROUPED_BIGCODE if spec.needs_custom_code else family.model_type
        notes.append(f"{source_type} has no KV-head setting, so the output is a {target} model.")
    elif model.reexpression and source_type in WIDE_REEXPRESSIONS:
        notes.append(
            f"Not every engine reads a head_dim for {source_type}, so the output is rewritten "
            f"exactly as a {family.model_type} model."
        )
    if spec.is_wider_than(model.spec):
        notes.append(
            "Wider heads add arithmetic to attention. They save memory, but on a CPU they can "
            "decode more slowly than the source: compare the two with `gqa-convert bench`."
        )
    return notes + engine_limits(spec, model.spec)


def _splits(spec: ModelSpec, size: int) -> bool:
    """Whether vLLM takes this tensor-parallel size. It can copy heads, but not a flat norm."""
    copies = size % spec.kv_heads == 0 and spec.family.norm != "flat"
    return spec.heads % size == 0 and (spec.kv_heads % size == 0 or copies)


def engine_limits(spec: ModelSpec, source: ModelSpec) -> list[str]:
    """What stands in the way of serving this shape. For most outputs, nothing does."""
    family, name = spec.family, spec.family.model_type
    limits: list[str] = []
    if spec.needs_custom_code:
        return ["It loads only in transformers, and only with trust_remote_code=True."]
    if spec.kv_heads < spec.heads:
        limits += _GROUPED_LIMITS.get(name, ())
    if name == "falcon" and family.kv_key != "multi_query":
        limits.append(
            "transformers: use 5.25 or later; 5.23 caches falcon's K and V per query head."
        )
    wide = spec.is_wider_than(source)
    if name == "phi" and wide:
        limits.append(
            "llama.cpp and Ollama cannot load phi with wider heads, and vLLM is not known to. "
            "For llama.cpp, convert with --kv-heads alone."
        )
    elif name == "phi" and spec.kv_heads < spec.heads:
        limits.append(
            "llama.cpp's converter writes the wrong number of KV heads for phi. Run the result "
            f"with --override-kv phi2.attention.head_count_kv=int:{spec.kv_heads}."
        )
    elif family.llama_cpp.startswith("assumes"):
        limits.append(f"For a {name} model, llama.cpp {family.llama_cpp}.")
    if lost := lost_support(spec, source) if wide else []:
        limits.append(f"Unlike the source, this shape is not known to run in {' or '.join(lost)}.")
    if sizes := [str(n) for n in (2, 4, 8) if _splits(source, n) and not _splits(spec, n)]:
        limits.append(
            f"Unlike the source, it cannot be split over {' or '.join(sizes)} GPUs by tensor "
            "parallelism."
        )
    return limits


def _widening(model_type: str) -> str:
    if model_type in WIDE_REEXPRESSIONS:
        return f"as {WIDE_REEXPRESSIONS[model_type].becomes}"
    return "no" if FAMILIES[model_type].wide_engines is None else "yes"


def list_families() -> Families:
    limits = {"falcon": "any (old architecture: 1)", "gpt_bigcode": "1; any with --custom-code"}
    rows = [
        FamilyRow(
            model_type=name,
            becomes=name,
            kv_heads=limits.get(name, "any"),
            llama_cpp=one.llama_cpp,
            wider_heads=_widening(name),
        )
        for name, one in FAMILIES.items()
        if name != GROUPED_BIGCODE
    ]
    rows += [
        FamilyRow(
            model_type=name,
            becomes=name,
            kv_heads="any (text model)",
            llama_cpp="not checked",
            wider_heads="as its text model",
        )
        for name in NESTED
    ]
    rows += [
        FamilyRow(
            model_type=name,
            becomes=one.becomes,
            kv_heads=limits.get(one.becomes, "any"),
            llama_cpp="as its output type",
            wider_heads="as phi" if "phi" in one.becomes else _widening(one.becomes),
        )
        for name, one in (REEXPRESSIONS | OWN_CODE).items()
    ]
    return Families(families=rows)
