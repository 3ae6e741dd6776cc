"""The `megatron-ranks` format: a torch.save file per rank, which loads only at the sizes it was cut for."""

import math
import re
import sys
from dataclasses import replace
from itertools import product
from typing import Any

from ....containers import limits
from ....containers.torch import torch_layout, torch_save
from ....containers.torch.pickle_reader import fields_of
from ....errors import BadInputError, some
from ....model import EMBEDDING, HEAD, Checkpoint, Dropped, Layout, Role
from ....model.structure import PREDICTOR
from ....storage import Folder
from ...base import Files, Output, SourceOptions, Sureness, TargetOptions
from .. import names, source
from ..directory import iteration_folder
from ..grid import RANK_FOLDER, layout_of_folders, saving_ranks, stage_ranks
from ..load_directory import LoadDirectory
from ..resume import from_ranks, writing
from ..settings import args
from ..settings.description import describe
from ..settings.stated_settings import StatedSettings
from ..target import Target
from .merging import Merger
from .splitting import StageFiles

FILE = "model_optim_rng.pt"
MODEL_KEY = re.compile(r"model(\d*)")
TRAINING_KEYS = ("optimizer", "opt_param_scheduler", "lr_scheduler", "rng_state", "rerun_state_machine")

Saved = dict[str, Any]


def detect(folder: Folder) -> Sureness:
    return Sureness.of(any(map(RANK_FOLDER.fullmatch, iteration_folder(folder).listing.folders)))


def read(folder: Folder, options: SourceOptions) -> Checkpoint[Any]:
    iteration = iteration_folder(folder)
    present = sorted(filter(RANK_FOLDER.fullmatch, iteration.listing.folders))
    saved = dict(zip(present, iteration.read_headers(lambda name: _read_file(iteration, name), present), strict=True))
    statement = _statement(saved[present[0]])
    if "tensor_model_parallel_size" not in statement.fields:
        statement = replace(statement, layout=layout_of_folders(present))
    description, layout = describe(folder, statement, options), statement.layout
    _check_experts(description.model.facts.num_experts, layout)
    limits.RANKS.require(math.lcm(layout.tp, layout.ep * (layout.etp or layout.tp)) * layout.pp, iteration)
    _check_one_save(iteration, saved, layout)
    grid = [[rank for rank in stage_ranks(layout, stage) if rank.folder in saved] for stage in range(layout.pp)]

    chunks = sorted({key for file in saved.values() for key in file if MODEL_KEY.fullmatch(key)}, key=_chunk_number)

    def merge(files: dict[str, Saved]) -> Checkpoint:
        merger = Merger(description.model, layout.ep)
        # Whatever the split, layers run through every stage's first virtual chunk, then every stage's second.
        for key, stage in product(chunks, grid):
            merger.add_chunk({rank: files[rank.folder].get(key) or {} for rank in stage if rank.folder in files})
        return merger.checkpoint()

    training = [key for key in TRAINING_KEYS if any(file.get(key) is not None for file in saved.values())]
    training += sorted({name for rank in present for name in (iteration / rank).listing.files if "optim.pt" in name})
    checkpoint = merge(saved)
    dropped = (*checkpoint.dropped, *(Dropped(name, names.TRAINING_STATE_RULE) for name in training))
    run = from_ranks.saved_run(iteration, saved, chunks, merge, layout)
    return source.complete(replace(checkpoint, dropped=dropped, saved_run=run), folder, description)


def plan(checkpoint: Checkpoint[Role], options: TargetOptions) -> Output:
    layout = options.layout
    target = Target(checkpoint, layout, names.IN_MEMORY)
    directory = LoadDirectory(target, "torch", options.storage)
    states = target.states()
    for each in (target, *states.values()):
        _add_copies(each)
    groups: list[Files] = []
    for number in range(layout.pp):
        weights = StageFiles(target, number, directory.args, directory.common_state())
        kinds = {kind: StageFiles(own, number, directory.args, {}) for kind, own in states.items()}
        for process, rank in enumerate(stage_ranks(layout, number)):
            groups += [] if process % layout.tp else [{}, {}]
            groups[-2][f"{rank.folder}/{FILE}"] = weights.file(process, rank.ep)
            state = {kind: own.state(process, rank.ep) for kind, own in kinds.items()}
            if state and (flat := writing.flat_buffers(target, process, weights.state(process, rank.ep), state)):
                groups[-1][f"{rank.folder}/{from_ranks.FILE}"] = torch_layout.layout(flat, keep_ties=True)
    return directory.output([group for group in groups if group])


def _add_copies(target: Target) -> None:
    """The last stage has embeddings of its own, for a prediction layer and for the logits."""
    if target.layout.pp > 1:
        embedding, head = target.tables[EMBEDDING], names.IN_MEMORY.name_of(HEAD, target.model)
        tied = embedding._replace(bound=embedding.bound._replace(name=head))
        target.stages[-1].shared.extend([embedding] * (PREDICTOR in target.model.components))
        target.stages[-1].shared.extend([tied] * target.facts.tie_word_embeddings)


def _read_file(iteration: Folder, rank: str) -> Saved:
    file = iteration.require(f"{rank}/{FILE}", "every rank's folder must hold it")
    saved = torch_save.read(iteration.storage, file)
    if not isinstance(saved, dict) or not all(isinstance(key, str) for key in saved):
        raise BadInputError(f"{file.location} is no Megatron rank file: it does not hold a dict.")
    source.check_version(saved, file.location)
    for key in filter(MODEL_KEY.fullmatch, saved):
        if not isinstance(model := saved[key], dict) or "language_model" in model:
            raise BadInputError(
                f"{file.location} holds a legacy Megatron model, and ckptflow reads only Megatron-Core."
            )
        saved[key] = {
            sys.intern(name) if type(name) is str else name: own for name, own in model.items()
        }  # ranks repeat them
    return saved


def _statement(saved: Saved) -> StatedSettings:
    return args.read(fields) if (fields := fields_of(saved.get("args"))) else StatedSettings()


def _chunk_number(key: str) -> int:
    return int(key.removeprefix("model") or 0)


def _check_experts(experts: int, layout: Layout) -> None:
    if experts % layout.ep or layout.ep > max(experts, 1):
        raise BadInputError(f"The checkpoint's expert_model_parallel_size is {layout.ep}, for {experts} experts.")


def _check_one_save(iteration: Folder, saved: dict[str, Saved], layout: Layout) -> None:
    needed = [rank.folder for stage in range(layout.pp) for rank in saving_ranks(layout, stage)]
    expected = {rank.folder for stage in range(layout.pp) for rank in stage_ranks(layout, stage)}
    etp = f", ETP {layout.etp}" if layout.etp not in (None, layout.tp) else ""
    grid = f"a checkpoint of TP {layout.tp}{etp}, PP {layout.pp} and EP {layout.ep}"
    if missing := [name for name in needed if name not in saved]:
        raise BadInputError(f"{iteration} lacks {some(missing)}, which {grid} needs. Download or copy it again.")
    if spare := [name for name in saved if name not in expected]:
        raise BadInputError(f"{iteration} holds {some(spare)}, which is no part of {grid}. Remove what is stale.")

    def marks(name: str) -> dict[str, Any]:
        statement = _statement(saved[name])
        return {"iteration": saved[name].get("iteration"), **vars(statement.layout), **statement.facts}

    first = marks(needed[0])
    for name in saved:
        if differing := [key for key, value in marks(name).items() if first.get(key) != value]:
            raise BadInputError(
                f"{needed[0]} and {name} in {iteration} are of different saves: {some(differing)} differ."
            )
