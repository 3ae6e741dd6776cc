"""Whether a model of a given type still works with the layers that a cut leaves it."""

from collections.abc import Callable, Iterator
from typing import Any

from ....errors import BadInputError
from ....model import Config
from . import traits
from .cut import Cut, is_period

KINDS_OF_LAYER = ("layer_types", "layers_block_type", "hybrid_override_pattern", "block_types")
WITHOUT_ATTENTION = ("linear_attention", "mamba", "recurrent", "conv", "mlp", "moe", "M", "-", "E")


def implied_fields(model_type: str, part: Config, cut: Cut) -> list[str]:
    tables = [traits.IMPLIED_BY_COUNT] if cut.is_prefix else [traits.IMPLIED_BY_COUNT, traits.IMPLIED]
    names = [name for table in tables for name, types in table.items() if model_type in types]
    if part.get("use_sliding_window") and not cut.is_prefix:
        names += traits.IMPLIED_BY_SLIDING.get(model_type, ())
    return names


def check_traits(model_type: str, part: Config, cut: Cut) -> None:
    why = traits.PREFIX_ONLY.get(model_type)
    if part.get("scale_attn_by_inverse_layer_idx"):
        why = "scale_attn_by_inverse_layer_idx makes its attention depend on the layer's number"
    if why and not cut.is_prefix:
        raise BadInputError(f"Only the first layers of this {model_type} model can be kept: {why}. Give a count.")
    if model_type in traits.FIRST_STAYS and cut.kept[0]:
        raise BadInputError(f"--layers must keep layer 0 of a {model_type} model, which is built unlike the rest.")


def check_kinds(model_type: str, part: Config, cut: Cut) -> None:
    """A hybrid that is left without attention runs in transformers only if its cache is off."""
    name, kinds = next(_kinds_of_layers(part, cut.count), ("", []))
    attending = [layer for layer, kind in enumerate(kinds[: cut.count]) if kind not in WITHOUT_ATTENTION]
    cut.loses_attention = bool(attending) and not set(attending) & set(cut.kept)
    if model_type in traits.NEEDS_BOTH_KINDS and (cut.loses_attention or set(cut.kept) <= set(attending)):
        raise BadInputError(f"--layers must keep a layer of each kind in this {model_type} model's {name}.")
    if cut.loses_attention:
        cut.warnings.append(
            "No attention layer is kept. transformers runs such a model only without its cache, so use_cache is now "
            f"false. --layers {attending[0] + 1} keeps one."
        )
    if model_type in traits.ENDS_ON_FULL_ATTENTION and len(kinds) >= cut.count:
        full = [layer for layer, kind in enumerate(kinds) if kind == "full_attention"]
        if full and cut.kept[-1] not in full:
            raise BadInputError(
                f"A {model_type} model must end on a layer that its {name} gives full attention. "
                f"End on layer {full[0]}, for example, as --layers {full[0] + 1} does."
            )


def _kinds_of_layers(part: Config, count: int) -> Iterator[tuple[str, list[Any]]]:
    for name in KINDS_OF_LAYER:
        if isinstance(kinds := part.get(name), list | str) and kinds:
            yield name, list(kinds) * (count if name == "block_types" else 1)
    for name, attends in _attention_rules(part):
        yield name, ["full_attention" if attends(layer) else "mamba" for layer in range(count)]


def _attention_rules(part: Config) -> Iterator[tuple[str, Callable[[int], bool]]]:
    for name in ("attn_layer_indices", "full_attn_idxs"):
        if isinstance(part.get(name), list):
            yield name, part[name].__contains__
    if isinstance(linear := part.get("linear_attn_config"), dict) and isinstance(linear.get("full_attn_layers"), list):
        yield "full_attn_layers", lambda layer: layer + 1 in linear["full_attn_layers"]
    if is_period(period := part.get("attn_layer_period")):
        yield "attn_layer_period", lambda layer: layer % period == part.get("attn_layer_offset")
    default = traits.ATTENTION_INTERVALS.get(str(part.get("model_type")))
    if is_period(interval := part.get("full_attention_interval", part.get("layer_group_size", default))):
        yield "full_attention_interval", lambda layer: (layer + 1) % interval == 0
