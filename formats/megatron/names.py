"""Megatron-Core's tensor names, in Transformer Engine's spelling, and how each tensor is cut over ranks.

Layers and experts have their global numbers here. The files spell experts in ways of their own.
"""

import re
from collections.abc import Iterable, Mapping

from ...errors import BadInputError
from ...model import Architecture, Naming, Rule
from ...tensors import Tensor
from ..parallel_sizes import COLUMNS, COPY, GATED_ROWS, ROWS, Partition

LAYERS = "decoder.layers."
EXPERTS = "mlp.experts."
EMBEDDING = "embedding.word_embeddings.weight"
FINAL_NORM = "decoder.final_layernorm"
HEAD_MODULE = "output_layer"
HEAD = f"{HEAD_MODULE}.weight"
PREDICTION = "mtp.layers."

EXTRA_STATE = "_extra_state"
EXTRA_STATE_RULE = "_extra_state entry (FP8 scaling history, or nothing)"
TRAINING_STATE_RULE = "optimizer, scheduler or RNG state"

IN_LAYER = re.compile(r"decoder\.layers\.(\d+)\.(.+)")
IN_EXPERT = re.compile(r"mlp\.experts\.(\d+)\.(.+)")
# A norm that stands alone, and its name where it is fused with the next linear layer. Which is used varies by build.
NORM_SPELLINGS = {
    ".input_layernorm.": ".self_attention.linear_qkv.layer_norm_",
    ".pre_mlp_layernorm.": ".mlp.linear_fc1.layer_norm_",
    ".self_attention.q_layernorm.": ".self_attention.linear_q_up_proj.layer_norm_",
    ".self_attention.kv_layernorm.": ".self_attention.linear_kv_up_proj.layer_norm_",
}
COLUMN_PARALLEL = (
    "word_embeddings",
    HEAD_MODULE,
    "linear_qkv",
    "linear_q_proj",
    "linear_q_up_proj",
    "linear_kv_up_proj",
)
ROW_PARALLEL = ("linear_proj", "linear_fc2")
LATENT_DOWN = ("linear_q_down_proj", "linear_kv_down_proj")  # copies under Transformer Engine, else cut by rows


def _rules(architecture: Architecture) -> list[Rule]:
    layer = LAYERS + "{layer}."
    attention, mlp = layer + "self_attention.", layer + "mlp."
    plain = {
        "position_embedding": "embedding.position_embeddings.",
        "attention_norm": layer + "input_layernorm."
        if architecture.kv_lora_rank
        else attention + "linear_qkv.layer_norm_",
        "query_norm": attention + "q_layernorm.",
        "key_norm": attention + "k_layernorm.",
        "query_down": attention + "linear_q_down_proj.",
        "query_down_norm": attention + "linear_q_up_proj.layer_norm_",
        "query_up": attention + "linear_q_up_proj.",
        "key_value_down": attention + "linear_kv_down_proj.",
        "key_value_down_norm": attention + "linear_kv_up_proj.layer_norm_",
        "key_value_up": attention + "linear_kv_up_proj.",
        "attention_output": attention + "linear_proj.",
        "attention_output_norm": attention + "linear_proj.post_layernorm.",
        "mlp_norm": mlp + "linear_fc1.layer_norm_",
        "moe_norm": layer + "pre_mlp_layernorm.",
        "router": mlp + "router.",
        "mlp_output_norm": mlp + "linear_fc2.post_layernorm.",
        "final_norm": FINAL_NORM + ".",
    }
    rules = [Rule(name + "{parameter}", (module,)) for module, name in plain.items()]
    rules += [
        Rule(EMBEDDING, ("embedding",)),
        Rule(HEAD, ("head",)),
        Rule(mlp + "router.expert_bias", ("router_bias",)),
    ]
    if architecture.kv_lora_rank:
        rules.append(Rule(attention + "linear_q_proj.{parameter}", ("query",)))
    else:
        groups = architecture.num_key_value_heads
        rules.append(Rule(attention + "linear_qkv.{parameter}", ("query", "key", "value"), groups))
    for kind, prefix in {"": mlp, "expert_": mlp + "experts.{expert}.", "shared_": mlp + "shared_experts."}.items():
        first = (f"{kind}gate", f"{kind}up") if architecture.gated_mlp else (f"{kind}up",)
        rules += [
            Rule(prefix + "linear_fc1.{parameter}", first),
            Rule(prefix + "linear_fc2.{parameter}", (f"{kind}down",)),
        ]
    return rules


def _respell(tensors: Mapping[str, Tensor], architecture: Architecture) -> dict[str, Tensor]:
    expected = MEGATRON_CORE.shapes(architecture)

    def spelled(name: str) -> str:
        swaps = (swap for pair in NORM_SPELLINGS.items() for swap in (pair, pair[::-1]))
        return next((other for swap in swaps if (other := name.replace(*swap)) in expected), name)

    return unique((name if name in expected else spelled(name), tensor) for name, tensor in tensors.items())


MEGATRON_CORE = Naming("Megatron-Core", _rules, _respell)


def split_name(name: str) -> tuple[int | None, str]:
    """The layer, if there is one, and the rest of the name."""
    match = IN_LAYER.fullmatch(name)
    return (int(match[1]), match[2]) if match else (None, name)


def join_name(layer: int | None, rest: str) -> str:
    return rest if layer is None else f"{LAYERS}{layer}.{rest}"


def split_expert(rest: str) -> tuple[int | None, str]:
    """For a name within a layer: the expert, if there is one, and the name within the expert."""
    match = IN_EXPERT.fullmatch(rest)
    return (int(match[1]), match[2]) if match else (None, rest)


def unique(tensors: Iterable[tuple[str, Tensor]]) -> dict[str, Tensor]:
    result: dict[str, Tensor] = {}
    for name, tensor in tensors:
        if name in result:
            raise BadInputError(f"The checkpoint holds {name} twice, under different spellings.")
        result[name] = tensor
    return result


def module_of(name: str) -> tuple[str, str]:
    """The last two parts of a name, such as `linear_fc1` and `weight`."""
    module, parameter = ["", *name.split(".")][-2:]
    return module, parameter


def partition_of(name: str, architecture: Architecture) -> Partition:
    module, parameter = module_of(name)
    if parameter not in ("weight", "bias"):
        return COPY
    if module == "linear_fc1":
        return GATED_ROWS if architecture.gated_mlp else ROWS
    if module in ROW_PARALLEL and parameter == "weight":
        return COLUMNS
    return ROWS if module in COLUMN_PARALLEL else COPY
