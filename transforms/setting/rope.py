"""A rope setting is changed in the spellings of both transformers 4 and 5, since each release prefers its own."""

from typing import Any

from ...errors import BadInputError, some
from ...model import Config
from ...model.config_parts import Path
from ...model.rope import (
    FULL,
    NEW,
    ORIGINAL_LENGTH,
    OWN_NAMES,
    SHARE,
    SLIDING,
    THETA,
    read_rope_scaling,
    with_old_spelling,
)
from ...model.typed import REQUIRED, typed

SCALING, LOCAL = "rope_scaling", "rope_local_base_freq"
OTHER_NAMES = {"rotary_emb_base": THETA, "rotary_pct": SHARE, "swa_rope_theta": LOCAL}
NAMES = (NEW, SCALING, THETA, SHARE, LOCAL, *OTHER_NAMES)
KINDS = ("default", "linear", "dynamic", "yarn", "longrope", "llama3", "mrope")
OF_THE_MODEL = ("mrope_section", "mrope_interleaved")  # they lie among the scaling's fields
FIELDS: dict[str, Any] = {
    **dict.fromkeys(("rope_type", "type"), str),
    **dict.fromkeys(("factor", "low_freq_factor", "high_freq_factor", "attention_factor"), float),
    **dict.fromkeys(("beta_fast", "beta_slow", "mscale", "mscale_all_dim"), float),
    **dict.fromkeys(("short_factor", "long_factor"), list[float]),
    ORIGINAL_LENGTH: int,
    "truncate": bool,
    "mrope_section": list[int],
    "mrope_interleaved": bool,
}


def with_rope(part: Config, path: Path, value: Any) -> Config:
    """`path` starts with one of `NAMES`."""
    name, *within = path
    if name == NEW and within[:1] == [FULL]:
        within = within[1:]
    if name == NEW and within == [SLIDING, THETA]:
        return _with_number(part, LOCAL, value)
    if name not in (NEW, SCALING):
        if within:
            raise BadInputError(f"{name} has no fields.")
        return _with_number(part, OTHER_NAMES.get(name, name), value)
    if within[1:] or not (within or isinstance(value, dict | None)):
        raise BadInputError('Give an object such as \'{"rope_type": "yarn", "factor": 4.0}\', or one field of it.')
    given = {within[0]: value} if within else dict(value or {})
    for own in given.keys() & {THETA, SHARE}:
        part = _with_number(part, own, given.pop(own))
    return _with_scaling(part, given, is_whole=not within) if given or not within else part


def require_whole_scaling(part: Config) -> None:
    """Its fields may have been set one by one."""
    scaling = scaling_of(part)
    if (kind := scaling.get("rope_type", scaling.get("type"))) is None and not scaling.keys() - OF_THE_MODEL:
        return
    if kind not in KINDS:
        raise BadInputError(f"The rope_type must be one of {', '.join(KINDS)}, and not {kind!r}.")
    if kind in ("default", "mrope") and "factor" in scaling:
        raise BadInputError("A factor needs a rope_type, such as linear or yarn.")
    if kind in ("linear", "dynamic", "yarn") and typed(scaling, "factor", float, REQUIRED) < 1:
        raise BadInputError("The factor must be 1 or more.")
    read_rope_scaling(part)


def full_rope(part: Config) -> Config:
    """In the new spelling, that of the layers which see all tokens."""
    rope = part.get(NEW) or {}
    return dict(rope.get(FULL) or {} if _is_by_kind(part) else rope)


def _with_number(part: Config, name: str, value: Any) -> Config:
    if type(value) not in (int, float) or value <= 0 or (name == SHARE and value > 1):
        raise BadInputError(f"{name} must be a number above 0{', and at most 1' * (name == SHARE)}.")
    part, value = with_old_spelling(part), float(value)
    stated = [key for key in part if OTHER_NAMES.get(key, key) == name]
    usual = [] if _is_by_kind(part) else [OWN_NAMES.get(str(part.get("model_type")), {}).get(name, name)]
    part = part | dict.fromkeys(stated or usual, value)
    if name == LOCAL:
        rope = part[NEW] if _is_by_kind(part) else {}
        return part | {NEW: rope | {SLIDING: rope[SLIDING] | {THETA: value}}} if rope.get(SLIDING) else part
    if name in (part.get(SCALING) or ()):
        part[SCALING] = part[SCALING] | {name: value}
    return _with_full_rope(part, full_rope(part) | {name: value})


def _with_scaling(part: Config, given: Config, *, is_whole: bool) -> Config:
    if unknown := given.keys() - FIELDS.keys():
        raise BadInputError(f"A rope scaling has no {some(sorted(unknown))}. It has {', '.join(FIELDS)}.")
    given = {name: typed(given, name, FIELDS[name]) for name in given}
    part, old = with_old_spelling(part), scaling_of(part)
    scaling = {name: value for name, value in old.items() if name in OF_THE_MODEL or not is_whole} | given
    kind = given.get("rope_type") or given.get("type") or scaling.get("rope_type") or scaling.get("type")
    scaling |= {"rope_type": kind, **({"type": kind} if "type" in scaling | old else {})} if kind else {}
    bases = {name: value for name, value in (full_rope(part) | (part.get(SCALING) or {})).items() if name in NAMES}
    if THETA in part or not _is_by_kind(part):  # a rope_scaling hides the new spelling, and so the base in it
        part = part | bases | {SCALING: scaling or None}
    return _with_full_rope(part, {"rope_type": "default"} | bases | scaling)


def scaling_of(part: Config) -> Config:
    return {name: value for name, value in (part.get(SCALING) or full_rope(part)).items() if name not in NAMES}


def _is_by_kind(part: Config) -> bool:
    return any(isinstance(value, dict) for value in (part.get(NEW) or {}).values())


def _with_full_rope(part: Config, rope: Config) -> Config:
    if not _is_by_kind(part):
        return part | {NEW: rope} if part.get(NEW) else part
    if not part[NEW].get(FULL):
        raise BadInputError(f"The config has a rope for each of {some(part[NEW])}. Give a whole config with --config.")
    return part | {NEW: part[NEW] | {FULL: rope}}
