"""Joins the state dicts of rank files into whole tensors, with global numbers for layers and experts."""

import re
from collections.abc import Iterator
from typing import Any

from ...errors import BadInputError, some
from ...model import Architecture, Copy, Dropped
from ...model.naming import PREDICTION_RULE
from ...tensors import Stored, Tensor
from ..parallel_sizes import COPY, ROWS, Partition
from . import names

SEQUENTIAL = re.compile(r"mlp\.experts\.local_experts\.(?P<expert>\d+)\.(?P<within>.+)")
GROUPED = re.compile(r"mlp\.experts\.(?P<within>linear_fc[12]\.(?:weight|bias))(?P<expert>\d+)")
LEGACY_GROUPED = re.compile(r"mlp\.experts\.weight([12])")

Models = dict[str, dict[str, Any]]  # the state dict of each tensor-parallel rank, by the name of its folder


class Merger:
    """Takes one chunk of layers after another."""

    def __init__(self, architecture: Architecture, ep: int) -> None:
        self.tensors: dict[str, Tensor] = {}
        self.copies: list[Copy] = []
        self.dropped: list[Dropped] = []
        self._architecture, self._local_experts = architecture, architecture.num_experts // ep
        self._layers = 0

    def add_chunk(self, expert_ranks: list[Models]) -> None:
        weights = {rank: self._weights(rank, model) for models in expert_ranks for rank, model in models.items()}
        first = next(iter(weights))
        for rank in weights:
            if differing := sorted(weights[rank].keys() ^ weights[first].keys()):
                raise BadInputError(f"Only one of {first} and {rank} holds {some(differing)}.")
        numbers = {names.split_name(name)[0] for name in weights[first]} - {None}
        if numbers != set(range(len(numbers))):
            raise BadInputError(f"The layers in {first} are not numbered from 0 without gaps: {some(numbers, 8)}.")

        for key in expert_ranks[0][first]:
            if names.EXTRA_STATE in key:
                self.dropped.append(Dropped(self._global(key, 0), names.EXTRA_STATE_RULE))
            elif key.startswith(names.PREDICTION):
                self.dropped.append(Dropped(key, PREDICTION_RULE))
        for expert_rank, models in enumerate(expert_ranks):
            for name in weights[first]:
                # Expert-parallel ranks repeat all but their experts, and a prediction layer repeats the embedding.
                may_repeat = expert_rank > 0 and names.split_expert(names.split_name(name)[1])[0] is None
                shards = {rank: weights[rank][name] for rank in models}
                self._merge(self._global(name, expert_rank), shards, may_repeat or name == names.EMBEDDING)
        self._layers += len(numbers)

    def _global(self, name: str, expert_rank: int) -> str:
        layer, rest = names.split_name(name)
        expert, within = names.split_expert(rest)
        if expert is not None:
            rest = f"{names.EXPERTS}{expert_rank * self._local_experts + expert}.{within}"
        return names.join_name(None if layer is None else self._layers + layer, rest)

    def _merge(self, name: str, shards: dict[str, Tensor], may_repeat: bool) -> None:
        first, *others = shards
        partition = self._partition(name, shards[first])
        for rank in others:
            if (shards[rank].dtype, shards[rank].shape) != (shards[first].dtype, shards[first].shape):
                raise BadInputError(f"{name} has one dtype or shape in {first} and another in {rank}.")
        if partition != COPY and len(shards[first].shape) <= (partition.axis or 0):
            raise BadInputError(f"{name} in {first} has too few axes: its shape is {list(shards[first].shape)}.")
        whole = partition.merge(list(shards.values()))
        if name not in self.tensors:
            self.tensors[name] = whole
        elif may_repeat:
            self.copies.append(Copy(name, f"its copy in {first}", self.tensors[name], whole))
        else:
            raise BadInputError(f"{name} is in two pipeline stages or expert ranks; the second is {first}.")
        if partition == COPY:
            self.copies += [Copy(name, f"its copy in {rank}", self.tensors[name], shards[rank]) for rank in others]

    def _partition(self, name: str, shard: Tensor) -> Partition:
        """Builds differ in whether they cut the latent projections, and only the declared size tells them apart."""
        architecture = self._architecture
        rows = (architecture.q_lora_rank, (architecture.kv_lora_rank or 0) + architecture.qk_rope_head_dim)
        whole_rows = dict(zip(names.LATENT_DOWN, rows, strict=True)).get(names.module_of(name)[0])
        return ROWS if whole_rows and shard.shape[:1] != (whole_rows,) else names.partition_of(name, architecture)

    def _weights(self, rank: str, model: dict[str, Any]) -> dict[str, Tensor]:
        entries = {
            key: value
            for key, value in model.items()
            if value is not None and names.EXTRA_STATE not in key and not key.startswith(names.PREDICTION)
        }
        if odd := [key for key, value in entries.items() if not isinstance(value, Tensor)]:
            raise BadInputError(f"{odd[0]} in {rank} is not a plain tensor, but {model[odd[0]]!r:.80}.")
        return names.unique(named for pair in entries.items() for named in self._by_expert(*pair))

    def _by_expert(self, name: str, tensor: Tensor) -> Iterator[tuple[str, Tensor]]:
        layer, rest = names.split_name(name)
        if match := SEQUENTIAL.fullmatch(rest) or GROUPED.fullmatch(rest):
            yield names.join_name(layer, f"{names.EXPERTS}{match['expert']}.{match['within']}"), tensor
        elif match := LEGACY_GROUPED.fullmatch(rest):
            for expert, matrix in enumerate(self._legacy_experts(name, tensor, is_first=match[1] == "1")):
                yield names.join_name(layer, f"{names.EXPERTS}{expert}.linear_fc{match[1]}.weight"), matrix
        else:
            yield name, tensor

    def _legacy_experts(self, name: str, tensor: Tensor, is_first: bool) -> list[Tensor]:
        """Whatever its stated shape, the storage is [experts, in, out]."""
        experts, hidden = self._local_experts, self._architecture.hidden_size
        if not (isinstance(tensor, Stored) and tensor.is_dense and experts) or tensor.count % (experts * hidden):
            raise BadInputError(f"{name} does not hold {experts} experts of hidden size {hidden}.")
        width = tensor.count // (experts * hidden)
        shape = (experts, hidden, width) if is_first else (experts, width, hidden)
        stacked = Stored.dense(tensor.dtype, shape, tensor.file, tensor.offset)
        return [stacked.index(expert).transpose() for expert in range(experts)]
