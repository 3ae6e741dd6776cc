"""A torch_dist folder, which describes whole tensors and loads at any TP, PP and EP. Three formats hold one."""

import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import islice
from typing import Any

from ...containers import json_text, limits
from ...containers.dcp import dcp_reader, dcp_writer
from ...containers.torch import torch_layout, torch_save
from ...errors import BadInputError, some
from ...model import Checkpoint, Dropped
from ...storage import Folder
from ...tensors import Tensor, concatenate
from ...tensors.expressions import Concatenated, Shape
from ..base import Files, SourceOptions
from ..parallel_sizes import COPY
from . import core, names, source
from .settings.description import describe
from .settings.stated_settings import StatedSettings
from .target import Target

BACKENDS = "metadata.json"
COMMON = "common.pt"
COMMON_ITEM = "common_state/shard_0_1"  # where newer versions of Core keep what was common.pt
NEMO_PREFIX = "module."
STACKED_EXPERTS = f"{names.EXPERTS}experts."
TRAINING_KEY = re.compile(r"optimizer|opt_param_scheduler|lr_schedulers|chained_|rng_state|rerun_state")
GATE_HALF = re.compile(r"(.*\.linear_fc1\.(?:weight|bias))_w")


def is_present(folder: Folder) -> bool:
    files = folder.listing.files
    zarr = BACKENDS in files and COMMON in files
    return zarr or dcp_reader.INDEX in files or any(name.endswith(".distcp") for name in files)


class DistWeights:
    """The whole tensors of a folder, under the names of `MEGATRON_CORE`, and its common state."""

    def __init__(self, folder: Folder) -> None:
        _check_backend(folder)
        reader = dcp_reader.Reader(folder)
        self.common = _read_common(folder, reader)
        if "checkpoint_version" in self.common:
            source.check_version(self.common, folder)
        dropped = []
        for key in [*reader.tensors, *reader.objects, *(key for key, value in self.common.items() if value)]:
            if TRAINING_KEY.match(key):
                dropped.append(Dropped(key, names.TRAINING_STATE_RULE))
            elif names.EXTRA_STATE in key:
                dropped.append(Dropped(key, names.EXTRA_STATE_RULE))
            elif key in reader.objects and key != COMMON_ITEM:
                dropped.append(Dropped(key, "pickled object"))
        left_out = {item.name for item in dropped}
        stored = reader.read_tensors([key for key in reader.tensors if key not in left_out])
        unstacked = (named for pair in _join_gate_and_up(stored).items() for named in _unstacked(*pair))
        tensors = names.unique(islice(unstacked, limits.TENSORS.most + 1))
        limits.TENSORS.require(len(tensors), folder)
        self.checkpoint = Checkpoint(names.MEGATRON_CORE, tensors, {}, dropped=tuple(dropped))
        projections = [entry for key, entry in reader.tensors.items() if key.endswith("attention.linear_proj.weight")]
        self._saved_tp = len({chunk.offsets[-1:] for chunk in projections[0].chunks}) if projections else 1

    def described(
        self, folder: Folder, state: Callable[[], StatedSettings], options: SourceOptions, trained: bool | None = None
    ) -> Checkpoint:
        """With the config that `state` and the options settle, or else with the obstacle to that."""
        checkpoint = replace(self.checkpoint, layout=replace(self.checkpoint.layout, tp=self._saved_tp))
        try:
            statement = state()
            if statement.layout.tp == 1:  # a trainer may set the size without telling the config
                statement = replace(statement, layout=replace(statement.layout, tp=self._saved_tp))
            description = describe(folder, statement, options)
        except BadInputError as error:
            return replace(checkpoint, obstacle=str(error))
        return source.complete(checkpoint, folder, description, trained)


def plan(target: Target, common: dict[str, Any], prefix: str = "") -> list[Files]:
    """A data file per rank, chunked as Megatron would at this layout, so that each rank reads only its own share."""
    writer, layout = _ChunkWriter(target, prefix), target.layout
    groups: list[Files] = []
    for number, stage in enumerate(target.stages):
        for expert_rank, experts in enumerate(stage.experts):
            first = (number * layout.ep + expert_rank) * layout.tp
            files = [f"__{first + rank}_0.distcp" for rank in range(layout.tp)]
            writer.add(files, experts if expert_rank else stage.shared | experts)
            groups += [{file: writer.builder.files[file] for file in files}] if experts or not expert_rank else []

    content = {"singleton_local_shards": False, "chained_optim_avoid_prefix": True}
    content |= {"non_homogeneous_layers": True} if writer.has_key_per_layer else {}
    backends = {"sharded_backend": "torch_dist", "sharded_backend_version": 1}
    backends |= {"common_backend": "torch", "common_backend_version": 1}
    groups.append({dcp_reader.INDEX: [writer.builder.index()]})
    groups.append({COMMON: torch_layout.layout(common | {"content_metadata": content})})
    return [*groups, {BACKENDS: [json_text.render(backends)]}]


