"""A state dict of sharded tensors for each rank, as verl saves it, and accelerate without a distributed checkpoint."""

import re
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple, TypeGuard

from ...containers import json_text
from ...containers.torch.pickle_reader import Inert, fields_of, origin_of
from ...errors import BadInputError, some
from ...model import Checkpoint
from ...storage import File, Folder
from ...tensors import Tensor, concatenate
from ...tensors.expressions import Shape
from ..base import SourceOptions
from . import live, ranks

VERL = re.compile(r"model_world_size_(?P<count>\d{1,9})_rank_(?P<rank>\d{1,9})\.pt")
VERL_SETTINGS = "fsdp_config.json"
ACCELERATE = re.compile(r"pytorch_model_fsdp(_0_rank(?P<rank>\d{1,9}))?\.bin")
AT_ONCE = 32  # files whose pickles are in memory


class Layout(NamedTuple):
    """`axes` has the tensor's axis that each axis of the mesh cuts. It is empty for a tensor that is not cut."""

    shape: Shape
    axes: tuple[int | None, ...]


class Shard(NamedTuple):
    layout: Layout
    position: Shape  # in the mesh
    tensor: Tensor | None


def read_verl(folder: Folder, options: SourceOptions) -> Checkpoint:
    count = _world_size(folder)
    name = f"_world_size_{count}_rank_"
    files, states = (
        ranks.found(folder, re.compile(rf"{kind}{name}(?P<rank>\d{{1,9}})\.pt")) for kind in ("model", "extra_state")
    )
    listed = ranks.require_all(folder, files, count, f"model{name}{{}}.pt")
    steps = folder.read_headers(partial(_step, folder), [states[rank] for rank in sorted(states)])
    ranks.require_one_step(steps)
    return live.exported(folder, options, _joined(folder, listed))


def read_accelerate(folder: Folder, options: SourceOptions) -> Checkpoint:
    files = ranks.found(folder, ACCELERATE)
    listed = ranks.require_all(folder, files, max(files) + 1, "pytorch_model_fsdp_0_rank{}.bin")
    return live.exported(folder, options, _joined(folder, listed))


def _world_size(folder: Folder) -> int:
    counts = {int(match["count"]) for match in map(VERL.fullmatch, folder.listing.files) if match}
    if len(counts) > 1 and (file := folder.find(VERL_SETTINGS)):
        stated = json_text.read(folder.storage, file).get("world_size")
        counts = {count for count in counts if count == stated} or counts
    if len(counts) > 1:
        raise BadInputError(f"{folder} has the files of saves with {some(sorted(counts))} ranks. Keep those of one.")
    return counts.pop()


def _step(folder: Folder, file: File) -> tuple[File, int | None]:
    """Only the scheduler's state shows it. The weights do not need that file, so it may be damaged."""
    with suppress(BadInputError):
        match ranks.dictionary(folder, file):
            case {"lr_scheduler": {"last_epoch": int(step)}}:
                return file, step
    return file, None


def _joined(folder: Folder, files: list[File]) -> dict[str, Tensor]:
    layouts: dict[str, Layout] = {}
    pieces: dict[str, dict[Shape, Tensor]] = defaultdict(dict)
    for start in range(0, len(files), AT_ONCE):
        batch = files[start : start + AT_ONCE]
        for file, shards in zip(batch, folder.read_headers(partial(_shards, folder), batch), strict=True):
            layouts = layouts or {name: shard.layout for name, shard in shards.items()}
            if odd := layouts.keys() ^ shards.keys() or [n for n in shards if shards[n].layout != layouts[n]]:
                raise ranks.mismatch(file, files[0], some(sorted(odd)))
            for name, (layout, position, tensor) in shards.items():
                if tensor and pieces[name].setdefault(position, tensor) is not tensor and layout.axes:
                    raise BadInputError(
                        f"{file.location} has the same part of {name} as an earlier rank. It is a copy of that rank's "
                        "file, or the run cut the model in a way that its tensors do not state, as by expert."
                    )
    return {name: _whole(f"{name} in {folder}", layout, pieces.pop(name, {})) for name, layout in layouts.items()}


