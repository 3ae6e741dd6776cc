"""Typed access to a Hugging Face config, and its rope settings in the spellings of transformers 4 and 5."""

from dataclasses import asdict
from typing import Any

from ..errors import BadInputError
from .architecture import Config, RopeScaling

SLIDING, FULL = "sliding_attention", "full_attention"
ORIGINAL_LENGTH = "original_max_position_embeddings"


def size(config: Config, name: str, default: int | None = None, least: int = 1) -> int:
    if type(value := _value(config, name, default)) is not int or not least <= value < 2**63:
        kind = "a positive whole number" if least else "a whole number, zero or more"
        raise BadInputError(f"The config's {name} must be {kind}, not {value!r:.80}.")
    return value


def number(config: Config, name: str, default: float | None = None) -> float:
    value = _value(config, name, default)
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value < 2**63:
        raise BadInputError(f"The config's {name} must be a number, zero or more, not {value!r:.80}.")
    return float(value)


def flag(config: Config, name: str, default: bool | None = None) -> bool:
    if not isinstance(value := _value(config, name, default), bool):
        raise BadInputError(f"The config's {name} must be true or false, not {value!r:.80}.")
    return value


def text(config: Config, name: str) -> str:
    if not isinstance(value := config.get(name), str):
        raise BadInputError(f"The config's {name} must be a name, not {value!r:.80}.")
    return value


def listed_sliding_layers(config: Config) -> tuple[int, ...] | None:
    kinds = config.get("layer_types")
    return tuple(layer for layer, kind in enumerate(kinds) if kind == SLIDING) if kinds else None


def rope_fields(config: Config) -> Config:
    """As in transformers, a `rope_scaling` that is not empty replaces `rope_parameters`.

    Where there is a set for each kind of layer, these are the full layers', and the base of the sliding ones.
    """
    by_kind = config.get("rope_parameters")
    if isinstance(by_kind, dict) and by_kind and by_kind.keys() <= {SLIDING, FULL}:
        local = _flat(by_kind, SLIDING)
        if _kind(local) != "default":
            raise BadInputError("The config's rope_parameters scale the sliding layers, which ckptflow cannot carry.")
        base = {"rope_local_base_freq": local["rope_theta"]} if "rope_theta" in local else {}
        return _flat(by_kind, FULL) | _flat(config, "rope_scaling") | base
    return _flat(config, "rope_scaling" if config.get("rope_scaling") else "rope_parameters")


def read_rope_scaling(config: Config) -> RopeScaling | None:
    rope = rope_fields(config)
    kind = _kind(rope)
    original = config.get(ORIGINAL_LENGTH) or rope.get(ORIGINAL_LENGTH) or config.get("max_position_embeddings")
    if kind == "llama3":
        factor, low, high = (number(rope, name) for name in ("factor", "low_freq_factor", "high_freq_factor"))
        return RopeScaling(kind, factor, low, high, original)
    if kind == "yarn":
        return _yarn(rope, original)
    if kind == "linear":
        return RopeScaling(kind, number(rope, "factor"))
    return None if kind == "default" else RopeScaling(kind, rope.get("factor"))


def write_rope_scaling(scaling: RopeScaling) -> Config:
    stated = {name: value for name, value in asdict(scaling).items() if name != "kind" and value is not None}
    return stated | {"rope_type": scaling.kind} | ({"type": "yarn"} if scaling.kind == "yarn" else {})


def new_rope_spelling(config: Config, local_base: float | None) -> Config:
    """`rope_parameters` for a config in the spelling of transformers 4."""
    rope: Config = {name: config[name] for name in ("rope_theta", "partial_rotary_factor") if name in config}
    rope |= rope_fields(config) | {"rope_type": _kind(rope_fields(config))}
    return {FULL: rope, SLIDING: {"rope_type": "default", "rope_theta": local_base}} if local_base else rope


def _yarn(rope: Config, original: int | None) -> RopeScaling | None:
    mscale, all_dim = number(rope, "mscale", 0), number(rope, "mscale_all_dim", 0)
    has_own_scale = rope.get("attention_factor") is not None or (all_dim and not mscale)
    if has_own_scale or rope.get("truncate") is False or rope.get("factor") is None:
        return RopeScaling("yarn with its own attention_factor, truncate or implied factor", rope.get("factor"))
    if (factor := number(rope, "factor")) == 1:
        return None
    fast, slow = number(rope, "beta_fast", 0) or 32.0, number(rope, "beta_slow", 0) or 1.0
    # transformers ignores an mscale that comes without mscale_all_dim.
    return RopeScaling("yarn", factor, None, None, original, fast, slow, mscale if all_dim else 1.0, all_dim)


def _kind(rope: Config) -> str:
    return str(rope.get("rope_type") or rope.get("type") or "default")


def _flat(config: Config, name: str) -> Config:
    rope = config.get(name) or {}
    if not isinstance(rope, dict) or any(isinstance(value, dict) for value in rope.values()):
        raise BadInputError(f"The config's {name} must be one flat object, not {rope!r:.80}.")
    return rope


def _value(config: Config, name: str, default: Any) -> Any:
    return default if config.get(name) is None else config[name]
