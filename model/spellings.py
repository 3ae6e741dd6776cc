"""Other ways in which transformers stores a family's tensors, brought to the one that the family declares."""

import re
from collections.abc import Iterator, Mapping

from ..errors import BadInputError
from ..tensors import Tensor
from .architecture import Architecture
from .declarations import FAMILIES

STACKED_EXPERTS = re.compile(r"model\.layers\.(\d+)\.mlp\.experts\.(gate_up|down)_proj")
ROUTER = re.compile(r"model\.layers\.(\d+)\.mlp\.gate\.weight")


def declared_spelling(tensors: Mapping[str, Tensor], architecture: Architecture) -> dict[str, Tensor]:
    """Adds the prefix that a saved base model lacks, and takes apart experts that are stacked in one tensor."""
    modules = FAMILIES[architecture.model_type].modules
    prefix = modules["embedding"].partition(".")[0] + "."
    if not any(name.startswith(prefix) for name in tensors):
        tensors = {name if name.startswith(modules["head"]) else prefix + name: t for name, t in tensors.items()}
    if not architecture.num_experts:
        return dict(tensors)
    result: dict[str, Tensor] = {}
    for stored_name, stored in tensors.items():
        for name, tensor in _unstacked(stored_name, stored, modules):
            if result.setdefault(name, tensor) is not tensor:
                raise BadInputError(f"The checkpoint holds {name} twice, under different spellings.")
    return result


def _unstacked(name: str, tensor: Tensor, modules: Mapping[str, str]) -> Iterator[tuple[str, Tensor]]:
    if match := ROUTER.fullmatch(name):
        yield modules["router"].format(layer=match[1]) + ".weight", tensor
    elif (match := STACKED_EXPERTS.fullmatch(name)) and len(tensor.shape) == 3:
        parts = match[2].split("_")
        for expert in range(tensor.shape[0]):
            for part, rows in zip(parts, tensor.index(expert).split(0, len(parts)), strict=True):
                yield modules[f"expert_{part}"].format(layer=match[1], expert=expert) + ".weight", rows
    else:
        yield name, tensor
