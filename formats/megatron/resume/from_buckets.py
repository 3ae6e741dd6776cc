"""Optimizer state in `dp_reshardable`: each rank's flat buckets, as tensors of one axis in a torch_dist checkpoint."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from itertools import count, groupby

from ....errors import BadInputError
from ....families.common.frameworks import Fields
from ....families.common.hugging_face import fused
from ....model import EMBEDDING, HEAD, Checkpoint, Copy, Role
from ....model.checkpoint import MASTER, STATE_KINDS
from ....model.naming import Bound
from ....model.partition import COPY
from ....tensors import DType, Tensor, Zeros, concatenate
from .. import names
from ..grid import optimizer_processes
from ..torch_dist import DistWeights
from . import buffers

BUCKET_KEY = re.compile(
    r"(?:chained_(?P<optimizer>\d+)\.)?optimizer\.distributed\.dp_group_idx_(?P<rank>\d+)"
    r"\.gbuf_idx_(?P<buffer>\d+)\.dtype_(?P<dtype>.+)\.bucket_idx_(?P<bucket>\d+)\.(?P<kind>\w+)"
)

Buffer = dict[str, list[Tensor]]  # the buckets of each kind
Queues = dict[tuple[int, int, DType], list[Buffer]]  # by optimizer, rank and dtype: one for each virtual stage


def read(weights: DistWeights, checkpoint: Checkpoint[Role], args: Fields) -> tuple[Checkpoint, dict[str, Checkpoint]]:
    """The weights and each kind of state, as whole tensors under the names that they have in memory."""
    walk = _Walk(weights, checkpoint, args)
    walk.through_stages()
    return walk.weights, {kind: walk.merged(kind) for kind in STATE_KINDS}


class _Walk:
    """Gives each virtual stage the layers that fill its buckets, so that no setting has to say how they were split."""

    def __init__(self, weights: DistWeights, checkpoint: Checkpoint[Role], args: Fields) -> None:
        self._where, self._layout, model = weights.folder, checkpoint.layout, checkpoint.known_model
        self._queues, self._is_chained = _queues(weights), len(optimizer_processes(checkpoint.layout)) > 1
        self._alone = buffers.shared(model, self._layout.pp)
        self._local_experts = model.facts.num_experts // self._layout.ep
        self._bounds: dict[str, Bound] = {}
        wholes = {}
        for bound, tensor in fused(checkpoint, names.IN_MEMORY):
            is_table = bound.roles()[0][0] in (EMBEDDING, HEAD)
            self._bounds[bound.name] = bound
            wholes[bound.name] = weights.checkpoint.tensors.get(bound.name, tensor) if is_table else tensor
        if buffers.HEAD in self._alone:
            self._bounds[buffers.HEAD], wholes[buffers.HEAD] = (
                self._bounds[buffers.EMBEDDING],
                wholes[buffers.EMBEDDING],
            )
        self.weights = Checkpoint(names.IN_MEMORY, wholes, {})
        ordered = sorted(filter(names.is_parameter, wholes), key=lambda name: buffers.position(name, args))
        # The embedding, each layer and the head. A stage holds a run of these.
        self._runs = [[*run] for _, run in groupby(ordered, lambda name: buffers.position(name, args)[0])]
        self._slices = {name: self._slice(name) for name in ordered}
        self._shards: dict[str, dict[str, list[Tensor]]] = {kind: defaultdict(list) for kind in STATE_KINDS}

    def through_stages(self) -> None:
        for number in count():
            if not self._runs:
                break
            stage = number % self._layout.pp
            own = self._next_parameters(stage)
            for expert_rank in range(self._layout.ep):
                for (optimizer, dtype), parameters in self._buffers(own, expert_rank).items():
                    ranks = self._layout.etp or 1 if optimizer else self._layout.tp
                    first = ranks * (expert_rank + self._layout.ep * stage if optimizer else stage)
                    for rank in range(first, first + ranks) if optimizer or not expert_rank else ():
                        self._take(optimizer, rank, dtype, parameters)
        if any(self._queues.values()):
            raise buffers.unproved(self._where, "some are left when every parameter has its place")

    def merged(self, kind: str) -> Checkpoint:
        tensors, copies = {}, []
        for name, shards in self._shards[kind].items():
            partition = self._bounds[name].partition
            tensors[name] = partition.merge(shards)
            repeats = enumerate(shards[1:] if partition == COPY else (), 1)
            copies += [Copy(name, f"its copy on tensor rank {rank}", shards[0], other) for rank, other in repeats]
        return replace(self.weights, tensors=tensors, copies=tuple(copies))

    def _slice(self, name: str) -> Tensor:
        bound, whole = self._bounds[name], self.weights.tensors[name]
        ranks = self._layout.tp if bound.expert is None else self._layout.etp or 1
        try:
            return bound.partition.shard(Zeros(whole.dtype, whole.shape), 0, ranks)
        except ValueError:
            raise buffers.unproved(
                self._where, f"{name} cannot be cut for the {ranks} ranks that its args state"
            ) from None

    def _buffers(self, own: list[str], expert_rank: int) -> dict[tuple[int, DType], dict[str, Tensor]]:
        experts = ((name, self._bounds[name].expert) for name in own)
        held = (name for name, expert in experts if expert is None or expert // self._local_experts == expert_rank)
        return buffers.by_buffer({name: self._slices[name] for name in held}, self._is_chained)

    def _next_parameters(self, stage: int) -> list[str]:
        def is_filled(own: list[str]) -> Iterator[bool]:
            for (optimizer, dtype), parameters in self._buffers(own, 0).items():
                if not optimizer:
                    yield self._starts((0, stage * self._layout.tp, dtype), parameters) is not None

        own: list[str] = []
        for number, run in enumerate(self._runs, 1):
            if all(is_filled(own := own + run)):
                del self._runs[:number]
                return own
        raise buffers.unproved(self._where, f"the parameters from {own[0]} on do not fill those of stage {stage}")

    def _starts(self, owner: tuple[int, int, DType], parameters: buffers.Tensors) -> dict[str, int] | None:
        stated = [bucket.count for buffer in self._queues[owner][:1] for bucket in buffer[MASTER]]
        starts, lengths = buffers.places(parameters, self._alone, stated)
        return starts if lengths == stated else None

    def _take(self, optimizer: int, rank: int, dtype: DType, parameters: buffers.Tensors) -> None:
        if (starts := self._starts((optimizer, rank, dtype), parameters)) is None:
            raise buffers.unproved(
                self._where, f"its parameters do not fill those of rank {rank} of optimizer {optimizer}"
            )
        for kind, buckets in self._queues[optimizer, rank, dtype].pop(0).items():
            for name, shard in buffers.taken_apart(concatenate(buckets), parameters, starts).items():
                self._shards[kind][name].append(shard)


def _queues(weights: DistWeights) -> Queues:
    keys = {key: match for key in weights.index.tensors if (match := BUCKET_KEY.fullmatch(key))}
    found: dict[tuple[int, int, int, DType], Buffer] = defaultdict(lambda: defaultdict(list))
    tensors = weights.index.read_tensors(keys)
    for key, match in sorted(keys.items(), key=lambda item: int(item[1]["bucket"])):
        optimizer, rank, buffer = (int(match[name] or 0) for name in ("optimizer", "rank", "buffer"))
        found[optimizer, rank, buffer, buffers.dtype_in(match["dtype"])][match["kind"]].append(tensor := tensors[key])
        if tensor.dtype != DType.F32 or len(tensor.shape) != 1:
            raise BadInputError(
                f"{key} is {tensor.dtype} {[*tensor.shape]}, and --optimizer needs one axis of {DType.F32}."
            )
    queues: Queues = defaultdict(list)
    for (optimizer, rank, _, dtype), own in sorted(found.items(), key=lambda item: item[0][2]):
        if own.keys() != {*STATE_KINDS} or len({tuple(each.count for each in kind) for kind in own.values()}) > 1:
            raise BadInputError(
                f"The buckets of rank {rank} in {weights.folder} do not each hold just Adam's {', '.join(STATE_KINDS)}."
            )
        queues[optimizer, rank, dtype].append(own)
    return queues
