"""DeepSpeed's ZeRO. Stages 1 and 2 save whole weights. Stage 3 saves only each rank's share of the float32 masters."""

import math
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from ...containers import limits
from ...containers.torch.zip_archive import Archive
from ...errors import BadInputError, some
from ...model.wrappers import Tensors
from ...storage import File, Folder
from ...tensors import DType, Tensor, cast, concatenate
from ...tensors.expressions import Shape
from ...tensors.operations.reshaped import reshaped
from . import ranks

WHOLE = "mp_rank_00_model_states.pt"
MODEL = re.compile(r"zero_pp_rank_(?P<rank>\d{1,9})_mp_rank_00_model_states\.pt")
OPTIMIZER = re.compile(r"(?P<prefix>bf16_)?zero_pp_rank_(?P<rank>\d{1,9})_mp_rank_00_optim_states\.pt")
ANY = re.compile(r"(.*_)?(mp_rank_\d+|layer_\d+-model_\d+)[_-](model|optim)_states\.pt")
NOT_READ = {
    re.compile(r"layer_\d+-model_.*"): "pipeline parallelism",
    re.compile(r"(.*_)?(expert_\d+|expp_rank_\d+)_.*"): "expert parallelism",
    re.compile(r"(.*_)?mp_rank_0*[1-9]\d*_.*"): "tensor parallelism",
    re.compile(r"offloaded_tensors"): "offloading to NVMe",
}
GATHER = "Load it in DeepSpeed, and save the gathered model, as save_16bit_model does."

Shapes = dict[str, Shape]


class Weights(NamedTuple):
    tensors: Tensors
    warnings: tuple[str, ...] = ()


class _Model(NamedTuple):
    """What a model file says. `groups` are the optimizer's, and `shared` gives the owner of each tied name."""

    file: File
    module: Tensors
    groups: list[Shapes]
    frozen: Shapes
    shared: dict[str, str]
    saved: dict[Any, Any]


class _Masters(NamedTuple):
    file: File
    buffers: list[Tensor]
    partitions: int
    paddings: Any
    step: float | None


def is_present(folder: Folder) -> bool:
    return any(map(ANY.fullmatch, folder.listing.files))


def has_masters(folder: Folder) -> bool:
    return any(map(OPTIMIZER.fullmatch, folder.listing.files))


def read(folder: Folder, *, wants_masters: bool) -> Weights:
    _refuse_other_layouts(folder)
    if own := ranks.found(folder, MODEL):
        first = _model(folder, own[min(own)])
        count = stated if type(stated := first.saved.get("dp_world_size")) is int else max(own) + 1
        files = ranks.require_all(folder, own, count, "zero_pp_rank_{}_mp_rank_00_model_states.pt")
        return Weights(_with_ties(first, _stage_3(folder, first, files, wants_masters=wants_masters)))
    model = _model(folder, folder.require(WHOLE, "DeepSpeed's other files are there"))
    if not wants_masters or not any(tensor.dtype in (DType.BF16, DType.F16) for tensor in model.module.values()):
        return Weights(_with_ties(model, model.module))
    if not has_masters(folder):
        warning = f"{folder} has no optimizer files, so the output has the live weights, and not their float32 masters."
        return Weights(_with_ties(model, model.module), (warning,))
    return Weights(_with_ties(model, model.module | dict(_stage_2(model, _all_masters(folder, model)))))


def _refuse_other_layouts(folder: Folder) -> None:
    for pattern, layout in NOT_READ.items():
        if name := next(filter(pattern.fullmatch, sorted((*folder.listing.files, *folder.listing.folders))), None):
            raise BadInputError(
                f"{folder} has {name}, so the run used {layout}, which ckptflow does not read. {GATHER}"
            )


def _model(folder: Folder, file: File) -> _Model:
    saved = ranks.dictionary(folder, file)
    if type(size := saved.get("mp_world_size")) is int and size > 1:
        raise BadInputError(
            f"{file.location} is of a run with tensor parallelism, which ckptflow does not read. {GATHER}"
        )
    module, shared, groups = saved.get("module"), saved.get("shared_params") or {}, saved.get("param_shapes") or []
    if not (isinstance(module, dict) and isinstance(shared, dict) and isinstance(groups, list)):
        raise _damaged(file, "it holds no module")
    return _Model(
        file,
        {str(name): tensor for name, tensor in module.items() if isinstance(tensor, Tensor)},
        [_shapes(group, file) for group in groups],
        _shapes(saved.get("frozen_param_shapes") or {}, file),
        {str(name): str(owner) for name, owner in shared.items()},
        saved,
    )


