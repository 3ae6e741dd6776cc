"""Making a Hugging Face config follow a cut of its layers. A field that may depend on depth is handled or refused."""

import re
from typing import Any

from ....hazards import Hazard
from ....model import Config, prediction
from ....model.config_parts import part_at, type_at, with_part
from ....model.tensor_names import TOWER
from ..implied import with_implied
from . import traits
from .cut import Cut, are_numbers, cannot_follow, is_period, select
from .kinds import check_kinds, check_traits, implied_fields
from .rules import HANDLERS, follow_joint_rules
from .stacks import COUNTS, Stack

ONE_PER_LAYER = re.compile(
    r"layer_types|mlp_layer_types|layers_block_type|hybrid_(override|layer)_pattern|no_rope_layers|layer_rope_theta"
    r"|indexer_types|index_topk_pattern|compress_ratios|activation_sparsity_pattern|att(n|ention)_layers|block_configs"
    r"|attn_type_list|attention_windows?|sliding_windows|is_moe_layer|moe_layer_freq|sparse_attention_freq|.*_per_layer|.*swiglu_limit.*"
)
# These are one value for all layers, or a list with one for each.
PER_LAYER_IF_LISTED = re.compile(
    r".*intermediate_size|num_(attention|key_value|query|kv)_heads|(ffn|qkv)_multipliers|rope_theta|sliding_window"
    r"|partial_rotary_factors|num_experts|num_shared_expert|moe_topk"
)
LAYER_NUMBERS = re.compile(
    r"(mlp_only|moe|cross_attention|rope_scaling|index)_layers|attn_layer_indices|full_attn_idxs|(hybrid|local)_layer_ids"
)
LAYER_NUMBERS_FROM_ONE = re.compile(r"kda_layers|full_attn_layers|ple_layer_ids")
LEADING_COUNTS = re.compile(
    r"first_k_dense_replace|num_(dense|hash)_layers|max_window_layers|num_dense_blocks|dense_mlp_idx"
    r"|moe_layer_start_index"
)
# Rules that hold where a layer's number plus one is a multiple, and the lists that override them.
EVERY_NTH = {
    "sliding_window_pattern": "layer_types",
    "_sliding_window_pattern": "layer_types",
    "prefix_dense_sliding_window_pattern": "layer_types",
    "full_attention_interval": "layer_types",
    "global_attn_every_n_layers": "layer_types",
    "global_attention_every_n_layers": "layer_types",
    "layer_group_size": "layer_types",
    "no_rope_layer_interval": "no_rope_layers",
    "interleave_moe_layer_step": "moe_layers",
    "index_topk_freq": "indexer_types",
    "moe_layer_interval": None,
}
OTHER_LISTS = re.compile(
    r"architectures|alignment_heads|(ssm|mlp)_multipliers|time_step_limit|bad_words_ids|(lang|axial_|mtp_|conv_|tdnn_|forced_).*"
    r"|.*(token|_section|label|vocab|patch|stride|grid).*"
)
OTHER_NUMBERS = re.compile(r"mtp_.*|.*(_size|_dim)|.*(token|norm|drop|scale|conv|feat|adapter|lstm|resample).*")
LOOKS_LIKE_NUMBERS = re.compile(r".*layer(s|_?(ids?|idxs?|indices|indexes|list|nums?|map))")
LOOKS_PERIODIC = re.compile(
    r".*(interval|period|every|(layer|sparse|moe|attn|attention)_(step|freq|frequency|pattern)).*"
)
LOOKS_LIKE_A_COUNT = re.compile(r"(num|n)_(hidden_)?blocks?|depth")
SETTINGS_GROUP = re.compile(r"(?!quantization|compression|per_layer|mtp|text).*(attn|attention|ffn|moe)_config")


def follow(config: Config, cut: Cut) -> Config:
    for at, (path, counts) in enumerate(cut.stack.parts.items()):
        part, model_type = part_at(config, path), type_at(config, path)
        is_own = at == 0
        if is_own:
            check_traits(model_type, part, cut)
            part = with_implied(config, path, implied_fields(model_type, part, cut))
            check_kinds(model_type, part, cut)
        edited = _follow_fields(part, cut, is_whole=is_own or bool(counts))
        edited |= dict.fromkeys(counts, len(cut.kept))
        if cut.loses_attention and (is_own or "use_cache" in part):
            edited["use_cache"] = False
        if model_type in traits.COUNTS_HALVES and COUNTS[0] in counts:
            edited[COUNTS[0]] *= 2
        is_implied = model_type in prediction.BY_DEFAULT and not any(name in part for name in prediction.COUNTS)
        if is_own and is_implied and cut.predictors is None:
            edited[prediction.COUNTS[0]] = 0
        config = with_part(config, path, edited)
    return config


def _follow_fields(part: Config, cut: Cut, *, is_whole: bool) -> Config:
    """Where the part only wraps the language model's config, it is not `is_whole`, and its lists are its own."""
    edited = dict(part)
    for name, value in part.items():
        if cut.predictors is not None and name in (*prediction.COUNTS, *prediction.LISTS):
            continue
        if name in prediction.COUNTS:
            edited[name] = value and 0
        elif name in prediction.LISTS:
            edited[name] = None
        elif name == "mtp_config" and isinstance(value, dict):
            edited[name] = {key: item and 0 if key in prediction.COUNTS else item for key, item in value.items()}
        elif not value or not _concerns(name, cut.stack):
            continue
        elif isinstance(value, dict) and SETTINGS_GROUP.fullmatch(name):
            edited[name] = _follow_fields(value, cut, is_whole=is_whole)
        elif not is_whole:
            _check_outer_field(name, value, cut)
        elif (changes := _follow_field(name, value, part, cut)) is not None:
            edited |= changes
            cut.tells_layers_apart = True
        else:
            edited |= _follow_unknown(name, value, cut)
    return follow_joint_rules(part, edited, cut) if is_whole else edited


