"""A PEFT adapter's tensors, sorted by what each does. Modules have the names that they had in memory in training."""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from ..errors import BadInputError, some
from ..storage import File
from ..tensors import DType, Tensor
from .adapter_config import AdapterConfig

PREFIX = "base_model.model."
FLOATS = (DType.F32, DType.BF16, DType.F16)
FACTOR = re.compile(
    r"(?P<module>.+?)(?P<nesting>(\.base_layer)*)\.lora_(?P<embedding>embedding_)?"
    r"(?P<part>[AB]|B\.bias|magnitude_vector)(\.weight)?"
)
TOKENS = re.compile(r"(.+)\.token_adapter\.trainable_tokens_delta")
WRAPPER = re.compile(r"\.(base_layer|original_module|modules_to_save|token_adapter)(?=\.)")


class Update(NamedTuple):
    """`up @ down` is [out, in]. `nesting` counts the parameters of the module that peft wrapped after this one."""

    module: str
    nesting: int
    is_embedding: bool
    down: Tensor
    up: Tensor
    bias: Tensor | None
    magnitudes: Tensor | None


class Saved(NamedTuple):
    """A whole tensor. One that `is_own` was trained apart from any tensor that the base ties to it."""

    name: str
    tensor: Tensor
    is_own: bool


class TrainedRows(NamedTuple):
    module: str
    indices: list[int]
    rows: Tensor


@dataclass(frozen=True)
class Adapter:
    """`location` is pinned. `tokenizer` has the files of the tokenizer that was saved beside it."""

    location: str
    revision: str | None
    config: AdapterConfig
    updates: list[Update]
    saved: list[Saved]
    trained_rows: list[TrainedRows]
    tokenizer: Mapping[str, File]


def sort_tensors(
    tensors: Mapping[str, Tensor], config: AdapterConfig
) -> tuple[list[Update], list[Saved], list[TrainedRows]]:
    factors: dict[tuple[str, int, bool], dict[str, Tensor]] = defaultdict(dict)
    saved, trained = [], []
    for key, tensor in sorted(tensors.items()):
        name = key.removeprefix(PREFIX)
        if match := FACTOR.fullmatch(name):
            parts = factors[match["module"], match["nesting"].count("."), bool(match["embedding"])]
            if parts.setdefault(match["part"], _floats(key, tensor)) is not tensor:
                raise BadInputError(f"The adapter holds {name} twice, under different spellings.")
        elif match := TOKENS.fullmatch(name):
            trained.append(TrainedRows(match[1], config.trained_rows(match[1]), _floats(key, tensor)))
        else:
            is_own = ".modules_to_save." in name or (not WRAPPER.search(name) and config.saves(name.rpartition(".")[0]))
            saved.append(Saved(WRAPPER.sub("", name), tensor, is_own))
    return [_update(*where, parts, config) for where, parts in factors.items()], saved, trained


def _floats(key: str, tensor: Tensor) -> Tensor:
    if tensor.dtype not in FLOATS:
        raise BadInputError(f"The adapter's {key} is {tensor.dtype}, and only {some(FLOATS)} can be merged.")
    if not tensor.count:
        raise BadInputError(f"The adapter's {key} is empty, as when ZeRO-3 or FSDP saves without gathering.")
    return tensor


def _update(module: str, nesting: int, is_embedding: bool, parts: dict[str, Tensor], config: AdapterConfig) -> Update:
    if is_embedding and config.use_dora:
        raise BadInputError(f"--lora cannot merge DoRA into the embedding {module}. Merge this adapter with peft.")
    needed = ["A", "B", *(["magnitude_vector"] if config.use_dora else [])]
    if missing := [part for part in needed if part not in parts]:
        raise BadInputError(f"The adapter has no lora_{missing[0]} for {module}, but other parts of it.")
    if "magnitude_vector" in parts and not config.use_dora:
        raise BadInputError(f"The adapter has a lora_magnitude_vector for {module}, but its config has no use_dora.")
    down, up = parts["A"], parts["B"]
    if len(down.shape) != 2 or len(up.shape) != 2:
        raise BadInputError(
            f"--lora cannot merge {module}: its factors have the shapes {list(down.shape)} and {list(up.shape)}, as "
            "for a convolution. Only linear layers, embeddings and experts are merged."
        )
    return Update(module, nesting, is_embedding, down, up, parts.get("B.bias"), parts.get("magnitude_vector"))
