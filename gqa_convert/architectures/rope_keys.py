"""States RoPE settings so that transformers 4, and engines built on it, read them too.

Version 5 saves them under `rope_parameters`, which version 4 ignores in silence.
"""

from gqa_convert.checkpoint.tensors import Config

_TOP_LEVEL = ("rope_theta", "partial_rotary_factor")
_TRAINED_LENGTH = "original_max_position_embeddings"


def with_version_4_keys(config: Config) -> Config:
    """`config`, with the same meaning to version 5."""
    stated = config.get("rope_parameters")
    if not isinstance(stated, dict):
        return config
    if config["model_type"] in ("gemma3_text", "olmo3"):
        return config | _by_layer_type(config, stated)
    # Version 5 reads `rope_scaling` in preference, so there the two agree already.
    if config.get("rope_scaling") or any(isinstance(one, dict) for one in stated.values()):
        return config
    return config | _flat(config, stated)


def _by_layer_type(config: Config, stated: Config) -> Config:
    full, sliding = stated.get("full_attention"), stated.get("sliding_attention")
    if not (isinstance(full, dict) and isinstance(sliding, dict)):
        return {}
    keys = _flat(config, full)
    if config.get("rope_scaling"):
        keys.pop("rope_scaling", None)
    if config["model_type"] == "gemma3_text" and "rope_theta" in sliding:
        keys["rope_local_base_freq"] = sliding["rope_theta"]
    return keys


def _flat(config: Config, stated: Config) -> Config:
    keys = {key: stated[key] for key in _TOP_LEVEL if stated.get(key) is not None}
    kind = stated.get("rope_type", stated.get("type", "default"))
    if kind == "default":
        return keys
    scaling = {key: value for key, value in stated.items() if key not in _TOP_LEVEL}
    if kind == "longrope" and _TRAINED_LENGTH in scaling:
        keys[_TRAINED_LENGTH] = config.get(_TRAINED_LENGTH, scaling[_TRAINED_LENGTH])
    if config["model_type"] == "phi3":
        # Its version 4 class takes exactly a type and two lists of factors.
        others = {k: v for k, v in scaling.items() if k not in ("rope_type", _TRAINED_LENGTH)}
        scaling = others | {"type": kind}
    return keys | {"rope_scaling": scaling}
