"""The `megatron` format: a torch_dist checkpoint, which describes whole tensors and loads at any TP and PP."""

import re
from dataclasses import replace
from typing import Any

from ...containers import dcp, json_text, torch_save
from ...containers.pickle_reader import fields_of
from ...errors import BadInputError, some
from ...models import Checkpoint, Dropped, Layout
from ...storage import Folder
from ...tensors import Tensor, concatenate
from ..base import Files, Output, SourceOptions, TargetOptions
from ..partition import COPY
from . import names, source
from .args import read_layout
from .description import describe
from .directory import iteration_folder
from .target import Stage, Target

BACKENDS = "metadata.json"
COMMON = "common.pt"
COMMON_ITEM = "common_state/shard_0_1"  # where newer versions of Core keep what was common.pt
TRAINING_KEY = re.compile(r"optimizer|opt_param_scheduler|chained_|rng_state|rerun_state")
GATE_HALF = re.compile(r"(.*\.linear_fc1\.(?:weight|bias))_w")


def detect(folder: Folder) -> bool:
    files = iteration_folder(folder).listing.files
    zarr = BACKENDS in files and COMMON in files
    return zarr or dcp.INDEX in files or any(name.endswith(".distcp") for name in files)


def read(folder: Folder, options: SourceOptions) -> Checkpoint:
    iteration = iteration_folder(folder)
    _check_backend(iteration)
    reader = dcp.Reader(iteration)
    common = _read_common(iteration, reader)
    if "checkpoint_version" in common:
        source.check_version(common, iteration)

    dropped = []
    for key in [*reader.tensors, *reader.objects, *common]:
        if TRAINING_KEY.match(key):
            dropped.append(Dropped(key, names.TRAINING_STATE_RULE))
        elif names.EXTRA_STATE in key:
            dropped.append(Dropped(key, names.EXTRA_STATE_RULE))
        elif key in reader.objects and key != COMMON_ITEM:
            dropped.append(Dropped(key, "pickled object"))
    left_out = {item.name for item in dropped}
    tensors = _per_layer(reader.read_tensors([key for key in reader.tensors if key not in left_out]))

    args = fields_of(common.get("args"))
    layout = read_layout(args) if args else Layout(tp=_column_chunks(reader))
    checkpoint = Checkpoint(names.MEGATRON_CORE, tensors, {}, layout=layout, dropped=tuple(dropped))
    try:
        return source.complete(checkpoint, folder, describe(folder, args, options))
    except BadInputError as error:
        return replace(checkpoint, obstacle=str(error))


def plan(checkpoint: Checkpoint, options: TargetOptions) -> Output:
    """A data file per rank, chunked as Megatron would at this layout, so that each rank reads only its own share."""
    target, tp = Target(checkpoint, options.layout, "torch_dist"), options.layout.tp
    _require_one_dtype_per_key(checkpoint.tensors)
    builder = dcp.Builder()
    groups: list[Files] = []
    for number, stage in enumerate(target.stages):
        files = [f"__{number * tp + rank}_0.distcp" for rank in range(tp)]
        _add_stage(builder, files, stage, target.architecture.num_hidden_layers)
        groups.append({file: builder.files[file] for file in files})

    content = {"singleton_local_shards": False, "chained_optim_avoid_prefix": True}
    backends = {"sharded_backend": "torch_dist", "sharded_backend_version": 1}
    backends |= {"common_backend": "torch", "common_backend_version": 1}
    groups.append({dcp.INDEX: [builder.index()]})
    groups.append({COMMON: torch_save.layout(target.common_state() | {"content_metadata": content})})
    groups.append({BACKENDS: [json_text.render(backends)]})
    return target.output(groups)