class _ChunkWriter:
    def __init__(self, target: Target, prefix: str) -> None:
        self.builder = dcp_writer.Builder()
        self.has_key_per_layer = core.has_mixed_layers(target.architecture)
        self._architecture, self._prefix = target.architecture, prefix
        self._no_state = torch_layout.layout([None])
        self._first_of_key: dict[str, tuple[str, Tensor]] = {}

    def add(self, files: list[str], tensors: dict[str, Tensor]) -> None:
        """Add whole tensors, cut over the files of the tensor-parallel ranks."""
        partitions = {name: names.partition_of(name, self._architecture) for name in tensors}
        # Copies are stored once, and last, so that the files keep in step for as long as they hold slices.
        for name in sorted(tensors, key=lambda name: partitions[name] == COPY):
            tensor, (key, counts, position) = tensors[name], self._place(name)
            self._require_one_dtype(key, name, tensor)
            for rank, file in enumerate(files[:1] if partitions[name] == COPY else files):
                for offsets, piece in partitions[name].pieces(tensor, rank, len(files)):
                    self.builder.add_chunk(file, key, (*counts, *tensor.shape), (*position, *offsets), piece)
        for module in _modules_with_state(list(tensors)):
            key, counts, position = self._place(f"{module}.{names.EXTRA_STATE}")
            shard = "_".join(".".join(map(str, numbers)) for numbers in (position or (0,), counts or (1,)))
            self.builder.add_object(files[0], f"{key}/shard_{shard}", self._no_state)

    def _place(self, name: str) -> tuple[str, Shape, Shape]:
        """The key, the lengths of the axes that are stacked before the tensor's own, and its position on those."""
        layer, rest = names.split_name(name)
        expert, within = names.split_expert(rest)
        axes = [] if expert is None else [(self._architecture.num_experts, expert)]
        rest = rest if expert is None else STACKED_EXPERTS + within
        if layer is None or self.has_key_per_layer:
            key = names.join_name(layer, rest)
        else:
            key, axes = names.LAYERS + rest, [(self._architecture.num_hidden_layers, layer), *axes]
        return self._prefix + key, tuple(count for count, _ in axes), tuple(at for _, at in axes)

    def _require_one_dtype(self, key: str, name: str, tensor: Tensor) -> None:
        other_name, other = self._first_of_key.setdefault(key, (name, tensor))
        if other.dtype != tensor.dtype:
            raise BadInputError(
                f"{other_name} is {other.dtype} and {name} is {tensor.dtype}, "
                "but torch_dist stacks them in one tensor. Choose one with --dtype."
            )


def _modules_with_state(tensors: list[str]) -> list[str]:
    """A missing `_extra_state` is an error and a spare one is not, so these are all that some build asks for."""
    by_layer: dict[int | None, list[str]] = {}
    for module in (name.removesuffix(".weight") for name in tensors if name.endswith(".weight")):
        kind = module.rpartition(".")[2]
        if kind.startswith("linear_") or kind.endswith("layernorm"):
            by_layer.setdefault(names.split_name(module)[0], []).append(module)
    for layer, modules in by_layer.items():
        if any(module.endswith(".linear_proj") for module in modules):
            modules.append(names.join_name(layer, "self_attention.core_attention"))
    outside = by_layer.pop(None, [])
    return [*(module for modules in by_layer.values() for module in modules), *outside]


def _check_backend(folder: Folder) -> None:
    file = folder.require(BACKENDS, "Megatron writes it last, when a checkpoint is complete")
    backend = json_text.read(folder.storage, file).get("sharded_backend")
    if backend != "torch_dist":
        raise BadInputError(f"{file.location} gives the sharded_backend {backend!r}. ckptflow reads only torch_dist.")


def _read_common(folder: Folder, reader: dcp_reader.Reader) -> dict[str, Any]:
    if COMMON_ITEM in reader.objects and not folder.find(COMMON):
        item = reader.read_object(COMMON_ITEM)
        common = item[0] if isinstance(item, list) and item else None
    else:
        common = torch_save.read(folder.storage, folder.require(COMMON, "every torch_dist checkpoint has it"))
    if not isinstance(common, dict):
        raise BadInputError(f"The common state of {folder} is damaged: it is not a dict.")
    return {str(key): value for key, value in common.items()}


def _unstacked(key: str, tensor: Tensor) -> Iterator[tuple[str, Tensor]]:
    """One tensor per layer and expert, whether the key stacks them or numbers them."""
    key = key.removeprefix(NEMO_PREFIX)
    layer, rest = names.split_name(key)
    if layer is None and key.startswith(names.LAYERS) and tensor.shape:
        for layer, entry in enumerate(_entries(tensor)):
            yield from _unstacked(names.join_name(layer, key.removeprefix(names.LAYERS)), entry)
    elif layer is None or not rest.startswith(STACKED_EXPERTS):
        yield key, tensor
    elif (within := rest.removeprefix(STACKED_EXPERTS))[:1].isdigit() or not tensor.shape:
        yield names.join_name(layer, names.EXPERTS + within), tensor
    else:
        for expert, entry in enumerate(_entries(tensor)):
            yield names.join_name(layer, f"{names.EXPERTS}{expert}.{within}"), entry


def _entries(tensor: Tensor) -> Iterator[Tensor]:
    """Part by part, since indexing a whole of hundreds of chunks would walk them all each time."""
    limits.TENSORS.require(tensor.shape[0], "A stacked tensor of the checkpoint")
    for part in tensor.parts if isinstance(tensor, Concatenated) and tensor.axis == 0 else (tensor,):
        yield from map(part.index, range(part.shape[0]))


def _join_gate_and_up(stored: dict[str, Tensor]) -> dict[str, Tensor]:
    joined = dict(stored)
    for match in filter(None, map(GATE_HALF.fullmatch, stored)):
        halves = [f"{match[1]}_w", f"{match[1]}_v"]
        if match[1] in stored or len({(stored[h].dtype, stored[h].shape) if h in stored else h for h in halves}) > 1:
            raise BadInputError(f"{some(halves)} are not the two equal halves of {match[1]}.")
        joined[match[1]] = concatenate([joined.pop(half) for half in halves])
    return joined
