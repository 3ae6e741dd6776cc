"""Gemma 3's language model: its sliding layers have a rope of their own."""

from typing import Any, ClassVar

from ..errors import BadInputError
from ..model import Facts, Model
from ..model.blocks.attention import Attention
from ..model.blocks.mlp import MLP, TANH_GELU
from ..model.rope import SLIDING
from ..model.structure import TEXT
from ..model.typed import REQUIRED, SETTINGS, Count, Number, Size, typed
from . import gemma2
from .common.decoder import all_but_every, decoder, in_layers, layers_of_kind
from .common.family import Family
from .common.frameworks import BridgeClasses, Dialect, Fields, Megatron, Nemo2, OwnSettings, Writing, whole, without
from .common.llama_cpp import Gguf
from .common.settings import key
from .gpt2 import TANH_GELUS

NEMO2_DEFAULTS = """
gemma3.Gemma3Config: {parent: base.GPTConfig, attention_dropout: 0.0, layernorm_epsilon: 1.0e-06,
  layernorm_zero_centered_gamma: true, add_bias_linear: false, gated_linear_unit: true, window_size: 512,
  normalization: RMSNorm, bias_activation_fusion: true, position_embedding_type: rope, rotary_base: [10000, 1000000],
  seq_length: 131072, vocab_size: 262208, interleaved_attn_pattern: [5, 1]}
gemma3.Gemma3Config1B: {parent: gemma3.Gemma3Config, num_layers: 26, hidden_size: 1152, num_attention_heads: 4,
  num_query_groups: 1, ffn_hidden_size: 6912, kv_channels: 256, seq_length: 32768, vocab_size: 262144,
  rope_scaling_factor: 1.0}
gemma3.Gemma3Config4B: {parent: gemma3.Gemma3Config, num_layers: 34, hidden_size: 2560, num_attention_heads: 8,
  num_query_groups: 4, ffn_hidden_size: 10240, kv_channels: 256, window_size: 1024, rope_scaling_factor: 8.0}
gemma3.Gemma3Config12B: {parent: gemma3.Gemma3Config, num_layers: 48, hidden_size: 3840, num_attention_heads: 16,
  num_query_groups: 8, ffn_hidden_size: 15360, kv_channels: 256, window_size: 1024, rope_scaling_factor: 8.0}
gemma3.Gemma3Config27B: {parent: gemma3.Gemma3Config, num_layers: 62, hidden_size: 5376, num_attention_heads: 32,
  softmax_scale: 0.07715167498104596, num_query_groups: 16, ffn_hidden_size: 21504, kv_channels: 128,
  window_size: 1024, rope_scaling_factor: 8.0}
"""
LOCAL_BASE = "rope_local_base_freq"


class Gemma3TextConfig(gemma2.SlidingGemmaSettings):
    vocab_size: Size = 262208
    max_position_embeddings: Size = 131072
    rope_theta: Number = 1e6
    local_rope_theta: Number = key(1e4, LOCAL_BASE)
    sliding_window_pattern: Size = 6
    qk_norm: ClassVar = True


def describe(config: Gemma3TextConfig) -> Model:
    count, mlp = config.num_hidden_layers, MLP.of(config)
    sliding = layers_of_kind(config.layer_types, SLIDING, all_but_every(config.sliding_window_pattern, count))
    full = Attention.of(config, sliding_window=None)
    local = Attention.of(config, rope_theta=config.local_rope_theta, rope_scaling=None, variant="local_")
    layers = [(local if layer in sliding else full, mlp) for layer in range(count)]
    return Model({TEXT: decoder(config, layers, spare=(full, local))})


