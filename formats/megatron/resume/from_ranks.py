"""A run in rank files, whose optimizer state is flat buffers in a file beside each rank's weights."""

from collections.abc import Callable
from functools import partial
from itertools import repeat
from typing import Any

from ....containers.torch import torch_save
from ....containers.torch.pickle_reader import fields_of, origin_of
from ....errors import BadInputError
from ....families.common.frameworks import Fields
from ....model import Checkpoint, Layout, Role
from ....model.checkpoint import STATE_KINDS, SavedRun
from ....storage import Folder
from ....tensors import DType, Stored, Tensor
from .. import names
from ..grid import Rank, optimizer_processes, saving_ranks
from ..settings import saved
from . import buffers, carried

FILE = "distrib_optim.pt"

Files = dict[str, Fields]  # the content of each rank's file, by its folder
Merge = Callable[[Files], Checkpoint]


def saved_run(iteration: Folder, files: Files, chunks: list[str], merge: Merge, layout: Layout) -> SavedRun | None:
    """`chunks` are the keys of the virtual stages, in their order."""
    if not any(file.get("optimizer") for file in files.values()):
        return None
    return SavedRun("rank files", carried.same_sizes(layout), partial(_read, iteration, files, chunks, merge))


def _read(
    iteration: Folder, files: Files, chunks: list[str], merge: Merge, checkpoint: Checkpoint[Role]
) -> Checkpoint[Role]:
    layout, common = checkpoint.layout, next(iter(files.values()))
    carried.require_distributed_adam(args := fields_of(common.get("args")))
    alone = buffers.shared(checkpoint.known_model, layout.pp)
    state: dict[str, Files] = {kind: {} for kind in STATE_KINDS}
    for stage in range(layout.pp):
        ranks = saving_ranks(layout, stage)
        size = None if stage else _bucket_size(iteration, args, files[ranks[0].folder], chunks)
        read = partial(_read_rank, iteration, files, chunks, layout, alone, size)
        held = iteration.read_headers(read, [*enumerate(ranks)])
        for process, rank in enumerate(ranks):  # each optimizer's state is saved only by its first data-parallel ranks
            parts = [held[process % count][number] for number, count in enumerate(optimizer_processes(layout))]
            for kind, own in state.items():
                own[rank.folder] = {
                    key: {name: t for part in parts for name, t in part[kind, key].items()} for key in chunks
                }
    entries = [entry for file in files.values() for entry in carried.entries_of(file.get("optimizer"))]
    progress = carried.progress_of(iteration, common, entries)
    return carried.with_run(checkpoint, merge(files), {kind: merge(own) for kind, own in state.items()}, progress, args)


def _read_rank(
    iteration: Folder,
    files: Files,
    chunks: list[str],
    layout: Layout,
    alone: tuple[str, ...],
    size: int | None,
    process: tuple[int, Rank],
) -> list[dict[tuple[str, str], dict[str, Tensor]]]:
    """For each optimizer, the rank's slices by their kind and virtual stage."""
    folder = process[1].folder
    found = [
        {(kind, key): dict[str, Tensor]() for kind in STATE_KINDS for key in chunks}
        for _ in optimizer_processes(layout)
    ]
    wanted = [
        (number, key, dtype, parameters)
        for key in chunks
        for (number, dtype), parameters in buffers.by_buffer(_tensors(files[folder], key), len(found) > 1).items()
        if process[0] < optimizer_processes(layout)[number]
    ]
    if not wanted:
        return found
    file = iteration.require(f"{folder}/{FILE}", "a run with --use-distributed-optimizer keeps its state there")
    content = torch_save.read(iteration.storage, file)
    carried.require_chain(entries := content if isinstance(content, list) else [content], layout)
    left = [_buffers(entry, file.location) for entry in entries]
    for number, key, dtype, parameters in wanted:
        buffer = left[number].pop(0) if left[number] else {}
        starts, lengths = buffers.places(parameters, alone, repeat(size) if size and key == chunks[0] else ())
        if (own := buffer.get(dtype)) is None or own.get("numel_unpadded") != sum(lengths):
            raise buffers.unproved(file.location, f"the {dtype} parameters of {key} need one of {sum(lengths)} values")
        for kind in {*STATE_KINDS, *own} - {"numel_unpadded"}:
            flat = own.get(kind)
            if (
                kind not in STATE_KINDS
                or not isinstance(flat, Stored)
                or (flat.dtype, flat.shape) != (DType.F32, (sum(lengths),))
            ):
                raise BadInputError(
                    f"{kind!r:.40} in {file.location} is missing, or is no {DType.F32} state of Adam's."
                )
            found[number][kind, key] |= buffers.taken_apart(flat, parameters, starts)
    if any(own for own, count in zip(left, optimizer_processes(layout), strict=True) if process[0] < count):
        raise buffers.unproved(file.location, "some are left when every parameter has its place")
    return found


def _tensors(file: Fields, key: str) -> dict[str, Tensor]:
    return {name: tensor for name, tensor in (file.get(key) or {}).items() if isinstance(tensor, Tensor)}


def _buffers(entry: Any, where: str) -> list[dict[DType, Fields]]:
    """A buffer's key is a word for its dtype, or up to Core 0.16 a pair of dtypes."""
    if not entry:
        return []
    if not isinstance(entry, dict) or not entry.get("buckets_coalesced"):
        raise BadInputError(f"{where} lacks buckets_coalesced, so it is of a form from before 2024 or damaged.")
    return [
        {
            buffers.dtype_in(origin_of(key[0]) if isinstance(key, tuple) and key else str(key)): own
            for key, own in buffer.items()
            if isinstance(own, dict)
        }
        for number, buffer in entry.items()
        if type(number) is int and isinstance(buffer, dict)
    ]


def _bucket_size(iteration: Folder, args: Fields, file: Fields, chunks: list[str]) -> int | None:
    """Of the first virtual stage of the first rank. Any other has one bucket."""
    if not args.get("overlap_grad_reduce"):
        return None
    ddp = saved.run_config(iteration).get("ddp")
    stated = (ddp.get("bucket_size") if isinstance(ddp, dict) else None, args.get("ddp_bucket_size"))
    if size := next((size for size in stated if type(size) is int), None):
        return size
    if type(count := args.get("ddp_num_buckets")) is int and count:
        tensors = (item for key in chunks for item in _tensors(file, key).items())
        return sum(tensor.count for name, tensor in tensors if names.is_parameter(name)) // count
    ranks = args.get("data_parallel_size")
    return max(40, ranks if type(ranks) is int else 1) * 10**6
