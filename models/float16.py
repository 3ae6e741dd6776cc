"""The tensors that transformers keeps in float32 when it loads a model in float16. `make sweep` checks this table."""

import re
from collections.abc import Iterator

from .architecture import Config

ROUTER = r"gate\.weight|e_score_correction_bias|expert_bias"
KEPT_BY_TYPES = {
    "afmoe gpt_oss": "norm",
    "apertus1p5": "audio_tokenizer|vision_tokenizer",
    "axk1 beam deepseek_ocr2 deepseek_v2 deepseek_v3 dots1 dots3_note_text ernie4_5_moe ernie4_5_vl_moe exaone_moe "
    "glm4_moe glm4_moe_lite glm4v_moe hy_v3 mimo_v2_flash minicpm5_moe nemotron_h solar_open unlimited_ocr": ROUTER,
    "axk2 deepseek_v32 glm_moe_dsa mistral_large4": rf"{ROUTER}|indexer\.weights_proj",
    "bailing_hybrid": f"{ROUTER}|A_log|conv1d|dt_bias",
    "blip-2": "qformer|query_tokens",
    "deepseek_v4": r"hc_|sink|\.ape|position_bias|norm|gate\.bias|compressor\.|weights_proj",
    "ergo": r"residual\.scale|gate_kernel|embed|norm|router",
    "flint": f"{ROUTER}|sinks|softmax_offset",
    "glm5_next": rf"{ROUTER}|A_log|conv1d|dt_bias|hc.*(base|scale)",
    "hunyuan_v1_moe": r"gate\.wg",
    "hy_v4 hy_v4_vl": f"{ROUTER}|base|fn|scale|k_norm|lm_head|sink|weights_proj",
    "inkling_text": r"sconv|gate\.global_scale",
    "inkling2_text inkling2_loop_text": r"attn_res|mlp\.gate\.|sconv|convolution|controllers|cross_pass",
    "instructblip instructblipvideo": "query_tokens",
    "kimi_linear": f"{ROUTER}|dt_bias",
    "longcat_flash": r"classifier\.weight",
    "mt5 pop2piano t5 udop umt5": r"\.wo\.",
    "muse_spark": f"{ROUTER}|residual_gate",
    "olmo_hybrid zamba": "A_log",
    "param2moe sarvam_mla sarvam_moe": ROUTER,
    "reformer": r"position_embeddings\.weights",
    "xlnet": r"rel_attn\.(?!layer_norm)|mask_emb",
    "rwkv": "time_decay|time_first",
    "voxtral": "embed_positions",
}
KEPT = {model_type: names for types, names in KEPT_BY_TYPES.items() for model_type in types.split()}


def too_fine_for_float16(config: Config) -> re.Pattern[str] | None:
    """A pattern to search tensor names with."""
    patterns = [KEPT[model_type] for model_type in model_types(config) if model_type in KEPT]
    return re.compile("|".join(patterns)) if patterns else None


def model_types(config: Config) -> Iterator[str]:
    yield str(config.get("model_type"))
    for value in config.values():
        if isinstance(value, dict):
            yield from model_types(value)
