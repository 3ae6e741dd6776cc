"""The `megatron-ranks` format: a torch.save file per rank, which loads only at the TP, PP and EP it was cut for."""

import re
from dataclasses import replace
from typing import Any

from ...containers import limits
from ...containers.torch import torch_layout, torch_save
from ...containers.torch.pickle_reader import fields_of
from ...errors import BadInputError, some
from ...model import EMBEDDING, HEAD, Checkpoint, Dropped, Layout, Role
from ...model.blocks.loose import Opaque
from ...model.structure import PREDICTOR
from ...storage import Folder
from ...tensors import DType, Zeros
from ..base import Files, Output, SourceOptions, Sureness, TargetOptions
from . import names, source
from .directory import iteration_folder
from .load_directory import LoadDirectory
from .merging import Merger
from .settings import args
from .settings.description import describe
from .settings.stated_settings import StatedSettings
from .target import Placed, Stage, Target

FILE = "model_optim_rng.pt"
RANK_FOLDER = re.compile(r"mp_rank_(\d+)(?:_(\d+))?(?:_(\d+))?")
MODEL_KEY = re.compile(r"model(\d*)")
LINEAR = re.compile(r"(.*\.(?:linear_\w+|(?:in|out|eh)_proj)\.)weight\d*")
TRAINING_KEYS = ("optimizer", "opt_param_scheduler", "lr_scheduler", "rng_state", "rerun_state_machine")

Saved = dict[str, Any]


def rank_folders(layout: Layout, stage: int, expert_rank: int) -> list[str]:
    """Those of the tensor-parallel ranks."""
    suffix = (f"_{stage:03d}" if layout.pp > 1 else "") + (f"_{expert_rank:03d}" if layout.ep > 1 else "")
    return [f"mp_rank_{rank:02d}{suffix}" for rank in range(layout.tp)]


def detect(folder: Folder) -> Sureness:
    return Sureness.of(any(map(RANK_FOLDER.fullmatch, iteration_folder(folder).listing.folders)))


def read(folder: Folder, options: SourceOptions) -> Checkpoint[Any]:
    iteration = iteration_folder(folder)
    present = sorted(filter(RANK_FOLDER.fullmatch, iteration.listing.folders))
    saved = dict(zip(present, iteration.read_headers(lambda name: _read_file(iteration, name), present), strict=True))
    statement = _statement(saved[present[0]])
    if "tensor_model_parallel_size" not in statement.fields:
        statement = replace(statement, layout=_layout_of_folders(present))
    description, layout = describe(folder, statement, options), statement.layout
    _check_experts(description.model.facts.num_experts, statement)
    limits.RANKS.require(layout.tp * layout.pp * layout.ep, iteration)
    grid = [[rank_folders(layout, stage, rank) for rank in range(layout.ep)] for stage in range(layout.pp)]
    _check_one_save(iteration, saved, [name for stage in grid for ranks in stage for name in ranks], layout)

    merger = Merger(description.model, layout.ep)
    # Whatever the split, layers run through every stage's first virtual chunk, then every stage's second.
    for key in sorted({key for file in saved.values() for key in file if MODEL_KEY.fullmatch(key)}, key=_chunk_number):
        for stage in grid:
            merger.add_chunk([{name: saved[name].get(key) or {} for name in ranks} for ranks in stage])

    training = [key for key in TRAINING_KEYS if any(file.get(key) is not None for file in saved.values())]
    training += sorted({name for rank in present for name in (iteration / rank).listing.files if "optim.pt" in name})
    checkpoint = merger.checkpoint()
    dropped = (*checkpoint.dropped, *(Dropped(name, names.TRAINING_STATE_RULE) for name in training))
    return source.complete(replace(checkpoint, dropped=dropped), folder, description)