def _write(writing: Writing) -> Fields:
    fields, facts, _, dialect = writing
    if dialect == "args":
        return fields | {LOCAL_BASE: facts.local_rope_theta}
    if facts.rope_scaling and facts.rope_scaling.kind != "linear":
        kind = facts.rope_scaling.kind
        raise BadInputError(f"The config's rope_scaling is {kind}, and the Gemma 3 of NeMo and Bridge has only linear.")
    period = gemma2.window_period(facts, [6, *range(1, facts.num_hidden_layers + 2)], "Gemma 3 text")
    fields = without(fields, "window_attn_skip_freq", *gemma2.CAPS) | {
        "rotary_base": (whole(facts.local_rope_theta), fields["rotary_base"]),
        "window_size": (facts.sliding_window or facts.max_position_embeddings) - (dialect == "nemo2"),
        "interleaved_attn_pattern": (period - 1, 1),
        "rope_scaling_factor": float(fields["seq_len_interpolation_factor"] or 1),
        "seq_len_interpolation_factor": None,
    }
    if dialect == "nemo2":
        return fields
    # Older releases build its embedding from vocab_size as it stands.
    rows = facts.vocab_size + -facts.vocab_size % fields["tensor_model_parallel_size"]
    return fields | {"vocab_size": rows, "should_pad_vocab": False}


def _read(fields: Fields, dialect: Dialect) -> OwnSettings:
    def stated(name: str, kind: Any, default: Any = None) -> Any:
        value = fields.get(name)
        return typed({name: tuple(value) if isinstance(value, list) else value}, name, kind, default, SETTINGS)

    if dialect == "args":
        return OwnSettings(facts={"local_rope_theta": base} if (base := stated(LOCAL_BASE, float)) else {})
    if fields.get("seq_len_interpolation_factor"):
        raise BadInputError("The seq_len_interpolation_factor of this Gemma 3 scales its sliding layers too.")
    local, full = stated("rotary_base", tuple[Number, Number], REQUIRED)
    window, factor = stated("window_size", int), stated("rope_scaling_factor", float)
    plain_core = {
        "rotary_base": full,
        "window_size": window and (window - (dialect == "bridge"), 0),
        "window_attn_skip_freq": sum(stated("interleaved_attn_pattern", tuple[Count, Count], (5, 1))),
        "seq_len_interpolation_factor": None if factor == 1 else factor,
    }
    reading = OwnSettings(plain_core, {"local_rope_theta": local})
    if window and dialect == "bridge":  # up to 0.3.1 it saw one token more, and no version is recorded
        return reading._replace(alternatives={"sliding_window": window + 1})
    guess = (
        f"NeMo's Gemma 3 sees {(window or 0) + 1} tokens with its window_size of {window}, and sliding_window says so. "
        f"If the model was imported from Hugging Face, it had {window} there: give that config.json with --config."
    )
    return reading._replace(guesses=(guess,)) if window and window % 2 == 0 else reading


def _beyond_llama_cpp(facts: Facts) -> dict[str, bool]:
    """It takes a model of 62 layers for the largest release."""
    assumed = facts.hidden_size // facts.num_attention_heads if facts.num_hidden_layers == 62 else facts.head_dim
    stated = facts.query_pre_attn_scalar or facts.head_dim
    return {f"query_pre_attn_scalar = {stated:g}, for which it takes {assumed}": stated != assumed}


FAMILY = Family(
    "gemma3_text",
    "Gemma 3 text",
    ("Gemma3ForCausalLM",),
    Gemma3TextConfig,
    describe,
    in_layers(*gemma2.POST_NORMS),
    fixed={"hidden_activation": TANH_GELUS, **dict.fromkeys(gemma2.CAPS, ())},
    constants={"hidden_activation": TANH_GELU},
    write_rest=gemma2.write_attention,
    rope_kinds=("linear",),
    megatron=Megatron(
        BridgeClasses("gemma.gemma3_provider.Gemma3ModelProvider"),
        own_classes="Gemma3Model",
        specs=("gemma3_layer_spec",),
        fixes_post_eps=lambda _facts: True,
        release="Bridge 0.4 or later: earlier releases take Gemma 3's window for one token more",
        nemo2=Nemo2("gemma3", "Gemma3Model", "Gemma3Config1B", NEMO2_DEFAULTS),
        beyond_flags=gemma2.BEYOND_FLAGS,
        needs=("query_pre_attn_scalar", "local_rope_theta"),
        write=_write,
        read=_read,
    ),
    gguf=Gguf(
        "gemma3",
        holds="zero_centered_norm|scaled_embedding|hidden_act|qk_norm|post_norms|query_pre_attn_scalar|sliding_.*|local_.*",
        rope_kinds=("linear",),
        obstacles=_beyond_llama_cpp,
    ),
    float32="",
    plainness=10,
    aliases=("gemma3",),
)
