"""Model types with no KV-head setting, rewritten exactly as a stock class that has one."""

from gqa_convert.architectures.reexpress import bigcode, gptj, llama, neox
from gqa_convert.architectures.reexpress.rewrite import Reexpression

REEXPRESSIONS = {
    "gpt_neox": Reexpression(
        "phi, starcoder2 or nemotron", "gpt_neox.", neox.config, neox.tensors, "GPTNeoXTokenizer"
    ),
    "gptj": Reexpression("phi", "transformer.", gptj.config, gptj.tensors),
    "codegen": Reexpression("phi", "transformer.", gptj.config, gptj.tensors, "CodeGenTokenizer"),
    "gpt2": Reexpression("gpt_bigcode", "transformer.", bigcode.gpt2_config, bigcode.gpt2_tensors),
    "opt": Reexpression("gpt_bigcode", "model.", bigcode.opt_config, bigcode.opt_tensors),
}

# These keep their own class unless their heads are widened.
WIDE_REEXPRESSIONS = {
    "qwen2": Reexpression(
        "llama", "model.", llama.qwen2_config, llama.qwen2_tensors, "Qwen2Tokenizer"
    ),
    "phi3": Reexpression(
        "llama or mistral", "model.", llama.phi3_config, llama.phi3_tensors, "LlamaTokenizer"
    ),
}