def _shapes(listed: Any, file: File) -> Shapes:
    for shape in listed.values() if isinstance(listed, dict) else [None]:
        if type(shape) is not tuple or not all(type(length) is int and length >= 0 for length in shape):
            raise _damaged(file, "it does not list the shapes of its parameters")
        limits.require_shape(shape, file.location)
    return {str(name): shape for name, shape in listed.items()}


def _with_ties(model: _Model, tensors: Tensors) -> Tensors:
    """A name that is tied to a frozen parameter stays behind when that was excluded."""
    own = {name: tensor for name, tensor in tensors.items() if name not in model.shared or not tensor.count}
    return own | {name: tensors[owner] for name, owner in model.shared.items() if owner in tensors}


def _stage_2(model: _Model, masters: list[_Masters]) -> Iterator[tuple[str, Tensor]]:
    """A group's parameters lie end to end, across the ranks."""
    multiple = 2 * len(masters)
    for number, shapes in enumerate(model.groups):
        if odd := next((own for own in masters if len(own.buffers) != len(model.groups)), None):
            raise ranks.mismatch(odd.file, model.file, "their number of parameter groups")
        flat, start = concatenate([own.buffers[number] for own in masters]), 0
        for (name, shape), padding in zip(shapes.items(), _paddings(masters[0], number, len(shapes)), strict=True):
            if (stop := start + math.prod(shape)) > flat.count:
                raise ranks.mismatch(masters[-1].file, model.file, f"whether they have room for {name}")
            yield name, reshaped(flat.slice(0, start, stop), shape)
            start = stop + padding
        if -(-start // multiple) != -(-flat.count // multiple):
            raise ranks.mismatch(masters[-1].file, model.file, f"their number of values ({flat.count} and {start})")


def _paddings(masters: _Masters, group: int, count: int) -> list[int]:
    if not masters.paddings:
        return [0] * count
    with suppress(TypeError, LookupError):
        if len(own := masters.paddings[group]) == count and all(type(size) is int and size >= 0 for size in own):
            return list(own)
    raise _damaged(masters.file, "its paddings do not fit its parameters")


def _stage_3(folder: Folder, model: _Model, files: list[File], *, wants_masters: bool) -> Tensors:
    """Each parameter is cut on its own, into equal shares that ignore its rows."""
    fragments = _fragments(folder, model, files)
    tensors = {name: tensor for name, tensor in model.module.items() if name not in model.shared}
    hollow = {name for name, tensor in tensors.items() if not tensor.count}.difference(model.frozen, *model.groups)
    if hollow := hollow - {*map(str, model.saved.get("buffer_names") or ())}:
        raise BadInputError(f"{folder} has no values for {some(sorted(hollow))}, which no optimizer trained. {GATHER}")
    for name, shape in model.frozen.items():
        share, own = -(-math.prod(shape) // len(files)), [each.get(name) for each in fragments]
        for file, piece in zip(files, own, strict=True):
            if not (piece and own[0]) or (piece.shape, piece.dtype) != ((share,), own[0].dtype):
                raise ranks.mismatch(file, model.file, f"their share of {name}")
        tensors[name] = _whole([piece for piece in own if piece], shape)
    masters = _all_masters(folder, model, len(files))
    shapes = {name: shape for group in model.groups for name, shape in group.items()}
    shares = [-(-math.prod(shape) // len(files)) for shape in shapes.values()]
    flats, start = [concatenate(own.buffers) for own in masters], 0
    for rank, flat in zip(masters, flats, strict=True):
        if flat.count != sum(shares):
            raise ranks.mismatch(rank.file, model.file, f"their number of values ({flat.count} and {sum(shares)})")
    for (name, shape), share in zip(shapes.items(), shares, strict=True):
        master = _whole([flat.slice(0, start, start + share) for flat in flats], shape)
        if not (live := model.module.get(name)) or not live.dtype.is_plain_float:
            raise _damaged(model.file, f"its module lacks {name}")
        tensors[name], start = master if wants_masters else cast(master, live.dtype, name), start + share
    return tensors


def _whole(shares: list[Tensor], shape: Shape) -> Tensor:
    return reshaped(concatenate(shares).slice(0, 0, math.prod(shape)), shape)


def _fragments(folder: Folder, first: _Model, files: list[File]) -> list[Tensors]:
    """Each rank's share of the frozen parameters. Without any, ranks have equal pickles, and one is parsed."""
    parsed: dict[bytes, tuple[object, Tensors]] = {}

    def step_and_fragments(file: File) -> tuple[object, Tensors]:
        content = b"" if first.frozen else Archive(folder.storage, file.whole, file.location).read("data.pkl")
        if found := parsed.get(content):
            return found
        saved = ranks.dictionary(folder, file)
        own, step = saved.get("frozen_param_fragments"), saved.get("global_steps")
        if saved.get("param_shapes") != first.saved.get("param_shapes"):
            raise ranks.mismatch(file, first.file, "their parameters")
        flat = (
            {name: _flat(piece) for name, piece in own.items() if isinstance(piece, Tensor)}
            if type(own) is dict
            else {}
        )
        found = step if type(step) is int else None, flat
        if content and len(parsed) < 2:
            parsed[content] = found
        return found

    read = folder.read_headers(step_and_fragments, files)
    ranks.require_one_step((file, step) for file, (step, _) in zip(files, read, strict=True))
    return [fragments for _, fragments in read]


def _flat(tensor: Tensor) -> Tensor:
    return reshaped(tensor, (tensor.count,))


def _all_masters(folder: Folder, model: _Model, count: int | None = None) -> list[_Masters]:
    prefixes = {match["prefix"] or "" for match in map(OPTIMIZER.fullmatch, folder.listing.files) if match}
    if len(prefixes) > 1:
        raise BadInputError(f"{folder} has optimizer files with and without bf16_, so of two saves. Keep those of one.")
    if not prefixes:
        raise BadInputError(
            f"{folder} has no zero_pp_rank_0_mp_rank_00_optim_states.pt, and stage 3 keeps the weights only in those "
            "files. If the run is still saving, wait for it. Else copy them too."
        )
    own, name = ranks.found(folder, OPTIMIZER), f"{prefixes.pop()}zero_pp_rank_{{}}_mp_rank_00_optim_states.pt"
    files = ranks.require_all(folder, own, count or _masters(folder, own[min(own)]).partitions, name)
    masters = folder.read_headers(partial(_masters, folder), files)
    if odd := next((each for each in masters if each.partitions != len(files)), None):
        raise ranks.mismatch(odd.file, model.file, f"their number of ranks ({odd.partitions} and {len(files)})")
    ranks.require_one_step((each.file, each.step) for each in masters)
    return masters


def _masters(folder: Folder, file: File) -> _Masters:
    state = ranks.dictionary(folder, file).get("optimizer_state_dict")
    state = state if isinstance(state, dict) else {}
    buffers = state.get("fp32_flat_groups") or state.get("single_partition_of_fp32_groups")
    counts = state.get("partition_count")
    counts = counts if isinstance(counts, list) else [counts]
    if not (isinstance(buffers, list) and counts and all(type(count) is int for count in counts)):
        raise _damaged(file, "it holds no master weights")
    if len(set(counts)) > 1 or state.get("ds_zero_partition_groups"):
        raise BadInputError(
            f"{file.location} is of a run with expert parallelism, which ckptflow does not read. {GATHER}"
        )
    if not all(isinstance(buffer, Tensor) and buffer.dtype.is_plain_float for buffer in buffers):
        raise _damaged(file, "its master weights are no tensors")
    if len({buffer.dtype for buffer in buffers}) > 1:
        raise _damaged(file, "its master weights differ in dtype")
    return _Masters(
        file, [*map(_flat, buffers)], counts[0], state.get("param_alignment_paddings"), _step(folder, state)
    )


def _step(folder: Folder, state: dict[Any, Any]) -> float | None:
    """As the optimizer counts, in its state or in its groups."""
    match state.get("optimizer_state_dict") or state.get("base_optimizer_state"):
        case {"state": {0: {"step": step}}} | {"param_groups": [{"step": step}, *_]}:
            return ranks.counted(folder, step)
    return None


def _damaged(file: File, cause: str) -> BadInputError:
    return BadInputError(f"{file.location} is damaged, or not DeepSpeed's: {cause}.")
