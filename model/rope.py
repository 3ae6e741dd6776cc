"""Rope settings, in the spellings of transformers 4 and 5."""

from dataclasses import asdict, dataclass

from ..errors import BadInputError
from .config_parts import Config
from .typed import REQUIRED, typed

SLIDING, FULL = "sliding_attention", "full_attention"
ORIGINAL_LENGTH = "original_max_position_embeddings"
NEW, THETA, SHARE = "rope_parameters", "rope_theta", "partial_rotary_factor"
# Where transformers 4 has other names than those two.
OWN_NAMES = {name: {THETA: "rotary_emb_base", SHARE: "rotary_pct"} for name in ("gpt_neox", "gpt_neox_japanese")}
# For a rope per kind of layer, its names for the base of the full layers and of the sliding ones.
BASES = {
    **dict.fromkeys(("gemma3_text", "gemma3n_text"), (THETA, "rope_local_base_freq")),
    **dict.fromkeys(("modernbert", "modernbert-decoder"), ("global_rope_theta", "local_rope_theta")),
    "olmo3": (THETA,),
}


@dataclass(frozen=True)
class RopeScaling:
    """`kind` and the other fields are as in transformers. Those that the kind does not use are None."""

    kind: str
    factor: float | None
    low_freq_factor: float | None = None
    high_freq_factor: float | None = None
    original_max_position_embeddings: int | None = None
    beta_fast: float | None = None
    beta_slow: float | None = None
    mscale: float | None = None
    mscale_all_dim: float | None = None
    truncate: bool | None = None  # only ever False

    def __str__(self) -> str:
        stated = [f"{name} {value}" for name, value in vars(self).items() if name != "kind" and value is not None]
        return f"{self.kind} ({', '.join(stated)})"


def rope_fields(config: Config) -> Config:
    """As in transformers, a `rope_scaling` that is not empty replaces `rope_parameters`.

    Where there is a set for each kind of layer, these are the full layers', and the base of the sliding ones.
    """
    by_kind = config.get(NEW)
    if isinstance(by_kind, dict) and by_kind and by_kind.keys() <= {SLIDING, FULL}:
        local = _flat(by_kind, SLIDING)
        if _kind(local) != "default" or local.get(SHARE, 1) not in (1, _flat(by_kind, FULL).get(SHARE)):
            raise BadInputError("The config's rope_parameters scale the sliding layers, which ckptflow cannot carry.")
        base = {"rope_local_base_freq": local[THETA]} if THETA in local else {}
        return _flat(by_kind, FULL) | _flat(config, "rope_scaling") | base
    return _flat(config, "rope_scaling" if config.get("rope_scaling") else NEW)


def read_rope_scaling(config: Config) -> RopeScaling | None:
    rope = rope_fields(config)
    kind = _kind(rope)
    original = config.get(ORIGINAL_LENGTH) or rope.get(ORIGINAL_LENGTH) or config.get("max_position_embeddings")
    if kind == "llama3":
        factor, low, high = (typed(rope, f"{name}factor", float, REQUIRED) for name in ("", "low_freq_", "high_freq_"))
        return RopeScaling(kind, factor, low, high, original)
    if kind == "yarn":
        return _yarn(rope, original)
    if kind == "linear":
        return RopeScaling(kind, typed(rope, "factor", float, REQUIRED))
    return None if kind in ("default", "mrope") else RopeScaling(kind, rope.get("factor"))


def write_rope_scaling(scaling: RopeScaling) -> Config:
    stated = {name: value for name, value in asdict(scaling).items() if name != "kind" and value is not None}
    return stated | {"rope_type": scaling.kind} | ({"type": "yarn"} if scaling.kind == "yarn" else {})


def new_spelling(config: Config) -> Config:
    """`rope_parameters` for a config in the spelling of transformers 4."""
    rope: Config = {name: config[name] for name in (THETA, SHARE) if name in config}
    rope |= rope_fields(config) | {"rope_type": _kind(rope_fields(config))}
    local = config.get("rope_local_base_freq")
    share = {SHARE: config[SHARE]} if SHARE in config else {}
    return {FULL: rope, SLIDING: {"rope_type": "default", THETA: local} | share} if local else rope


def with_old_spelling(config: Config) -> Config:
    """In the configs of its parts too."""
    config = {
        key: with_old_spelling(part) if type(part) is dict and key != NEW else part for key, part in config.items()
    }
    if not isinstance(rope := config.get(NEW), dict) or not rope:
        return config
    model_type = str(config.get("model_type"))
    if all(isinstance(value, dict | None) for value in rope.values()):
        if model_type not in BASES:
            return config
        kinds = [rope.get(kind) or {} for kind in (FULL, SLIDING)]
        old = {name: kind[THETA] for name, kind in zip(BASES[model_type], kinds, strict=False) if THETA in kind}
        rope = kinds[0]
    elif config.get("rope_scaling"):  # it replaces the new spelling in transformers 5 too
        return config
    else:
        old = {OWN_NAMES.get(model_type, {}).get(name, name): rope[name] for name in (THETA, SHARE) if name in rope}
    scaling = {name: value for name, value in rope.items() if name not in (THETA, SHARE)}
    is_plain = scaling.keys() <= {"rope_type", "type"} and _kind(scaling) in ("default", "axial")
    return config | old | ({} if is_plain or config.get("rope_scaling") else {"rope_scaling": scaling})


def _yarn(rope: Config, original: int | None) -> RopeScaling | None:
    mscale, all_dim = (typed(rope, name, float, 0.0) for name in ("mscale", "mscale_all_dim"))
    if rope.get("attention_factor") is not None or (all_dim and not mscale) or rope.get("factor") is None:
        return RopeScaling("yarn with its own attention_factor or an implied factor", rope.get("factor"))
    if (factor := typed(rope, "factor", float)) == 1:
        return None
    fast, slow = typed(rope, "beta_fast", float) or 32.0, typed(rope, "beta_slow", float) or 1.0
    # transformers ignores an mscale that comes without mscale_all_dim.
    mscale, truncate = mscale if all_dim else 1.0, typed(rope, "truncate", bool, True) and None
    return RopeScaling("yarn", factor, None, None, original, fast, slow, mscale, all_dim, truncate)


def _kind(rope: Config) -> str:
    return str(rope.get("rope_type") or rope.get("type") or "default")


def _flat(config: Config, name: str) -> Config:
    rope = config.get(name) or {}
    if not isinstance(rope, dict) or any(isinstance(value, dict) for value in rope.values()):
        raise BadInputError(f"The config's {name} must be one flat object, not {rope!r:.80}.")
    return rope
