"""Beam: gated attention, norms on both sides of each block, and residuals that are scaled by their depth."""

from dataclasses import replace
from typing import ClassVar

from ..errors import BadInputError, some
from ..model import Config, Facts, Model
from ..model.blocks.experts import Experts
from ..model.rope import FULL, NEW, SLIDING, THETA
from ..model.rules import modules, plain
from ..model.structure import TEXT
from ..model.typed import Count, Number, Size, typed
from . import gemma2
from .common.decoder import (
    all_but_every,
    attentions,
    expert_layers,
    in_layers,
    layers_of_kind,
    sparse,
    write_experts,
)
from .common.family import OMITTED, SILU, Family
from .common.frameworks import BridgeClasses, Dialect, Fields, Megatron, OwnSettings, Writing, without
from .common.settings import BiasedRouting, GroupedSettings, key
from .exaone4 import write_window
from .gemma3_text import LOCAL_BASE

NAMES = [
    *gemma2.POST_NORMS,
    *modules("attention", gate="self_attn.gate_proj"),
    *plain("attention", gate_bias="self_attn.gate_bias"),
    *modules("experts", norm="pre_feedforward_layernorm", output_norm="post_feedforward_layernorm"),
]
IN_CORE = [
    *modules("attention", output_norm="post_self_attn_layernorm"),
    *plain("attention", gate_bias="self_attention.output_gate_bias.bias"),
    *(rule for block in ("mlp", "experts") for rule in modules(block, output_norm="post_mlp_layernorm")),
]
SWITCHES = ("attention_output_gate_bias", "post_self_attn_layernorm", "post_mlp_layernorm", "depth_scaled_residual")


class BeamConfig(GroupedSettings, BiasedRouting):
    num_hidden_layers: Size = 52
    hidden_size: Size = 5120
    intermediate_size: Size = 20480
    num_attention_heads: Size = 48
    num_key_value_heads: Size | None = 8
    head_dim: Size | None = 128
    vocab_size: Size = 151936
    max_position_embeddings: Size = 8192
    rope_theta: Number = key(10000.0, LOCAL_BASE)
    sliding_window: Size | None = 512
    layer_types: list[str] | None = None
    mlp_layer_types: list[str] | None = None
    final_logit_softcapping: Number | None = 30.0
    first_k_dense_replace: Count = 3
    num_experts: Size = 256
    moe_intermediate_size: Size = 2560
    n_group: Size = 8
    topk_group: Size = 4
    qk_norm: ClassVar = True
    output_gate: ClassVar = True
    gate_bias: ClassVar = True
    post_norms: ClassVar = True


def describe(config: BeamConfig) -> Model:
    sliding = layers_of_kind(config.layer_types, SLIDING, all_but_every(6, config.num_hidden_layers - 1))
    mixers = [replace(own, is_rotated=bool(own.sliding_window)) for own in attentions(config, sliding)]
    return sparse(config, mixers, Experts.of(config, shared_intermediate_size=0), expert_layers(config))


def _write_rest(facts: Facts) -> Config:
    rope = {NEW: {SLIDING: {"rope_type": "default", THETA: facts.rope_theta}, FULL: None}, LOCAL_BASE: OMITTED}
    return write_window(facts) | write_experts(facts, "", is_listed=True) | {"first_k_dense_replace": OMITTED} | rope


def _impostor(config: Config) -> str | None:
    rope = typed(config, NEW, dict)
    is_usual = not rope or (rope.get(SLIDING) and rope.keys() <= {SLIDING, FULL} and not rope.get(FULL))
    return None if is_usual else f"{NEW} that are not just for its sliding layers"


def _lists(fields: Fields) -> list[tuple[str, list[int]]]:
    """In a hybrid stack, these have a mark for each feed-forward block too."""
    return [
        (name, fields[name]) for name in ("window_attn_skip_freq", "no_rope_freq") if type(fields.get(name)) is list
    ]


def _write(writing: Writing) -> Fields:
    """`ssmax` scales the queries of the layers without rope by their position."""
    own: Fields = {
        "ssmax": bool(writing.facts.unrotated_layers),
        "moe_router_fp32_params": True,
        "moe_grouped_gemm": True,
    }
    own |= {name: [at for mark in marks for at in (mark, 0)] for name, marks in _lists(writing.fields)}
    return without(writing.fields, "softmax_scale", "attn_logit_softcapping") | dict.fromkeys(SWITCHES, True) | own


def _read(fields: Fields, _dialect: Dialect) -> OwnSettings:
    needed = (*SWITCHES, "ssmax") if fields.get("no_rope_freq") else SWITCHES
    if off := [name for name in needed if not fields.get(name)]:
        raise BadInputError(f"The checkpoint's settings lack {some(off)}, which Beam has in transformers.")
    return OwnSettings({name: marks[::2] for name, marks in _lists(fields)}, {"gate_bias": True})


FAMILY = Family(
    "beam",
    "Beam",
    ("BeamForCausalLM",),
    BeamConfig,
    describe,
    in_layers(*NAMES),
    fixed=SILU | {"attention_bias": (False,), "rope_scaling": ()},
    write_rest=_write_rest,
    rope_kinds=(),
    megatron=Megatron(
        BridgeClasses(
            "beam.beam_config.BeamModelConfig", "beam.BeamModelBuilder", "beam.beam_config.BeamTransformerConfig"
        ),
        own_classes="BeamModel",
        specs=("beam_hybrid_stack_spec",),
        is_hybrid=True,
        rules=lambda _model: {TEXT: IN_CORE},
        beyond_flags="its residuals, which are scaled by their depth",
        write=_write,
        read=_read,
    ),
    impostor=_impostor,
)
