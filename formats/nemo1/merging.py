"""Joins the state dicts of rank files into whole tensors, with global numbers for layers."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from ...containers.torch.pickle_reader import origin_of
from ...containers.torch.pickle_writer import Call, Instance
from ...errors import BadInputError, some
from ...model import Config, Copy, Layout
from ...model.partition import COPY
from ...tensors import Tensor
from .model import PP, SPLIT_RANK, TP, NemoModel, Section, rank_folder
from .rules import EXTRA_STATE, NemoStack, Rules

RANK_FOLDER = re.compile(r"mp_rank_(\d\d+)|tp_rank_(\d\d+)_pp_rank_(\d\d\d+)")
WRAPPERS = re.compile(r"(?<=model)\.module(?=\.)|\._orig_mod")  # of O2 and of torch.compile
MOST_RANKS = 4096


class Rank(NamedTuple):
    where: str
    state: dict[str, Any]


@dataclass
class Whole:
    """`holders` says where each tensor was found, for messages."""

    tensors: dict[str, Tensor] = field(default_factory=dict)
    copies: list[Copy] = field(default_factory=list)
    extra_state: dict[str, Any] = field(default_factory=dict)
    holders: dict[str, str] = field(default_factory=dict)


def rank_paths(present: Collection[str], name: str, fields: Config, where: str) -> tuple[Layout, list[str]]:
    """The sizes, and the path of the file `name` of each rank, stage by stage. `present` are the paths that exist."""
    matches = [match for path in present if (match := RANK_FOLDER.fullmatch(path.partition("/")[0]))]
    seen_tp = max((int(match[1] or match[2]) + 1 for match in matches), default=1)
    seen_pp = max((int(match[3] or 0) + 1 for match in matches), default=1)
    layout = Layout(Section(fields).get(TP, 0) or seen_tp, Section(fields).get(PP, 0) or seen_pp)
    sizes = f"TP {layout.tp} and PP {layout.pp}"
    if layout.tp * layout.pp > MOST_RANKS:
        raise BadInputError(f"{where} claims {sizes}, which is more ranks than any model has.")
    paths = [rank_folder(layout, rank, stage) + name for stage in range(layout.pp) for rank in range(layout.tp)]
    if missing := [path for path in paths if path not in present]:
        raise BadInputError(
            f"{where} lacks {some(missing)}: a rank is missing for {sizes}. It has {some(sorted(present)) or 'none'}."
        )
    if spare := sorted(set(present) - set(paths)):
        raise BadInputError(f"{where} also has {some(spare)}, but its config says {sizes}.")
    return layout, paths


def as_rank(saved: Any, where: str, fields: Config) -> Rank:
    """A state dict under the names that NeMo would load it by."""
    if not (isinstance(saved, dict) and saved and all(isinstance(name, str) for name in saved)):
        raise BadInputError(f"{where} holds no dictionary of weights.")
    state = {}
    for name, value in saved.items():
        name = WRAPPERS.sub("", name)
        if fields.get("megatron_legacy"):
            name = name.replace(".transformer.", ".encoder.").replace(".attention.", ".self_attention.")
        if name in state:
            raise BadInputError(f"{where} holds {name} twice, under different spellings.")
        if not (isinstance(value, Tensor) or name.endswith(EXTRA_STATE)):
            raise BadInputError(f"{name} in {where} is not a plain tensor, but {value!r:.80}.")
        state[name] = value
    return Rank(where, state)


def with_layout(model: NemoModel, layout: Layout, ranks: list[Rank]) -> NemoModel:
    """The config with the sizes that the files show, where it does not state them."""
    found = {TP: layout.tp, PP: layout.pp}
    if model.has_two_stacks and layout.pp > 1:
        prefix = Rules(model).stacks[1].prefix
        decoding = [at for at, rank in enumerate(ranks) if any(name.startswith(prefix) for name in rank.state)]
        found[SPLIT_RANK] = split = decoding[0] // layout.tp if decoding else 0
        if not split or model.layout.pp_split_rank not in (None, split):
            raise BadInputError(
                f"The config has {SPLIT_RANK} = {model.fields.get(SPLIT_RANK)}, but the decoder's layers "
                + (f"start in {ranks[decoding[0]].where}." if decoding else "are in no rank file.")
            )
    return replace(model, fields=model.fields | found)


def merge(model: NemoModel, ranks: list[Rank]) -> Whole:
    rules, layout, whole = Rules(model), model.layout, Whole()
    before = dict.fromkeys(rules.stacks, 0)
    for stage in range(layout.pp):
        first, *others = own = ranks[stage * layout.tp : (stage + 1) * layout.tp]
        rules.require(first.state, first.where)
        for rank in others:
            differing = sorted(rank.state.keys() ^ first.state.keys())
            if differing := [name for name in differing if not name.endswith(EXTRA_STATE)]:
                raise BadInputError(f"Only one of {first.where} and {rank.where} holds {some(differing)}.")
        counts = _count_layers(rules, first, stage)
        for name, value in first.state.items():
            within = rules.split(name)
            renamed = f"{within[0].prefix}{before[within[0]] + within[1]}.{within[2]}" if within else name
            if name.endswith(EXTRA_STATE):
                whole.extra_state[renamed] = _picklable(value)
            else:
                _merge_tensor(whole, rules, renamed, {rank.where: rank.state[name] for rank in own})
        before = {stack: count + counts[stack] for stack, count in before.items()}
    return whole


def _count_layers(rules: Rules, rank: Rank, stage: int) -> dict[NemoStack, int]:
    model, counts = rules.model, rules.layer_counts(rank.state)
    for stack, count in counts.items():
        numbers = {within[1] for within in map(rules.split, rank.state) if within and within[0] == stack}
        if numbers != set(range(count)):
            raise BadInputError(f"The layers in {rank.where} are not numbered from 0 without gaps: {some(numbers, 8)}.")
        if model.kind != "retro":
            stages, section = rules.stages(stack.side, model.layout), model.section(stack.side)
            if count * len(stages) != (section.size("num_layers") if stage in stages else 0):
                raise BadInputError(
                    f"{rank.where} holds {count} layers under {stack.prefix}, which does not fit the config's "
                    f"{section.prefix}num_layers = {section.size('num_layers')} at PP {model.layout.pp}."
                )
    return counts


def _merge_tensor(whole: Whole, rules: Rules, name: str, shards: Mapping[str, Tensor]) -> None:
    rule, (first, *others) = rules[name], shards
    partition, shape = rule.partition, shards[first].shape
    for where in others:
        if (shards[where].dtype, shards[where].shape) != (shards[first].dtype, shape):
            raise BadInputError(f"{name} has one dtype or shape in {first} and another in {where}.")
    if partition.axis is not None and (len(shape) <= partition.axis or shape[partition.axis] % sum(partition.shares)):
        raise BadInputError(f"{name} in {first} has the shape {list(shape)}, which does not fit its config.")
    tensor = partition.merge(list(shards.values()))
    if name not in whole.tensors:
        whole.tensors[name], whole.holders[name] = tensor, first if partition == COPY else some(shards, 2)
    elif rule.stage != "every":
        raise BadInputError(f"{name} is in two pipeline stages: {whole.holders[name]} and {first}.")
    for where in shards if partition == COPY else ():
        if where != whole.holders[name]:
            copy = f"its copy in {where} (the first is in {whole.holders[name]})"
            whole.copies.append(Copy(name, copy, whole.tensors[name], shards[where]))


def _picklable(value: Any) -> Any:
    """Transformer Engine's state as it was saved: a tensor, or a stream that is spelled with two harmless calls."""
    state = value.state if origin_of(value) == "_io.BytesIO" else None
    if isinstance(state, tuple) and len(state) == 3 and origin_of(state[0]) == "_codecs.encode":
        text, position = next(iter(state[0].args), None), state[1]
        if isinstance(text, str) and type(position) is int:
            return Instance("_io.BytesIO", (Call("_codecs.encode", (text, "latin1")), position, None))
    return value if isinstance(value, Tensor) else None
