"""Plans a `.nemo`: checks the layout, places whole tensors on stages, and cuts them over ranks."""

from dataclasses import replace
from typing import Any

from ...containers import Segment, json_text, yaml_text
from ...containers.tar import tar_archive
from ...containers.torch import torch_layout
from ...errors import BadInputError
from ...model import Checkpoint, Config, Layout
from ...tensors import DType, Tensor, concatenate, whole_file
from ...transforms.precision import main_dtype
from ..base import Laned, Output, TargetOptions
from ..load_line import for_python
from .model import CONFIG, PP, SPLIT_RANK, TARGETS, TP, WEIGHTS, NemoModel, nemo_of, rank_folder
from .rules import EXTRA_STATE, MCORE_LINEARS, RANK_NORM, NemoStack, Rules
from .source import CARRIED_CONFIG
from .tokenizers import vocabulary

ARCHIVE = "model.nemo"
PRECISIONS: dict[DType, int | str] = {DType.F32: 32, DType.F16: 16, DType.BF16: "bf16"}
VIRTUAL = "virtual_pipeline_model_parallel_size"

Counts = dict[NemoStack, int]


def plan(checkpoint: Checkpoint, options: TargetOptions) -> Output:
    model = nemo_of(checkpoint)
    if odd := [name for name, tensor in checkpoint.tensors.items() if not tensor.dtype.is_plain_float]:
        raise BadInputError(f"{odd[0]} is {checkpoint.tensors[odd[0]].dtype}, and NeMo needs plain floats.")
    rules = Rules(model)
    counts = rules.layer_counts(checkpoint.tensors)
    _check_tp(checkpoint, model, options.layout)
    layout = _with_stages(model, counts, options.layout)
    size = vocabulary.Size(checkpoint.tensors[rules.embedding].shape[0], checkpoint.vocab_is_padded)
    rows, fields, warnings = vocabulary.choose_rows(model, size, layout)
    fields = fields | _layout_fields(model, layout) | _precision_fields(checkpoint, model)

    files: dict[str, list[Segment]] = {name: [whole_file(file)] for name, file in sorted(checkpoint.side_files.items())}
    if not checkpoint.config_is_derived:
        files[CARRIED_CONFIG] = [json_text.render(checkpoint.config)]
    files[CONFIG] = [yaml_text.render(fields)]
    lanes = [[sum(map(_tensor_count, files.values()))]]
    for stage, entries in enumerate(_place(_entries(checkpoint, rules, rows, layout), rules, counts, layout)):
        partitions = {name: rules[name].partition for name in entries if not name.endswith(EXTRA_STATE)}
        lanes.append([])
        for rank in range(layout.tp):
            shards = {name: partition.shard(entries[name], rank, layout.tp) for name, partition in partitions.items()}
            content = files[rank_folder(layout, rank, stage) + WEIGHTS] = torch_layout.layout(
                entries | shards, keep_ties=True
            )
            lanes[-1].append(_tensor_count(content))
    model_class = TARGETS[model.kind].rpartition(".")[2]  # the config's own target is a stranger's text
    how_to_load = f"{model_class}.restore_from({for_python(f'/{ARCHIVE}')}, trainer=trainer)"
    return Output([{ARCHIVE: Laned(tar_archive.layout(files), lanes)}], how_to_load, warnings)


def _tensor_count(segments: list[Segment]) -> int:
    """An empty one takes no place in an archive."""
    return sum(isinstance(segment, Tensor) and segment.count > 0 for segment in segments)


def allowed_sizes(checkpoint: Checkpoint) -> dict[str, list[int]]:
    """The values of `tp` and `pp` that the model can be written at as a `.nemo`."""
    model = nemo_of(checkpoint)
    tp = [model.layout.tp] if any(RANK_NORM in name for name in checkpoint.tensors) else _allowed_tp(model)
    return {"tp": tp, "pp": _allowed_pp(model, Rules(model).layer_counts(checkpoint.tensors)), "ep": [1]}


def _allowed_pp(model: NemoModel, counts: Counts) -> list[int]:
    return [1] if _unshared(model) else [pp for pp in range(1, sum(counts.values()) + 1) if _splits(model, counts, pp)]


def _unshared(model: NemoModel) -> list[str]:
    names = ("share_token_embeddings", "share_decoder_tokens_head_embeddings")
    return [name for name in names if model.has_two_stacks and not model.top.get(name, True)]


def _allowed_tp(model: NemoModel) -> list[int]:
    sizes = _divided_sizes(model).values()
    return [tp for tp in range(1, min(sizes) + 1) if not any(size % tp for size in sizes)]


def _divided_sizes(model: NemoModel) -> dict[str, int]:
    names = ["num_attention_heads", "ffn_hidden_size", *(["num_query_groups"] if model.is_mcore else [])]
    sizes: dict[str, int] = {}
    for section in (model.section(stack.side) for stack in Rules(model).stacks):
        routed = ["hidden_size"] if section.get("num_moe_experts", 1) > 1 else []
        sizes |= {section.prefix + name: size for name in names + routed if (size := section.get(name, 0))}
    return sizes


