"""Linear attention by the gated delta rule."""

from collections.abc import Mapping
from dataclasses import fields as fields_of
from typing import Any

from ....families.common.frameworks import Fields
from ....model import Facts, Rule
from ....model.blocks.gated_delta import GatedDelta
from ....model.rules import Offset, fused, modules, plain, under
from . import CoreBlock, Table, implied, marked, marks, own_flags, read_same, write_same

SAME: Table = {field.name: (field.name, int) for field in fields_of(GatedDelta)}
VARIANTS = ("gated_delta_net", "gdn")
PROJECTED, CONVOLVED = ("query", "key", "value", "z", "beta", "alpha"), ("query", "key", "value")
RULES = [
    *plain("delta", norm="in_proj.layer_norm_{parameter}", A_log="A_log", dt_bias="dt_bias"),
    fused("delta", "in_proj", *PROJECTED),
    fused("delta", "conv1d", *(f"conv_{part}" for part in CONVOLVED)),
    Rule("delta", "out_norm.weight", ("output_norm",), steps=(Offset(-1),)),
    *modules("delta", output="out_proj"),
]
ON_DISK = [
    *plain("delta", "in_proj.weight.", **{part: part for part in PROJECTED}),
    *plain("delta", "conv1d.weight.", **{f"conv_{part}": part for part in CONVOLVED}),
]


def _write(facts: Facts) -> Fields:
    if not facts.linear_layers:
        return {}
    layers = {"linear_attention_freq": marks(facts.linear_layers, facts), "hetereogenous_dist_checkpoint": True}
    return write_same(facts, SAME) | {"experimental_attention_variant": VARIANTS[0]} | layers


def _read(fields: Fields, facts: Mapping[str, Any]) -> dict[str, Any]:
    if fields.get("experimental_attention_variant") not in VARIANTS:
        return {"linear_layers": ()}
    count = facts.get("num_hidden_layers", 0)
    layers = marked(fields, "linear_attention_freq", count, lambda layer, period: (layer + 1) % period)
    return read_same(fields, SAME) | {"linear_layers": layers}


ENTRIES = [
    CoreBlock(
        GatedDelta,
        under("self_attention.", RULES),
        under("self_attention.", ON_DISK),
        letter="G",
        variants=VARIANTS,
        same=SAME,
        also_spelled={"linear_layers": ("linear_attention_freq",)},
        write=_write,
        read=_read,
        flags=own_flags(*SAME, "experimental_attention_variant", "linear_attention_freq")
        | implied("hetereogenous_dist_checkpoint"),
    )
]
