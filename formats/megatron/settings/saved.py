"""A checkpoint's settings as they were saved, whatever model they describe: its sizes, and the same with others."""

from dataclasses import replace
from typing import Any

from ....containers import yaml_text
from ....containers.torch import torch_layout
from ....containers.torch.pickle_reader import origin_of
from ....containers.torch.torch_save import TORCH_DTYPES
from ....errors import BadInputError
from ....families.common.frameworks import Fields, Symbol
from ....model import Layout
from ....storage import Folder
from ....tensors import DType, Tensor
from .. import core
from ..blocks import stated
from ..hybrid import PATTERNS
from .args import RENAMED

RUN_CONFIG = "run_config.yaml"
SIZES = {name: core.LAYOUT_FIELDS[name] for name in ("tp", "pp", "ep", "etp")}
# All that says how the layers are split, apart from the number of stages.
SPLIT = (
    *(core.LAYOUT_FIELDS[name] for name in ("first_stage_layers", "last_stage_layers")),
    *("virtual_pipeline_model_parallel_size", "num_layers_per_virtual_pipeline_stage"),
    *("num_virtual_stages_per_pipeline_rank", "pipeline_model_parallel_layout"),
)
COUNTED_ENDS = ("account_for_embedding_in_pipeline_split", "account_for_loss_in_pipeline_split")
DIVIDED = {"tp": "num_attention_heads", "ep": "num_moe_experts", "etp": "moe_ffn_hidden_size"}


def run_config(iteration: Folder) -> Fields:
    file = iteration.find(RUN_CONFIG)
    return yaml_text.read(iteration.storage, file) if file else {}


def model_sections(config: Fields) -> list[Fields]:
    """Those of a run_config.yaml that hold Core's fields."""
    model = config.get("model")
    found = (model.get("transformer"), model) if isinstance(model, dict) else ()
    return [section for section in found if isinstance(section, dict)]


def core_fields(args: Fields, config: Fields) -> Fields:
    merged = {name: value for section in model_sections(config) for name, value in section.items()} | args
    return merged | {ours: args[theirs] for ours, theirs in RENAMED.items() if theirs in args}


def layout_of(fields: Fields) -> Layout:
    layout = Layout(**{ours: size for ours, theirs in SIZES.items() if (size := stated(fields, theirs, int))})
    return replace(layout, etp=layout.etp or layout.tp if fields.get("num_moe_experts") else None)


def check_sizes(fields: Fields, layout: Layout) -> None:
    for name, field in DIVIDED.items():
        if (size := getattr(layout, name)) and (whole := stated(fields, field, int)) and whole % size:
            raise BadInputError(f"{name.upper()} {size} does not divide the checkpoint's {field}, {whole}.")
    if layout.ep > 1 and fields and not fields.get("num_moe_experts"):
        raise BadInputError(f"EP {layout.ep} needs a model with experts.")


def restated(section: Fields, layout: Layout, dtype: DType | None, *, is_split_anew: bool, is_args: bool) -> Fields:
    """With these sizes and, if the weights were cast, this dtype."""
    fields: Fields = {theirs: getattr(layout, ours) for ours, theirs in SIZES.items()}
    fields[SIZES["etp"]] = layout.etp or layout.tp
    fields["sequence_parallel"] = layout.tp > 1 and bool(section.get("sequence_parallel") or layout.etp)
    if is_split_anew:
        fields |= dict.fromkeys(SPLIT) | dict.fromkeys(COUNTED_ENDS, False)
        fields |= dict(zip(SPLIT, (layout.first_stage_layers, layout.last_stage_layers), strict=False))
        fields |= {name: text.replace("|", "") for name in PATTERNS if isinstance(text := section.get(name), str)}
    if dtype:
        own = torch_layout.dtype_global(dtype) if is_args else Symbol(f"torch.{dtype.torch_name}")
        fields |= dict.fromkeys(("params_dtype", "autocast_dtype", "pipeline_dtype"), own)
        fields |= {"bf16": dtype == DType.BF16, "fp16": dtype == DType.F16}
    if is_args and (rows := stated(section, "padded_vocab_size", int)):  # the loader adds the rows that are lacking
        multiple = layout.tp * (stated(section, "make_vocab_size_divisible_by", int) or 1)
        fields["padded_vocab_size"] = rows + -rows % multiple
    fields = {RENAMED.get(name, name) if is_args else name: value for name, value in fields.items()}
    is_cores = "num_layers" in section  # a model config keeps only a few fields outside its `transformer`
    return section | {name: value for name, value in fields.items() if name in section or (is_cores and value)}


def plain(value: Any) -> Any:
    """Pickled data as it can be written again. Raises `TypeError` for an object of some class."""
    if isinstance(value, dict):
        return {plain(key): plain(member) for key, member in value.items()}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(plain, value))
    if dtype := TORCH_DTYPES.get(origin_of(value)):
        return torch_layout.dtype_global(dtype)
    if isinstance(value, float | str | Tensor | None) or (isinstance(value, int) and value.bit_length() < 64):
        return value
    raise TypeError(f"{value!r:.60} is no plain value")


def plain_fields(fields: Fields) -> tuple[Fields, list[str]]:
    """Those that are plain, and the names of the others."""
    kept, others = {}, []
    for name, value in fields.items():
        try:
            kept[str(name)] = plain(value)
        except TypeError:
            others.append(str(name))
    return kept, others
