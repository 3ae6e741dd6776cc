"""The `megatron-ranks` format: a torch.save file per rank, which loads only at the TP and PP it was cut for."""

import re
from dataclasses import dataclass, field, replace
from typing import Any

from ...containers import torch_save
from ...containers.pickle_reader import fields_of
from ...errors import BadInputError, some
from ...models import Checkpoint, Copy, Dropped, Layout
from ...storage import Folder
from ...tensors import DType, Tensor, Zeros
from ..base import Files, Output, SourceOptions, TargetOptions
from ..partition import COPY
from . import names, source
from .args import read_facts, read_layout
from .description import describe
from .directory import iteration_folder
from .target import Stage, Target

FILE = "model_optim_rng.pt"
RANK_FOLDER = re.compile(r"mp_rank_(\d+)(?:_(\d+))?(?:_\d+)?")
MODEL_KEY = re.compile(r"model(\d*)")
TRAINING_KEYS = ("optimizer", "opt_param_scheduler", "lr_scheduler", "rng_state", "rerun_state_machine")

Saved = dict[str, Any]


def rank_folder(layout: Layout, stage: int, rank: int) -> str:
    return f"mp_rank_{rank:02d}" + (f"_{stage:03d}" if layout.pp > 1 else "")


def detect(folder: Folder) -> bool:
    return any(map(RANK_FOLDER.fullmatch, iteration_folder(folder).listing.folders))


def read(folder: Folder, options: SourceOptions) -> Checkpoint:
    iteration = iteration_folder(folder)
    present = sorted(filter(RANK_FOLDER.fullmatch, iteration.listing.folders))
    saved = dict(zip(present, iteration.read_headers(lambda name: _read_file(iteration, name), present), strict=True))
    args = fields_of(saved[present[0]].get("args"))
    description = describe(folder, args, options)
    layout = read_layout(args) if "tensor_model_parallel_size" in args else _layout_of_folders(present)
    grid = [[rank_folder(layout, stage, rank) for rank in range(layout.tp)] for stage in range(layout.pp)]
    _check_one_save(iteration, saved, [name for stage in grid for name in stage], layout)

    merger = _Merger()
    # Whatever the split, layers run through every stage's first virtual chunk, then every stage's second.
    for key in sorted({key for file in saved.values() for key in file if MODEL_KEY.fullmatch(key)}, key=_chunk_number):
        for stage in grid:
            merger.add_chunk({name: saved[name].get(key) or {} for name in stage})

    training = [key for key in TRAINING_KEYS if any(file.get(key) is not None for file in saved.values())]
    training += sorted({name for rank in present for name in (iteration / rank).listing.files if "optim.pt" in name})
    dropped = (*merger.dropped, *(Dropped(name, names.TRAINING_STATE_RULE) for name in training))
    checkpoint = Checkpoint(names.MEGATRON_CORE, merger.tensors, {}, layout=layout, copies=tuple(merger.copies))
    return source.complete(replace(checkpoint, dropped=dropped), folder, description)


def plan(checkpoint: Checkpoint, options: TargetOptions) -> Output:
    layout = options.layout
    target = Target(checkpoint, layout, "torch")
    if target.architecture.tie_word_embeddings and layout.pp > 1:
        # The last stage computes logits from a copy of its own.
        target.stages[-1].tensors[names.HEAD] = target.stages[0].tensors[names.EMBEDDING]
    groups: list[Files] = []
    for number, stage in enumerate(target.stages):
        states = (_rank_state(stage, rank, layout.tp, number == layout.pp - 1) for rank in range(layout.tp))
        files = (torch_save.layout(target.common_state() | {"model": state}) for state in states)
        groups.append({f"{rank_folder(layout, number, rank)}/{FILE}": file for rank, file in enumerate(files)})
    return target.output(groups)


def _rank_state(stage: Stage, rank: int, tp: int, is_last: bool) -> dict[str, Tensor | None]:
    state: dict[str, Tensor | None] = {}
    for name, tensor in stage.tensors.items():
        layer, rest = names.split_name(name)
        local_name = names.join_name(None if layer is None else layer - stage.layers.start, rest)
        state[local_name] = names.partition_of(name).shard(tensor, rank, tp)
    for layer in range(len(stage.layers)):
        for module in names.LINEAR_MODULES:
            state[names.join_name(layer, f"{module}.{names.EXTRA_STATE}")] = Zeros(DType.U8, (0,))
    if is_last:
        state[f"{names.HEAD_MODULE}.{names.EXTRA_STATE}"] = None
    return state


