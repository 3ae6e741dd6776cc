"""What the config classes of NeMo 2 and of Megatron-Bridge have in common, where they depart from Core's settings."""

from dataclasses import dataclass, replace
from typing import Any

import yaml

from ....errors import BadInputError
from ....model import Architecture
from ....model.families import FAMILIES
from ....storage import File
from ....tensors import DType
from ...files import side_files
from ...settings import typed
from .. import core
from ..core import Fields, numbers
from ..scalings import stated_scaling, with_scaling
from ..target import Target
from .stated_settings import StatedSettings, coded_traits

TARGET = "_target_"
MIXED_LAYERS = "megatron.core.models.gpt.gpt_layer_specs.get_gpt_decoder_block_spec"
TORCH_ACTIVATIONS = {"silu": "torch.nn.functional.silu", "gelu": "torch.nn.functional.gelu"}
USUAL_SPECS = (
    "default_layer_spec",
    "local_layer_spec",
    "get_gpt_decoder_block_spec",
    "gemma2_layer_spec",
    "gemma3_layer_spec",
)


@dataclass(frozen=True)
class Symbol:
    """A function or dtype, by its dotted name. With `keywords`, it is a partial call."""

    path: str
    keywords: Fields | None = None


def read(title: str, stored: Fields, family: str | None, doubt: str | None) -> StatedSettings:
    """`stored` has every field of the config, with functions as dotted names."""
    fields = {"seq_len_interpolation_factor": None} | stored
    scaling = stated_scaling(stored)
    fields |= {"rope_scaling": False} if scaling and stored.get("rope_scaling") is not True else {}
    lengths = (typed(stored, name, int) for name in ("seq_length", "max_position_embeddings"))
    fields["max_position_embeddings"] = max(filter(None, lengths), default=None)
    if stored.get("scale_factor"):
        fields |= {"rope_scaling": True, "rope_scaling_factor": stored["scale_factor"]}
    if family == "gemma2":
        fields |= {"softmax_scale": (typed(stored, "query_pre_attn_scalar", float) or 224) ** -0.5}
        fields |= {"window_attn_skip_freq": 2}
    if family == "gemma3_text":
        fields |= _read_gemma3(stored)
    facts = with_scaling(core.read_facts(fields), scaling) | (coded_traits(family or "llama") if not doubt else {})
    spec = stored.get("transformer_layer_spec")
    is_other = isinstance(spec, str) and not spec.endswith(USUAL_SPECS) and "transformer_engine" not in spec
    if is_other or isinstance(spec, dict):  # a mapping is a spec that was written out whole
        doubt = doubt or f"its layers were built by {spec!s:.200}"

    # Unless it is to be padded, vocab_size counts the rows, and a config may know that some of them are padding.
    layout, assumed = core.read_layout(fields), {}
    if (vocab_size := typed(stored, "vocab_size", int)) and stored.get("should_pad_vocab"):
        facts["vocab_size"] = vocab_size
    elif vocab_size:
        layout, assumed = replace(layout, vocab_multiple=1), {"vocab_size": vocab_size}
    statement = StatedSettings(title, stored, facts, assumed, layout, family, doubt)
    if family == "gemma3_text" and (window := typed(stored, "window_size", int)) and window % 2 == 0:
        guess = (
            f"NeMo's Gemma 3 sees {window + 1} tokens with its window_size of {window}, and sliding_window says so. "
            f"If the model was imported from Hugging Face, it had {window} there: give that config.json with --config."
        )
        return replace(statement, guesses=(guess,))
    return statement


def write(target: Target, activations: dict[str, str], *, any_llama3: bool = False) -> Fields:
    """`activations` gives the framework's own functions, by their names in transformers."""
    architecture, dtype = target.architecture, Symbol(f"torch.{target.dtype.torch_name}")
    fields = core.write_fields(architecture, any_llama3=any_llama3) | core.write_layout(target.layout)
    fields |= {"seq_length": fields.pop("max_position_embeddings"), "hidden_dropout": 0.0}
    fields["activation_func"] = Symbol((TORCH_ACTIVATIONS | activations)[architecture.hidden_act])
    fields["bias_activation_fusion"] = architecture.hidden_act == "silu"  # no fused kernel has the other functions
    fields |= {"bf16": target.dtype == DType.BF16, "fp16": target.dtype == DType.F16, "params_dtype": dtype}
    fields |= {"autocast_dtype": dtype, "pipeline_dtype": dtype}
    fields |= {"sequence_parallel": True} if architecture.num_experts and target.layout.tp > 1 else {}
    fields |= {"apply_rope_fusion": False} if architecture.rope_interleaved or architecture.kv_lora_rank else {}
    if architecture.model_type in ("gemma2", "gemma3_text"):
        fields = {
            name: value
            for name, value in fields.items()
            if name not in ("window_attn_skip_freq", "rope_local_base_freq")
        }
        return (
            _write_gemma2(architecture, fields)
            if architecture.model_type == "gemma2"
            else _write_gemma3(architecture, fields)
        )
    return fields


