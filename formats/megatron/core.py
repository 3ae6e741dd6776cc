"""Megatron-Core's settings, by its own field names, to and from a model's facts. Each block has its share of them.

Megatron-LM's args, Bridge's run_config.yaml and NeMo's io.json are dialects of these.
"""

from dataclasses import replace
from typing import Any

from ...containers import limits
from ...errors import BadInputError, some
from ...families.common.frameworks import Fields
from ...families.common.registry import family
from ...model import Layout, Model
from ...model.blocks.attention import Rotary
from . import hybrid
from .blocks import entries, stated

LAYOUT_FIELDS = {
    "tp": "tensor_model_parallel_size",
    "pp": "pipeline_model_parallel_size",
    "first_stage_layers": "num_layers_in_first_pipeline_stage",
    "last_stage_layers": "num_layers_in_last_pipeline_stage",
    "vocab_multiple": "make_vocab_size_divisible_by",
    "ep": "expert_model_parallel_size",
    "etp": "expert_tensor_parallel_size",
}
# Each of these changes the model's output when it is set. It is refused unless some block reads it.
UNSET = (
    *("activation_func_tanh_clamp_scale", "activation_func_tanh_clamp_scale_linear", "enable_mhc_connections"),
    *("apply_residual_connection_post_layernorm", "heterogeneous_layers_config_path", "moe_apply_probs_on_input"),
    *("moe_mlp_glu_interleave_size", "moe_num_hash_layers", "moe_router_topk_limited_devices"),
    *("moe_shared_expert_glu_interleave_size", "moe_shortcut_connection", "moe_use_norm_before_up_proj"),
    *("qk_l2_norm", "transformations", "use_mup", "wide_residual"),
)


def read_facts(fields: Fields) -> dict[str, Any]:
    """Those that these settings state. The vocabulary is not among them."""
    limits.require_counts(fields, "The checkpoint's config")
    _refuse_other_models(fields)
    fields, facts = hybrid.as_plain(fields)
    for entry in entries().values():
        facts |= entry.read(fields, facts)
    return facts


def write_fields(model: Model, own_scaling: Fields | None = None) -> Fields:
    """Settings for Core's config and its model. With `own_scaling`, those fields say how rope is scaled."""
    megatron = family(model.family).megatron
    facts, fields = model.facts.but(rope_scaling=None) if own_scaling or megatron.own_rope else model.facts, Fields()
    for kind, entry in entries().items():
        fields |= entry.write(facts) | (own_scaling or {} if kind is Rotary else {})
    return hybrid.from_plain(fields, model) if megatron.is_hybrid else fields


def read_layout(fields: Fields) -> Layout:
    limits.require_counts(fields, "The checkpoint's config")
    sizes = {ours: size for ours, theirs in LAYOUT_FIELDS.items() if (size := stated(fields, theirs, int))}
    # Each of these counts as a layer, so that its stage holds one fewer.
    ends = {"first_stage_layers": "embedding", "last_stage_layers": "loss"}
    short = [name for name, part in ends.items() if fields.get(f"account_for_{part}_in_pipeline_split")]
    if short and sizes.get("pp", 1) > 1 and (layers := stated(fields, "num_layers", int)):
        sizes |= dict.fromkeys(short, (layers + len(short)) // sizes["pp"] - 1 or None)
    if (layers := stated(fields, "num_layers", int)) and hybrid.as_plain(fields)[0]["num_layers"] * 2 == layers:
        sizes |= {name: sizes[name] // 2 or None for name in ends if sizes.get(name)}
    etp = sizes.pop("etp", sizes.get("tp", 1))
    return Layout(**sizes, etp=etp if fields.get("num_moe_experts") else None)


def write_layout(layout: Layout, blocks_per_layer: int) -> Fields:
    """A hybrid's stages count blocks."""
    first, last = (
        count and count * blocks_per_layer for count in (layout.first_stage_layers, layout.last_stage_layers)
    )
    layout = replace(layout, first_stage_layers=first, last_stage_layers=last)
    return {theirs: getattr(layout, ours) for ours, theirs in LAYOUT_FIELDS.items() if ours != "etp" or layout.etp}


def spellings(fact: str) -> list[str]:
    """The fields, in any dialect, from which a fact comes."""
    same = [entry.same[fact][0] for entry in entries().values() if fact in entry.same]
    return same + [name for entry in entries().values() for name in entry.also_spelled.get(fact, ())]


def _refuse_other_models(fields: Fields) -> None:
    read = {
        name for entry in entries().values() for fact in (*entry.same, *entry.also_spelled) for name in spellings(fact)
    }
    found = [name for name in UNSET if fields.get(name) and name not in read]
    variants = [None, *(variant for entry in entries().values() for variant in entry.variants)]
    found += [name for name in ["experimental_attention_variant"] if fields.get(name) not in variants]
    if found:
        raise BadInputError(
            f"The checkpoint's settings have {some(f'{name} = {fields[name]!r:.60}' for name in found)}. "
            "That changes the model's output, and no family that ckptflow knows has an equivalent."
        )
