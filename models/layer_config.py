"""Making a Hugging Face config follow a cut of its layers. A field that may depend on depth is handled or refused."""

import re

from ..errors import BadInputError
from .architecture import Config

COUNTS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers")
TEXT_CONFIGS = ("text_config", "llm_config", "language_config")
PREDICTION_COUNTS = ("num_nextn_predict_layers", "num_mtp_layers", "mtp_num_hidden_layers")
ONE_PER_LAYER = (
    "layer_types",
    "mlp_layer_types",
    "no_rope_layers",
    "layers_block_type",
    "hybrid_override_pattern",
    "layer_rope_theta",
    "num_attention_heads_per_layer",
)
LAYER_NUMBERS = ("mlp_only_layers", "moe_layers", "cross_attention_layers", "attn_layer_indices", "full_attn_idxs")
LEADING_COUNTS = ("first_k_dense_replace", "num_dense_layers", "num_hash_layers", "max_window_layers")
NOT_FOLLOWED = (
    "is_encoder_decoder",
    "num_kv_shared_layers",
    "hidden_size_per_layer_input",
    "kv_source_layers",
    "index_layers",
    "index_topk_pattern",
    "num_mem_blocks",
    "hybrid_layer_ids",
    "per_layer_config",
    "attention_types",
    "linear_attn_config",
    "ple_layer_ids",
    "compress_ratios",
    "moe_layer_end_index",
    "scale_depth",
    "use_weighted_layer_sum",
    "out_features",
    "out_indices",
)
DEPTH_DEPENDENT_MODELS = ("minicpm3", "minimax", "gemma4_text", "esm", "gpt_neox_japanese")
LOOKS_LIKE_A_COUNT = re.compile(r"(num|n)_(hidden_)?blocks?|depth")
KINDS_OF_LAYER = ("layer_types", "layers_block_type", "block_types")
WITHOUT_ATTENTION = ("linear_attention", "mamba", "recurrent", "conv", "mlp", "moe")
LISTS_OF_OTHER_THINGS = ("architectures", "eos_token_id", "bos_token_id", "pad_token_id", "block_types")


def layer_count(config: Config) -> int:
    counts = {repr(part[name]): part[name] for part in _language_parts(config) for name in COUNTS if name in part}
    match list(counts.values()):
        case [int(count)]:
            return count
        case []:
            raise BadInputError(f"--layers cannot cut this model: its config has none of {', '.join(COUNTS)}.")
    raise BadInputError(f"--layers cannot cut this model: its config counts its layers as {' and '.join(counts)}.")


def stated_layer_count(config: Config) -> int | None:
    try:
        return layer_count(config)
    except BadInputError:
        return None


def prediction_layers(config: Config) -> int:
    """How many multi-token prediction layers may follow the counted ones."""
    stated = [part[name] or 0 for part in _language_parts(config) for name in PREDICTION_COUNTS if name in part]
    if not all(isinstance(count, int) for count in stated):
        raise BadInputError(f"The config's {' or '.join(PREDICTION_COUNTS)} must be a whole number.")
    return max(stated, default=int(config.get("model_type") == "deepseek_v3"))


def cut(config: Config, kept: list[int]) -> Config:
    count = layer_count(config)
    nested = {name: _cut_part(config[name], count, kept) for name in TEXT_CONFIGS if isinstance(config.get(name), dict)}
    return _cut_part(config, count, kept) | nested


def with_layer_count(config: Config, count: int) -> Config:
    """A nested config leaves out each value that equals its default, the layer count included."""
    nested = next((name for name in TEXT_CONFIGS if isinstance(config.get(name), dict)), None)
    if not nested or any(name in part for part in _language_parts(config) for name in COUNTS):
        return config
    return config | {nested: config[nested] | {COUNTS[0]: count}}


def first_attention_layer(config: Config) -> int:
    """In a hybrid model, the layers before this one have no attention."""
    for part in _language_parts(config):
        for kinds in (part[name] for name in KINDS_OF_LAYER if isinstance(part.get(name), list)):
            return next((layer for layer, kind in enumerate(kinds) if kind not in WITHOUT_ATTENTION), 0)
        if isinstance(offset := part.get("attn_layer_offset"), int):
            return offset
    return 0


def _language_parts(config: Config) -> list[Config]:
    return [config, *(config[name] for name in TEXT_CONFIGS if isinstance(config.get(name), dict))]


def _cut_part(config: Config, count: int, kept: list[int]) -> Config:
    if config.get("model_type") in DEPTH_DEPENDENT_MODELS:
        raise _cannot_follow("model_type")
    result = dict(config)
    if config.get("model_type") == "deepseek_v3":
        result["num_nextn_predict_layers"] = 0  # absent would mean 1
    for name, value in config.items():
        if name in COUNTS:
            result[name] = len(kept)
        elif name in PREDICTION_COUNTS:
            result[name] = 0
        elif not value or name in LISTS_OF_OTHER_THINGS:
            continue
        elif name in ONE_PER_LAYER and isinstance(value, list | str) and len(value) >= count:
            picked = [value[layer] for layer in kept]
            result[name] = "".join(picked) if isinstance(value, str) else picked
        elif name in LAYER_NUMBERS and isinstance(value, list):
            result[name] = [kept.index(layer) for layer in value if layer in kept]
        elif name in LEADING_COUNTS and isinstance(value, int):
            result[name] = sum(layer < value for layer in kept)
        elif name in (*NOT_FOLLOWED, *ONE_PER_LAYER) or _may_follow_depth(name, value, count):
            raise _cannot_follow(name)
    return result


def _may_follow_depth(name: str, value: object, count: int) -> bool:
    return (
        len(value) == count if isinstance(value, list) else value == count and bool(LOOKS_LIKE_A_COUNT.fullmatch(name))
    )


def _cannot_follow(name: str) -> BadInputError:
    return BadInputError(
        f"--layers cannot cut this model: going by its config's {name}, more than the layers depends on its depth."
    )
