"""Build Megatron-Core's GPTModel from a Hugging Face config, and run it.

ChatGLM2 and Baichuan2 are built from the configs of their equivalents in transformers, `glm` and `llama`.
"""

from typing import Any

import engine
import torch
import torch.nn.functional as F
from megatron.core import parallel_state as groups
from megatron.core.activations import fast_gelu, squared_relu
from megatron.core.models.common.embeddings import RotaryEmbedding
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec
from megatron.core.transformer import MLATransformerConfig, TransformerConfig

GEMMA = {"activation_func": fast_gelu, "layernorm_zero_centered_gamma": True}
FAMILIES = {
    "llama": {},
    "mistral": {},
    "mixtral": {},
    "phi3": {},
    "qwen2": {"add_qkv_bias": True},
    "qwen3": {"qk_layernorm": True},
    "qwen3_moe": {"qk_layernorm": True},
    "deepseek_v3": {"qk_layernorm": True},
    "glm": {"rotary_interleaved": True},
    "gemma": GEMMA,
    "gemma2": GEMMA,
    "gemma3_text": GEMMA | {"qk_layernorm": True},
    "nemotron": {"activation_func": squared_relu, "gated_linear_unit": False}
    | {"normalization": "LayerNorm", "layernorm_zero_centered_gamma": True},
    "gpt2": {"activation_func": fast_gelu, "gated_linear_unit": False}
    | {"normalization": "LayerNorm", "add_bias_linear": True},
}
GPT2_NAMES = {
    "n_layer": "num_hidden_layers",
    "n_embd": "hidden_size",
    "n_head": "num_attention_heads",
    "n_positions": "max_position_embeddings",
    "layer_norm_epsilon": "norm_eps",
}


def usual_names(hf: dict[str, Any]) -> dict[str, Any]:
    if hf["model_type"] not in FAMILIES:
        raise ValueError(f"model_type {hf['model_type']} is not one of {list(FAMILIES)}")
    if hf["model_type"] != "gpt2":
        return hf
    return {GPT2_NAMES.get(name, name): hf[name] for name in hf} | {"intermediate_size": hf.get("n_inner")}


def rope_settings(hf: dict[str, Any]) -> dict[str, Any]:
    parameters = hf.get("rope_parameters") or {}
    rope = hf | (hf.get("rope_scaling") or {}) | parameters.get("full_attention", parameters)
    return rope | {"kind": rope.get("rope_type") or rope.get("type") or "default"}


def rope_options(hf: dict[str, Any]) -> dict[str, Any]:
    if hf["model_type"] == "gpt2":
        return {"position_embedding_type": "learned_absolute"}
    rope = rope_settings(hf)
    options = {"rotary_base": rope.get("rope_theta", 10000), "rotary_percent": rope.get("partial_rotary_factor", 1.0)}
    options["position_embedding_type"] = "rope"
    fixed = [rope.get(key) for key in ("low_freq_factor", "high_freq_factor", "original_max_position_embeddings")]
    if rope["kind"] == "llama3" and fixed == [1, 4, 8192]:
        return options | {"rope_scaling": True, "rope_scaling_factor": rope["factor"]}
    if rope["kind"] == "linear":
        return options | {"seq_len_interpolation_factor": rope["factor"]}
    if rope["kind"] != "default" and hf["model_type"] != "deepseek_v3":
        raise ValueError(f"GPTModel has no equivalent of this {rope['kind']} rope scaling")
    return options


def attention_fields(hf: dict[str, Any]) -> dict[str, Any]:
    if hf["model_type"] == "deepseek_v3":
        rope = rope_settings(hf)
        yarn = ("original_max_position_embeddings", "beta_fast", "beta_slow", "mscale", "mscale_all_dim")
        return {
            **{name: hf[name] for name in ("q_lora_rank", "kv_lora_rank", "v_head_dim")},
            **{name: rope[name] for name in yarn if name in rope},
            "qk_head_dim": hf["qk_nope_head_dim"],
            "qk_pos_emb_head_dim": hf["qk_rope_head_dim"],
            "rope_type": "yarn" if rope["kind"] == "yarn" else "rope",
            "rotary_base": rope["rope_theta"],
            "rotary_scaling_factor": rope.get("factor", 1.0),
        }
    fields = {"num_query_groups": hf.get("num_key_value_heads"), "kv_channels": hf.get("head_dim")}
    if hf.get("sliding_window") and hf.get("use_sliding_window", True):
        fields["window_size"] = (hf["sliding_window"] - 1, 0)
        if hf.get("layer_types"):
            fields["window_attn_skip_freq"] = [int(kind == "sliding_attention") for kind in hf["layer_types"]]
    if hf.get("query_pre_attn_scalar"):
        fields["softmax_scale"] = hf["query_pre_attn_scalar"] ** -0.5
    return fields


