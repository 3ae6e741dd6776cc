"""Experts. They have their global numbers here, and each kind of file spells those in a way of its own."""

from collections.abc import Mapping
from typing import Any

from ....errors import BadInputError
from ....families.common.frameworks import Fields
from ....model import Facts
from ....model.blocks.experts import Experts
from ....model.rules import fused, modules, plain
from . import CoreBlock, Table, marked, marks, own_flags, read_same, stated, write_same

SAME: Table = {
    "num_experts": ("num_moe_experts", int),
    "num_experts_per_tok": ("moe_router_topk", int),
    "moe_intermediate_size": ("moe_ffn_hidden_size", int),
    "shared_intermediate_size": ("moe_shared_expert_intermediate_size", int),
    "scoring_func": ("moe_router_score_function", str),
    "router_bias": ("moe_router_enable_expert_bias", bool),
    "n_group": ("moe_router_num_groups", int),
    "topk_group": ("moe_router_group_topk", int),
    "routed_scaling_factor": ("moe_router_topk_scaling_factor", float),
}
FURTHER_FLAGS = (
    "moe_layer_freq",
    "moe_router_pre_softmax",
    "moe_router_dtype",
    "moe_shared_expert_gate",
    "moe_latent_size",
)


def has_mixed_layers(facts: Facts) -> bool:
    """Whether `moe_layer_freq` is a list, which makes Core ask for a key per layer."""
    return bool(facts.num_experts and (len(facts.moe_layers) < facts.num_hidden_layers or facts.kv_lora_rank))


def _write(facts: Facts) -> Fields:
    if not facts.num_experts:
        return {}
    is_sigmoid, is_single = facts.scoring_func == "sigmoid", facts.num_experts_per_tok == 1
    if is_sigmoid and not facts.norm_topk_prob:
        raise BadInputError("The config's norm_topk_prob is false, and Megatron always normalises sigmoid scores.")
    if not is_sigmoid and is_single and facts.norm_topk_prob and facts.num_experts > 1:
        raise BadInputError(
            "The config's num_experts_per_tok is 1 with normalised weights, and Megatron refuses such a router."
        )
    unused = ["moe_router_num_groups", "moe_router_group_topk"] if facts.n_group == 1 else []
    unused += [] if facts.shared_intermediate_size else ["moe_shared_expert_intermediate_size"]
    unused += ["moe_router_topk_scaling_factor"] if facts.routed_scaling_factor == 1 else []
    return write_same(facts, SAME) | {
        **dict.fromkeys(unused),
        "moe_layer_freq": marks(facts.moe_layers, facts) if has_mixed_layers(facts) else 1,
        "moe_router_pre_softmax": is_sigmoid or is_single or not facts.norm_topk_prob,
        "moe_router_dtype": "fp32" if is_sigmoid else None,
        **({"moe_latent_size": facts.moe_latent_size} if facts.moe_latent_size else {}),
        **({"moe_shared_expert_gate": True} if facts.shared_expert_gate else {}),
    }


def _read(fields: Fields, facts: Mapping[str, Any]) -> dict[str, Any]:
    if not fields.get("num_moe_experts"):
        return {"num_experts": 0} if "num_moe_experts" in fields else {}
    if "sinkhorn" in str(fields.get("moe_router_load_balancing_type")):
        raise BadInputError("The checkpoint's moe_router_load_balancing_type is sinkhorn, which no family routes by.")
    implied = {"moe_intermediate_size": facts["intermediate_size"]} if "intermediate_size" in facts else {}
    implied |= {"shared_intermediate_size": 0, "n_group": 1, "topk_group": 1, "routed_scaling_factor": 1.0}
    found = implied | read_same(fields, SAME) | {"shared_expert_gate": bool(fields.get("moe_shared_expert_gate"))}
    found["moe_latent_size"] = stated(fields, "moe_latent_size", int)
    if not (fields.get("moe_router_group_topk") and fields.get("moe_router_num_groups")):
        found |= {"n_group": 1, "topk_group": 1}
    count = facts.get("num_hidden_layers", 0)
    found["moe_layers"] = marked(fields, "moe_layer_freq", count, lambda layer, period: layer % period == 0)
    found["norm_topk_prob"] = found.get("scoring_func") == "sigmoid" or not fields.get("moe_router_pre_softmax")
    return found


ENTRIES = [
    CoreBlock(
        Experts,
        [
            *modules("experts", norm="pre_mlp_layernorm", router="mlp.router"),
            *plain("experts", norm="mlp.linear_fc1.layer_norm_{parameter}"),  # as local layers save it in torch_dist
            *plain("experts", router_bias="mlp.router.expert_bias", shared_weight="mlp.shared_experts.gate_weight"),
            *modules("experts", "mlp.", to_latent="fc1_latent_proj", from_latent="fc2_latent_proj"),
            fused("experts", "mlp.experts.{expert}.linear_fc1", "gate", "up"),
            fused("experts", "mlp.shared_experts.linear_fc1", "shared_gate", "shared_up"),
            *modules("experts", "mlp.", down="experts.{expert}.linear_fc2", shared_down="shared_experts.linear_fc2"),
        ],
        letter="E",
        same=SAME,
        also_spelled={
            "num_experts": ("num_experts",),
            "moe_latent_size": ("moe_latent_size",),
            "moe_layers": ("moe_layer_freq",),
            "norm_topk_prob": ("moe_router_pre_softmax",),
            "shared_expert_gate": ("moe_shared_expert_gate",),
        },
        write=_write,
        read=_read,
        order=4,
        flags=own_flags(*(name for name, _ in SAME.values()), *FURTHER_FLAGS, "moe_latent_size"),
    )
]
