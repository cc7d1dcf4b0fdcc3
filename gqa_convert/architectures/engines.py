"""What serving engines can do with each family, and the list of families."""

from gqa_convert.architectures.families import FAMILIES, GROUPED_BIGCODE
from gqa_convert.architectures.model import Model
from gqa_convert.architectures.multimodal import NESTED
from gqa_convert.architectures.reexpress import REEXPRESSIONS
from gqa_convert.architectures.spec import ModelSpec
from gqa_convert.results import Families, FamilyRow

_TENSOR_PARALLEL = (1, 2, 3, 4, 8, 16)


def tensor_parallel_sizes(spec: ModelSpec) -> list[int]:
    """The sizes that vLLM accepts and at which no GPU holds a copy of another's cache."""
    return [size for size in _TENSOR_PARALLEL if spec.kv_heads % size == 0]


def engine_notes(spec: ModelSpec, model: Model) -> list[str]:
    family, source_type, notes = spec.family, model.source_type, []
    if model.source.config.get("auto_map") and source_type != GROUPED_BIGCODE:
        notes.append(
            f"The source names its own code, which is ignored: it is read as stock {source_type}."
        )
    if source_type in REEXPRESSIONS:
        target = GROUPED_BIGCODE if spec.needs_custom_code else family.model_type
        notes.append(f"{source_type} has no KV-head setting, so the output is a {target} model.")
    if spec.needs_custom_code:
        return [*notes, "It loads only in transformers, and only with trust_remote_code=True."]
    beyond = (
        "it refuses a larger size for this family"
        if family.norm == "flat"
        else "a multiple of them also runs, but saves no more cache per GPU"
    )
    notes.append(f"vLLM: use a tensor-parallel size that divides the KV heads; {beyond}.")
    if family.model_type == "phi":
        notes.append("vLLM: old releases ignore the KV heads of phi.")
    if family.model_type == "falcon" and family.kv_key != "multi_query":
        notes.append(
            "transformers: use 5.25 or later; 5.23 caches falcon's K and V per query head."
        )
    return [*notes, f"llama.cpp, for a {family.model_type} model: {family.llama_cpp}."]


def list_families() -> Families:
    limits = {"falcon": "any (old architecture: 1)", "gpt_bigcode": "1; any with --custom-code"}
    rows = [
        FamilyRow(
            model_type=name, becomes=name, kv_heads=limits.get(name, "any"), llama_cpp=one.llama_cpp
        )
        for name, one in FAMILIES.items()
        if name != GROUPED_BIGCODE
    ]
    rows += [
        FamilyRow(
            model_type=name, becomes=name, kv_heads="any (text model)", llama_cpp="not checked"
        )
        for name in NESTED
    ]
    rows += [
        FamilyRow(
            model_type=name,
            becomes=one.becomes,
            kv_heads=limits.get(one.becomes, "any"),
            llama_cpp="as its output type",
        )
        for name, one in REEXPRESSIONS.items()
    ]
    return Families(families=rows)
