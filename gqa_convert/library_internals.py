"""Every use of a name that transformers, accelerate, huggingface_hub or torch does not publish.

tests/test_library_internals.py has one test for each, which fails when a release changes it.
The imports are late, because reading a `.bin` file must not wait for transformers.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

lazy import torch
lazy from accelerate.state import AcceleratorState
lazy from huggingface_hub.utils import _http
lazy from transformers import core_model_loading
lazy from transformers.conversion_mapping import get_model_conversion_mapping
lazy from transformers.modeling_utils import LoadStateDictConfig


def storage_offset(meta_tensor: Any) -> int | None:
    """Where in its file a tensor's storage lies, as `torch.load` notes on the meta device."""
    return getattr(meta_tensor.untyped_storage(), "_checkpoint_offset", None)


def packed_linear(weight: Any, bias: Any, rows: int) -> Callable[[Any], Any] | None:
    """A linear layer with its weight in oneDNN's own layout, where this torch and CPU have one."""
    try:
        packed = torch.ops.mkldnn._reorder_linear_weight(weight, rows)
        product = torch.ops.mkldnn._linear_pointwise
    except AttributeError, RuntimeError:
        return None
    return lambda inputs: product(inputs, packed, bias, "none", [], "")


def attention_implementation(config: Any) -> str:
    """The attention that transformers chose for a model. It has a public setter, but no getter."""
    return str(config._attn_implementation)


def reset_accelerate(keep_process_group: bool) -> None:
    AcceleratorState._reset_state(reset_partial_state=not keep_process_group)


def hub_client_factory() -> Any:
    """What makes the Hub client's HTTP session. It has a public setter, but no getter."""
    return _http._GLOBAL_CLIENT_FACTORY


class WeightLoader:
    """transformers' own loader, which renames saved tensors and stacks those of experts."""

    def __init__(self, module: Any) -> None:
        self._module = module
        self._loading: Any = core_model_loading
        self._conversions: list[Any] = get_model_conversion_mapping(module)

    def module_names(self, saved: Iterable[str]) -> dict[str, str]:
        """The module's name for each saved tensor that it has a place for."""
        state, prefix = self._module.state_dict(), self._module.base_model_prefix
        rules = [
            [one for one in self._conversions if isinstance(one, kind)]
            for kind in (self._loading.WeightRenaming, self._loading.WeightConverter)
        ]
        renamed = {n: self._loading.rename_source_key(n, *rules, prefix, state)[0] for n in saved}
        names = {name: own if own in state else name for name, own in renamed.items()}
        return {name: own for name, own in names.items() if own in state}

    def load(self, saved: Mapping[str, Any], device: Any, dtype: Any) -> None:
        config = LoadStateDictConfig(
            device_map={"": device}, dtype=dtype, weight_mapping=self._conversions
        )
        self._loading.convert_and_load_state_dict_in_model(self._module, saved, config)

    def as_saved(self, weights: Mapping[str, Any]) -> dict[str, Any]:
        # Each load leaves behind only the conversions that its own tensors used.
        self._module._weight_conversions = self._conversions
        return dict(self._loading.revert_weight_conversion(self._module, dict(weights)))