def _check_tp(checkpoint: Checkpoint, model: NemoModel, layout: Layout) -> None:
    for name in ("ep", "first_stage_layers", "last_stage_layers"):
        if getattr(layout, name) != getattr(Layout(), name):
            raise BadInputError(f"--{name.replace('_', '-')} does not apply to nemo.")
    for name, size in _divided_sizes(model).items():
        if size % layout.tp:
            allowed = ", ".join(map(str, _allowed_tp(model)))
            raise BadInputError(f"TP {layout.tp} does not divide {name}, {size}. This model allows --tp {allowed}.")
    if layout.tp != model.layout.tp and (name := next((name for name in checkpoint.tensors if RANK_NORM in name), "")):
        raise BadInputError(
            f"{name} normalises each rank's share on its own (normformer), so another TP than {model.layout.tp} "
            "would compute something else."
        )


def _splits(model: NemoModel, counts: Counts, pp: int) -> list[int]:
    """The split ranks that work at this PP. 0 stands for none."""
    if pp == 1 or model.kind == "retro":
        return [0] if pp == 1 else []
    if not model.has_two_stacks:
        return [] if any(count % pp for count in counts.values()) else [0]
    encoder, decoder = counts.values()
    return [split for split in range(1, pp) if encoder % split == 0 and decoder % (pp - split) == 0]


def _with_stages(model: NemoModel, counts: Counts, layout: Layout) -> Layout:
    pp, split = layout.pp, layout.pp_split_rank
    if split and not (model.has_two_stacks and pp > 1):
        raise BadInputError("--pp-split-rank is for t5, bart and nmt models at --pp 2 or more.")
    if pp > 1 and model.kind == "retro":
        raise BadInputError("NeMo has no pipeline parallelism for retro. This model allows --pp 1.")
    if pp > 1 and (names := _unshared(model)):
        raise BadInputError(f"NeMo has no pipeline parallelism for {names[0]} = false. This model allows --pp 1.")
    layers = " and ".join(f"{count} {stack.side}".strip() for stack, count in counts.items())
    if not (splits := _splits(model, counts, pp)):
        allowed = ", ".join(map(str, _allowed_pp(model, counts)))
        raise BadInputError(f"PP {pp} does not divide the {layers} layers. This model allows --pp {allowed}.")
    if splits == [0]:
        return layout
    chosen = split or (pp // 2 if pp % 2 == 0 else None)
    if chosen not in splits:
        cause = f"a split rank of {chosen} does not divide the {layers} layers" if chosen else "there is no half"
        raise BadInputError(f"At PP {pp}, {cause}. This model allows --pp-split-rank {', '.join(map(str, splits))}.")
    return replace(layout, pp_split_rank=chosen)


def _layout_fields(model: NemoModel, layout: Layout) -> Config:
    fields: Config = {TP: layout.tp, PP: layout.pp}
    if model.has_two_stacks and (layout.pp > 1 or model.fields.get(SPLIT_RANK)):
        fields[SPLIT_RANK] = layout.pp_split_rank or 0
    return fields | ({VIRTUAL: None} if model.fields.get(VIRTUAL) else {})


def _precision_fields(checkpoint: Checkpoint, model: NemoModel) -> Config:
    """Only O2 keeps the weights themselves in 16 bits."""
    dtype = main_dtype(checkpoint.tensors.values())
    if dtype == model.dtype or dtype not in PRECISIONS:
        return {}
    return {"precision": PRECISIONS[dtype], "megatron_amp_O2": dtype != DType.F32}


def _entries(checkpoint: Checkpoint, rules: Rules, rows: int, layout: Layout) -> dict[str, Any]:
    """All that the state dicts hold, whole and under global names."""
    model = rules.model
    entries: dict[str, Any] = dict(checkpoint.tensors)
    for name, tensor in checkpoint.tensors.items():
        if rules[name].is_vocabulary:
            entries[name] = concatenate([tensor, checkpoint.padding_for(name, tensor, rows - tensor.shape[0])])
    entries |= {second: entries[first] for second, first in model.ties.items()}
    if rules.tied_head and len(rules.stages(rules.stacks[-1].side, layout)) > 1:
        entries[rules.tied_head] = entries[rules.embedding]
    if model.is_mcore:  # Transformer Engine's layers must find the name
        linears = [name.removesuffix(".weight") for name in entries if name.endswith(".weight")]
        entries |= {name + EXTRA_STATE: None for name in linears if name.endswith(MCORE_LINEARS)}
        entries[f"model.output_layer{EXTRA_STATE}"] = None
    return entries | model.extra_state


def _place(entries: dict[str, Any], rules: Rules, counts: Counts, layout: Layout) -> list[dict[str, Tensor]]:
    """Each stage numbers its layers from 0."""
    stages: list[dict[str, Tensor]] = [{} for _ in range(layout.pp)]
    for name, value in entries.items():
        if within := rules.split(name):
            stack, layer, rest = within
            own = rules.stages(stack.side, layout)
            stage, local = divmod(layer, counts[stack] // len(own))
            stages[own[stage]][f"{stack.prefix}{local}.{rest}"] = value
        else:
            rule = rules[name]
            own = rules.stages(rule.side, layout)
            for stage in {"first": own[:1], "last": own[-1:], "every": own}[rule.stage]:
                stages[stage][name] = value
    return stages
