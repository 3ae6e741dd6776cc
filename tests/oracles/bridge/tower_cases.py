"""The further vision-language cases of make_case.py: each one's class in transformers, and its config."""

from typing import Any


def configs(s: Any, dense: dict[str, Any]) -> dict[str, tuple[str, dict[str, Any]]]:
    """`s` has the sizes, and `dense` is the config of a Llama."""
    rope, half = dense["rope_parameters"], dict(dtype="bfloat16")
    marks = dict(image_token_id=96, video_token_id=97)
    widths = dict(hidden_size=s.vision, intermediate_size=s.vision + 12, patch_size=2)
    blocks = widths | dict(depth=2, num_heads=2, out_hidden_size=s.hidden)
    encoder = widths | dict(num_hidden_layers=2, num_attention_heads=2)
    sliding = dict(sliding_window=4, layer_types=["sliding_attention", "full_attention"])

    glm = dense | dict(moe_intermediate_size=s.expert, n_routed_experts=s.experts, num_experts_per_tok=2)
    glm |= marks  # where Bridge looks for them
    glm |= dict(routed_scaling_factor=2.5, use_qk_norm=False)
    glm |= dict(head_dim=128, rope_parameters=rope | dict(partial_rotary_factor=0.5, mrope_section=[8, 12, 12]))

    muse = dense | sliding | dict(layer_rope_theta=[rope["rope_theta"], 0], qk_scale_factor=1.5, post_norm_eps=1e-7)
    muse |= dict(output_multiplier=0.5, final_logit_softcapping=12.0)
    muse_outer = marks | dict(vision_config=encoder | dict(pos_emb_height=4, pos_emb_width=4))
    muse_outer |= dict(out_hidden_size=4 * s.vision, projector_hidden_size=20)
    spark = muse | dict(moe_intermediate_size=s.expert, moe_hidden_size=18, num_local_experts=s.experts)
    spark |= dict(num_experts_per_tok=2, routed_scaling_factor=2.5, residual_gate_temperature=0.4)
    audio = dict(patch_sizes=[2, 2], hidden_sizes=[4, 8], depths=[1, 1], num_hidden_layers=2, out_hidden_size=s.hidden)

    minimax = dense | half | dict(intermediate_size=s.expert, dense_intermediate_size=s.mlp, num_experts_per_tok=2)
    minimax |= dict(shared_intermediate_size=s.shared, num_local_experts=s.experts, mlp_layer_types=["dense", "sparse"])
    minimax |= dict(rotary_dim=s.head // 2, rope_parameters=rope | dict(partial_rotary_factor=0.5))
    minimax |= dict(index_n_heads=s.groups, index_head_dim=8, index_block_size=4)
    minimax |= dict(sparse_attention_config=dict(sparse_attention_freq=[0, 1]))

    gemma = {name: value for name, value in dense.items() if name != "rope_parameters"} | half | dict(vocab_size=128)
    gemma |= dict(
        num_hidden_layers=4, layer_types=sliding["layer_types"] * 2, sliding_window=4, global_head_dim=2 * s.head
    )
    gemma |= dict(vocab_size_per_layer_input=128, hidden_size_per_layer_input=6, final_logit_softcapping=30.0)
    sight = encoder | dict(num_key_value_heads=2, head_dim=8, position_embedding_size=16, use_clipped_linears=True)
    hearing = dict(
        hidden_size=8, num_hidden_layers=1, num_attention_heads=2, subsampling_conv_channels=[4, 4], output_proj_dims=12
    )

    qwen = dense | dict(
        linear_num_key_heads=s.key_heads, linear_num_value_heads=s.value_heads, hc_count=3, hc_lowrank=5
    )
    qwen |= dict(linear_key_head_dim=s.key, linear_value_head_dim=s.value, output_gate_type="sigmoid")
    qwen |= dict(moe_intermediate_size=s.expert, shared_expert_intermediate_size=s.shared, num_experts=s.experts)
    qwen |= dict(num_experts_per_tok=2, layer_types=["linear_attention", "full_attention"])
    qwen |= dict(indexer_n_heads=12, indexer_kv_heads=1, indexer_head_dim=8, indexer_budget=4, indexer_compress_ratio=2)
    qwen |= dict(ple_layer_ids=[1], ple_embed_dim=20, heads_per_ngram=2, ngram_vocab_size_base=3, eos_token_id=17)
    qwen |= dict(make_ngram_vocab_size_divisible_by=4)
    qwen |= dict(rope_parameters=rope | dict(partial_rotary_factor=0.5, mrope_section=[2, 1, 1]))
    return {
        "qwen4_exp_text": ("Qwen4ExpForCausalLM", qwen),
        "qwen4_exp": (
            "Qwen4ExpForConditionalGeneration",
            marks | dict(text_config=qwen, vision_config=blocks | dict(num_position_embeddings=16)),
        ),
        "gemma4_audio": (
            "Gemma4ForConditionalGeneration",
            half | marks | dict(text_config=gemma, vision_config=sight, audio_config=hearing, audio_token_id=98),
        ),
        "glm4v_moe": (
            "Glm4vMoeForConditionalGeneration",
            marks | dict(text_config=glm, vision_config=blocks | dict(image_size=8)),
        ),
        "exaone4_5": (
            "Exaone4_5_ForConditionalGeneration",
            marks
            | dict(
                text_config=dense | sliding | dict(model_type="exaone4", num_nextn_predict_layers=1, rms_norm_eps=1e-5)
            )
            | dict(vision_config=blocks | dict(num_heads=4, num_key_value_heads=2, fullatt_block_indexes=[1])),
        ),
        "muse_glimmer": ("MuseGlimmerForConditionalGeneration", muse_outer | dict(text_config=muse)),
        "muse_spark": (
            "MuseSparkForConditionalGeneration",
            muse_outer | dict(text_config=spark, audio_config=audio, audio_token_id=98),
        ),
        "minimax_m3_vl": (
            "MiniMaxM3SparseForConditionalGeneration",
            half
            | dict(text_config=minimax, vision_config=encoder | dict(hidden_size=24), projector_hidden_size=20)
            | dict(image_token_index=96, video_token_index=97),
        ),
    }