def expert_fields(hf: dict[str, Any]) -> dict[str, Any]:
    experts = hf.get("num_local_experts") or hf.get("num_experts") or hf.get("n_routed_experts")
    if not experts:
        return {}
    layers = range(hf["num_hidden_layers"])
    fields = {"num_moe_experts": experts, "moe_router_topk": hf["num_experts_per_tok"]}
    fields |= {"moe_ffn_hidden_size": hf.get("moe_intermediate_size"), "moe_router_load_balancing_type": "none"}
    if hf["model_type"] == "qwen3_moe":
        pattern = [int((i + 1) % hf["decoder_sparse_step"] == 0 and i not in hf["mlp_only_layers"]) for i in layers]
        fields |= {"moe_layer_freq": 1 if all(pattern) else pattern, "moe_router_pre_softmax": not hf["norm_topk_prob"]}
    if hf["model_type"] == "deepseek_v3":
        fields |= {
            "moe_layer_freq": [int(layer >= hf["first_k_dense_replace"]) for layer in layers],
            "moe_shared_expert_intermediate_size": hf["n_shared_experts"] * hf["moe_intermediate_size"],
            "moe_router_score_function": "sigmoid",
            "moe_router_enable_expert_bias": True,
            "moe_router_num_groups": hf["n_group"],
            "moe_router_group_topk": hf["topk_group"],
            "moe_router_topk_scaling_factor": hf["routed_scaling_factor"],
        }
    return fields


def build(hf: dict[str, Any], padded_vocab: int, local: bool = False, chunk: int | None = None, **settings) -> GPTModel:
    """With Transformer Engine's names unless `local`. `chunk` is a virtual stage, and `settings` are Core's."""
    family = hf["model_type"]
    fields = {
        "num_layers": hf["num_hidden_layers"],
        "hidden_size": hf["hidden_size"],
        "ffn_hidden_size": hf["intermediate_size"],
        "num_attention_heads": hf["num_attention_heads"],
        "normalization": "RMSNorm",
        "layernorm_epsilon": hf.get("rms_norm_eps") or hf["norm_eps"],
        "gated_linear_unit": True,
        "activation_func": F.silu,
        "add_bias_linear": bool(hf.get("mlp_bias")),
        "add_qkv_bias": bool(hf.get("attention_bias")),
        "tensor_model_parallel_size": groups.get_tensor_model_parallel_world_size(),
        "pipeline_model_parallel_size": groups.get_pipeline_model_parallel_world_size(),
        "expert_model_parallel_size": groups.get_expert_model_parallel_world_size(),
        "pipeline_dtype": torch.float32,
        "use_cpu_initialization": True,
        "perform_initialization": False,
    }
    fields |= FAMILIES[family] | attention_fields(hf) | expert_fields(hf) | settings
    config = (MLATransformerConfig if family == "deepseek_v3" else TransformerConfig)(**fields)
    config.attn_logit_softcapping = hf.get("attn_logit_softcapping")
    block = get_gpt_decoder_block_spec(config, not local, config.normalization, vp_stage=chunk)
    for layer in block.layer_specs:
        if family in ("gemma2", "gemma3_text"):
            layer.submodules.self_attention.submodules.linear_proj = engine.LinearThenNorm
            layer.submodules.mlp.submodules.linear_fc2 = engine.LinearThenNorm
    chunks = config.virtual_pipeline_model_parallel_size
    model = GPTModel(
        config,
        block,
        vocab_size=padded_vocab,
        max_sequence_length=hf["max_position_embeddings"],
        pre_process=groups.is_pipeline_first_stage() and not chunk,
        post_process=groups.is_pipeline_last_stage() and (not chunks or chunk == chunks - 1),
        parallel_output=False,
        share_embeddings_and_output_weights=hf.get("tie_word_embeddings", family.startswith(("gemma", "gpt2"))),
        vp_stage=chunk,
        **rope_options(hf),
    )
    if family.startswith("gemma"):
        add_gemmas_arithmetic(model, hf)
    return model.eval()


def add_gemmas_arithmetic(model: GPTModel, hf: dict[str, Any]) -> None:
    """What NeMo and Bridge add to Core at run time."""
    if model.pre_process:
        model.embedding.register_forward_hook(lambda _module, _input, out: out * hf["hidden_size"] ** 0.5)
    if model.post_process and (cap := hf.get("final_logit_softcapping")):
        model.output_layer.register_forward_hook(lambda _module, _input, out: (torch.tanh(out[0] / cap) * cap, out[1]))
    if hf["model_type"] == "gemma3_text":
        base = hf["rope_parameters"]["sliding_attention"]["rope_theta"]
        local = RotaryEmbedding(hf["head_dim"], 1.0, rotary_base=base, use_cpu_initialization=True)

        def use_local_rope(_module, inputs, options):
            return inputs, options | {"rotary_pos_emb": local(len(inputs[0]))}

        for layer in model.decoder.layers:
            if hf["layer_types"][layer.layer_number - 1] == "sliding_attention":
                layer.self_attention.register_forward_pre_hook(use_local_rope, with_kwargs=True)


@torch.no_grad()
def forward(model: GPTModel, ids: list[int]) -> torch.Tensor | None:
    """Pass the ids down the pipeline; the last stage returns logits[position, padded vocabulary]."""
    if not model.pre_process:
        hidden = torch.empty(len(ids), 1, model.config.hidden_size)
        torch.distributed.recv(hidden, groups.get_pipeline_model_parallel_prev_rank())
        model.set_input_tensor(hidden)
    positions = torch.arange(len(ids))
    out = model(torch.tensor([ids]), positions[None], (positions[:, None] < positions)[None, None])
    if model.post_process:
        return out[0]
    torch.distributed.send(out.contiguous(), groups.get_pipeline_model_parallel_next_rank())
    return None
