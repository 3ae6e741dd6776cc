"""Latent attention, which has a rope of its own in Core."""

from collections.abc import Mapping
from typing import Any

from ....errors import BadInputError, some
from ....families.common.frameworks import Fields
from ....model import Facts
from ....model.blocks.latent_attention import LatentAttention
from ....model.rope import ORIGINAL_LENGTH, RopeScaling
from ....model.rules import modules, plain
from . import CoreBlock, Flag, Table, own_flags, read_same, stated, write_same
from .rotary import refusal

SAME: Table = {
    "kv_lora_rank": ("kv_lora_rank", int),
    "q_lora_rank": ("q_lora_rank", int),
    "qk_rope_head_dim": ("qk_pos_emb_head_dim", int),
    "v_head_dim": ("v_head_dim", int),
}
YARN_DEFAULTS = {
    "original_max_position_embeddings": 4096,
    "beta_fast": 32.0,
    "beta_slow": 1.0,
    "mscale": 1.0,
    "mscale_all_dim": 0.0,
}
FLAGS: dict[str, Flag] = {
    **own_flags("multi_latent_attention", *(name for name, _ in SAME.values()), "qk_head_dim"),
    **own_flags("rotary_scaling_factor", "mscale", "mscale_all_dim"),
    "rope_type": lambda kind: {"rope_type": kind, "no_rope_fusion": kind == "rope"},
    # Megatron-LM 0.16 has no flag for the first, and no release has one for the others.
    ORIGINAL_LENGTH: lambda length: {} if length == YARN_DEFAULTS[ORIGINAL_LENGTH] else {ORIGINAL_LENGTH: length},
    "beta_fast": lambda beta: {} if beta == YARN_DEFAULTS["beta_fast"] else None,
    "beta_slow": lambda beta: {} if beta == YARN_DEFAULTS["beta_slow"] else None,
}
RULES = [
    *modules("attention", norm="input_layernorm"),
    *modules("attention", "self_attention.linear_q_", query="proj", query_down="down_proj", query_up="up_proj"),
    *modules("attention", "self_attention.linear_kv_", key_value_down="down_proj", key_value_up="up_proj"),
    *plain("attention", query_norm="self_attention.linear_q_up_proj.layer_norm_{parameter}"),
    *plain("attention", key_value_norm="self_attention.linear_kv_up_proj.layer_norm_{parameter}"),
    *modules("attention", output="self_attention.linear_proj"),
]
NORMS_APART = modules("attention", "self_attention.", query_norm="q_layernorm", key_value_norm="kv_layernorm")


def _write(facts: Facts) -> Fields:
    if not facts.kv_lora_rank:
        return {}
    if (scaling := facts.rope_scaling) and (scaling.kind != "yarn" or scaling.truncate is False):
        raise refusal(scaling)
    fields = {"rope_type": "yarn" if scaling else "rope", "rotary_scaling_factor": scaling.factor if scaling else 1.0}
    fields |= {name: getattr(scaling, name, None) or default for name, default in YARN_DEFAULTS.items()}
    fields |= write_same(facts, SAME) | {"multi_latent_attention": True}
    return fields | {"qk_head_dim": facts.head_dim - facts.qk_rope_head_dim, "kv_channels": facts.v_head_dim}


def _read(fields: Fields, facts: Mapping[str, Any]) -> dict[str, Any]:
    if not fields.get("multi_latent_attention"):
        return {}
    found = {"q_lora_rank": None} | read_same(fields, SAME)
    if absent := [name for name in ("kv_lora_rank", "qk_head_dim", "qk_pos_emb_head_dim") if not fields.get(name)]:
        raise BadInputError(f"The checkpoint's settings have multi_latent_attention, but no {some(absent)}.")
    found["head_dim"] = stated(fields, "qk_head_dim", int) + found["qk_rope_head_dim"]
    found |= {"num_key_value_heads": facts["num_attention_heads"]} if "num_attention_heads" in facts else {}
    if "rope_scaling" in facts:  # a trainer has stated it
        return found
    factor, kind = stated(fields, "rotary_scaling_factor", float) or 1.0, fields.get("rope_type") or "yarn"
    yarn = {name: stated(YARN_DEFAULTS | fields, name, type(default)) for name, default in YARN_DEFAULTS.items()}
    if factor == 1 or (kind == "rope" and not yarn["mscale_all_dim"]):
        return found | {"rope_scaling": None}
    return found | {"rope_scaling": RopeScaling("yarn" if kind == "yarn" else f"{kind} with mscale", factor, **yarn)}


ENTRIES = [
    CoreBlock(
        LatentAttention,
        [*RULES, *NORMS_APART],
        same=SAME,
        also_spelled={"kv_lora_rank": ("multi_latent_attention",)},
        write=_write,
        read=_read,
        order=3,
        flags=FLAGS,
    )
]
