"""Rope scalings that trainers state beside Core's own settings, each in its own spelling."""

import json
from contextlib import suppress
from typing import Any

from ...errors import BadInputError
from ...model import Config
from ...model.architecture import Facts
from ...model.config_fields import ORIGINAL_LENGTH, read_rope_scaling, rope_fields

# For a kind that is given by name alone, as by MindSpeed and by Core's own YaRN: the fields that may hold each value.
LOOSE = {
    "factor": ("yarn_rotary_scaling_factor", "rope_scaling_factor", "rotary_scaling_factor"),
    ORIGINAL_LENGTH: (f"yarn_{ORIGINAL_LENGTH}", f"rope_scaling_{ORIGINAL_LENGTH}", ORIGINAL_LENGTH),
    **{name: (name,) for name in ("low_freq_factor", "high_freq_factor")},
    **{name: (f"yarn_{name}", f"rope_scaling_{name}") for name in ("mscale", "mscale_all_dim")},
    **{name: (f"yarn_{name}", f"rope_scaling_{name}", name) for name in ("beta_fast", "beta_slow")},
    "truncate": ("yarn_correction_range_round_to_int",),
}


def stated_scaling(fields: dict[str, Any]) -> Config | None:
    """In Hugging Face's spelling, which ms-swift keeps as it is or as the text of its command line."""
    stated = next(
        (fields[name] for name in ("rope_scaling", "rope_parameters") if _is_more_than_flag(fields, name)), None
    )
    if isinstance(stated, str):
        with suppress(json.JSONDecodeError):
            stated = json.loads(stated)
    if isinstance(stated, dict):
        return stated
    kind = (
        stated
        or fields.get("rope_scaling_type")
        or ("yarn" if fields.get("position_embedding_type") == "yarn" else None)
    )
    if not kind:
        return None
    values = {
        name: next((fields[key] for key in keys if fields.get(key) is not None), None) for name, keys in LOOSE.items()
    }
    if values["factor"] is None:
        raise BadInputError(f"The checkpoint's settings name the rope scaling {kind!r:.60}, but not its factor.")
    return {"rope_type": kind} | {name: value for name, value in values.items() if value is not None}


def with_scaling(facts: Facts, stated: Config | None) -> Facts:
    if not stated:
        return facts
    config = {"rope_scaling": stated, "max_position_embeddings": facts.get("max_position_embeddings")}
    scaling, own = read_rope_scaling(config), facts.get("rope_scaling")
    if own and scaling and own.kind != scaling.kind:
        raise BadInputError(f"The checkpoint's settings state two rope scalings: {own}, and {scaling}.")
    theta = rope_fields(config).get("rope_theta", facts.get("rope_theta"))
    if theta != facts.get("rope_theta", theta):
        raise BadInputError(f"The checkpoint's settings have the rotary_base {facts['rope_theta']}, and also {theta}.")
    return facts | {"rope_scaling": scaling or own, "position_embedding_type": "rope"}


def _is_more_than_flag(fields: dict[str, Any], name: str) -> bool:
    return bool(fields.get(name)) and not isinstance(fields[name], int)
