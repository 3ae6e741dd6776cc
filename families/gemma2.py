"""Gemma 2: norms after each block too, capped scores, and a window in every other layer."""

from typing import ClassVar

from ..errors import BadInputError, some
from ..hazards import Hazard
from ..model import Config, Facts, Model
from ..model.blocks.mlp import TANH_GELU
from ..model.rope import SLIDING
from ..model.rules import modules
from ..model.typed import SETTINGS, Number, Size, typed
from . import gemma
from .common.decoder import all_but_every, dense, in_layers, layer_types, layers_of_kind
from .common.family import Family
from .common.frameworks import BridgeClasses, Dialect, Fields, Megatron, Nemo2, OwnSettings, Writing, whole, without
from .gpt2 import TANH_GELUS

NEMO2_DEFAULTS = """
gemma2.Gemma2Config: {parent: base.GPTConfig, kv_channels: 256, attention_dropout: 0.0, layernorm_epsilon: 1.0e-06,
  layernorm_zero_centered_gamma: true, add_bias_linear: false, gated_linear_unit: true, activation_func: openai_gelu,
  window_size: [4096, 0], normalization: RMSNorm, position_embedding_type: rope, seq_length: 8192, vocab_size: 256000,
  query_pre_attn_scalar: 224, attn_logit_softcapping: 50.0, final_logit_softcapping: 30.0}
gemma2.Gemma2Config2B: {parent: gemma2.Gemma2Config, num_layers: 26, hidden_size: 2304, num_attention_heads: 8,
  num_query_groups: 4, ffn_hidden_size: 9216, query_pre_attn_scalar: 256}
gemma2.Gemma2Config9B: {parent: gemma2.Gemma2Config, num_layers: 42, hidden_size: 3584, num_attention_heads: 16,
  num_query_groups: 8, ffn_hidden_size: 14336, query_pre_attn_scalar: 256}
gemma2.Gemma2Config27B: {parent: gemma2.Gemma2Config, num_layers: 46, hidden_size: 4608, num_attention_heads: 32,
  num_query_groups: 16, ffn_hidden_size: 36864, kv_channels: 128, query_pre_attn_scalar: 144}
"""
CAPS = ("attn_logit_softcapping", "final_logit_softcapping")
BEYOND_FLAGS = f"{gemma.BEYOND_FLAGS}, nor for its further norms"
POST_NORMS = [
    *modules("attention", output_norm="post_attention_layernorm"),
    *modules("mlp", norm="pre_feedforward_layernorm", output_norm="post_feedforward_layernorm"),
]


class SlidingGemmaSettings(gemma.GemmaSettings):
    num_hidden_layers: Size = 26
    hidden_size: Size = 2304
    intermediate_size: Size = 9216
    num_attention_heads: Size = 8
    num_key_value_heads: Size | None = 4
    sliding_window: Size | None = 4096
    query_pre_attn_scalar: Number = 256.0
    layer_types: list[str] | None = None
    post_norms: ClassVar = True


class Gemma2Config(SlidingGemmaSettings):
    attn_logit_softcapping: Number | None = 50.0
    final_logit_softcapping: Number | None = 30.0


def describe(config: Gemma2Config) -> Model:
    return dense(config, layers_of_kind(config.layer_types, SLIDING, _even(config.num_hidden_layers)))


def write_attention(facts: Facts) -> Config:
    return layer_types(facts) | {
        "query_pre_attn_scalar": round(facts.query_pre_attn_scalar or facts.head_dim),
        "sliding_window": facts.sliding_window or facts.max_position_embeddings,
    }


def window_period(facts: Facts, periods: list[int], title: str) -> int:
    """Every so many layers, one has no window."""
    for period in periods:
        if [*facts.sliding_layers] == all_but_every(period, facts.num_hidden_layers):
            return period
    raise BadInputError(
        f"The config's layer_types slide in layers {list(facts.sliding_layers)}, and the "
        f"{title} of NeMo and Bridge has only a regular pattern."
    )


def _even(count: int) -> tuple[int, ...]:
    return tuple(range(0, count, 2))


def _odd(count: int) -> tuple[int, ...]:
    """Those in which NeMo slides the window."""
    return tuple(range(1, count, 2))


def _write(writing: Writing) -> Fields:
    fields, facts, _, dialect = writing
    if dialect == "args":
        return fields | {"rope_local_base_freq": None}
    if dialect == "bridge" or facts.sliding_layers != _odd(facts.num_hidden_layers):
        window_period(facts, [2], "Gemma 2")
    scalar = whole(facts.query_pre_attn_scalar or facts.head_dim)
    return without(fields, "softmax_scale", "window_attn_skip_freq") | {"query_pre_attn_scalar": scalar}


def _read(fields: Fields, dialect: Dialect) -> OwnSettings:
    if dialect == "args":
        return OwnSettings()
    scalar = typed(fields, "query_pre_attn_scalar", float, holder=SETTINGS) or 224
    usual = OwnSettings({"softmax_scale": scalar**-0.5, "window_attn_skip_freq": 2})
    if dialect == "bridge" or not (fields.get("window_size") and (count := typed(fields, "num_layers", int))):
        return usual
    return usual._replace(facts={"sliding_layers": _odd(count)}, alternatives={"sliding_layers": _even(count)})


def _hazards(facts: Facts, dialect: Dialect) -> list[Hazard]:
    meets_window = facts.sliding_window and facts.sliding_window < facts.max_position_embeddings
    if dialect != "nemo2" or not meets_window or facts.sliding_layers == _odd(facts.num_hidden_layers):
        return []
    cause = (
        f"NeMo's Gemma 2 slides its window in the odd layers, and this model in layers {some(facts.sliding_layers)}. "
        f"They agree only on inputs of up to {facts.sliding_window} tokens. --to bridge is exact."
    )
    return [Hazard("different-arithmetic", cause)]


FAMILY = Family(
    "gemma2",
    "Gemma 2",
    ("Gemma2ForCausalLM",),
    Gemma2Config,
    describe,
    in_layers(*POST_NORMS),
    fixed={"hidden_activation": TANH_GELUS},
    constants={"hidden_activation": TANH_GELU},
    write_rest=write_attention,
    megatron=Megatron(
        BridgeClasses("gemma.gemma2_provider.Gemma2ModelProvider"),
        own_classes="Gemma2Model",
        specs=("gemma2_layer_spec",),
        fixes_post_eps=lambda _facts: True,
        release="Bridge 0.6: earlier releases slide the window in the other layers, and Bridge 0.7 removed Gemma 2",
        nemo2=Nemo2("gemma2", "Gemma2Model", "Gemma2Config", NEMO2_DEFAULTS),
        beyond_flags=BEYOND_FLAGS,
        needs=("query_pre_attn_scalar", *CAPS),
        write=_write,
        read=_read,
        hazards=_hazards,
    ),
    float32="",
    plainness=9,
)
