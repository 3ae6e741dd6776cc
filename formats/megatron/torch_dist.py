"""A torch_dist folder, which describes whole tensors and loads at any TP, PP and EP. Three formats hold one."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from itertools import islice
from typing import Any

from ...containers import Segment, json_text, limits
from ...containers.dcp import dcp_reader, dcp_writer
from ...containers.dcp.dcp_writer import Boxes, Names
from ...containers.torch import torch_layout, torch_save
from ...containers.torch.pickle_reader import fields_of
from ...errors import BadInputError, some
from ...model import Checkpoint, Dropped, Layout
from ...model.blocks.loose import Opaque
from ...model.partition import COPY, Partition
from ...storage import Folder
from ...tensors import DType, Tensor, Zeros, concatenate
from ...tensors.expressions import SHAPES_REMEMBERED, Shape
from ...tensors.operations.stacked import entries
from ..base import Files, SourceOptions, Sureness
from . import names, source
from .settings import saved
from .settings.description import describe
from .settings.stated_settings import StatedSettings
from .target import Placed, Target

BACKENDS = "metadata.json"
COMMON = "common.pt"
COMMON_ITEM = "common_state/shard_0_1"  # where newer versions of Core keep what was common.pt
NO_STATE = torch_layout.layout([None])
RESHARDABLE = "fully_reshardable"  # optimizer state as whole tensors
NEMO_PREFIX = "module."
STACKED_LAYERS = re.compile(rf"(.*(?:{re.escape(names.LAYERS)}|decoder\.\w+_list\.))(\D.*)")
STACKED_EXPERTS = re.compile(r"(.*\.mlp\.experts\.)experts\.(.+)")
MODULE_WITH_STATE = re.compile(r"(.*\.)?(linear_\w+|\w*norm|\w*proj)(?=\.weight(\.\w+)?$)")
CORE_ATTENTION = "core_attention"
ITERATION = re.compile(r"/(iter_\d+|release)$")
TRAINING_KEY = re.compile(r"optimizer|opt_param_scheduler|lr_schedulers|chained_|rng_state|rerun_state")
GATE_HALF = re.compile(r"(.*\.linear_fc1\.(?:weight|bias))_w")


def is_present(folder: Folder) -> bool:
    files = folder.listing.files
    zarr = BACKENDS in files and COMMON in files
    return zarr or dcp_reader.INDEX in files or any(name.endswith(".distcp") for name in files)


def sureness(folder: Folder) -> Sureness:
    """Other trainers save such folders too, but with other keys and without Megatron's two files."""
    if not is_present(folder):
        return Sureness.NONE
    if folder.find(BACKENDS) or folder.find(COMMON) or ITERATION.search(folder.location):
        return Sureness.CLEAR
    start = folder.storage.read(index, 0, min(index.size, 1 << 16)) if (index := folder.find(dcp_reader.INDEX)) else b""
    return Sureness.HINT if names.LAYERS.encode() in start else Sureness.NONE


class DistFolder:
    """The index and the common state of a folder, and which of its keys are weights."""

    def __init__(self, folder: Folder) -> None:
        _check_backend(folder)
        self.folder, self.index = folder, dcp_reader.DcpFolder(folder)
        self.common = _read_common(folder, self.index)
        if "checkpoint_version" in self.common:
            source.check_version(self.common, folder)
        self.dropped: list[Dropped] = []
        for key in [*self.index.tensors, *self.index.objects, *(key for key, value in self.common.items() if value)]:
            if TRAINING_KEY.match(key):
                self.dropped.append(Dropped(key, names.TRAINING_STATE_RULE))
            elif names.EXTRA_STATE in key:
                self.dropped.append(Dropped(key, names.EXTRA_STATE_RULE))
            elif key in self.index.objects and key != COMMON_ITEM:
                self.dropped.append(Dropped(key, names.OBJECT_RULE))
        left_out = {item.name for item in self.dropped}
        self.weight_keys = [key for key in self.index.tensors if key not in left_out]

    def layout(self, stated: Layout) -> Layout:
        """A trainer may set TP without telling the config, and the frameworks differ in their default for ETP."""
        tp = stated.tp if stated.tp > 1 else self._column_ranks("attention.linear_proj.weight") or 1
        return replace(stated, tp=tp, etp=self._column_ranks(".experts.linear_fc2.weight") or stated.etp)

    def _column_ranks(self, ending: str) -> int | None:
        entry = next((self.index.tensors[key] for key in self.weight_keys if key.endswith(ending)), None)
        return len({chunk.offsets[-1:] for chunk in entry.chunks}) if entry else None


