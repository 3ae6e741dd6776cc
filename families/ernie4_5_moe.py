"""ERNIE 4.5: an interleaved rope, and softmax experts with a routing bias."""

from typing import ClassVar

from ..model import Config, Facts, Model, Rule
from ..model.blocks.experts import Experts
from ..model.rules import AsRow
from ..model.typed import Count, Number, Size
from .common.decoder import attentions, in_layers, sparse
from .common.family import SILU, Family
from .common.frameworks import GPT_CONFIG, Dialect, Fields, Megatron, OwnSettings, Writing, with_spec
from .common.settings import GroupedSettings, key

# Core has a routing bias only beside sigmoid scores, so Bridge's router gives it the log odds of the softmax.
SPEC = "ernie45_decoder_block_spec"
AS_SIGMOID = with_spec(f"ernie.ernie_router.{SPEC}", moe_router_score_function="sigmoid", moe_router_dtype="fp32")
BIASES = [
    Rule("experts", f"{module}.moe_statics.e_score_correction_bias", ("router_bias",), steps=(AsRow(),))
    for module in ("mlp", "mlp.gate")
]


class Ernie45MoeConfig(GroupedSettings):
    num_hidden_layers: Size = 28
    hidden_size: Size = 2560
    intermediate_size: Size = 12288
    num_attention_heads: Size = 20
    num_key_value_heads: Size | None = 4
    vocab_size: Size = 103424
    max_position_embeddings: Size = 131072
    rms_norm_eps: Number = 1e-5
    rope_theta: Number = 500000.0
    tie_word_embeddings: bool = True
    num_experts: Size = key(64, "moe_num_experts", "num_experts")
    num_experts_per_tok: Size = key(6, "moe_k", "num_experts_per_tok")
    moe_intermediate_size: Size = 1536
    moe_num_shared_experts: Count = 2
    moe_layer_start_index: Count = 1
    moe_layer_end_index: int = -1
    moe_layer_interval: Size = 1
    rope_interleaved: ClassVar = True
    router_bias: ClassVar = True


def describe(config: Ernie45MoeConfig) -> Model:
    count, step, last = config.num_hidden_layers, config.moe_layer_interval, config.moe_layer_end_index
    within = range(config.moe_layer_start_index, count if last == -1 else last + 1)
    experts = Experts.of(config, shared_intermediate_size=config.moe_num_shared_experts * config.moe_intermediate_size)
    return sparse(config, attentions(config), experts, [at for at in range(step - 1, count, step) if at in within])


def _write_rest(facts: Facts) -> Config:
    layers = [*facts.moe_layers] or [facts.num_hidden_layers]
    return {
        "moe_num_shared_experts": facts.shared_intermediate_size // facts.moe_intermediate_size,
        "moe_layer_start_index": layers[0],
        "moe_layer_end_index": layers[-1],
        "moe_layer_interval": layers[1] - layers[0] if len(layers) > 1 else 1,
    }


def _write(writing: Writing) -> Fields:
    return AS_SIGMOID(writing) if writing.dialect == "bridge" else writing.fields


def _read(fields: Fields, dialect: Dialect) -> OwnSettings:
    is_own = dialect == "bridge" and fields.get("moe_router_score_function") == "sigmoid"
    router = {"moe_router_score_function": "softmax", "moe_router_pre_softmax": False} if is_own else {}
    return OwnSettings(
        router | {"attention_dropout": 0.0}
    )  # Bridge's importer leaves Core's default, and ERNIE has none


FAMILY = Family(
    "ernie4_5_moe",
    "ERNIE 4.5 MoE",
    ("Ernie4_5_MoeForCausalLM",),
    Ernie45MoeConfig,
    describe,
    in_layers(*BIASES),
    fixed=SILU | {"use_bias": (False,), "moe_norm_min": (1e-12,), "moe_gate_act": ("softmax",)},
    write_rest=_write_rest,
    megatron=Megatron(
        GPT_CONFIG, specs=(SPEC,), beyond_flags="a routing bias beside softmax scores", write=_write, read=_read
    ),
    ships_code=True,
)
