"""Model types that are rewritten exactly as a stock class with a KV-head setting."""

from gqa_convert.architectures.reexpress import bigcode, gptj, llama, neox, own_code
from gqa_convert.architectures.reexpress.rewrite import Reexpression
from gqa_convert.checkpoint.tensors import Config

REEXPRESSIONS = {
    "gpt_neox": Reexpression("phi, starcoder2 or nemotron", "gpt_neox.", neox.config, neox.tensors),
    "gptj": Reexpression("phi", "transformer.", gptj.config, gptj.tensors),
    "codegen": Reexpression("phi", "transformer.", gptj.config, gptj.tensors),
    "gpt2": Reexpression("gpt_bigcode", "transformer.", bigcode.gpt2_config, bigcode.gpt2_tensors),
    "opt": Reexpression("gpt_bigcode", "model.", bigcode.opt_config, bigcode.opt_tensors),
}

# transformers has no class for these.
OWN_CODE = {
    "baichuan": Reexpression(
        "llama", "model.", own_code.baichuan_config, own_code.baichuan_tensors
    ),
    "internlm": Reexpression("llama", "model.", own_code.internlm_config, own_code.keep_tensors),
    "minicpm": Reexpression("granite", "model.", own_code.minicpm_config, own_code.keep_tensors),
}

# These keep their own class unless their heads are widened.
WIDE_REEXPRESSIONS = {
    "qwen2": Reexpression("llama", "model.", llama.qwen2_config, llama.qwen2_tensors),
    "phi3": Reexpression("llama or mistral", "model.", llama.phi3_config, llama.phi3_tensors),
}


def model_type_of(config: Config) -> str:
    """Empty if unknown. A model with its own code may name only its class."""
    if isinstance(stated := config.get("model_type"), str):
        return stated
    classes = own_code.CLASSES.items()
    return next((kind for name, kind in classes if config.get("architectures") == [name]), "")
