"""A PEFT adapter's tensors, sorted by what each does. Modules have the names that they had in memory in training."""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from ...errors import BadInputError, some
from ...model import Checkpoint, Config
from ...model.wrappers import OUTER, PEFT, Tensors, renamed, unwrapped, without_prefixes
from ...storage import Folder
from ...tensors import DType, Tensor
from .adapter_config import AdapterConfig

FLOATS = (DType.F32, DType.BF16, DType.F16)
FACTOR = re.compile(
    r"(?P<module>.+?)(?P<nesting>(\.base_layer)*)\.lora_(?P<embedding>embedding_)?"
    r"(?P<part>[AB]|B\.bias|magnitude_vector)(\.weight)?"
)
TOKENS = re.compile(r"(.+)\.token_adapter\.trainable_tokens_delta")
ADAPTER_NAME = re.compile(
    r"(\.(?:lora_(?:embedding_)?[AB]|lora_magnitude_vector|trainable_tokens_delta))\.(?!(?:weight|bias)$)([^.]+)"
)
SAVED_COPY = ".modules_to_save."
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
    """`tensors` has all of them, under their stored names.

    `trained_config` is the model's config as training saved it in the folder, and `beside` has the tensors of the
    folder's other files. `base` is the location of the model that it names. `found` has the config and side files of
    a run that saved it in shards.
    """

    folder: Folder
    config: AdapterConfig
    tensors: Tensors
    updates: list[Update]
    saved: list[Saved]
    trained_rows: list[TrainedRows]
    trained_config: Config | None
    beside: Mapping[str, Tensors]
    base: str | None = None
    found: Checkpoint | None = None

    @property
    def location(self) -> str:
        """Pinned."""
        return self.folder.location

    @property
    def revision(self) -> str | None:
        return self.folder.revision


def bare_names(tensors: Tensors, where: object) -> Tensors:
    """As peft saves them, but without its prefix. A state dict also has the adapter's name in each key."""
    tensors = _without_adapter_name(tensors, where)
    tensors = renamed(unwrapped(tensors, where), lambda name: name.removeprefix(PEFT), where)
    return without_prefixes(tensors, OUTER)


def _without_adapter_name(tensors: Tensors, where: object) -> Tensors:
    names = sorted({match[2] for match in map(ADAPTER_NAME.search, tensors) if match})
    if len(names) > 1:
        raise BadInputError(
            f"{where} holds several adapters: {some(names)}. Save the one to merge with peft's save_pretrained."
        )
    copy = f"{SAVED_COPY}{names[0] if names else 'default'}."
    return renamed(tensors, lambda name: ADAPTER_NAME.sub(r"\1", name).replace(copy, SAVED_COPY), where)


def sort_tensors(
    tensors: Mapping[str, Tensor], config: AdapterConfig
) -> tuple[list[Update], list[Saved], list[TrainedRows]]:
    factors: dict[tuple[str, int, bool], dict[str, Tensor]] = defaultdict(dict)
    saved, trained = [], []
    for name, tensor in sorted(tensors.items()):
        if match := FACTOR.fullmatch(name):
            parts = factors[match["module"], match["nesting"].count("."), bool(match["embedding"])]
            if parts.setdefault(match["part"], _floats(name, tensor)) is not tensor:
                raise BadInputError(f"The adapter holds {name} twice, under different spellings.")
        elif match := TOKENS.fullmatch(name):
            trained.append(TrainedRows(match[1], config.trained_rows(match[1]), _floats(name, tensor)))
        else:
            is_own = SAVED_COPY in name or (not WRAPPER.search(name) and config.saves(name.rpartition(".")[0]))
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
