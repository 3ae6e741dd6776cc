"""The config fields that state a rule about layers, each with the way in which it follows a cut."""

import math
from collections.abc import Callable
from typing import Any

from ....model import Config
from .cut import Cut, cannot_follow, is_period, require_sources, select


def follow_joint_rules(part: Config, edited: Config, cut: Cut) -> Config:
    """Rules that several fields make together."""
    step = part.get("decoder_sparse_step")
    if is_period(step) and not cut.stack.side and not cut.keeps_pattern(lambda layer: (layer + 1) % step == 0):
        dense = [
            layer for layer in range(cut.count) if (layer + 1) % step or layer in (part.get("mlp_only_layers") or ())
        ]
        edited |= {"decoder_sparse_step": 1, "mlp_only_layers": cut.renumber(dense)}
    return edited


def _period_and_offset(kind: str) -> Callable[[Any, Config, Cut], Config]:
    """Jamba has no list to override its rule, so look for another rule that gives the kept layers their kinds."""
    period_name, offset_name = f"{kind}_layer_period", f"{kind}_layer_offset"

    def follow_rule(period: int, part: Config, cut: Cut) -> Config:
        offset = part.get(offset_name, 0)
        if part.get("layers_block_type") or cut.keeps_pattern(lambda layer: layer % period == offset):
            return {}
        wanted = [layer % period == offset for layer in cut.kept]
        for length in range(1, len(wanted) + 2):
            for start in range(length):
                if [layer % length == start for layer in range(len(wanted))] == wanted:
                    return {period_name: length, offset_name: start}
        raise cannot_follow(period_name, "no period and offset describe the selection")

    return follow_rule


def _sparse_step(side: str) -> Callable[[Any, Config, Cut], Config]:
    """Qwen's is followed with mlp_only_layers, NLLB's must fit, and Switch works its own out from a count."""
    name, count_name = f"{side}_sparse_step", f"num_sparse_{side}_layers"

    def is_sparse(layer: int, step: int) -> bool:
        return step == 1 or layer % step == 1

    def follow_rule(step: int, part: Config, cut: Cut) -> Config:
        if count_name in part:
            wanted, depth = [is_sparse(layer, step) for layer in cut.kept], len(cut.kept)
            for sparse in range(depth + 1):
                fitted = depth // (sparse or 1)
                if [is_sparse(layer, fitted) for layer in range(depth)] == wanted:
                    return {count_name: sparse, name: fitted}
        elif not cut.stack.side or cut.keeps_pattern(lambda layer: (layer + 1) % step == 0):
            return {}
        raise cannot_follow(name, "no step describes which of the kept layers have experts")

    return follow_rule


def _shared_keys(shared: int, part: Config, cut: Cut) -> Config:
    """The last layers use the keys and values of the last earlier layer of their kind."""
    first, kinds = cut.count - shared, part["layer_types"]
    last_of_kind = {kinds[layer]: layer for layer in range(first)}
    sources = {layer: last_of_kind[kinds[layer]] for layer in cut.kept if layer >= first}
    require_sources("num_kv_shared_layers", sources, cut)
    return {"num_kv_shared_layers": len(sources)}


def _key_sources(sources: list[int], _part: Config, cut: Cut) -> Config:
    require_sources("kv_source_layers", {layer: sources[layer] for layer in cut.kept}, cut)
    return {"kv_source_layers": cut.renumber([sources[layer] for layer in cut.kept])}


def _keyed_by_layer(name: str) -> Callable[[Any, Config, Cut], Config]:
    def follow_keys(entries: Config, _part: Config, cut: Cut) -> Config:
        return {name: {str(cut.kept.index(int(key))): value for key, value in entries.items() if int(key) in cut.kept}}

    return follow_keys


def _repeated_attention(runs: list[Any], _part: Config, cut: Cut) -> Config:
    kinds = [kind for pattern, times in runs for kind in pattern * times]
    return {"attention_types": [[[kinds[layer] for layer in cut.kept], 1]]}


def _repeated_blocks(unit: list[str], _part: Config, cut: Cut) -> Config:
    return {} if cut.is_prefix else {"block_types": [unit[layer % len(unit)] for layer in cut.kept]}


def _last_expert_layer(last: int, _part: Config, cut: Cut) -> Config:
    if last == -1:
        return {}
    if cut.kept[0] > last:
        raise cannot_follow("moe_layer_end_index", "all the kept layers lie beyond it")
    return {"moe_layer_end_index": sum(layer <= last for layer in cut.kept) - 1}


def _expert_frequency(frequency: Any, part: Config, cut: Cut) -> Config:
    if isinstance(frequency, list):
        return select("moe_layer_freq", frequency, cut)
    if not part.get("mlp_layer_types") and not cut.keeps_pattern(lambda layer: layer % frequency == 0):
        raise cannot_follow("moe_layer_freq", f"its rule for every {frequency} layers does not fit the selection")
    return {}


def _listed_expert_layers(layers: str | list[int], _part: Config, cut: Cut) -> Config:
    if isinstance(layers, list):
        return {"moe_layers_enum": cut.renumber(layers)}
    return {"moe_layers_enum": ",".join(map(str, cut.renumber([*map(int, layers.split(","))])))}


def _backbone_outputs(indices: list[int], part: Config, cut: Cut) -> Config:
    """Stage 0 is the embedding. The last stage stays the last."""
    depth = len(cut.kept)
    moved = sorted({*cut.renumber(indices, first=1), *[0] * (0 in indices), *[depth] * (cut.count in indices)}) or [
        depth
    ]
    stages = part["stage_names"][: depth + 1]
    return {"out_indices": moved, "out_features": [stages[index] for index in moved], "stage_names": stages}


def _with_another_field(_value: Any, _part: Config, _cut: Cut) -> Config:
    return {}


HANDLERS: dict[str, Callable[[Any, Config, Cut], Config]] = {
    "attn_layer_period": _period_and_offset("attn"),
    "expert_layer_period": _period_and_offset("expert"),
    "encoder_sparse_step": _sparse_step("encoder"),
    "decoder_sparse_step": _sparse_step("decoder"),
    "num_kv_shared_layers": _shared_keys,
    "kv_source_layers": _key_sources,
    "per_layer_config": _keyed_by_layer("per_layer_config"),
    "pruned_heads": _keyed_by_layer("pruned_heads"),
    "attention_types": _repeated_attention,
    "block_types": _repeated_blocks,
    "moe_layer_end_index": _last_expert_layer,
    "moe_layer_freq": _expert_frequency,
    "moe_layers_enum": _listed_expert_layers,
    "out_indices": _backbone_outputs,
    # MiniCPM divides this by the root of the count.
    "scale_depth": lambda scale, _part, cut: {"scale_depth": scale * math.sqrt(len(cut.kept) / cut.count)},
    **dict.fromkeys(
        ("attn_layer_offset", "expert_layer_offset", "num_sparse_encoder_layers", "num_sparse_decoder_layers"),
        _with_another_field,
    ),
    **dict.fromkeys(("out_features", "stage_names", "n_layers_per_attn_res_block"), _with_another_field),
}