def _shards(folder: Folder, file: File) -> dict[str, Shard]:
    saved = ranks.dictionary(folder, file)
    return {str(name): _shard(value, f"{name} in {file.location}") for name, value in saved.items()}


def _shard(value: Any, what: str) -> Shard:
    """These are torch's private fields, so as few are used as can be."""
    if isinstance(value, Tensor):
        return Shard(Layout(value.shape, ()), (), value)
    match origin_of(value).rpartition(".")[2], getattr(value, "args", ()), getattr(value, "state", None):
        case "DTensor", (_, _, shape, *_), _ if _are_numbers(shape):
            tensor, spec = _fields(value).get("_local_tensor"), _fields(_fields(value).get("_spec"))
            placements, position = spec.get("placements"), _fields(spec.get("mesh")).get("_coordinate_on_dim")
            if isinstance(tensor, Tensor) and _are_numbers(position) and isinstance(placements, tuple | list):
                axes = tuple(_axis(placement, len(shape), what) for placement in placements)
                if len(axes) == len(position) and len(shape) == len(tensor.shape):
                    return Shard(Layout(tuple(shape), axes), tuple(position), tensor)
        case "ShardedTensor", (_, _, shape, *_), ([] | [_] as local, *_) if _are_numbers(shape) and shape:
            if not local:  # FSDP 1 cuts by rows, and may leave a rank none
                return Shard(Layout(tuple(shape), (0,)), (), None)
            tensor, start = (
                _fields(local[0]).get("tensor"),
                _fields(_fields(local[0]).get("metadata")).get("shard_offsets"),
            )
            if isinstance(tensor, Tensor) and _are_numbers(start) and start:
                return Shard(Layout(tuple(shape), (0,)), (start[0],), tensor if tensor.count else None)
    raise BadInputError(
        f"{what} is no tensor, or a sharded one of a kind that ckptflow does not read ({value!r:.80}). "
        "Save the run with torch.distributed.checkpoint, or as a full state dict."
    )


def _fields(value: Any) -> dict[str, Any]:
    """A class with slots has a pair as its state."""
    match value:
        case Inert(state=(_, dict(fields))):
            return fields
    return fields_of(value)


def _are_numbers(values: Any) -> TypeGuard[Sequence[int]]:
    return type(values) in (tuple, list) and all(type(value) is int and value >= 0 for value in values)


def _axis(placement: Any, count: int, what: str) -> int | None:
    match origin_of(placement).rpartition(".")[2], _fields(placement).get("dim"):
        case "Replicate", _:
            return None
        case "Shard", int(axis) if -count <= axis < count:
            return axis % count
    raise BadInputError(
        f"{what} has the placement {placement!r:.80}, and ckptflow reads only Shard and Replicate from rank files. "
        "Save the run with torch.distributed.checkpoint."
    )


def _whole(what: str, layout: Layout, pieces: dict[Shape, Tensor]) -> Tensor:
    def join(own: list[tuple[Shape, Tensor]], depth: int) -> Tensor:
        if depth == len(layout.axes):
            return own[0][1]
        groups = [list(group) for _, group in groupby(own, key=lambda piece: piece[0][depth])]
        axis = layout.axes[depth]
        if axis is None:  # replicas
            return join(groups[0], depth + 1)
        parts = [join(group, depth + 1) for group in groups]
        return concatenate([part for part in parts if part.count] or parts[:1], axis)

    with suppress(ValueError, IndexError):
        if (whole := join(sorted(pieces.items()), 0)).shape == layout.shape:
            return whole
    raise BadInputError(
        f"The ranks' parts of {what} do not make up its shape, {list(layout.shape)}. "
        "A rank's file is missing or of another save: gather the files of every node here."
    )
