"""The embedding, the head, prediction layers, and the settings that every model has."""

from collections.abc import Mapping
from typing import Any

from ....errors import BadInputError
from ....families.common.frameworks import Fields, whole
from ....model import Facts
from ....model.blocks.ends import Embedding, Head, Predictor
from ....model.blocks.mlp import TANH_GELU
from ....model.rules import modules
from . import CoreBlock, Table, own_flags, read_same, stated, write_same

SAME: Table = {
    "num_hidden_layers": ("num_layers", int),
    "hidden_size": ("hidden_size", int),
    "intermediate_size": ("ffn_hidden_size", int),
    "num_attention_heads": ("num_attention_heads", int),
    "num_key_value_heads": ("num_query_groups", int),
    "head_dim": ("kv_channels", int),
    "max_position_embeddings": ("max_position_embeddings", int),
    "rms_norm_eps": ("layernorm_epsilon", float),
    "tie_word_embeddings": ("share_embeddings_and_output_weights", bool),
    "normalization": ("normalization", str),
    "zero_centered_norm": ("layernorm_zero_centered_gamma", bool),
    "position_embedding_type": ("position_embedding_type", str),
    "rope_theta": ("rotary_base", float),
    "partial_rotary_factor": ("rotary_percent", float),
    "rope_interleaved": ("rotary_interleaved", bool),
    "attention_bias": ("add_bias_linear", bool),
    "mlp_bias": ("add_bias_linear", bool),
    "attention_dropout": ("attention_dropout", float),
    "qk_norm": ("qk_layernorm", bool),
    "gated_mlp": ("gated_linear_unit", bool),
}
ALSO_SPELLED = {
    "hidden_act": ("activation_func", "swiglu", "squared_relu", "quick_geglu"),
    "zero_centered_norm": ("apply_layernorm_1p",),
    "qkv_bias": ("add_qkv_bias",),
}
ACTIVATIONS = dict.fromkeys(("openai_gelu", "fast_gelu", "gelu_impl", "gelu_new"), TANH_GELU)
ACTIVATIONS |= {"squared_relu": "relu2", "swish": "silu"}
PREDICTION: Table = {"num_nextn_predict_layers": ("mtp_num_layers", int)}


def _write(facts: Facts) -> Fields:
    """`activation_func` is named as in transformers."""
    if facts.attention_bias != facts.mlp_bias:
        raise BadInputError(
            "The config's attention_bias and mlp_bias differ, and Megatron has one switch for both (add_bias_linear)."
        )
    fields = write_same(facts, SAME) | {"rotary_base": whole(facts.rope_theta), "add_qkv_bias": facts.qkv_bias}
    return fields | {"activation_func": facts.hidden_act, "window_size": None}


def _read(fields: Fields, _: Mapping[str, Any]) -> dict[str, Any]:
    facts = read_same(fields, SAME)
    if (hidden := facts.get("hidden_size")) and (heads := facts.get("num_attention_heads")):
        implied = {"intermediate_size": 4 * hidden, "num_key_value_heads": heads, "head_dim": hidden // heads}
        facts = {name: value for name, value in implied.items() if SAME[name][0] in fields} | facts
    if facts.get("attention_bias") or "add_qkv_bias" in fields:
        facts["qkv_bias"] = bool(facts.get("attention_bias") or fields["add_qkv_bias"])
    if function := stated(fields, "activation_func", str):
        name = function.rpartition(".")[2]
        is_fused = name == "gelu" and (fields.get("bias_activation_fusion") or fields.get("use_te_activation_func"))
        facts["hidden_act"] = TANH_GELU if is_fused else ACTIVATIONS.get(name, name)  # the kernels use tanh
    return facts


def _read_prediction(fields: Fields, _: Mapping[str, Any]) -> dict[str, Any]:
    """A layer that is repeated for every depth is stored once."""
    found = read_same(fields, PREDICTION)
    return {name: min(count, 1) for name, count in found.items()} if fields.get("mtp_use_repeated_layer") else found


ENTRIES = [
    CoreBlock(
        Embedding,
        modules("embedding", "embedding.", tokens="word_embeddings", positions="position_embeddings"),
        same=SAME,
        also_spelled=ALSO_SPELLED,
        write=_write,
        read=_read,
        order=0,
    ),
    CoreBlock(
        Head,
        [
            *modules("head", norm="decoder.final_layernorm", tokens="output_layer"),
            *modules("head", norm="decoder.final_norm"),
        ],
    ),
    CoreBlock(
        Predictor,
        modules("predictor", embedding_norm="enorm", hidden_norm="hnorm", projection="eh_proj", norm="final_layernorm"),
        flags=own_flags("mtp_num_layers"),
        same=PREDICTION,
        write=lambda facts: write_same(facts, PREDICTION) if facts.num_nextn_predict_layers else {},
        read=_read_prediction,
    ),
]