class DistWeights(DistFolder):
    """With the whole tensors, under the names of `TORCH_DIST`."""

    def __init__(self, folder: Folder) -> None:
        super().__init__(folder)
        tensors = unstacked(self.index.read_tensors(self.weight_keys), folder)
        self.checkpoint = Checkpoint(names.TORCH_DIST, tensors, {}, dropped=tuple(self.dropped))

    def described(
        self, folder: Folder, state: Callable[[], StatedSettings], options: SourceOptions, trained: bool | None = None
    ) -> Checkpoint[Any]:
        """With the config that `state` and the options settle, or else with the obstacle to that."""
        try:
            statement = state()
            description = describe(folder, replace(statement, layout=self.layout(statement.layout)), options)
        except BadInputError as error:
            stated = Layout()
            with suppress(BadInputError):
                args = fields_of(self.common.get("args"))
                stated = saved.layout_of(saved.core_fields(args, {} if args else saved.run_config(self.folder)))
            return replace(self.checkpoint, layout=self.layout(stated), obstacle=str(error))
        return source.complete(self.checkpoint, folder, description, trained)


def unstacked(stored: dict[str, Tensor], where: Folder) -> dict[str, Tensor]:
    named = (named for pair in _join_gate_and_up(stored).items() for named in _unstacked(*pair))
    tensors = names.unique(islice(named, limits.TENSORS.most + 1))
    limits.TENSORS.require(len(tensors), where)
    return tensors


def plan(target: Target, common: dict[str, Any], prefix: str = "") -> list[Files]:
    """A data file per rank, chunked as Megatron would at this layout, so that each rank reads only its own share."""
    writer, states = _ChunkWriter(target, prefix), target.states()
    for (files, tensors), *others in zip(*map(_shares, (target, *states.values())), strict=True):
        writer.add(files, tensors)
        writer.add_extra_states(files, tensors)
        for kind, (_, state) in zip(states, others, strict=True):
            parameters = [placed for placed in state if names.is_parameter(placed.bound.name)]
            writer.add(files, parameters, f"optimizer.state.{kind}.")

    content: dict[str, Any] = {"singleton_local_shards": False, "chained_optim_avoid_prefix": True}
    if names.has_key_per_layer(target.model) and not target.family.megatron.stacks:  # it would unstack a tower's too
        content["non_homogeneous_layers"] = True
    content |= {"distrib_optim_sharding_type": RESHARDABLE} if states else {}
    groups: list[Files] = [dict(group) for group in writer.builder.data_files()]
    return groups + closing_files(writer.builder, torch_layout.layout(common | {"content_metadata": content}))


def _shares(target: Target) -> Iterator[tuple[Names, list[Placed]]]:
    """The files of each group of tensor-parallel ranks, and the whole tensors that are cut over them."""
    layout = target.layout
    for number, stage in enumerate(target.stages):
        for expert_rank, experts in enumerate(stage.experts):
            group, dense = number * layout.ep + expert_rank, [] if expert_rank else stage.shared
            files = tuple(f"__{group * layout.tp + rank}_0.distcp" for rank in range(layout.tp))
            if target.etp == layout.tp:
                yield files, dense + experts
            else:  # files keep in step only with slices of the same tensors
                yield files, dense
                yield tuple(f"__{group * target.etp + rank}_1.distcp" for rank in range(target.etp)), experts


def closing_files(builder: dcp_writer.Builder, common: list[Segment]) -> list[Files]:
    backends = {"sharded_backend": "torch_dist", "sharded_backend_version": 1}
    backends |= {"common_backend": "torch", "common_backend_version": 1}
    return [{dcp_reader.INDEX: builder.index()}, {COMMON: common}, {BACKENDS: [json_text.render(backends)]}]