def warnings(target: Target) -> tuple[str, ...]:
    found = []
    if target.checkpoint.vocab_is_padded:
        found.append(
            f"The source does not state its vocab_size, so the output counts all {target.architecture.vocab_size} "
            "rows as tokens. --config gives the true size."
        )
    return (*found, *side_files.tokenizer_warnings(target.checkpoint.side_files))


def section(content: Fields, name: str, file: File) -> Fields:
    """A mapping of a YAML file, in which each function or dtype has become its dotted name."""
    if not isinstance(found := content.get(name), dict):
        raise BadInputError(f"{file.location} has no section {name}.")
    return {
        key: value[TARGET] if isinstance(value, dict) and TARGET in value else value for key, value in found.items()
    }


def render_yaml(content: Fields) -> bytes:
    def plain(value: Any) -> Any:
        if isinstance(value, Symbol):
            kind = {"_call_": False} if value.keywords is None else {"_partial_": True, **value.keywords}
            return {TARGET: value.path, **kind}
        if isinstance(value, dict):
            return {key: plain(member) for key, member in value.items()}
        return list(value) if isinstance(value, tuple) else value

    return yaml.safe_dump(plain(content)).encode()


def _read_gemma3(stored: Fields) -> Fields:
    if stored.get("seq_len_interpolation_factor"):
        raise BadInputError("The seq_len_interpolation_factor of this Gemma 3 scales its sliding layers too.")
    local, full = numbers({"rotary_base": None} | stored, "rotary_base", 2)
    window, factor = typed(stored, "window_size", int), typed(stored, "rope_scaling_factor", float)
    return {
        "rotary_base": full,
        "rope_local_base_freq": local,
        "window_size": window and (window, 0),
        "window_attn_skip_freq": sum(
            numbers({"interleaved_attn_pattern": (5, 1)} | stored, "interleaved_attn_pattern", 2)
        ),
        "seq_len_interpolation_factor": None if factor == 1 else factor,
    }


def _write_gemma2(architecture: Architecture, fields: Fields) -> Fields:
    del fields["softmax_scale"]
    return fields | {"query_pre_attn_scalar": core.whole(architecture.query_pre_attn_scalar or architecture.head_dim)}


def _write_gemma3(architecture: Architecture, fields: Fields) -> Fields:
    if fields["rope_scaling"]:
        raise BadInputError("The config's rope_scaling is llama3, and the Gemma 3 of NeMo and Bridge has only linear.")
    period = window_period(architecture, [6, *range(1, architecture.num_hidden_layers + 2)])
    return {name: value for name, value in fields.items() if name not in core.BEYOND_CORE} | {
        "rotary_base": (core.whole(architecture.rope_local_base_freq or 0), fields["rotary_base"]),
        "window_size": (architecture.sliding_window or architecture.max_position_embeddings) - 1,
        "interleaved_attn_pattern": (period - 1, 1),
        "rope_scaling_factor": float(fields["seq_len_interpolation_factor"] or 1),
        "seq_len_interpolation_factor": None,
    }


def window_period(architecture: Architecture, periods: list[int]) -> int:
    """Every so many layers, one has no window."""
    layers = range(architecture.num_hidden_layers)
    for period in periods:
        if architecture.sliding_layers == tuple(layer for layer in layers if (layer + 1) % period):
            return period
    raise BadInputError(
        f"The config's layer_types slide in layers {list(architecture.sliding_layers)}, and the "
        f"{FAMILIES[architecture.model_type].title} of NeMo and Bridge has only a regular pattern."
    )