def _read_file(iteration: Folder, rank: str) -> Saved:
    file = iteration.require(f"{rank}/{FILE}", "every rank's folder must hold it")
    saved = torch_save.read(iteration.storage, file)
    if not isinstance(saved, dict) or not all(isinstance(key, str) for key in saved):
        raise BadInputError(f"{file.location} is no Megatron rank file: it does not hold a dict.")
    source.check_version(saved, file.location)
    for model in (saved[key] for key in saved if MODEL_KEY.fullmatch(key)):
        if not isinstance(model, dict) or "language_model" in model:
            raise BadInputError(
                f"{file.location} holds a legacy Megatron model, and ckptflow reads only Megatron-Core."
            )
    return saved


def _chunk_number(key: str) -> int:
    return int(key.removeprefix("model") or 0)


def _layout_of_folders(present: list[str]) -> Layout:
    matches = list(filter(None, map(RANK_FOLDER.fullmatch, present)))
    return Layout(tp=1 + max(int(match[1]) for match in matches), pp=1 + max(int(match[2] or 0) for match in matches))


def _check_one_save(iteration: Folder, saved: dict[str, Saved], expected: list[str], layout: Layout) -> None:
    grid = f"a checkpoint of TP {layout.tp} and PP {layout.pp}"
    if missing := [name for name in expected if name not in saved]:
        raise BadInputError(f"{iteration} lacks {some(missing)}, which {grid} needs. Download or copy it again.")
    if spare := [name for name in saved if name not in expected]:
        raise BadInputError(f"{iteration} holds {some(spare)}, which is no part of {grid}. Remove what is stale.")

    def marks(name: str) -> dict[str, Any]:
        args = fields_of(saved[name].get("args"))
        return {"iteration": saved[name].get("iteration"), **vars(read_layout(args)), **read_facts(args)}

    first = marks(expected[0])
    for name in expected[1:]:
        if differing := [key for key, value in marks(name).items() if first.get(key) != value]:
            raise BadInputError(
                f"{expected[0]} and {name} in {iteration} are of different saves: {some(differing)} differ."
            )


@dataclass
class _Merger:
    """Joins the tensor-parallel ranks of one chunk of layers after another."""

    tensors: dict[str, Tensor] = field(default_factory=dict)
    copies: list[Copy] = field(default_factory=list)
    dropped: list[Dropped] = field(default_factory=list)
    layers: int = 0

    def add_chunk(self, models: dict[str, dict[str, Any]]) -> None:
        weights = {rank: self._weights(rank, model) for rank, model in models.items()}
        first = next(iter(models))
        for rank in weights:
            if differing := sorted(weights[rank].keys() ^ weights[first].keys()):
                raise BadInputError(f"Only one of {first} and {rank} holds {some(differing)}.")
        numbers = {names.split_name(name)[0] for name in weights[first]} - {None}
        if numbers != set(range(len(numbers))):
            raise BadInputError(f"The layers in {first} are not numbered from 0 without gaps: {some(numbers, 8)}.")

        self.dropped += [
            Dropped(self._global(key), names.EXTRA_STATE_RULE) for key in models[first] if names.EXTRA_STATE in key
        ]
        for name in weights[first]:
            self._merge(self._global(name), {rank: weights[rank][name] for rank in weights})
        self.layers += len(numbers)

    def _global(self, name: str) -> str:
        layer, rest = names.split_name(name)
        return names.join_name(None if layer is None else self.layers + layer, rest)

    def _merge(self, name: str, shards: dict[str, Tensor]) -> None:
        partition, (first, *others) = names.partition_of(name), shards
        if name in self.tensors:
            raise BadInputError(f"{name} is in two pipeline stages; the second is {first}.")
        for rank in others:
            if (shards[rank].dtype, shards[rank].shape) != (shards[first].dtype, shards[first].shape):
                raise BadInputError(f"{name} has one dtype or shape in {first} and another in {rank}.")
        if len(shards[first].shape) <= (partition.axis or 0):
            raise BadInputError(f"{name} in {first} has too few axes: its shape is {list(shards[first].shape)}.")
        self.tensors[name] = partition.merge(list(shards.values()))
        if partition == COPY:
            self.copies += [Copy(name, f"its copy in {rank}", shards[first], shards[rank]) for rank in others]

    @staticmethod
    def _weights(rank: str, model: dict[str, Any]) -> dict[str, Tensor]:
        entries = [(key, value) for key, value in model.items() if names.EXTRA_STATE not in key and value is not None]
        if odd := [key for key, value in entries if not isinstance(value, Tensor)]:
            raise BadInputError(f"{odd[0]} in {rank} is not a plain tensor, but {model[odd[0]]!r:.80}.")
        return names.respelled(entries)
