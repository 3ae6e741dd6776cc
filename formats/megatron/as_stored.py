"""A torch_dist checkpoint of no known family. Its keys and settings stay, and only chunks, sizes and dtype change."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import accumulate, chain, product
from typing import Any, NamedTuple

from ...containers import json_text, limits
from ...containers.dcp import dcp_writer
from ...containers.dcp.dcp_reader import Box, TensorEntry
from ...containers.torch import torch_layout
from ...containers.torch.pickle_reader import fields_of
from ...containers.torch.pickle_writer import Instance
from ...errors import BadInputError
from ...families.common.frameworks import Fields
from ...families.common.registry import MODEL_TYPES
from ...model import Checkpoint, Dropped, Layout, Naming
from ...storage import Folder
from ...tensors import DType, Tensor, Zeros
from ...tensors.expressions import SHAPES_REMEMBERED, Shape
from ...tensors.operations.stacked import entries
from ...transforms.precision import main_dtype
from ..base import MEGATRON_CORE, Files, Output, Reader, SourceOptions, Sureness, TargetOptions, Writer
from ..files import side_files
from ..files.carried import CARRIED
from ..load_line import for_shell
from ..parallel_sizes import stage_layers
from . import bridge, names, nemo2, source, torch_dist
from .blocks import stated
from .directory import RELEASE, TRACKER, iteration_folder
from .settings import saved

AS_STORED = Naming("Megatron-Core")
INDEX = "index"  # of the checkpoint's settings
# By rows and by columns. This only chooses chunks, where the source has none to go by.
USUALLY_CUT = (
    re.compile(r"(linear_qkv|linear_fc1|word_embeddings|output_layer)\.weight$"),
    re.compile(r"(linear_proj|linear_fc2)\.weight$"),
)


class Cut(NamedTuple):
    """How many leading axes count layers and experts, and which of the others the source's ranks have cut."""

    stacked: int
    axis: int | None


@dataclass(frozen=True)
class Index:
    cuts: dict[str, Cut]
    objects: dict[str, bytes | None]  # an `_extra_state` is written empty
    common: Fields
    args: Fields
    run_config: Fields
    dtype: DType

    @property
    def fields(self) -> Fields:
        return saved.core_fields(self.args, self.run_config)


def detect(folder: Folder) -> Sureness:
    is_unknown = _carried_config(folder).get("model_type") not in MODEL_TYPES
    return Sureness.of(torch_dist.is_present(_weights_folder(folder)) and is_unknown)


def read(folder: Folder, _options: SourceOptions) -> Checkpoint[Any]:
    dist = torch_dist.DistFolder(iteration := _weights_folder(folder))
    keys = {key.removeprefix(torch_dist.NEMO_PREFIX): key for key in dist.weight_keys}
    stored = dist.index.read_tensors(dist.weight_keys)
    if not stored or len(keys) < len(stored):
        raise BadInputError(f"{iteration} holds no weights, or holds some twice.")
    objects = {
        key.removeprefix(torch_dist.NEMO_PREFIX): None
        if names.EXTRA_STATE in key
        else limits.INDEX.read(folder.storage, place)
        for key, place in dist.index.objects.items()
        if key != torch_dist.COMMON_ITEM and not torch_dist.TRAINING_KEY.match(key)
    }
    args, others = saved.plain_fields(fields_of(dist.common.get("args")))
    common: Fields = {
        name: dist.common[name] for name in ("checkpoint_version", "content_metadata") if name in dist.common
    }
    cuts = {name: _cut(key, dist.index.tensors[key]) for name, key in keys.items()}
    run_config = saved.run_config(iteration) if bridge.detect(folder) else {}
    index = Index(cuts, objects, saved.plain_fields(common)[0], args, run_config, main_dtype(stored.values()))
    dropped = [item for item in dist.dropped if item.rule != names.OBJECT_RULE]
    dropped += [Dropped(f"args.{name}", names.OBJECT_RULE) for name in others]
    dropped += [Dropped(f"{nemo2.CONTEXT}/", "NeMo's description of the model")] * bool(nemo2.detect(folder))
    checkpoint = Checkpoint(
        AS_STORED,
        {name: stored[key] for name, key in keys.items()},
        _carried_config(folder),
        layout=dist.layout(saved.layout_of(index.fields)),
        dropped=tuple(dropped),
        settings={INDEX: index},
    )
    return source.with_training_notice(source.with_side_files(checkpoint, folder))


def plan_load_directory(checkpoint: Checkpoint, options: TargetOptions) -> Output:
    index: Index = checkpoint.settings[INDEX]
    iteration = _plan(checkpoint, options.layout)
    groups = [{f"{RELEASE}/{name}": segments for name, segments in group.items()} for group in iteration]
    groups += side_files.plan(checkpoint, f"{CARRIED}/", with_config=bool(checkpoint.config))
    lost = (f"The source's {saved.RUN_CONFIG} is not carried. --to bridge keeps it.",) if index.run_config else ()
    line = f"Megatron-LM with the model's own flags, and --load {for_shell()} --no-load-optim --no-load-rng"
    return Output([*groups, {TRACKER: [RELEASE.encode()]}], line, lost)


def plan_bridge(checkpoint: Checkpoint, options: TargetOptions) -> Output:
    config = dict(checkpoint.settings[INDEX].run_config)
    *inner, model = (_restated(checkpoint, own, options.layout, False) for own in saved.model_sections(config))
    config["model"] = model | ({"transformer": inner[0]} if inner else {})
    if isinstance(config.get("checkpoint"), dict):
        config["checkpoint"] = config["checkpoint"] | {"save_optim": False, "save_rng": False}
    return bridge.output(checkpoint, _plan(checkpoint, options.layout), config, options.storage)


