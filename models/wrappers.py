"""The words that wrappers such as DistributedDataParallel and torch.compile put into the names of a state dict."""

import re

from ..errors import BadInputError
from ..tensors import Tensor

OUTER = "module."  # within a name, this may be the model's own word
ANYWHERE = re.compile(r"(?<![^.])(_orig_mod|_(checkpoint|fsdp)_wrapped_module)\.")


def unwrapped(tensors: dict[str, Tensor], where: object) -> dict[str, Tensor]:
    """The same tensors, under the names that the bare model has."""
    if any("_orig_mod." in name or "_wrapped_module." in name for name in tensors):
        stored: dict[str, str] = {}
        for name in tensors:
            if (other := stored.setdefault(ANYWHERE.sub("", name), name)) != name:
                raise BadInputError(f"{where} holds both {other} and {name}, which are one tensor. Keep one of them.")
        tensors = {bare: tensors[name] for bare, name in stored.items()}
    while tensors and all(name.startswith(OUTER) for name in tensors):
        tensors = {name.removeprefix(OUTER): tensor for name, tensor in tensors.items()}
    return tensors