class _ChunkWriter:
    def __init__(self, target: Target, prefix: str) -> None:
        self.builder = dcp_writer.Builder()
        self._prefix, self._core = prefix, target.family.megatron.renamed.get(CORE_ATTENTION, CORE_ATTENTION)
        self._first_of_key: dict[str, Placed] = {}

    def add(self, files: Names, tensors: list[Placed], before: str = "") -> None:
        """Add whole tensors, cut over the files of the tensor-parallel ranks."""
        # Copies are stored once, and last, so that the files keep in step for as long as they hold slices.
        for placed in sorted(tensors, key=lambda placed: placed.bound.partition == COPY):
            tensor, partition = placed.tensor, placed.bound.partition
            key, counts, position = self._place(placed, placed.within("experts."))
            self._require_one_dtype(key := before + key, placed)
            boxes = _boxes(partition, tensor.shape, len(files))
            self.builder.add_tensor(files, key, tensor, boxes, counts, position)

    def add_extra_states(self, files: Names, tensors: list[Placed]) -> None:
        for key, counts, position in dict.fromkeys(self._states(tensors)):
            shard = "_".join(".".join(map(str, numbers)) for numbers in (position or (0,), counts or (1,)))
            self.builder.add_object(files, f"{key}.{names.EXTRA_STATE}/shard_{shard}", NO_STATE)

    def _states(self, tensors: list[Placed]) -> Iterator[tuple[str, Shape, Shape]]:
        """A missing `_extra_state` is an error and a spare one is not, so these are all that some build asks for."""
        by_layer: dict[tuple[str, int | None], list[tuple[Placed, str]]] = defaultdict(list)
        for placed in tensors:
            place, name = placed.bound.place, placed.within("experts.")
            if (match := MODULE_WITH_STATE.match(name)) and not isinstance(place.block, Opaque):
                by_layer[place.component, place.layer].append((placed, match[0]))
            if name.startswith("decoder.final_norm."):  # in such a stack the head has one too, even if it is tied
                by_layer[place.component, None].append((placed, "output_layer"))
        for _, modules in sorted(by_layer.items(), key=lambda item: item[0][1] is None):
            cores = [(placed, re.sub("linear_proj$", self._core, module)) for placed, module in modules]
            yield from (self._place(placed, module) for placed, module in modules + cores)

    def _place(self, placed: Placed, name: str) -> tuple[str, Shape, Shape]:
        """The key, the lengths of the axes that are stacked before the tensor's own, and its position on those."""
        bound, site, _ = placed
        axes = [] if bound.expert is None else [(bound.parts[0].experts, bound.expert)]
        if site.depth is not None and site.number is not None:
            key, axes = site.stack + name, [(site.depth, site.number), *axes]
        else:
            key = site.prefix + name
        return self._prefix + key, tuple(count for count, _ in axes), tuple(at for _, at in axes)

    def _require_one_dtype(self, key: str, placed: Placed) -> None:
        other = self._first_of_key.setdefault(key, placed)
        if other.tensor.dtype != placed.tensor.dtype:
            raise BadInputError(
                f"{other.bound.name} is {other.tensor.dtype} and {placed.bound.name} is {placed.tensor.dtype}, "
                "but torch_dist stacks them in one tensor. Choose one with --dtype."
            )


@lru_cache(SHAPES_REMEMBERED)
def _boxes(partition: Partition, shape: Shape, ranks: int) -> Boxes:
    held = (partition.pieces(Zeros(DType.U8, shape), rank, ranks) for rank in range(1 if partition == COPY else ranks))
    return tuple(tuple(dcp_reader.Box(offsets, piece.shape) for offsets, piece in pieces) for pieces in held)


def _check_backend(folder: Folder) -> None:
    file = folder.require(BACKENDS, "Megatron writes it last, when a checkpoint is complete")
    backend = json_text.read(folder.storage, file).get("sharded_backend")
    if backend != "torch_dist":
        raise BadInputError(f"{file.location} gives the sharded_backend {backend!r}. ckptflow reads only torch_dist.")


def _read_common(folder: Folder, reader: dcp_reader.DcpFolder) -> dict[str, Any]:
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
    if tensor.shape and (match := STACKED_LAYERS.fullmatch(key)):
        for layer, entry in enumerate(_entries(tensor)):
            yield from _unstacked(f"{match[1]}{layer}.{match[2]}", entry)
    elif not (match := STACKED_EXPERTS.fullmatch(key)):
        yield key, tensor
    elif match[2][0].isdigit() or not tensor.shape:
        yield match[1] + match[2], tensor
    else:
        yield from ((f"{match[1]}{expert}.{match[2]}", entry) for expert, entry in enumerate(_entries(tensor)))


def _entries(tensor: Tensor) -> Iterator[Tensor]:
    limits.TENSORS.require(tensor.shape[0], "A stacked tensor of the checkpoint")
    return iter(entries(tensor))


def _join_gate_and_up(stored: dict[str, Tensor]) -> dict[str, Tensor]:
    joined = dict(stored)
    for match in filter(None, map(GATE_HALF.fullmatch, stored)):
        halves = [f"{match[1]}_w", f"{match[1]}_v"]
        if match[1] in stored or len({(stored[h].dtype, stored[h].shape) if h in stored else h for h in halves}) > 1:
            raise BadInputError(f"{some(halves)} are not the two equal halves of {match[1]}.")
        joined[match[1]] = concatenate([joined.pop(half) for half in halves])
    return joined
