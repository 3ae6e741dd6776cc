"""What the config classes of NeMo 2 and of Megatron-Bridge have in common, where they depart from Core's settings."""

from dataclasses import replace
from typing import Any

import yaml

from ....errors import BadInputError
from ....families.common.frameworks import TARGET, Dialect, Fields, Symbol, Writing
from ....families.common.registry import all_families, family
from ....storage import File
from ....tensors import DType
from ...files import side_files
from .. import core
from ..blocks import stated
from ..target import Target
from .stated_settings import SPEC_FIELDS, StatedSettings, coded_facts, spec_owners

MIXED_LAYERS = Symbol(
    "megatron.core.models.gpt.gpt_layer_specs.get_gpt_decoder_block_spec", {"use_transformer_engine": True}
)
TORCH_ACTIVATIONS = {"silu": "torch.nn.functional.silu", "gelu": "torch.nn.functional.gelu"}
USUAL_SPECS = (
    "default_layer_spec",
    "local_layer_spec",
    "get_gpt_decoder_block_spec",
    "default_hybrid_stack_spec",
    "default_mamba_stack_spec",
)


def read(title: str, stored: Fields, named: str | None, doubt: str | None, dialect: Dialect) -> StatedSettings:
    """`stored` has every field of the config, with functions as dotted names."""
    fields = {"seq_len_interpolation_factor": None} | stored
    lengths = (stated(stored, name, int) for name in ("seq_length", "max_position_embeddings"))
    fields["max_position_embeddings"] = max(filter(None, lengths), default=None)
    if stored.get("scale_factor"):
        fields |= {"rope_scaling": True, "rope_scaling_factor": stored["scale_factor"]}
    if not (named or doubt) and len(owners := spec_owners(stored)) == 1:
        named = owners[0].model_type
    statement = StatedSettings.of(title, stored, fields, named, dialect)
    facts = statement.facts | ({} if doubt else coded_facts(named))
    doubt = doubt or next(filter(None, (_unknown_spec(stored.get(name), named) for name in SPEC_FIELDS)), None)
    statement = replace(statement, facts=facts, doubt=doubt)
    # Unless it is to be padded, vocab_size counts the rows, and a config may know that some of them are padding.
    if not (vocab_size := stated(stored, "vocab_size", int)):
        return statement
    if stored.get("should_pad_vocab"):
        return replace(statement, facts=facts | {"vocab_size": vocab_size})
    return replace(statement, layout=replace(statement.layout, vocab_multiple=1), assumed={"vocab_size": vocab_size})


def _unknown_spec(spec: object, named: str | None) -> str | None:
    if isinstance(spec, str) and (spec.endswith(USUAL_SPECS) or "transformer_engine" in spec):
        return None
    owners = (
        [family(named)] if named else [each for each in all_families() if each.megatron.plain_classes] if spec else []
    )
    is_other = isinstance(spec, str) and not any(spec.endswith(owner.megatron.specs) for owner in owners)
    # A mapping is a spec that was written out whole.
    return f"its layers were built by {spec!s:.200}" if is_other or isinstance(spec, dict) else None


def write(target: Target, activations: dict[str, str], dialect: Dialect, own_scaling: Fields | None = None) -> Fields:
    """`activations` gives the framework's own functions, by their names in transformers."""
    facts, dtype = target.facts, Symbol(f"torch.{target.dtype.torch_name}")
    fields = core.write_fields(target.model, own_scaling) | core.write_layout(target.layout, target.blocks_per_layer)
    fields |= {"seq_length": fields.pop("max_position_embeddings"), "hidden_dropout": 0.0}
    fields["activation_func"] = Symbol((TORCH_ACTIVATIONS | activations)[facts.hidden_act])
    fields["bias_activation_fusion"] = facts.hidden_act == "silu"  # no fused kernel has the other functions
    fields |= {"bf16": target.dtype == DType.BF16, "fp16": target.dtype == DType.F16, "params_dtype": dtype}
    fields |= {"autocast_dtype": dtype, "pipeline_dtype": dtype}
    fields |= {"sequence_parallel": True} if facts.num_experts and target.layout.tp > 1 else {}
    fields |= {"apply_rope_fusion": False} if facts.rope_interleaved or facts.kv_lora_rank else {}
    return target.family.megatron.write(Writing(fields, facts, target.checkpoint.config, dialect))


def warnings(target: Target) -> tuple[str, ...]:
    found = side_files.tokenizer_warnings(target.checkpoint.side_files)
    if not target.checkpoint.vocab_is_padded:
        return found
    rows = (
        f"The source does not state its vocab_size, so the output counts all {target.facts.vocab_size} rows as tokens."
    )
    return (f"{rows} --config gives the true size.", *found)


def section(content: Fields, name: str, file: File) -> Fields:
    """A mapping of a YAML file, in which each function or dtype has become its dotted name. Configs stay whole."""
    if not isinstance(found := content.get(name), dict):
        raise BadInputError(f"{file.location} has no section {name}.")
    named = {key for key, value in found.items() if isinstance(value, dict) and TARGET in value}
    return {
        key: value[TARGET] if key in named and not str(key).endswith(("_config", "vision")) else value
        for key, value in found.items()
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
