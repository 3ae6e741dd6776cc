"""The Megatron-LM command line that builds the model of a checkpoint's args."""

import shlex
from itertools import groupby
from typing import Any

from ....families.common.family import Family
from ....families.common.frameworks import Fields
from ..blocks.latent_attention import YARN_DEFAULTS

SWITCHES = (
    *("ckpt_format", "transformer_impl", "tensor_model_parallel_size", "pipeline_model_parallel_size"),
    *("decoder_first_pipeline_num_layers", "decoder_last_pipeline_num_layers", "bf16", "fp16"),
    *("num_layers", "hidden_size", "ffn_hidden_size", "num_attention_heads", "kv_channels", "group_query_attention"),
    *("max_position_embeddings", "position_embedding_type", "normalization", "norm_epsilon", "apply_layernorm_1p"),
    *("swiglu", "squared_relu", "add_qkv_bias", "qk_layernorm", "window_size", "window_attn_skip_freq"),
    *("untie_embeddings_and_output_weights", "make_vocab_size_divisible_by"),
)
ROPE = ("rotary_base", "rotary_percent", "rotary_interleaved", "rotary_seq_len_interpolation_factor")
EXPERTS = (
    *("num_experts", "expert_model_parallel_size", "moe_layer_freq", "moe_ffn_hidden_size", "moe_grouped_gemm"),
    *("moe_shared_expert_intermediate_size", "moe_router_topk", "moe_router_score_function", "moe_router_pre_softmax"),
    *("moe_router_enable_expert_bias", "moe_router_num_groups", "moe_router_group_topk"),
    *("moe_router_topk_scaling_factor", "moe_router_dtype"),
)
LATENT = (
    *("multi_latent_attention", "q_lora_rank", "kv_lora_rank", "qk_head_dim", "qk_pos_emb_head_dim", "v_head_dim"),
    *("rope_type", "rotary_scaling_factor", "mscale", "mscale_all_dim"),
)
INTEGER_FLAGS = ("rotary_base", "rotary_seq_len_interpolation_factor")
WITHOUT_FLAG = ("original_max_position_embeddings", "beta_fast", "beta_slow")


def beyond_flags(family: Family, args: Fields) -> str | None:
    """Why no command line of Megatron-LM builds this model."""
    title = family.title
    if lacking := family.megatron.beyond_flags:
        return f"Megatron-LM cannot express {title}: it has no flag for {lacking}"
    if family.megatron.is_hybrid or args.get("softmax_type"):
        return f"ckptflow knows no flags of Megatron-LM for {title}"
    if args["position_embedding_type"] == "yarn":
        return f"Megatron-LM cannot express this {title} model: it has no flag for YaRN outside latent attention"
    if unusual := [name for name in WITHOUT_FLAG if args.get(name, YARN_DEFAULTS[name]) != YARN_DEFAULTS[name]]:
        return f"Megatron-LM cannot express this {title} model: it has no flag for YaRN's {' or '.join(unusual)}"
    return None


def model_flags(args: Fields) -> list[str]:
    """All of them, since `--use-checkpoint-args` restores only some, and not the same ones in every version."""
    names = [*SWITCHES, *(["num_query_groups"] if args["group_query_attention"] else [])]
    names += ROPE if args["position_embedding_type"] == "rope" else ()
    names += ["use_rope_scaling", "rope_scaling_factor"] if args["use_rope_scaling"] else []
    names += EXPERTS if args["num_experts"] else ()
    names += LATENT if args.get("multi_latent_attention") else ()
    values = {name: args.get(name) for name in names} | {
        "disable_bias_linear": not args["add_bias_linear"],
        "no_bias_gelu_fusion": args.get("bias_gelu_fusion") is False,
        "no_rope_fusion": args["rotary_interleaved"] or args.get("rope_type") == "rope",
        "sequence_parallel": bool(args["num_experts"]) and args["tensor_model_parallel_size"] > 1,
    }
    return [f"--{name.replace('_', '-')}{_spelled(value)}" for name, value in values.items() if value]


def flag_warnings(args: Fields) -> tuple[str, ...]:
    found = [
        f"{name} is {args[name]}, but Megatron-LM's flag for it takes only whole numbers. Pass it to GPTModel in code."
        for name in INTEGER_FLAGS
        if isinstance(args[name], float)
    ]
    if args["rotary_seq_len_interpolation_factor"] or (args["use_rope_scaling"] and args["rope_scaling_factor"] != 8):
        found.append("Megatron-LM 0.16 accepts the flag for the rope factor, and ignores it. Use a later release.")
    return tuple(found)


def _spelled(value: Any) -> str:
    if isinstance(value, list):
        return ' "' + "+".join(f"[{mark}]*{len(list(run))}" for mark, run in groupby(value)) + '"'
    if isinstance(value, tuple):
        return " " + ",".join(map(str, value))
    return "" if value is True else f" {shlex.quote(str(value))}"
