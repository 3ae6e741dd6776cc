"""The rope of attention with grouped queries: Core's own settings, and those that trainers keep beside them."""

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import astuple
from typing import Any

from ....errors import BadInputError
from ....families.common.frameworks import Fields, whole
from ....model import Config, Facts
from ....model.blocks.attention import Rotary
from ....model.rope import ORIGINAL_LENGTH, RopeScaling, read_rope_scaling, rope_fields
from . import CoreBlock, negated, numbers, own_flags, stated

LLAMA3_CONSTANTS = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "old_context_len": 8192}  # only NeMo has others
UNSCALED = {"rope_scaling": False, "rope_scaling_factor": 8.0, "seq_len_interpolation_factor": None}
# For a kind that is given by name alone: the fields that may hold each value, from Core's YaRN on to MindSpeed's.
LOOSE = {
    "factor": ("yarn_rotary_scaling_factor", "rope_scaling_factor", "rotary_scaling_factor"),
    ORIGINAL_LENGTH: (f"yarn_{ORIGINAL_LENGTH}", f"rope_scaling_{ORIGINAL_LENGTH}", ORIGINAL_LENGTH),
    **{name: (f"yarn_{name}", f"rope_scaling_{name}") for name in ("mscale", "mscale_all_dim")},
    **{name: (f"yarn_{name}", f"rope_scaling_{name}", name) for name in ("beta_fast", "beta_slow")},
    "truncate": ("yarn_correction_range_round_to_int",),
    **{name: (name,) for name in ("low_freq_factor", "high_freq_factor")},
}
YARN_FLAGS = {f"yarn_{name}": name for name in ("rotary_scaling_factor", "mscale", "mscale_all_dim")}


def llama3_constants(scaling: RopeScaling) -> Fields:
    return dict(zip(LLAMA3_CONSTANTS, astuple(scaling)[2:5], strict=True))


def refusal(scaling: RopeScaling) -> BadInputError:
    return BadInputError(
        f"The config's rope_scaling (or rope_parameters) is {scaling}, which Megatron has no equivalent of. It has "
        "yarn, linear, and llama3 with low_freq_factor 1, high_freq_factor 4 and original_max_position_embeddings 8192."
    )


def _write(facts: Facts) -> Fields:
    scaling = facts.rope_scaling
    if facts.kv_lora_rank:
        return {}
    if facts.mrope_section and not scaling:
        sections = {"mrope_section": [*facts.mrope_section], "apply_rope_fusion": False}
        return UNSCALED | {"position_embedding_type": "mrope"} | sections
    if scaling is None:
        return dict(UNSCALED)
    if facts.mrope_section:
        raise BadInputError(f"The config's rope_scaling is {scaling}, and Megatron's mrope cannot be scaled.")
    if scaling.kind == "linear" and scaling.factor:
        return UNSCALED | {"seq_len_interpolation_factor": whole(scaling.factor)}
    if scaling.kind == "llama3" and llama3_constants(scaling) == LLAMA3_CONSTANTS:
        return UNSCALED | {"rope_scaling": True, "rope_scaling_factor": scaling.factor}
    if scaling.kind != "yarn":
        raise refusal(scaling)
    values = vars(scaling) | {"truncate": scaling.truncate is None}
    own = {names[0]: values[name] for name, names in LOOSE.items() if names[0].startswith("yarn_")}
    return UNSCALED | {"position_embedding_type": "yarn", "apply_rope_fusion": False} | own


def _read(fields: Fields, facts: Mapping[str, Any]) -> dict[str, Any]:
    found = {} if fields.get("multi_latent_attention") else _read_cores_own(fields)
    if facts.get("position_embedding_type") == "mrope":
        found |= {
            "position_embedding_type": "rope",
            "mrope_section": tuple(numbers({"mrope_section": None} | fields, "mrope_section", 3)),
        }
    if not (beside := _stated_beside(fields)):
        return found
    config = {"rope_scaling": beside, "max_position_embeddings": facts.get("max_position_embeddings")}
    scaling, own = read_rope_scaling(config), found.get("rope_scaling")
    if own and scaling and own.kind != scaling.kind:
        raise BadInputError(f"The checkpoint's settings state two rope scalings: {own}, and {scaling}.")
    theta = rope_fields(config).get("rope_theta", facts.get("rope_theta"))
    if theta != facts.get("rope_theta", theta):
        raise BadInputError(f"The checkpoint's settings have the rotary_base {facts['rope_theta']}, and also {theta}.")
    return found | {"rope_scaling": scaling or own, "position_embedding_type": "rope"}


def _read_cores_own(fields: Fields) -> dict[str, Any]:
    linear = stated(fields, "seq_len_interpolation_factor", float)
    if not (fields.get("use_rope_scaling") or fields.get("rope_scaling") == 1):
        is_stated = fields.keys() & {"rope_scaling", "use_rope_scaling", "seq_len_interpolation_factor"}
        return {"rope_scaling": RopeScaling("linear", linear) if linear else None} if is_stated else {}
    if linear not in (None, 1):
        raise BadInputError(
            "The checkpoint's settings have both Llama 3's rope scaling and an interpolation factor, "
            "and a Hugging Face config can hold only one kind of rope scaling."
        )
    constants = (stated(LLAMA3_CONSTANTS | fields, name, type(value)) for name, value in LLAMA3_CONSTANTS.items())
    return {"rope_scaling": RopeScaling("llama3", stated(fields, "rope_scaling_factor", float) or 8.0, *constants)}


def _stated_beside(fields: Fields) -> Config | None:
    """In Hugging Face's spelling, which ms-swift keeps as it is or as the text of its command line."""
    values = (fields.get(name) for name in ("rope_scaling", "rope_parameters"))
    found = next((value for value in values if value and not isinstance(value, int)), None)
    if isinstance(found, str):
        with suppress(json.JSONDecodeError):
            found = json.loads(found)
    if isinstance(found, dict):
        return found
    is_yarn = fields.get("position_embedding_type") == "yarn"
    if not (kind := found or fields.get("rope_scaling_type") or (is_yarn and "yarn")):
        return None
    given = {name: fields[key] for name, keys in LOOSE.items() for key in keys[::-1] if fields.get(key) is not None}
    if "factor" not in given:
        raise BadInputError(f"The checkpoint's settings name the rope scaling {kind!r:.60}, but not its factor.")
    return {"rope_type": kind} | given


ENTRIES = [
    CoreBlock(
        Rotary,
        [],
        also_spelled={
            "rope_scaling": ("rope_scaling_factor", "scale_factor", "rotary_seq_len_interpolation_factor", "mscale"),
            "mrope_section": ("mrope_section",),
        },
        write=_write,
        read=_read,
        order=1,
        flags={
            **own_flags(**YARN_FLAGS),
            **own_flags(f"yarn_{ORIGINAL_LENGTH}", "yarn_beta_fast", "yarn_beta_slow"),
            **negated(yarn_correction_range_round_to_int="no_yarn_correction_range_round_to_int"),
            **negated(apply_rope_fusion="no_rope_fusion"),
            "mrope_section": lambda sections: {"mrope_section": [*map(str, sections)]},
        },
    )
]
