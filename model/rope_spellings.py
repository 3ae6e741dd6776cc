"""States a config's rope in the spellings of transformers 4 and 5, since each release reads only its own for sure."""

from contextlib import suppress

from ..errors import BadInputError
from .architecture import Config
from .config_fields import FULL, SLIDING, new_rope_spelling
from .families import follows_family, read_architecture

NEW = "rope_parameters"
THETA, SHARE = "rope_theta", "partial_rotary_factor"
# Where transformers 4 has other names than those two.
OWN_NAMES = {name: {THETA: "rotary_emb_base", SHARE: "rotary_pct"} for name in ("gpt_neox", "gpt_neox_japanese")}
# For a rope per kind of layer, its names for the base of the full layers and of the sliding ones.
BASES = {
    "gemma3_text": (THETA, "rope_local_base_freq"),
    "gemma3n_text": (THETA, "rope_local_base_freq"),
    "olmo3": (THETA,),
    **dict.fromkeys(("modernbert", "modernbert-decoder"), ("global_rope_theta", "local_rope_theta")),
}


def in_both(config: Config) -> Config:
    """transformers 5 reads the old spelling too, so the new one is added only where the family is known."""
    with suppress(BadInputError):
        if not config.get(NEW) and follows_family(config) and THETA in config:
            return config | {NEW: new_rope_spelling(config, read_architecture(config).rope_local_base_freq)}
    return _with_old(config)


def _with_old(config: Config) -> Config:
    config = {
        name: _with_old(part) if isinstance(part, dict) and name != NEW else part for name, part in config.items()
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
    is_plain = scaling.keys() <= {"rope_type", "type"} and set(scaling.values()) <= {"default"}
    return config | old | ({} if is_plain or config.get("rope_scaling") else {"rope_scaling": scaling})