def _add_stage(builder: dcp.Builder, files: list[str], stage: Stage, layers: int) -> None:
    # Copies are stored once, and last, so that the files keep in step for as long as they hold slices.
    for name, tensor in sorted(stage.tensors.items(), key=lambda item: names.partition_of(item[0]) == COPY):
        partition, (layer, rest) = names.partition_of(name), names.split_name(name)
        for rank, file in enumerate(files[:1] if partition == COPY else files):
            for offsets, piece in partition.pieces(tensor, rank, len(files)):
                if layer is None:
                    builder.add_chunk(file, name, tensor.shape, offsets, piece)
                else:
                    builder.add_chunk(file, names.LAYERS + rest, (layers, *tensor.shape), (layer, *offsets), piece)

    # A missing item is an error and a spare one is not, so write all that some build of Core asks for.
    for layer in stage.layers:
        for module in (*names.LINEAR_MODULES, "self_attention.core_attention"):
            builder.add_object(files[0], f"{names.LAYERS}{module}.{names.EXTRA_STATE}/shard_{layer}_{layers}", [None])
    if stage.layers.stop == layers:
        builder.add_object(files[0], f"{names.FINAL_NORM}.{names.EXTRA_STATE}/shard_0_1", [None])


def _require_one_dtype_per_key(tensors: dict[str, Tensor]) -> None:
    first: dict[str, str] = {}
    for name, tensor in tensors.items():
        other = first.setdefault(names.split_name(name)[1], name)
        if tensors[other].dtype != tensor.dtype:
            raise BadInputError(
                f"{other} is {tensors[other].dtype} and {name} is {tensor.dtype}, "
                "but torch_dist stacks them in one tensor. Choose one with --dtype."
            )


def _check_backend(iteration: Folder) -> None:
    file = iteration.require(BACKENDS, "Megatron writes it last, when a checkpoint is complete")
    backend = json_text.read(iteration.storage, file).get("sharded_backend")
    if backend != "torch_dist":
        raise BadInputError(f"{file.location} gives the sharded_backend {backend!r}. ckptflow reads only torch_dist.")


def _read_common(iteration: Folder, reader: dcp.Reader) -> dict[str, Any]:
    if COMMON_ITEM in reader.objects and not iteration.find(COMMON):
        item = reader.read_object(COMMON_ITEM)
        common = item[0] if isinstance(item, list) and item else None
    else:
        common = torch_save.read(iteration.storage, iteration.require(COMMON, "every torch_dist checkpoint has it"))
    if not isinstance(common, dict):
        raise BadInputError(f"The common state of {iteration} is damaged: it is not a dict.")
    return {str(key): value for key, value in common.items()}


def _per_layer(stored: dict[str, Tensor]) -> dict[str, Tensor]:
    """One tensor per layer and module, whether the keys are stacked, per layer, or split into gate and up."""
    found: list[tuple[str, Tensor]] = []
    for key, tensor in _join_gate_and_up(stored).items():
        if key.startswith(names.LAYERS) and not names.IN_LAYER.fullmatch(key) and tensor.shape:
            rest = key.removeprefix(names.LAYERS)
            found += [(names.join_name(layer, rest), tensor.index(layer)) for layer in range(tensor.shape[0])]
        else:
            found.append((key, tensor))
    return names.respelled(found)


def _join_gate_and_up(stored: dict[str, Tensor]) -> dict[str, Tensor]:
    joined = dict(stored)
    for match in filter(None, map(GATE_HALF.fullmatch, stored)):
        halves = [f"{match[1]}_w", f"{match[1]}_v"]
        if match[1] in stored or len({(stored[h].dtype, stored[h].shape) if h in stored else h for h in halves}) > 1:
            raise BadInputError(f"{some(halves)} are not the two equal halves of {match[1]}.")
        joined[match[1]] = concatenate([joined.pop(half) for half in halves])
    return joined


def _column_chunks(reader: dcp.Reader) -> int:
    """The TP size that a checkpoint without args was saved at."""
    entries = [entry for key, entry in reader.tensors.items() if key.endswith("self_attention.linear_proj.weight")]
    return len({chunk.offsets[-1:] for chunk in entries[0].chunks}) if entries else 1
