"""Megatron-Core's settings, by its own field names: to and from an `Architecture`.

Megatron-LM's args, Bridge's run_config.yaml and NeMo's io.json are dialects of these.
"""

from collections.abc import Iterable
from dataclasses import astuple
from typing import Any

from ...containers import limits
from ...errors import BadInputError, some
from ...model import Architecture, Layout, RopeScaling
from ...model.architecture import TANH_GELU, Facts
from ..settings import typed

Fields = dict[str, Any]

# Architecture's field, Core's field with the same value, and the type of that value.
SAME_VALUE: dict[str, tuple[str, type]] = {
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
EXPERTS: dict[str, tuple[str, type]] = {
    "num_experts": ("num_moe_experts", int),
    "num_experts_per_tok": ("moe_router_topk", int),
    "moe_intermediate_size": ("moe_ffn_hidden_size", int),
    "shared_intermediate_size": ("moe_shared_expert_intermediate_size", int),
    "scoring_func": ("moe_router_score_function", str),
    "router_bias": ("moe_router_enable_expert_bias", bool),
    "n_group": ("moe_router_num_groups", int),
    "topk_group": ("moe_router_group_topk", int),
    "routed_scaling_factor": ("moe_router_topk_scaling_factor", float),
}
LATENT: dict[str, tuple[str, type]] = {
    "kv_lora_rank": ("kv_lora_rank", int),
    "q_lora_rank": ("q_lora_rank", int),
    "qk_rope_head_dim": ("qk_pos_emb_head_dim", int),
    "v_head_dim": ("v_head_dim", int),
}
# Core itself has no such settings. They keep their Hugging Face names, and null means none.
BEYOND_CORE = ("attn_logit_softcapping", "final_logit_softcapping", "rope_local_base_freq")
YARN_DEFAULTS = {
    "original_max_position_embeddings": 4096,
    "beta_fast": 32.0,
    "beta_slow": 1.0,
    "mscale": 1.0,
    "mscale_all_dim": 0.0,
}
LLAMA3_CONSTANTS = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "old_context_len": 8192}  # only NeMo has others
LAYOUT_FIELDS = {
    "tp": "tensor_model_parallel_size",
    "pp": "pipeline_model_parallel_size",
    "first_stage_layers": "num_layers_in_first_pipeline_stage",
    "last_stage_layers": "num_layers_in_last_pipeline_stage",
    "vocab_multiple": "make_vocab_size_divisible_by",
    "ep": "expert_model_parallel_size",
}
ACTIVATIONS = dict.fromkeys(("openai_gelu", "fast_gelu", "gelu_impl", "gelu_new"), TANH_GELU)
ACTIVATIONS |= {"squared_relu": "relu2", "swish": "silu"}

# Each of these changes the model's output when it is set, and no family has an equivalent.
UNSET = (
    "activation_func_clamp_value",
    "activation_func_tanh_clamp_scale",
    "activation_func_tanh_clamp_scale_linear",
    "apply_residual_connection_post_layernorm",
    "attention_output_gate",
    "enable_mhc_connections",
    "experimental_attention_variant",
    "glu_linear_offset",
    "heterogeneous_layers_config_path",
    "hybrid_layer_pattern",
    "hybrid_override_pattern",
    "is_hybrid_model",
    "moe_apply_probs_on_input",
    "moe_latent_size",
    "moe_mlp_glu_interleave_size",
    "moe_num_hash_layers",
    "moe_router_topk_limited_devices",
    "moe_shared_expert_gate",
    "moe_shared_expert_glu_interleave_size",
    "moe_shortcut_connection",
    "moe_use_norm_before_up_proj",
    "mrope_section",
    "no_rope_freq",
    "qk_l2_norm",
    "transformations",
    "use_mup",
    "wide_residual",
)
# The fields, in any dialect, that a message about a fact should quote beside those of the tables above.
ALSO_SPELLED = {
    "hidden_act": ("activation_func", "swiglu", "squared_relu", "quick_geglu"),
    "zero_centered_norm": ("apply_layernorm_1p",),
    "qkv_bias": ("add_qkv_bias",),
    "sliding_window": ("window_size",),
    "sliding_layers": ("window_attn_skip_freq",),
    "query_pre_attn_scalar": ("softmax_scale",),
    "rope_scaling": ("rope_scaling_factor", "scale_factor", "rotary_seq_len_interpolation_factor", "mscale"),
    "num_experts": ("num_experts",),
    "moe_layers": ("moe_layer_freq",),
    "norm_topk_prob": ("moe_router_pre_softmax",),
    "kv_lora_rank": ("multi_latent_attention",),
}


