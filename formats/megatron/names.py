"""Megatron-Core's tensor names, in Transformer Engine's spelling, and how each tensor is cut over ranks."""

import re
from collections.abc import Iterable

from ...errors import BadInputError
from ...models import Architecture, Naming, Rule
from ...tensors import Tensor
from ..partition import COLUMNS, COPY, GATED_ROWS, ROWS, Partition

LAYERS = "decoder.layers."
EMBEDDING = "embedding.word_embeddings.weight"
FINAL_NORM = "decoder.final_layernorm"
HEAD_MODULE = "output_layer"
HEAD = f"{HEAD_MODULE}.weight"
LINEAR_MODULES = ("self_attention.linear_qkv", "self_attention.linear_proj", "mlp.linear_fc1", "mlp.linear_fc2")

EXTRA_STATE = "_extra_state"
EXTRA_STATE_RULE = "_extra_state entry (FP8 scaling history, or nothing)"
TRAINING_STATE_RULE = "optimizer, scheduler or RNG state"

IN_LAYER = re.compile(r"decoder\.layers\.(\d+)\.(.+)")
LOCAL_SPELLING = {
    "input_layernorm.weight": "self_attention.linear_qkv.layer_norm_weight",
    "pre_mlp_layernorm.weight": "mlp.linear_fc1.layer_norm_weight",
}
PARTITIONS = {
    EMBEDDING: ROWS,
    "self_attention.linear_qkv.layer_norm_weight": COPY,
    "self_attention.linear_qkv.weight": ROWS,
    "self_attention.linear_qkv.bias": ROWS,
    "self_attention.linear_proj.weight": COLUMNS,
    "self_attention.linear_proj.bias": COPY,
    "mlp.linear_fc1.layer_norm_weight": COPY,
    "mlp.linear_fc1.weight": GATED_ROWS,
    "mlp.linear_fc1.bias": GATED_ROWS,
    "mlp.linear_fc2.weight": COLUMNS,
    "mlp.linear_fc2.bias": COPY,
    f"{FINAL_NORM}.weight": COPY,
    HEAD: ROWS,
}


def _rules(architecture: Architecture) -> list[Rule]:
    attention, mlp = LAYERS + "{layer}.self_attention.", LAYERS + "{layer}.mlp."
    return [
        Rule(EMBEDDING, ("embedding",)),
        Rule(attention + "linear_qkv.layer_norm_{parameter}", ("attention_norm",)),
        Rule(attention + "linear_qkv.{parameter}", ("query", "key", "value"), architecture.num_key_value_heads),
        Rule(attention + "linear_proj.{parameter}", ("attention_output",)),
        Rule(mlp + "linear_fc1.layer_norm_{parameter}", ("mlp_norm",)),
        Rule(mlp + "linear_fc1.{parameter}", ("gate", "up")),
        Rule(mlp + "linear_fc2.{parameter}", ("down",)),
        Rule(FINAL_NORM + ".{parameter}", ("final_norm",)),
        Rule(HEAD, ("head",)),
    ]


MEGATRON_CORE = Naming("Megatron-Core", _rules)


def split_name(name: str) -> tuple[int | None, str]:
    """The layer, if there is one, and the rest of the name in Transformer Engine's spelling."""
    match = IN_LAYER.fullmatch(name)
    return (int(match[1]), LOCAL_SPELLING.get(match[2], match[2])) if match else (None, name)


def join_name(layer: int | None, rest: str) -> str:
    return rest if layer is None else f"{LAYERS}{layer}.{rest}"


def respelled(tensors: Iterable[tuple[str, Tensor]]) -> dict[str, Tensor]:
    """The tensors under Transformer Engine's names, of which no two may then be the same."""
    result: dict[str, Tensor] = {}
    for stored_name, tensor in tensors:
        name = join_name(*split_name(stored_name))
        if name in result:
            raise BadInputError(f"The checkpoint holds {name} twice, under different spellings.")
        result[name] = tensor
    return result


def partition_of(name: str) -> Partition:
    if partition := PARTITIONS.get(split_name(name)[1]):
        return partition
    raise BadInputError(f"{name} is no tensor of a Llama model, and ckptflow has no rule for joining its ranks.")
