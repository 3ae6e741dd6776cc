"""Rope, which llama.cpp takes from keys and, for some kinds of scaling, from tensors."""

import math
from typing import Any, NamedTuple

import numpy as np
from gguf import Keys

from ...errors import BadInputError
from ...model import Config, Facts
from ...model.rope import ORIGINAL_LENGTH, rope_fields
from ...model.typed import REQUIRED, Number, Size, typed
from ...tensors import DType, Tensor
from ...tensors.operations.generated import given
from .names import weight

YARN_BETAS = (32, 1)  # llama.cpp reads no others


class Rotary(NamedTuple):
    keys: dict[str, Any]
    tensors: dict[str, Tensor]


def describe(facts: Facts, config: Config) -> Rotary:
    width = facts.qk_rope_head_dim or int(facts.head_dim * facts.partial_rotary_factor)
    keys, tables = {Keys.Rope.DIMENSION_COUNT: width, Keys.Rope.FREQ_BASE: float(facts.rope_theta)}, {}
    if local := facts.get("local_rope_theta"):
        keys[Keys.Rope.FREQ_BASE_SWA] = float(local)
    scaling = facts.rope_scaling
    kind = scaling and scaling.kind
    if kind in ("linear", "yarn"):
        keys |= {Keys.Rope.SCALING_TYPE: kind, Keys.Rope.SCALING_FACTOR: float(scaling.factor)}
    if kind == "yarn":
        keys[Keys.Rope.SCALING_ORIG_CTX_LEN] = scaling.original_max_position_embeddings or facts.max_position_embeddings
        keys |= {Keys.Rope.SCALING_YARN_LOG_MUL: 0.1 * scaling.mscale_all_dim} if facts.kv_lora_rank else {}
    elif kind == "llama3":
        tables = {"ROPE_FREQS": _slowed(facts, width)}
    elif kind == "longrope":
        stated = rope_fields(config) | {name: config[name] for name in [ORIGINAL_LENGTH] if config.get(name)}
        keys |= _long_keys(stated, facts.max_position_embeddings)
        tables = {f"ROPE_FACTORS_{reach.upper()}": _factors(stated, reach, width) for reach in ("long", "short")}
    floats = {weight(member): np.asarray(values, "<f4") for member, values in tables.items()}
    return Rotary(keys, {name: given(values.tobytes(), DType.F32, values.shape) for name, values in floats.items()})


def differences(facts: Facts) -> list[str]:
    """The settings of YaRN that llama.cpp would replace by others."""
    if not (scaling := facts.rope_scaling) or scaling.kind != "yarn":
        return []
    is_followed = scaling.mscale_all_dim == (scaling.mscale if facts.kv_lora_rank else 0)
    betas = [] if (scaling.beta_fast, scaling.beta_slow) == YARN_BETAS else ["beta_fast and beta_slow"]
    return betas + ["mscale and mscale_all_dim"] * (not is_followed) + ["factor"] * (scaling.factor < 1)


def _slowed(facts: Facts, width: int) -> Any:
    """For each frequency, the plain one over the scaled one."""
    scaling, one = facts.rope_scaling, np.float32(1)
    frequencies = one / np.float32(facts.rope_theta) ** (np.arange(0, width, 2, dtype=np.float32) / width)
    turns = (scaling.original_max_position_embeddings or facts.max_position_embeddings) / (2 * math.pi / frequencies)
    with np.errstate(all="ignore"):
        share = (turns - scaling.low_freq_factor) / (scaling.high_freq_factor - scaling.low_freq_factor)
        between = 1 / ((1 - share) / scaling.factor + share)
    return np.select(
        [turns <= scaling.low_freq_factor, turns >= scaling.high_freq_factor], [scaling.factor, 1], between
    )


def _long_keys(stated: Config, length: int) -> dict[str, Any]:
    original = typed(stated, ORIGINAL_LENGTH, Size, REQUIRED)
    factor = typed(stated, "factor", float) or length / original
    implied = math.sqrt(1 + math.log(factor) / math.log(max(original, 2))) if factor > 1 else 1.0
    amplitude = float(typed(stated, "attention_factor", float) or implied)
    return {Keys.Rope.SCALING_ORIG_CTX_LEN: original, Keys.Rope.SCALING_ATTN_FACTOR: amplitude}


def _factors(stated: Config, reach: str, width: int) -> Any:
    factors = typed(stated, f"{reach}_factor", list[Number], REQUIRED)
    if len(factors) != width // 2:
        raise BadInputError(f"The config's {reach}_factor has {len(factors)} entries, for {width // 2} frequencies.")
    return factors
