"""Attention with grouped queries."""

from collections.abc import Mapping
from typing import Any

from ....errors import BadInputError
from ....families.common.frameworks import Fields
from ....model import Facts
from ....model.blocks.attention import Attention
from ....model.rules import fused, modules, plain
from . import CoreBlock, marked, marks, numbers, own_flags, stated

CAPS = ("attn_logit_softcapping", "final_logit_softcapping")  # as the frameworks' own classes call them


def _write(facts: Facts) -> Fields:
    fields: Fields = {}
    if window := facts.sliding_window:
        fields["window_size"] = (window - 1, 0)  # Core counts the tokens before this one
        if len(facts.sliding_layers) < facts.num_hidden_layers:
            fields["window_attn_skip_freq"] = marks(facts.sliding_layers, facts)
    if facts.query_pre_attn_scalar or facts.post_norms:
        fields["softmax_scale"] = (facts.query_pre_attn_scalar or facts.head_dim) ** -0.5
        fields |= {name: facts[name] for name in CAPS}
    fields |= {"no_rope_freq": marks(facts.unrotated_layers, facts)} if facts.unrotated_layers else {}
    fields |= {"attention_output_gate": True} if facts.output_gate else {}
    return fields | ({"softmax_type": "learnable"} if facts.sinks else {})


def _read(fields: Fields, facts: Mapping[str, Any]) -> dict[str, Any]:
    if (softmax := fields.get("softmax_type")) not in (None, "vanilla", "learnable"):
        raise BadInputError(f"The checkpoint's softmax_type is {softmax!r:.60}, which no family has.")
    found: dict[str, Any] = {"output_gate": bool(fields.get("attention_output_gate")), "sinks": softmax == "learnable"}
    found |= {name: stated(fields, name, float) for name in CAPS if name in fields}
    if scale := stated(fields, "softmax_scale", float):
        found["query_pre_attn_scalar"] = round(max(scale, 2**-63) ** -2, 4)
    count, found["unrotated_layers"] = facts.get("num_hidden_layers", 0), ()
    if fields.get("no_rope_freq"):
        found["unrotated_layers"] = marked(fields, "no_rope_freq", count, lambda at, period: (at + 1) % period == 0)
    return found | _read_window(fields, count)


def _read_window(fields: Fields, layers: int) -> dict[str, Any]:
    if not fields.get("window_size"):
        return {"sliding_window": None} if "window_size" in fields else {}
    before, after = numbers(fields, "window_size", 2)
    if after > 0:
        raise BadInputError(f"The checkpoint's window_size is {fields['window_size']}, which looks at later tokens.")
    sliding = marked(fields, "window_attn_skip_freq", layers, lambda layer, period: (layer + 1) % period)
    return {"sliding_window": int(before) + 1 if before >= 0 else None, "sliding_layers": sliding}


ENTRIES = [
    CoreBlock(
        Attention,
        [
            # Transformer Engine fuses a norm with the linear layer after it. Other builds keep it apart.
            *plain("attention", norm="self_attention.linear_qkv.layer_norm_{parameter}"),
            *modules("attention", norm="input_layernorm"),
            fused("attention", "self_attention.linear_qkv", "query", "gate", "key", "value", by="num_key_value_heads"),
            *modules("attention", "self_attention.", query_norm="q_layernorm", key_norm="k_layernorm"),
            *modules("attention", "self_attention.", output="linear_proj", output_norm="linear_proj.post_layernorm"),
            *plain("attention", sinks="self_attention.core_attention.softmax_offset"),
        ],
        letter="*",
        also_spelled={
            "sliding_window": ("window_size",),
            "sliding_layers": ("window_attn_skip_freq",),
            "unrotated_layers": ("no_rope_freq",),
            "query_pre_attn_scalar": ("softmax_scale",),
            "output_gate": ("attention_output_gate",),
            "sinks": ("softmax_type",),
        },
        write=_write,
        read=_read,
        order=2,
        flags=own_flags(
            "window_size", "window_attn_skip_freq", "no_rope_freq", "attention_output_gate", "softmax_type"
        ),
    )
]