def read_facts(fields: Fields) -> Facts:
    """The fields of an `Architecture` that these settings state, but for the vocabulary."""
    limits.require_counts(fields, "The checkpoint's config")
    _refuse_other_models(fields)
    facts = _read_same(fields, SAME_VALUE)
    if (hidden := facts.get("hidden_size")) and (heads := facts.get("num_attention_heads")):
        implied = {"intermediate_size": 4 * hidden, "num_key_value_heads": heads, "head_dim": hidden // heads}
        facts = {name: value for name, value in implied.items() if SAME_VALUE[name][0] in fields} | facts
    if facts.get("attention_bias") or "add_qkv_bias" in fields:
        facts["qkv_bias"] = bool(facts.get("attention_bias") or fields["add_qkv_bias"])
    if function := typed(fields, "activation_func", str):
        name = function.rpartition(".")[2]
        is_fused_gelu = name == "gelu" and (
            fields.get("bias_activation_fusion") or fields.get("use_te_activation_func")
        )
        facts["hidden_act"] = TANH_GELU if is_fused_gelu else ACTIVATIONS.get(name, name)  # the kernels use tanh
    if scale := typed(fields, "softmax_scale", float):
        facts["query_pre_attn_scalar"] = round(max(scale, 2**-63) ** -2, 4)
    facts |= {name: typed(fields, name, float) for name in BEYOND_CORE if name in fields}
    layers = facts.get("num_hidden_layers", 0)
    facts |= _read_window(fields, layers) | _read_experts(fields, layers, facts)
    return facts | (_read_latent(fields, facts) if fields.get("multi_latent_attention") else _read_rope_scaling(fields))


def read_layout(fields: Fields) -> Layout:
    limits.require_counts(fields, "The checkpoint's config")
    sizes = {ours: size for ours, theirs in LAYOUT_FIELDS.items() if (size := typed(fields, theirs, int))}
    # Each of these counts as a layer, so that its stage holds one fewer.
    ends = {"first_stage_layers": "embedding", "last_stage_layers": "loss"}
    short = [name for name, part in ends.items() if fields.get(f"account_for_{part}_in_pipeline_split")]
    if short and sizes.get("pp", 1) > 1 and (layers := typed(fields, "num_layers", int)):
        sizes |= dict.fromkeys(short, (layers + len(short)) // sizes["pp"] - 1 or None)
    return Layout(**sizes)


def write_fields(architecture: Architecture, *, any_llama3: bool = False) -> Fields:
    """Settings for TransformerConfig and GPTModel. `activation_func` is named as in transformers."""
    if architecture.attention_bias != architecture.mlp_bias:
        raise BadInputError(
            "The config's attention_bias and mlp_bias differ, and Megatron has one switch for both (add_bias_linear)."
        )
    fields = _write_same(architecture, SAME_VALUE) | {"rotary_base": whole(architecture.rope_theta)}
    fields |= {"add_qkv_bias": architecture.qkv_bias, "activation_func": architecture.hidden_act, "window_size": None}
    fields |= _write_rope_scaling(architecture, any_llama3)
    if window := architecture.sliding_window:
        fields["window_size"] = (window - 1, 0)  # Core counts the tokens before this one
        if len(architecture.sliding_layers) < architecture.num_hidden_layers:
            fields["window_attn_skip_freq"] = _pattern(architecture.sliding_layers, architecture)
    if architecture.query_pre_attn_scalar or architecture.post_norms:
        fields["softmax_scale"] = (architecture.query_pre_attn_scalar or architecture.head_dim) ** -0.5
        fields |= {name: getattr(architecture, name) for name in BEYOND_CORE}
    if architecture.kv_lora_rank:
        fields |= _write_same(architecture, LATENT) | {"multi_latent_attention": True}
        fields["qk_head_dim"] = architecture.head_dim - architecture.qk_rope_head_dim
        fields["kv_channels"] = architecture.v_head_dim
    return fields | (_write_experts(architecture) if architecture.num_experts else {})


def write_layout(layout: Layout) -> Fields:
    return {theirs: getattr(layout, ours) for ours, theirs in LAYOUT_FIELDS.items()}


def has_mixed_layers(architecture: Architecture) -> bool:
    """Whether `moe_layer_freq` is a list, which makes Core ask for a key per layer."""
    return bool(architecture.num_experts and (architecture.has_dense_layers or architecture.kv_lora_rank))


def spellings(fact: str) -> tuple[str, ...]:
    tables = (SAME_VALUE, EXPERTS, LATENT)
    return (*(table[fact][0] for table in tables if fact in table), *ALSO_SPELLED.get(fact, ()))


def numbers(fields: Fields, name: str, count: int) -> list[Any]:
    values = fields[name]
    if not isinstance(values, list | tuple) or len(values) != count or not all(type(v) in (int, float) for v in values):
        raise BadInputError(f"The checkpoint's settings have {name} = {values!r:.80}, where {count} numbers belong.")
    return list(values)


def whole(number: float) -> int | float:
    """Megatron-LM's flags for some numbers take only integers."""
    return int(number) if float(number).is_integer() else number


def _read_same(fields: Fields, table: dict[str, tuple[str, type]]) -> Facts:
    return {ours: value for ours, field in table.items() if (value := typed(fields, *field)) is not None}


def _write_same(architecture: Architecture, table: dict[str, tuple[str, type]]) -> Fields:
    return {theirs: getattr(architecture, ours) for ours, (theirs, _) in table.items()}


def _refuse_other_models(fields: Fields) -> None:
    found = [name for name in UNSET if fields.get(name)]
    found += ["softmax_type"] if fields.get("softmax_type") not in (None, "vanilla") else []
    if fields.get("num_moe_experts") and "sinkhorn" in str(fields.get("moe_router_load_balancing_type")):
        found.append("moe_router_load_balancing_type")
    if found:
        raise BadInputError(
            f"The checkpoint's settings have {some(f'{name} = {fields[name]!r:.60}' for name in found)}. "
            "That changes the model's output, and no family that ckptflow knows has an equivalent."
        )


def _pattern(layers: Iterable[int], architecture: Architecture) -> list[int]:
    return [int(layer in layers) for layer in range(architecture.num_hidden_layers)]


def _marked(fields: Fields, name: str, layers: int) -> tuple[int, ...]:
    return tuple(layer for layer, mark in enumerate(numbers(fields, name, layers)) if mark)


def _read_window(fields: Fields, layers: int) -> Facts:
    if not fields.get("window_size"):
        return {"sliding_window": None} if "window_size" in fields else {}
    before, after = numbers(fields, "window_size", 2)
    if after > 0:
        raise BadInputError(f"The checkpoint's window_size is {fields['window_size']}, which looks at later tokens.")
    if isinstance(period := fields.get("window_attn_skip_freq"), int | None):
        sliding = tuple(layer for layer in range(layers) if not period or (layer + 1) % period)
    else:
        sliding = _marked(fields, "window_attn_skip_freq", layers)
    return {"sliding_window": int(before) + 1 if before >= 0 else None, "sliding_layers": sliding}


def _read_experts(fields: Fields, layers: int, facts: Facts) -> Facts:
    if not fields.get("num_moe_experts"):
        return {"num_experts": 0} if "num_moe_experts" in fields else {}
    implied = {"moe_intermediate_size": facts["intermediate_size"]} if "intermediate_size" in facts else {}
    implied |= {"shared_intermediate_size": 0, "n_group": 1, "topk_group": 1, "routed_scaling_factor": 1.0}
    found = implied | _read_same(fields, EXPERTS)
    if not (fields.get("moe_router_group_topk") and fields.get("moe_router_num_groups")):
        found |= {"n_group": 1, "topk_group": 1}
    if isinstance(period := fields.get("moe_layer_freq"), int | None):
        found["moe_layers"] = tuple(range(0, layers, period or 1))
    else:
        found["moe_layers"] = _marked(fields, "moe_layer_freq", layers)
    found["norm_topk_prob"] = found.get("scoring_func") == "sigmoid" or not fields.get("moe_router_pre_softmax")
    return found


def _write_experts(architecture: Architecture) -> Fields:
    is_sigmoid, is_single = architecture.scoring_func == "sigmoid", architecture.num_experts_per_tok == 1
    if is_sigmoid and not architecture.norm_topk_prob:
        raise BadInputError("The config's norm_topk_prob is false, and Megatron always normalises sigmoid scores.")
    if not is_sigmoid and is_single and architecture.norm_topk_prob and architecture.num_experts > 1:
        raise BadInputError(
            "The config's num_experts_per_tok is 1 with normalised weights, and Megatron refuses such a router."
        )
    fields = _write_same(architecture, EXPERTS)
    unused = ["moe_router_num_groups", "moe_router_group_topk"] if architecture.n_group == 1 else []
    unused += [] if architecture.shared_intermediate_size else ["moe_shared_expert_intermediate_size"]
    unused += ["moe_router_topk_scaling_factor"] if architecture.routed_scaling_factor == 1 else []
    return fields | {
        **dict.fromkeys(unused),
        "moe_layer_freq": _pattern(architecture.moe_layers, architecture) if has_mixed_layers(architecture) else 1,
        "moe_router_pre_softmax": is_sigmoid or is_single or not architecture.norm_topk_prob,
        "moe_router_dtype": "fp32" if is_sigmoid else None,
    }


def _read_latent(fields: Fields, facts: Facts) -> Facts:
    found = {"q_lora_rank": None} | _read_same(fields, LATENT)
    if absent := [name for name in ("kv_lora_rank", "qk_head_dim", "qk_pos_emb_head_dim") if not fields.get(name)]:
        raise BadInputError(f"The checkpoint's settings have multi_latent_attention, but no {some(absent)}.")
    found["head_dim"] = typed(fields, "qk_head_dim", int) + found["qk_rope_head_dim"]
    found |= {"num_key_value_heads": facts["num_attention_heads"]} if "num_attention_heads" in facts else {}
    factor, kind = typed(fields, "rotary_scaling_factor", float) or 1.0, fields.get("rope_type") or "yarn"
    yarn = {name: typed(YARN_DEFAULTS | fields, name, type(default)) for name, default in YARN_DEFAULTS.items()}
    if factor == 1 or (kind == "rope" and not yarn["mscale_all_dim"]):
        return found | {"rope_scaling": None}
    return found | {"rope_scaling": RopeScaling("yarn" if kind == "yarn" else f"{kind} with mscale", factor, **yarn)}


def _read_rope_scaling(fields: Fields) -> Facts:
    linear = typed(fields, "seq_len_interpolation_factor", float)
    if not fields.get("rope_scaling"):
        is_stated = "rope_scaling" in fields or "seq_len_interpolation_factor" in fields
        return {"rope_scaling": RopeScaling("linear", linear) if linear else None} if is_stated else {}
    if linear not in (None, 1):
        raise BadInputError(
            "The checkpoint's settings have both Llama 3's rope scaling and an interpolation factor, "
            "and a Hugging Face config can hold only one kind of rope scaling."
        )
    constants = (typed(LLAMA3_CONSTANTS | fields, name, type(value)) for name, value in LLAMA3_CONSTANTS.items())
    return {"rope_scaling": RopeScaling("llama3", typed(fields, "rope_scaling_factor", float) or 8.0, *constants)}


def _write_rope_scaling(architecture: Architecture, any_llama3: bool) -> Fields:
    scaling, fields = architecture.rope_scaling, dict[str, Any]()
    if architecture.kv_lora_rank:
        if scaling is None:
            return {"rope_type": "rope", "rotary_scaling_factor": 1.0} | YARN_DEFAULTS
        if scaling.kind == "yarn":
            fields = {name: getattr(scaling, name) or default for name, default in YARN_DEFAULTS.items()}
            return {"rope_type": "yarn", "rotary_scaling_factor": scaling.factor} | fields
    else:
        fields = {"rope_scaling": False, "rope_scaling_factor": 8.0, "seq_len_interpolation_factor": None}
        if scaling is None:
            return fields
        if scaling.kind == "linear" and scaling.factor:
            return fields | {"seq_len_interpolation_factor": whole(scaling.factor)}
        constants = dict(zip(LLAMA3_CONSTANTS, astuple(scaling)[2:5], strict=True))
        if scaling.kind == "llama3" and (any_llama3 or constants == LLAMA3_CONSTANTS):
            fields |= {"rope_scaling": True, "rope_scaling_factor": scaling.factor}
            return fields | (constants if any_llama3 else {})
    raise BadInputError(
        f"The config's rope_scaling (or rope_parameters) is {scaling}, which Megatron has no equivalent of. It has "
        "yarn for latent attention, and otherwise linear, and llama3 with low_freq_factor 1, high_freq_factor 4 and "
        "original_max_position_embeddings 8192."
    )
