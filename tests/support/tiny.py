"""A tiny random model of any architecture in transformers, made by shrinking its default config."""

import torch
import transformers
from transformers.models.auto import modeling_auto

CAUSAL = sorted(modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
LAYERS, EXPERTS, VOCABULARY = 8, 8, 128
MOST_PARAMETERS = 20_000_000

SIZES_BY_NAME = [
    (LAYERS, "num_hidden_layers n_layer n_layers num_layers num_decoder_layers num_encoder_layers encoder_layers "
    "decoder_layers num_blocks"),
    (EXPERTS, "num_experts num_local_experts n_routed_experts moe_num_experts"),
    (VOCABULARY, "vocab_size vocab_size_per_layer_input unpadded_vocab_size max_position_embeddings n_positions "
    "max_seq_len max_target_positions context_length ngram_vocab_size_base"),
    (64, "hidden_size n_embd d_model emb_dim embed_dim embedding_dim embedding_size word_embed_proj_dim lru_width "
    "attention_hidden_size input_embedding_size output_embedding_size pooler_hidden_size ple_embed_dim dim"),
    (48, "intermediate_size ffn_dim n_inner d_ff dff ffn_hidden_size encoder_ffn_dim decoder_ffn_dim dim_ff d_inner "
    "intermediate_size_mlp dense_intermediate_size prefix_dense_intermediate_size feed_forward_size hidden_dim"),
    (24, "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size expert_ffn_hidden_size "
    "moe_shared_expert_intermediate_size expert_intermediate_size q_lora_rank kv_lora_rank o_lora_rank"),
    (16, "head_dim v_head_dim d_kv d_head dim_head kv_channels global_head_dim swa_head_dim index_head_dim "
    "linear_key_head_dim linear_value_head_dim linear_head_dim mamba_d_head mamba_head_dim attention_head_dim "
    "attention_head_size mamba_chunk_size chunk_size laurel_rank adapter_rank router_hidden_size"),
    (8, "qk_rope_head_dim qk_nope_head_dim rotary_dim hidden_size_per_layer_input mamba_d_state state_size "
    "ssm_state_size mamba_n_heads mamba_num_heads n_mamba_heads mamba_dt_rank time_step_rank"),
    (4, "num_attention_heads num_key_value_heads n_head n_heads num_heads attention_heads encoder_attention_heads "
    "decoder_attention_heads num_encoder_attention_heads num_decoder_attention_heads kv_n_heads num_kv_heads "
    "linear_num_key_heads linear_num_value_heads linear_num_heads index_n_heads swa_num_attention_heads "
    "swa_num_key_value_heads sliding_window sliding_window_size attention_chunk_size window_size "
    "attention_window_size"),
    (2, "num_experts_per_tok num_experts_per_token moe_topk moe_top_k moe_k top_k_experts n_group num_expert_group "
    "zero_expert_num o_groups n_groups num_kv_shared_layers"),
    (1, "topk_group"),
]  # fmt: skip
SIZES = {name: size for size, names in SIZES_BY_NAME for name in names.split()}
TOWER_SIZES = {"num_hidden_layers": 2, "depth": 2, "num_layers": 2, "conf_num_hidden_layers": 2, "num_blocks": 2}
LATENT_ATTENTION = {"head_dim": None, "qk_head_dim": None}
# What shrinking by name does not get right, or leaves switched off. None leaves a field to its default.
ROPE = {"rope_type": "default", "rope_theta": 1e4}
HYBRID = ["linear_attention", "full_attention"] * 4
ROUTED = {"num_experts_per_tok": 2, "n_routed_experts": EXPERTS, "n_shared_experts": 1, "first_k_dense_replace": 1}
INDEXED = {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 16, "indexer_budget": 8}
SHARED_BLOCKS = {"attention_hidden_size": 128, "attention_head_dim": 32, "n_mamba_heads": 2}
EXCEPTIONS = {
    "bamba": {"attn_layer_indices": [1, 4, 7]},
    "blenderbot": {"num_hidden_layers": None},
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "deepseek_v2": ROUTED,
    "dots1": ROUTED,
    "falcon_h1": {"mamba_d_ssm": 128},
    "gemma3n_text": {"intermediate_size": [48, 40] * 4, "activation_sparsity_pattern": [0.95] * 3 + [0.0] * 5},
    "gpt_neo": {"attention_types": [[["global", "local"], 4]]},
    "granitemoehybrid": {"layer_types": HYBRID},
    "hrm_text": {"num_layers_per_stack": None},
    "hunyuan_v1_dense": {"head_dim": 16},
    "hunyuan_v1_moe": {"head_dim": 16},
    "kolibri1_1": {"index_num_heads": 1, "num_key_value_heads": 2},
    "lfm2": {"full_attn_idxs": [1, 4, 7]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 4},
    "longcat_flash": {"num_hidden_layers": None, "head_dim": 8},
    "mamba2": {"num_heads": 8},
    "ministral": {"head_dim": 16},
    "nemotron": {"num_key_value_heads": 2},
    "nemotron_h": {"hybrid_override_pattern": "M*E-ME*E", "num_hidden_layers": None},
    "qwen2": {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 2},
    "qwen3_moe": {"mlp_only_layers": [1], "decoder_sparse_step": 2},
    "qwen4_exp_text": INDEXED | {"indexer_compress_ratio": 2},
    "reformer": {"axial_pos_embds_dim": [32, 32], "attn_layers": ["local"] * LAYERS, "is_decoder": True},
    "xlstm": {"hidden_size": 128, "embedding_dim": 128, "num_heads": 2},
    "xmod": {"default_language": "en_XX"},
    "zamba": SHARED_BLOCKS | {"attn_layer_period": 3, "attn_layer_offset": 1},
    "zamba2": SHARED_BLOCKS | {"layers_block_type": ["mamba", "hybrid"] * 4},
    "zaya": {"num_experts_per_tok": 1},
    "dory": {"n_input_layers": 2, "n_output_layers": 2},
    "inkling2_loop_text": {"loop_layer_index_start": 2, "loop_layer_index_end": 4, "n_layers_per_attn_res_block": 2},
    "esm": {"vocab_size": VOCABULARY, "pad_token_id": 1},
    "qwen2_vl_text": {"rope_parameters": {"rope_type": "default", "mrope_section": [2, 3, 3]}},
    "dots3_note_text": {"swa_q_lora_rank": 24, "swa_kv_lora_rank": 24},
    "cohere_compass_text": {"rope_parameters": {"sliding_attention": ROPE, "full_attention": ROPE}},
    "mimo_v2_flash": {"num_key_value_heads": 2},
    "mllama_text_model": {"cross_attention_layers": [1, 5]},
    "whisper": {"max_source_positions": 8, "num_mel_bins": 4},
}


def tiny_fields(config, tower=False):
    fields = {}
    for name, value in config.to_dict().items():
        part = vars(config).get(name)
        if isinstance(part, transformers.PreTrainedConfig):
            fields[name] = tiny_fields(part, tower or "vision" in name or "audio" in name)
            fields[name] |= {"model_type": part.model_type} if part.model_type else {}
        elif name in SIZES and type(value) is int and value > 0:
            fields[name] = (SIZES | TOWER_SIZES if tower else SIZES)[name]
        elif name in TOWER_SIZES and tower:
            fields[name] = TOWER_SIZES[name]
        elif name.endswith(("token_id", "token_index")) and value and (isinstance(value, list) or value >= VOCABULARY):
            fields[name] = VOCABULARY - 1
    if "qk_rope_head_dim" in fields:
        fields |= LATENT_ATTENTION
    fields |= EXCEPTIONS.get(config.model_type, {})
    return {name: value for name, value in fields.items() if value is not None}


def tiny_config(model_type, **fields):
    kind = transformers.CONFIG_MAPPING[model_type]
    small = tiny_fields(kind()) | fields
    if model_type in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES and model_type in CAUSAL:
        small.setdefault("is_decoder", True)
    return kind(**small)


@torch.no_grad()
def save_tiny(model_type, folder, auto_class=transformers.AutoModelForCausalLM, fields=None, **saving):
    """Every parameter is random, and so is every router's bias."""
    with torch.device("meta"):
        size = auto_class.from_config(tiny_config(model_type, **fields or {})).num_parameters()
    if size > MOST_PARAMETERS:
        raise ValueError(f"it still has {size} parameters")
    torch.manual_seed(0)
    model = auto_class.from_config(tiny_config(model_type, **fields or {}), dtype=torch.float32)
    biases = [buffer for name, buffer in model.named_buffers() if name.endswith("_bias") and buffer.dim() == 1]
    for weight in (*model.parameters(), *biases):
        if weight.is_floating_point():
            weight.add_(torch.randn_like(weight), alpha=0.05)
    model.save_pretrained(folder, **saving)
    return folder