def _plan(checkpoint: Checkpoint, layout: Layout) -> list[Files]:
    """A data file for each rank. Any tiling loads, so the stages simply take the keys in turns."""
    index: Index = checkpoint.settings[INDEX]
    saved.check_sizes(index.fields, layout)
    if _is_split_anew(checkpoint.layout, layout) and (layers := stated(index.fields, "num_layers", int)):
        stage_layers(layers, layout)
    limits.RANKS.require(layout.tp * layout.pp * layout.ep * (layout.etp or 1), "The output")
    builder = dcp_writer.Builder()
    chunks = ((key, *chunk) for key, whole in checkpoint.tensors.items() for chunk in _entries(whole, index.cuts[key]))
    for number, (key, position, tensor) in enumerate(chunks):
        shape, axis = checkpoint.tensors[key].shape, index.cuts[key].axis
        ranks = layout.etp if layout.etp and ".experts." in key else layout.tp
        first = number % (layout.pp * layout.ep) * ranks
        files = tuple(f"__{first + rank}_{int(ranks != layout.tp)}.distcp" for rank in range(ranks))
        if axis is None:  # in files of their own, so that the others keep in step
            files = (f"__{first}_2.distcp",)
        builder.add_tensor(files, key, tensor, _boxes(tensor.shape, axis, ranks), shape[: len(position)], position)
    for key, content in index.objects.items():
        builder.add_object(("__0_3.distcp",), key, torch_dist.NO_STATE if content is None else [content])

    common = {"checkpoint_version": 3.0, "iteration": 0} | index.common
    if index.args:
        args = _restated(checkpoint, index.args, layout, True) | {"no_save_optim": True, "no_save_rng": True}
        args |= {name: 0 for name in bridge.COUNTERS[1:] if name in args}
        common["args"] = Instance("argparse.Namespace", args)
    groups = builder.data_files()
    written: list[Files] = [{name: file for name, file in group.items() if file.pattern} for group in groups]
    return written + torch_dist.closing_files(builder, torch_layout.layout(common))


@lru_cache(SHAPES_REMEMBERED)
def _boxes(shape: Shape, axis: int | None, ranks: int) -> dcp_writer.Boxes:
    """A rank whose slice is empty holds none."""
    whole = Zeros(DType.U8, shape)
    pieces = [whole] if axis is None else whole.split(axis, ranks)
    starts = accumulate((piece.shape[axis] if axis is not None else 0 for piece in pieces), initial=0)
    offsets = (tuple(start * (at == axis) for at in range(len(shape))) for start in starts)
    return tuple(
        (Box(at, piece.shape),) if piece.count or piece is whole else ()
        for piece, at in zip(pieces, offsets, strict=False)
    )


def _restated(checkpoint: Checkpoint, section: Fields, layout: Layout, is_args: bool) -> Fields:
    dtype = main_dtype(checkpoint.tensors.values())
    cast_to = dtype if dtype != checkpoint.settings[INDEX].dtype else None
    anew = _is_split_anew(checkpoint.layout, layout)
    return saved.restated(section, layout, cast_to, is_split_anew=anew, is_args=is_args)


def _is_split_anew(before: Layout, after: Layout) -> bool:
    return bool(after.pp != before.pp or after.first_stage_layers or after.last_stage_layers)


def _entries(tensor: Tensor, cut: Cut) -> list[tuple[tuple[int, ...], Tensor]]:
    found = [tensor]
    for _ in range(cut.stacked):
        found = [entry for whole in found for entry in entries(whole)]
    return list(zip(product(*map(range, tensor.shape[: cut.stacked])), found, strict=True))


def _cut(key: str, entry: TensorEntry) -> Cut:
    sizes = [chunk.sizes for chunk in entry.chunks]
    axes = range(len(entry.shape))
    stacked = next((at for at in axes[:-1] if not sizes or any(own[at] != 1 for own in sizes)), max(len(axes) - 1, 0))
    cut = (at - stacked for at in axes[stacked:] if any(own[at] < entry.shape[at] for own in sizes))
    usual = (axis for axis, name in enumerate(USUALLY_CUT) if name.search(key) and stacked + axis in axes)
    return Cut(stacked, next(chain(cut, usual), None))


def _weights_folder(folder: Folder) -> Folder:
    return nemo2.latest(folder) / nemo2.WEIGHTS if nemo2.detect(folder) else iteration_folder(folder)


def _carried_config(folder: Folder) -> Fields:
    file = folder.find(f"{CARRIED}/{side_files.CONFIG}")
    return json_text.read_config(folder.storage, file) if file else {}


def _without_made_up_config(checkpoint: Checkpoint[Any], *_: object) -> Checkpoint[Any]:
    """A cast states its dtype even in an empty config."""
    return checkpoint if len(checkpoint.config) > 1 else replace(checkpoint, config={})


def _writer(name: str, applies: Callable[[Folder], Sureness], plan: Callable[..., Output]) -> Writer:
    takes = (*saved.SIZES, "first_stage_layers", "last_stage_layers")
    reader = Reader(name, MEGATRON_CORE, AS_STORED, applies, read)
    return Writer(reader, plan, AS_STORED, takes, adopt=_without_made_up_config)


MEGATRON = _writer("megatron", detect, plan_load_directory)
BRIDGE = _writer("bridge", lambda folder: min(bridge.detect(folder), detect(folder)), plan_bridge)
