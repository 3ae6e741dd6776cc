"""The buffers that are meant to hold infinities."""

import re

from ..tensors import Tensor

MASK_OR_BOUND = re.compile(r"(^|[._])(mask|masked_bias|mask_value|logits?_bias|(input|output|clip|clamp)_(min|max))$")


def may_be_infinite(name: str, tensor: Tensor) -> bool:
    """GPT-2 and its heirs call their causal mask a bias."""
    return bool(MASK_OR_BOUND.search(name)) or (name.endswith(".bias") and len(tensor.shape) == 4)
