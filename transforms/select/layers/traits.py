"""What transformers' code does with a layer's position, where neither the config nor the tensors show it.

Each table holds model types. `make sweep` checks them against the installed transformers.
"""

import re


def _types(names: str) -> frozenset[str]:
    return frozenset(names.split())


NEVER_CUT = {
    "albert": "its layers share their weights",
    "dory": "it runs some of its layers in a loop",
    "esmc": "it scales every layer by the number of layers",
    "funnel": "it pools between its blocks of layers",
    "hrm_text": "it runs two stacks of layers in nested loops",
    "inkling2_loop_text": "it runs some of its layers in a loop",
    "minimax": "the decay of its linear attention depends on the number of layers",
    "neomme": "the number of layers decides which of them get value embeddings",
}
PREFIX_ONLY = {
    "beam": "it scales each residual by the layer's number",
    "diffllama": "its attention depends on the layer's number",
    "inkling2_text": "its layers attend to the blocks of layers before them",
    "kolibri1_1": "its layers use the indexes of earlier ones",
    "pegasus_x": "it staggers the blocks of every other layer",
    "rwkv": "it halves its activations every few layers",
    "zamba": "its layers share the weights of the first hybrid one",
    "zamba2": "its layers take turns with shared weights",
}
# Layer 0 is built differently.
FIRST_STAYS = _types("deberta-v2 modernbert modernbert-decoder ultrabert zaya")
# Only the last layer has this bias, so a layer that becomes the last gets one of zeros.
BIAS_OF_LAST = {"gpt_neox_japanese": ".attention.dense_bias"}
# transformers gives the last layer full attention, whatever the config says.
ENDS_ON_FULL_ATTENTION = _types("diffusion_gemma_text embedding_gemma2_text gemma4_text gemma4_unified_text")
# Hybrids that transformers refuses unless they have layers of both kinds.
NEEDS_BOTH_KINDS = _types("olmo_hybrid")
# Where a hybrid's config does not say, one layer in so many has attention.
ATTENTION_INTERVALS = dict.fromkeys(
    _types("qwen3_next qwen3_5_text qwen3_5_moe_text qwen4_text qwen4_exp_text qwen4_moe_text"), 4
)
# num_hidden_layers counts the two halves of each layer.
COUNTS_HALVES = _types("longcat_flash")

# Numbered lists outside the layers, with the number of the layer that their first entry belongs to.
COMPANION_LISTS = {"attn_res.attn_queries.": 1, "attn_res.mlp_queries.": 0}
# Tensors outside the layers that have a block for each, and the axis on which the blocks lie.
BLOCK_PER_LAYER = {"embed_tokens_per_layer": 1, "per_layer_model_projection": 0, "contact_head.regression": 1}
# What layer 0 holds for the whole stack.
HELD_BY_FIRST = re.compile(r"relative_attention_bias\.")
# Zamba2's shared blocks hold an adapter for each hybrid layer.
ADAPTER_OF_HYBRID = re.compile(r"_adapter_list\.(\d+)\.")

# Fields that transformers fills in when they are absent, in a way that tells one layer from another.
IMPLIED = {
    "layer_types": _types(
        "afmoe bailing_hybrid cohere2 cohere2_moe cohere_compass_text cwm deepseek_v4 dots3_note_text ergo exaone4 "
        "exaone_moe gemma2 gemma3_text glm5_next_text gpt_oss granite_swa granitemoe_swa inkling_text kimi_linear "
        "kolibri1 lara_mini lfm3 llama4_text mimo_v2_flash modernbert modernbert-decoder olmo3 qwen3_5_moe_text "
        "qwen3_5_text qwen3_next qwen4_exp_text qwen4_moe_text qwen4_text t5_gemma_module t5gemma2_decoder "
        "t5gemma2_text ultrabert vaultgemma"
    ),
    "mlp_layer_types": _types(
        "axk1 axk2 bailing_hybrid deepseek_v32 deepseek_v4 dots3_note_text ergo ernie4_5_vl_moe_text exaone_moe "
        "glm4_moe_lite glm_moe_dsa hy_v3 hy_v4 hy_v4_vl_text kimi_linear laguna mimo_v2_flash minicpm5_moe "
        "mistral_large4_text step3p5 unlimited_ocr_text"
    ),
    "first_k_dense_replace": _types("deepseek_v3 glm4_moe glm4v_moe_text param2moe sarvam_mla sarvam_moe"),
    "num_dense_layers": _types("afmoe lfm2_moe"),
    "moe_layer_start_index": _types("ernie4_5_moe"),
    "mlp_only_layers": _types("flint"),
    "indexer_types": _types("glm5_next_text glm_moe_dsa hy_v4 hy_v4_vl_text mistral_large4_text"),
    "no_rope_layers": _types("llama4_text mistral_large4_text smollm3"),
    "moe_layers": _types("llama4_text"),
    "block_types": _types("recurrent_gemma"),
    "expert_layer_period": _types("jamba"),
    "expert_layer_offset": _types("jamba"),
}
# The same, under use_sliding_window.
IMPLIED_BY_SLIDING = {"qwen2_moe": ["layer_types"], "qwen2": ["max_window_layers"], "qwen3": ["max_window_layers"]}
# The same, where even the first layers would change with the count, or might be left without attention.
IMPLIED_BY_COUNT = {
    "layer_types": ENDS_ON_FULL_ATTENTION
    | _types("beam flint gemma3n_text kolibri1_1 muse_glimmer_text muse_spark_text olmo_hybrid"),
    "mlp_layer_types": _types("beam glm5_next_text"),
    "layer_rope_theta": _types("muse_glimmer_text muse_spark_text"),
    "layers_block_type": _types("zamba zamba2"),
    "activation_sparsity_pattern": _types("gemma3n_text"),
    "num_kv_shared_layers": _types("gemma3n_text"),
    "cross_attention_layers": _types("mllama_text_model"),
    "index_layers": _types("kolibri1_1"),
    "attention_types": _types("gpt_neo"),
    "scale_depth": _types("minicpm3"),
    "attn_layer_period": _types("jamba"),
    "attn_layer_offset": _types("jamba"),
}
