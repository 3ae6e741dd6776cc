"""Build Megatron-Core's GPTModel from a Hugging Face config, and run it."""

from typing import Any

import torch
import torch.nn.functional as F
from megatron.core import parallel_state as groups
from megatron.core.activations import squared_relu
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules, get_num_layers_to_build

FAMILIES = ("llama", "mistral", "mixtral", "qwen2", "qwen3", "gemma", "nemotron")


class Norm(torch.nn.Module):
    """Stands in for Transformer Engine's norm; Core's CPU norm has no zero-centred gain."""

    def __init__(self, config: TransformerConfig, hidden_size: int, eps: float) -> None:
        super().__init__()
        self.eps, self.offset = eps, float(config.layernorm_zero_centered_gamma)
        self.weight = torch.nn.Parameter(torch.empty(hidden_size))
        self.bias = torch.nn.Parameter(torch.empty(hidden_size)) if config.normalization == "LayerNorm" else None

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if self.bias is None:
            return F.rms_norm(x, self.weight.shape, self.weight + self.offset, self.eps)
        return F.layer_norm(x, self.weight.shape, self.weight + self.offset, self.bias, self.eps)


def rope_options(hf: dict[str, Any]) -> dict[str, Any]:
    rope = hf | (hf.get("rope_scaling") or {}) | (hf.get("rope_parameters") or {})
    kind = rope.get("rope_type") or rope.get("type") or "default"
    options = {"rotary_base": rope.get("rope_theta", 10000), "rotary_percent": rope.get("partial_rotary_factor", 1.0)}
    fixed = [rope.get(key) for key in ("low_freq_factor", "high_freq_factor", "original_max_position_embeddings")]
    if kind == "llama3" and fixed == [1, 4, 8192]:
        return options | {"rope_scaling": True, "rope_scaling_factor": rope["factor"]}
    if kind == "linear":
        return options | {"seq_len_interpolation_factor": rope["factor"]}
    if kind != "default":
        raise ValueError(f"GPTModel has no equivalent of this {kind} rope scaling")
    return options


def build(hf: dict[str, Any], padded_vocab: int) -> GPTModel:
    family, experts = hf["model_type"], hf.get("num_local_experts")
    if family not in FAMILIES:
        raise ValueError(f"model_type {family} is not one of {FAMILIES}")
    activation = {"gemma": lambda x: F.gelu(x, approximate="tanh"), "nemotron": squared_relu}.get(family, F.silu)
    window = hf.get("sliding_window") if family in ("mistral", "mixtral") else None
    config = TransformerConfig(
        num_layers=hf["num_hidden_layers"],
        hidden_size=hf["hidden_size"],
        ffn_hidden_size=hf["intermediate_size"],
        num_attention_heads=hf["num_attention_heads"],
        num_query_groups=hf.get("num_key_value_heads"),
        kv_channels=hf.get("head_dim"),
        window_size=(window - 1, 0) if window else None,
        normalization="LayerNorm" if family == "nemotron" else "RMSNorm",
        layernorm_epsilon=hf.get("rms_norm_eps") or hf["norm_eps"],
        layernorm_zero_centered_gamma=family in ("gemma", "nemotron"),
        gated_linear_unit=family != "nemotron",
        activation_func=activation,
        add_bias_linear=bool(hf.get("mlp_bias")),
        add_qkv_bias=family == "qwen2" or bool(hf.get("attention_bias")),
        qk_layernorm=family == "qwen3",
        num_moe_experts=experts,
        moe_router_topk=hf.get("num_experts_per_tok", 2),
        moe_router_load_balancing_type="none",
        tensor_model_parallel_size=groups.get_tensor_model_parallel_world_size(),
        pipeline_model_parallel_size=groups.get_pipeline_model_parallel_world_size(),
        expert_model_parallel_size=groups.get_expert_model_parallel_world_size(),
        pipeline_dtype=torch.float32,
        use_cpu_initialization=True,
        perform_initialization=False,
    )
    layer = get_gpt_layer_local_spec(experts, qk_layernorm=config.qk_layernorm, normalization=config.normalization)
    layer.submodules.input_layernorm = layer.submodules.pre_mlp_layernorm = Norm
    if experts:  # as with Transformer Engine, where a norm before a router is not fused and keeps its name
        del layer.submodules.sharded_state_dict_keys_map["pre_mlp_layernorm."]
    model = GPTModel(
        config,
        TransformerBlockSubmodules([layer] * get_num_layers_to_build(config), layer_norm=Norm),
        vocab_size=padded_vocab,
        max_sequence_length=hf["max_position_embeddings"],
        pre_process=groups.is_pipeline_first_stage(),
        post_process=groups.is_pipeline_last_stage(),
        parallel_output=False,
        share_embeddings_and_output_weights=hf.get("tie_word_embeddings", family == "gemma"),
        position_embedding_type="rope",
        **rope_options(hf),
    )
    if family == "gemma" and model.pre_process:  # NeMo and Bridge scale at run time too
        model.embedding.register_forward_hook(lambda _module, _input, out: out * config.hidden_size**0.5)
    return model.eval()


@torch.no_grad()
def forward(model: GPTModel, ids: list[int]) -> torch.Tensor | None:
    """Pass the ids down the pipeline; the last stage returns logits[position, padded vocabulary]."""
    if not model.pre_process:
        hidden = torch.empty(len(ids), 1, model.config.hidden_size)
        torch.distributed.recv(hidden, groups.get_pipeline_model_parallel_prev_rank())
        model.set_input_tensor(hidden)
    positions = torch.arange(len(ids))
    distance = positions[:, None] - positions[None, :]
    reach = model.config.window_size[0] if model.config.window_size else len(ids)
    out = model(torch.tensor([ids]), positions[None], ((distance < 0) | (distance > reach))[None, None])
    if model.post_process:
        return out[0]
    torch.distributed.send(out.contiguous(), groups.get_pipeline_model_parallel_next_rank())
    return None
