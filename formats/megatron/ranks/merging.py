"""Joins the state dicts of rank files into whole tensors, with global numbers for layers and experts."""

import re
from collections.abc import Iterator
from typing import Any

from ....errors import BadInputError, some
from ....families.common.registry import family
from ....model import EMBEDDING, HEAD, Checkpoint, Copy, Dropped, Model
from ....model.naming import Bound
from ....model.partition import COPY, ROWS, Partition
from ....tensors import Stored, Tensor
from .. import names
from ..grid import Rank

SEQUENTIAL = re.compile(r"(?P<before>.*mlp\.experts\.)local_experts\.(?P<expert>\d+)\.(?P<within>.+)")
GROUPED = re.compile(r"(?P<before>.*mlp\.experts\.)(?P<within>linear_fc[12]\.(?:weight|bias))(?P<expert>\d+)")
LEGACY_GROUPED = re.compile(r"(.*mlp\.experts\.)weight([12])")
ROUTED = re.compile(r"mlp\.experts\.\d")
LATENT_DOWN = ("query_down", "key_value_down")  # copies under Transformer Engine, and else cut by rows

Models = dict[Rank, dict[str, Any]]  # a state dict of each rank of a stage
Shards = dict[int, dict[str, Tensor]]  # the slices of one tensor, each by the folders that hold it


class Merger:
    """Takes one chunk of layers after another."""

    def __init__(self, model: Model, ep: int) -> None:
        self._model, self._local_experts = model, model.facts.num_experts // ep
        self._in_layer = re.compile(rf"(?<=^{re.escape(family(model.family).megatron.prefix + names.LAYERS)})\d+")
        self._held: dict[str, Shards] = {}
        self._dropped: list[Dropped] = []
        self._layers = 0

    def add_chunk(self, models: Models) -> None:
        own = {rank.folder: {key for key in model if names.EXTRA_STATE not in key} for rank, model in models.items()}
        first, keys = next(iter(own)), next(iter(models.values()))
        for folder in own:
            if differing := sorted(own[folder] ^ own[first]):
                raise BadInputError(f"Only one of {first} and {folder} holds {some(differing)}.")
        numbers = {int(match[0]) for match in map(self._in_layer.search, own[first]) if match}
        if numbers != set(range(len(numbers))):
            raise BadInputError(f"The layers in {first} are not numbered from 0 without gaps: {some(numbers, 8)}.")
        self._dropped += [
            Dropped(self._global(key), names.EXTRA_STATE_RULE) for key in keys if names.EXTRA_STATE in key
        ]
        # A prediction layer's stage repeats the embedding.
        earlier = self._held.keys() - {names.IN_MEMORY.name_of(EMBEDDING, self._model)}
        plain = {key for key in own[first] if any(model[key] is not None for model in models.values())}
        for rank, model in models.items():
            for name, tensor in names.unique(self._weights(rank, model, plain)).items():
                if name in earlier:
                    raise BadInputError(f"{name} is in two pipeline stages; the second is {first}.")
                position = rank.etp if ROUTED.search(name) else rank.tp
                self._held.setdefault(name, {}).setdefault(position, {})[rank.folder] = tensor
        self._layers += len(numbers)

    def checkpoint(self) -> Checkpoint:
        """A tensor that the model has no place for stays as the first rank has it, to be refused or dropped by name."""
        tensors = {name: next(iter(shards[0].values())) for name, shards in self._held.items()}
        bounds = {bound.name: bound for bound in names.IN_MEMORY.bind(self._model, tensors)}
        head, embedding = (names.IN_MEMORY.name_of(role, self._model) for role in (HEAD, EMBEDDING))
        bounds.setdefault(head, bounds[embedding])
        towers = names.IN_MEMORY.opaque_prefixes(self._model)
        copies = []
        for name, shards in self._held.items():
            if name in bounds or name.startswith(towers):
                partition = _partition(bounds[name], tensors[name]) if name in bounds else COPY
                slices = [[*shards[position].items()] for position in sorted(shards)]
                slices = [[pair for held in slices for pair in held]] if partition == COPY else slices
                tensors[name] = _merged(name, dict(held[0] for held in slices), partition)
                for (_, kept), *repeats in slices:
                    copies += [Copy(name, f"its copy in {folder}", kept, other) for folder, other in repeats]
        return Checkpoint(names.IN_MEMORY, tensors, {}, copies=tuple(copies), dropped=tuple(self._dropped))

    def _global(self, name: str) -> str:
        return self._in_layer.sub(lambda match: str(self._layers + int(match[0])), name)

    def _weights(self, rank: Rank, model: dict[str, Any], plain: set[str]) -> Iterator[tuple[str, Tensor]]:
        start = rank.ep * self._local_experts
        for key, tensor in model.items():
            if key not in plain:
                continue
            if not isinstance(tensor, Tensor):
                raise BadInputError(f"{key} in {rank.folder} is not a plain tensor, but {tensor!r:.80}.")
            if match := SEQUENTIAL.fullmatch(name := self._global(key)) or GROUPED.fullmatch(name):
                yield f"{match['before']}{start + int(match['expert'])}.{match['within']}", tensor
            elif match := LEGACY_GROUPED.fullmatch(name):
                for expert, matrix in enumerate(self._legacy_experts(name, tensor, is_first=match[2] == "1"), start):
                    yield f"{match[1]}{expert}.linear_fc{match[2]}.weight", matrix
            else:
                yield name, tensor

    def _legacy_experts(self, name: str, tensor: Tensor, is_first: bool) -> list[Tensor]:
        """Whatever its stated shape, the storage is [experts, in, out]."""
        experts, hidden = self._local_experts, self._model.facts.hidden_size
        if not (isinstance(tensor, Stored) and tensor.is_dense and experts) or tensor.count % (experts * hidden):
            raise BadInputError(f"{name} does not hold {experts} experts of hidden size {hidden}.")
        width = tensor.count // (experts * hidden)
        shape = (experts, hidden, width) if is_first else (experts, width, hidden)
        stacked = Stored.dense(tensor.dtype, shape, tensor.file, tensor.offset)
        return [stacked.index(expert).transpose() for expert in range(experts)]


def _partition(bound: Bound, shard: Tensor) -> Partition:
    """Only the declared size tells whether a build has cut the latent projections."""
    return ROWS if bound.parts[0].name in LATENT_DOWN and shard.shape != bound.shape else bound.partition


def _merged(name: str, shards: dict[str, Tensor], partition: Partition) -> Tensor:
    (first, shard), *others = shards.items()
    for rank, other in others:
        if (other.dtype, other.shape) != (shard.dtype, shard.shape):
            raise BadInputError(f"{name} has one dtype or shape in {first} and another in {rank}.")
    if partition.axis is not None and len(shard.shape) <= partition.axis:
        raise BadInputError(f"{name} in {first} has too few axes: its shape is {list(shard.shape)}.")
    return partition.merge(list(shards.values()))
