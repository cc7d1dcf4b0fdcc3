"""An attention mask that is known to hide nothing, so that no one has to ask the GPU.

Given no mask, transformers searches the positions for packed sequences, and reads a jump in them
as a new one. Given a mask, it checks whether that is all ones. Either check waits for the GPU.
"""

from typing import Any

import torch
from torch import Tensor
from transformers import AttentionMaskInterface

_MARK = "gqa_convert_unpadded"


def no_padding(rows: int, length: int, device: torch.device) -> Tensor:
    """In the type that transformers converts it to. A copy loses the mark, and gets checked."""
    mask = torch.ones(rows, length, dtype=torch.bool, device=device)
    setattr(mask, _MARK, True)
    return mask


def padding_of(mask: Tensor | None) -> Tensor | None:
    return None if hasattr(mask, _MARK) else mask


def sdpa_mask(attention_mask: Tensor | None, **request: Any) -> Any:
    return AttentionMaskInterface()["sdpa"](attention_mask=padding_of(attention_mask), **request)
