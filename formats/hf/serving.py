"""At which tensor-parallel sizes vLLM and SGLang take FP8 blocks, by the rules in their source."""

import re
from collections.abc import Iterator, Mapping

from ...model import Config
from ...model.config_parts import language_parts
from ...tensors import Tensor

BY_COLUMNS = re.compile(r"o_proj|out_proj|dense|down_proj|w2|fc2|dense_4h_to_h")
FUSED = re.compile(r"[qkv]_proj|(gate|up)_proj|w[13]|q_a_proj")
NOT_SPLIT = ("q_a_proj", "kv_a_proj_with_mqa")
RULES = "By the size rules in their source, which was not run, vLLM and SGLang"


def verdict(matrices: Mapping[str, Tensor], config: Config, block: int) -> str:
    """`block` is 1 for scales by channel."""
    if block == 1:
        return f"{RULES} can serve it at any TP that the unquantised model allows."
    stated = {name: value for part in language_parts(config) for name, value in part.fields.items()}
    if type(heads := stated.get("num_attention_heads")) is not int or heads < 1:
        return f"{RULES} need each rank's share of a matrix to divide by {block}. Else use --quantize fp8-channel."
    groups = found if type(found := stated.get("num_key_value_heads")) is int and found > 0 else heads
    kinds = {(name.split(".")[-2], own.shape): name for name, own in reversed([*matrices.items()])}

    def uneven(tp: int) -> Iterator[str]:
        for (module, (rows, columns)), name in kinds.items():
            for size, ranks in _shares(module, rows, columns, heads, groups, tp):
                if size % (ranks * block):
                    yield f"{name.removesuffix('.weight')} has a part of {size} rows"

    if cause := next(uneven(1), None):
        return f"{RULES} cannot serve it: {cause}, which is no multiple of {block}. Use --quantize fp8-channel."
    possible = (tp for tp in range(1, heads + 1) if not heads % tp and not (groups % tp and tp % groups))
    sizes = ", ".join(str(tp) for tp in possible if not any(uneven(tp)))
    return f"{RULES} can serve it at TP {sizes}. For other sizes, use --quantize fp8-channel."


def _shares(module: str, rows: int, columns: int, heads: int, groups: int, tp: int) -> list[tuple[int, int]]:
    """The lengths that must be whole blocks on each rank, and over how many ranks each is cut."""
    if module == "qkv_proj":
        head = rows // (heads + 2 * groups)
        return [(heads * head, tp), (groups * head, min(tp, groups))]
    if module == "gate_up_proj":
        return [(rows // 2, tp)]
    ranks = 1 if module in NOT_SPLIT else min(tp, groups) if module in ("k_proj", "v_proj") else tp
    if ranks == 1 and not FUSED.fullmatch(module):
        return []
    return [(columns if BY_COLUMNS.fullmatch(module) else rows, ranks)]