def plan(checkpoint: Checkpoint[Role], options: TargetOptions) -> Output:
    layout = options.layout
    target = Target(checkpoint, layout, names.IN_MEMORY)
    directory = LoadDirectory(target, "torch", options.storage)
    embedding, head = target.tables[EMBEDDING], names.IN_MEMORY.name_of(HEAD, target.model)
    if layout.pp > 1:  # the last stage has copies of its own, for a prediction layer and for the logits
        tied = embedding._replace(bound=embedding.bound._replace(name=head))
        target.stages[-1].shared.extend([embedding] * (PREDICTOR in target.model.components))
        target.stages[-1].shared.extend([tied] * target.facts.tie_word_embeddings)
    is_grouped = bool(directory.args.get("moe_grouped_gemm"))
    groups: list[Files] = []
    for number, stage in enumerate(target.stages):
        for expert_rank, experts in enumerate(stage.experts):
            groups.append({})
            for rank, folder in enumerate(rank_folders(layout, number, expert_rank)):
                state = _rank_state(target, stage, stage.shared + experts, rank, is_grouped)
                groups[-1][f"{folder}/{FILE}"] = torch_layout.layout(directory.common_state() | {"model": state})
    return directory.output(groups)


def _rank_state(target: Target, stage: Stage, tensors: list[Placed], rank: int, is_grouped: bool) -> Saved:
    state: Saved = {}
    modules = []
    for placed in tensors:
        bound, site, tensor = placed
        prefix = site.prefix if site.layer is None else site._replace(number=site.layer - stage.layers.start).prefix
        local = "" if bound.expert is None else str(bound.expert % target.local_experts)
        name = prefix + (placed.within("") + local if is_grouped else placed.within(f"local_experts.{local}."))
        state[name] = bound.partition.shard(tensor, rank, target.layout.tp)
        modules += [match[1]] if not isinstance(bound.place.block, Opaque) and (match := LINEAR.fullmatch(name)) else []
    state |= {module + names.EXTRA_STATE: Zeros(DType.U8, (0,)) for module in modules}
    if stage is target.stages[-1]:
        state[names.IN_MEMORY.name_of(HEAD, target.model).removesuffix("weight") + names.EXTRA_STATE] = None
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


def _statement(saved: Saved) -> StatedSettings:
    return args.read(fields) if (fields := fields_of(saved.get("args"))) else StatedSettings()


def _chunk_number(key: str) -> int:
    return int(key.removeprefix("model") or 0)


def _layout_of_folders(present: list[str]) -> Layout:
    matches = list(filter(None, map(RANK_FOLDER.fullmatch, present)))
    tp, pp, ep = (1 + max(int(match[axis] or 0) for match in matches) for axis in (1, 2, 3))
    return Layout(tp=tp, pp=pp, ep=ep)


def _check_experts(experts: int, statement: StatedSettings) -> None:
    layout, expert_tp = statement.layout, statement.fields.get("expert_tensor_parallel_size")
    if experts and expert_tp not in (None, layout.tp):
        raise BadInputError(
            f"The checkpoint's expert_tensor_parallel_size is {expert_tp} and its TP is {layout.tp}. ckptflow reads "
            "such a layout only from torch_dist: save it with --ckpt-format torch_dist."
        )
    if experts % layout.ep or layout.ep > max(experts, 1):
        raise BadInputError(f"The checkpoint's expert_model_parallel_size is {layout.ep}, for {experts} experts.")


def _check_one_save(iteration: Folder, saved: dict[str, Saved], expected: list[str], layout: Layout) -> None:
    grid = f"a checkpoint of TP {layout.tp}, PP {layout.pp} and EP {layout.ep}"
    if missing := [name for name in expected if name not in saved]:
        raise BadInputError(f"{iteration} lacks {some(missing)}, which {grid} needs. Download or copy it again.")
    if spare := [name for name in saved if name not in expected]:
        raise BadInputError(f"{iteration} holds {some(spare)}, which is no part of {grid}. Remove what is stale.")

    def marks(name: str) -> dict[str, Any]:
        statement = _statement(saved[name])
        return {"iteration": saved[name].get("iteration"), **vars(statement.layout), **statement.facts}

    first = marks(expected[0])
    for name in expected[1:]:
        if differing := [key for key, value in marks(name).items() if first.get(key) != value]:
            raise BadInputError(
                f"{expected[0]} and {name} in {iteration} are of different saves: {some(differing)} differ."
            )