def _concerns(name: str, stack: Stack) -> bool:
    """A config of two stacks names each one's fields after it."""
    if stack.is_guest:
        return "decoder" in name
    return not TOWER.search(name) and ("decoder" if stack.side == "encoder" else "encoder") not in name


def _follow_field(name: str, value: Any, part: Config, cut: Cut) -> Config | None:
    """The changes that a known field needs, or None for any other."""
    if handler := HANDLERS.get(name):
        try:
            return handler(value, part, cut)
        except (TypeError, ValueError, LookupError, AttributeError):
            raise cannot_follow(name, f"its value {value!r:.80} is not of the usual form") from None
    if ONE_PER_LAYER.fullmatch(name) and (isinstance(value, list) or (isinstance(value, str) and "pattern" in name)):
        return select(name, value, cut)
    if PER_LAYER_IF_LISTED.fullmatch(name) and isinstance(value, list) and len(value) >= cut.count:
        return select(name, value, cut)
    if are_numbers(value) and LAYER_NUMBERS.fullmatch(name):
        return {name: cut.renumber(value)}
    if are_numbers(value) and LAYER_NUMBERS_FROM_ONE.fullmatch(name):
        return {name: cut.renumber(value, first=1)}
    if type(value) is int and LEADING_COUNTS.fullmatch(name):
        return {name: sum(layer < value for layer in cut.kept)}
    if name in EVERY_NTH and part.get(EVERY_NTH[name] or "") is not None:
        return {}
    if name in EVERY_NTH and is_period(value):
        if not cut.keeps_pattern(lambda layer: (layer + 1) % value == 0):
            raise cannot_follow(name, f"its rule for every {value} layers does not fit the selection")
        return {}
    return None


def _follow_unknown(name: str, value: Any, cut: Cut) -> Config:
    """A field is followed, with a warning, only where both its name and its value say what it is."""
    if isinstance(value, list) and OTHER_LISTS.fullmatch(name) and ("layer" not in name or name.startswith("mtp_")):
        return {}
    if isinstance(value, list | str) and "pattern" in name and len(value) != cut.count and "mtp" not in name:
        _check_unknown_number(name, len(value), cut, repeats=True)
        return {}
    if are_numbers(value) and LOOKS_LIKE_NUMBERS.fullmatch(name) and len(set(value)) == len(value):
        if not all(0 <= layer < cut.count for layer in value):
            raise cannot_follow(name, f"it is not a list of layer numbers from 0 to {cut.count - 1}")
        if 0 in value or cut.renumber(value) == cut.renumber(value, first=1):
            cut.warnings.append(f"The config's {name} was taken for a list of layer numbers, counted from 0.")
        else:
            cause = f"The config's {name} lists layers, but it is a guess that it counts them from 0 and not from 1."
            cut.hazards.append(Hazard("guessed-setting", cause))
        cut.tells_layers_apart = True
        return {name: cut.renumber(value)}
    is_sequence = isinstance(value, list) or (isinstance(value, str) and "pattern" in name and "mtp" not in name)
    if is_sequence and len(value) == cut.count:
        if "layer" not in name and "pattern" not in name:
            raise cannot_follow(name, "it has as many entries as there are layers, which may be chance")
        cut.warnings.append(f"The config's {name} was taken for a list with one entry per layer.")
        cut.tells_layers_apart = True
        return select(name, value, cut)
    is_count = name in COUNTS or any(name in counts for counts in cut.stack.parts.values())
    if type(value) is int and not is_count and not OTHER_NUMBERS.fullmatch(name):
        _check_unknown_number(name, value, cut, repeats=bool(LOOKS_PERIODIC.fullmatch(name)))
    return {}


def _check_unknown_number(name: str, value: int, cut: Cut, *, repeats: bool) -> None:
    if value == cut.count and LOOKS_LIKE_A_COUNT.fullmatch(name):
        raise cannot_follow(name, "it may be a second count of the layers")
    if repeats:
        if value > 1 and not cut.keeps_pattern(lambda layer: layer % value):
            raise cannot_follow(name, f"it may repeat every {value} layers, which does not fit the selection")
        cut.tells_layers_apart = True
    elif "layer" in name and "per_layer" not in name and 0 < value <= cut.count:
        if not cut.is_prefix or value == cut.count:
            raise cannot_follow(name, "it may count or name layers")
        if value < len(cut.kept):
            cut.warnings.append(f"The config's {name} stays {value}, which is within the kept layers.")
        else:
            cause = f"The config's {name} is {value}, and may count or name layers that are gone."
            cut.hazards.append(Hazard("guessed-setting", f"{cause} Keep {value + 1} layers at least."))


def _check_outer_field(name: str, value: Any, cut: Cut) -> None:
    """A multimodal model may feed its towers' features into certain layers of its language model."""
    if name == "deepstack_layer_map" and isinstance(value, list):
        value = [pair[-1] for pair in value if isinstance(pair, list) and pair]
    elif not name.endswith("target_layers"):
        return
    if not are_numbers(value):
        return
    if any(old != new and (old in value or new in value) for new, old in enumerate(cut.kept)):
        cause = f"The config's {name} would feed images into other layers than it did. Give --layers a count."
        cut.hazards.append(Hazard("config-mismatch", cause))
    elif cut.renumber(value) != value:
        cut.warnings.append(f"The config's {name} names layers that are gone, so fewer image features are used.")
