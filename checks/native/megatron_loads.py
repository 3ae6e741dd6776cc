"""What the Megatron-Core script is told of a model. The writers' mapping of settings is not used here."""

from dataclasses import astuple, replace
from typing import Any

from ...families.common.registry import family
from ...formats import Reader
from ...formats.megatron.names import IN_MEMORY
from ...formats.megatron.settings.crossing import with_differences
from ...formats.parallel_sizes import padded_vocab
from ...model import Checkpoint, Facts, Layout, Role
from ..logits.forward import RunError
from .check import Load
from .runner import MEGATRON_CORE

ACTIVATIONS = {"silu": "silu", "gelu": "gelu", "gelu_pytorch_tanh": "tanh_gelu", "relu2": "squared_relu"}
# Core's name for each fact that it has as it is.
SAME_VALUE = {
    "num_layers": "num_hidden_layers",
    "hidden_size": "hidden_size",
    "ffn_hidden_size": "intermediate_size",
    "num_attention_heads": "num_attention_heads",
    "num_query_groups": "num_key_value_heads",
    "kv_channels": "head_dim",
    "seq_length": "max_position_embeddings",
    "normalization": "normalization",
    "layernorm_epsilon": "rms_norm_eps",
    "layernorm_zero_centered_gamma": "zero_centered_norm",
    "gated_linear_unit": "gated_mlp",
    "add_bias_linear": "mlp_bias",
    "add_qkv_bias": "qkv_bias",
    "qk_layernorm": "qk_norm",
    "share_embeddings_and_output_weights": "tie_word_embeddings",
    "position_embedding_type": "position_embedding_type",
    "rotary_base": "rope_theta",
    "rotary_percent": "partial_rotary_factor",
    "rotary_interleaved": "rope_interleaved",
}


def megatron_load(checkpoint: Checkpoint[Role], layout: Layout, kind: Reader, *, is_ours: bool) -> Load:
    """Our output is built from its own args or config file. A source, which may have none, is built from `settings`."""
    model, own = checkpoint.known_model.facts, family(checkpoint.known_model.family)
    if not own.megatron.nemo2:
        raise RunError(f"Megatron-Core is not run for {own.title}.")
    found = with_differences(replace(checkpoint, hazards=(), warnings=()), model)
    if known := [*(hazard.cause for hazard in found.hazards), *found.warnings]:
        raise RunError(f"Its logits are known to differ: {known[0]}")
    _require_same_arithmetic(model)
    has_rank_files = kind.naming is IN_MEMORY
    layout = layout if has_rank_files else Layout()
    padding = max((item.rows.shape[0] for item in checkpoint.padding), default=0)
    settings = _settings(model) | {
        "vocab_size": padded_vocab(model.vocab_size, layout) if is_ours else model.vocab_size + padding,
        "tensor_model_parallel_size": layout.tp,
        "pipeline_model_parallel_size": layout.pp,
        "expert_model_parallel_size": layout.ep,
        "num_layers_in_first_pipeline_stage": layout.first_stage_layers,
        "num_layers_in_last_pipeline_stage": layout.last_stage_layers,
    }
    request = {"settings": settings, "traits": _traits(model), "vocab_size": model.vocab_size, "is_ours": is_ours}
    tensors = checkpoint.tensors.items()
    parameters = sum(tensor.count * (layout.ep if role.expert is None else 1) for role, tensor in tensors)
    return Load(MEGATRON_CORE, request, parameters, layout.tp * layout.pp * layout.ep)


def _require_same_arithmetic(model: Facts) -> None:
    if model.hidden_act not in ACTIVATIONS:
        raise RunError(f"Megatron-Core is not run with the activation {model.hidden_act}.")
    scaling = model.rope_scaling
    if scaling and scaling.kind == "yarn" and not model.kv_lora_rank:
        raise RunError("Megatron-Core is not run with YaRN outside latent attention.")
    if scaling and scaling.kind == "llama3" and astuple(scaling)[2:5] != (1, 4, 8192):
        raise RunError(f"Its rope_scaling, {scaling}, needs NeMo's own class. Megatron-Core has Llama 3.1's constants.")


def _settings(model: Facts) -> dict[str, Any]:
    settings = {theirs: getattr(model, ours) for theirs, ours in SAME_VALUE.items()}
    settings |= {"activation_func": ACTIVATIONS[model.hidden_act], **_attention(model)}
    settings |= _latent_attention(model) if model.kv_lora_rank else _rope_scaling(model)
    return settings | (_experts(model) if model.num_experts else {})


def _rope_scaling(model: Facts) -> dict[str, Any]:
    scaling = model.rope_scaling
    if scaling and scaling.kind == "llama3":
        return {"rope_scaling": True, "rope_scaling_factor": scaling.factor}
    return {"rope_scaling": False, "seq_len_interpolation_factor": scaling.factor if scaling else None}


def _attention(model: Facts) -> dict[str, Any]:
    sliding = [int(layer in model.sliding_layers) for layer in range(model.num_hidden_layers)]
    return {
        "softmax_scale": model.query_pre_attn_scalar and model.query_pre_attn_scalar**-0.5,
        "window_size": model.sliding_window and (model.sliding_window - 1, 0),
        "window_attn_skip_freq": sliding if any(sliding) and not all(sliding) else None,
    }


def _latent_attention(model: Facts) -> dict[str, Any]:
    settings = {name: getattr(model, name) for name in ("q_lora_rank", "kv_lora_rank", "v_head_dim")}
    settings |= {"qk_head_dim": model.head_dim - model.qk_rope_head_dim, "qk_pos_emb_head_dim": model.qk_rope_head_dim}
    settings |= {"multi_latent_attention": True, "rope_type": "rope", "rotary_scaling_factor": 1.0}
    if scaling := model.rope_scaling:
        settings |= vars(scaling) | {"rope_type": scaling.kind, "rotary_scaling_factor": scaling.factor}
    return settings


def _experts(model: Facts) -> dict[str, Any]:
    layers = [int(layer in model.moe_layers) for layer in range(model.num_hidden_layers)]
    is_grouped = model.n_group > 1
    return {
        "num_moe_experts": model.num_experts,
        "moe_layer_freq": layers if not all(layers) else 1,
        "moe_ffn_hidden_size": model.moe_intermediate_size,
        "moe_shared_expert_intermediate_size": model.shared_intermediate_size or None,
        "moe_router_topk": model.num_experts_per_tok,
        "moe_router_pre_softmax": not model.norm_topk_prob,
        "moe_router_score_function": model.scoring_func,
        "moe_router_enable_expert_bias": model.router_bias,
        "moe_router_num_groups": model.n_group if is_grouped else None,
        "moe_router_group_topk": model.topk_group if is_grouped else None,
        "moe_router_topk_scaling_factor": model.routed_scaling_factor,
    }


def _traits(model: Facts) -> dict[str, Any]:
    """What Gemma's classes in NeMo and Megatron-Bridge add to Core, and no field of Core's can state."""
    if not model.scaled_embedding:
        return {}
    traits: dict[str, Any] = {
        "scaled_embedding": True,
        "gated_linear_unit": True,
        "activation_func": ACTIVATIONS[model.hidden_act],
    }
    if not model.post_norms:
        return traits
    traits |= {
        name: getattr(model, name) for name in ("post_norms", "attn_logit_softcapping", "final_logit_softcapping")
    }
    if "local_rope_theta" in model:
        traits |= {"local_rotary_base": model.local_rope_theta, "rotary_base": model.rope_theta}
        traits |= _rope_scaling(model)
    return traits | _attention(model)
