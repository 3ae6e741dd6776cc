"""Nemotron-H: each layer is one block, of Mamba-2, attention, an MLP or experts."""

from collections.abc import Iterable
from typing import ClassVar

from ..errors import BadInputError, some
from ..model import Config, Facts, Model, Rule
from ..model.blocks.attention import Attention
from ..model.blocks.experts import Experts
from ..model.blocks.mamba2 import Mamba2
from ..model.blocks.mlp import MLP
from ..model.rules import fused, modules, plain, under
from ..model.structure import PREDICTOR, TEXT
from ..model.typed import Count, Number, Size
from .common.decoder import decoder
from .common.family import Family
from .common.frameworks import BridgeClasses, Megatron
from .common.predictors import JOINING, predicting
from .common.settings import Settings, key

LETTERS = {"M": "mamba", "*": "attention", "-": "mlp", "E": "experts"}
LISTED = {"linear_attention": "mamba", "full_attention": "attention", "moe": "experts"}
UNLIMITED = ([0, float("inf")], [0, {"__float__": "Infinity"}], (0, float("inf")))


class NemotronHConfig(Settings):
    hidden_size: Size = 4096
    vocab_size: Size = 131072
    max_position_embeddings: Size = 4096
    rms_norm_eps: Number = key(1e-5, "layer_norm_epsilon")
    tie_word_embeddings: bool = False
    layers_block_type: list[str] | None = key(None, "layers_block_type", "layer_types")
    hybrid_override_pattern: str = "ME*-"
    num_nextn_predict_layers: Count = 0
    mtp_use_repeated_layer: bool = True
    mtp_layers_block_type: list[str] | None = None
    mtp_hybrid_override_pattern: str = "*E"
    num_attention_heads: Size = 32
    num_key_value_heads: Size | None = 8
    head_dim: Size | None = 128
    attention_dropout: Number = 0.0
    intermediate_size: Size = 21504
    mamba_num_heads: Size = 128
    mamba_head_dim: Size = 64
    ssm_state_size: Size = 128
    n_groups: Size = key(8, "n_groups", "mamba_n_groups")
    conv_kernel: Size = key(4, "conv_kernel", "mamba_d_conv")
    num_experts: Size = key(8, "n_routed_experts", "num_local_experts")
    num_experts_per_tok: Size = 2
    moe_intermediate_size: Size = 7688
    shared_intermediate_size: Size = key(7688, "moe_shared_expert_intermediate_size")
    moe_latent_size: Size | None = None
    norm_topk_prob: bool = True
    n_group: Size = 1
    topk_group: Size = 1
    routed_scaling_factor: Number = 1.0
    position_embedding_type: ClassVar = "none"
    hidden_act: ClassVar = "relu2"
    gated_mlp: ClassVar = False
    scoring_func: ClassVar = "sigmoid"
    router_bias: ClassVar = True


def describe(config: NemotronHConfig) -> Model:
    blocks = {kind.slot: kind.of(config) for kind in (Mamba2, Attention, MLP, Experts)}
    layers = [(blocks[slot],) for slot in _slots(config.layers_block_type or config.hybrid_override_pattern)]
    model = Model({TEXT: decoder(config, layers, spare=(blocks["attention"], blocks["mlp"]))})
    count = (
        min(config.num_nextn_predict_layers, 1) if config.mtp_use_repeated_layer else config.num_nextn_predict_layers
    )
    own = _slots(config.mtp_layers_block_type or config.mtp_hybrid_override_pattern) if count else []
    if len(set(own)) < len(own):
        raise BadInputError("The config's mtp_layers_block_type has one kind of layer twice, which cannot be carried.")
    return predicting(model, count if own else 0, *(blocks[slot] for slot in own))


def _slots(kinds: Iterable[str]) -> list[str]:
    slots = [(LETTERS | LISTED).get(kind, kind) for kind in kinds]
    if unknown := sorted(set(slots) - set(LETTERS.values())):
        raise BadInputError(f"The config has layers of the kind {some(unknown)}, which Nemotron-H does not have.")
    return slots


def _pattern(slots: Iterable[str]) -> str:
    letters = {slot: letter for letter, slot in LETTERS.items()}
    return "".join(letters.get(slot, "?") for slot in slots)


def _write_rest(facts: Facts) -> Config:
    pattern = _pattern(facts.layer_blocks or ["attention"])
    config: Config = {"hybrid_override_pattern": pattern, "num_hidden_layers": len(pattern)}
    if facts.num_nextn_predict_layers and facts.predictor_blocks:
        config["mtp_hybrid_override_pattern"] = _pattern(facts.predictor_blocks)
        config["mtp_use_repeated_layer"] = facts.num_nextn_predict_layers == 1
    return config | ({} if facts.get("num_experts") else dict.fromkeys(EXPERT_SIZES, 1))


EXPERT_SIZES = (
    "n_routed_experts",
    "num_experts_per_tok",
    "moe_intermediate_size",
    "moe_shared_expert_intermediate_size",
)
MIXER = [
    fused("mamba", "in_proj", "z", "x", "B", "C", "dt"),
    fused("mamba", "conv1d", "conv_x", "conv_B", "conv_C"),
    *plain("mamba", A_log="A_log", D="D", dt_bias="dt_bias"),
    *modules("mamba", output_norm="norm", output="out_proj"),
    *modules("attention", query="q_proj", key="k_proj", value="v_proj", output="o_proj"),
    *modules("mlp", up="up_proj", down="down_proj"),
    *modules("experts", router="gate", up="experts.{expert}.up_proj", down="experts.{expert}.down_proj"),
    *(Rule("experts", f"experts.{part}_proj", (part,), stacked=True) for part in ("up", "down")),
    *modules("experts", "shared_experts.", shared_up="up_proj", shared_down="down_proj"),
    *modules("experts", to_latent="fc1_latent_proj", from_latent="fc2_latent_proj"),
    *plain("experts", router_bias="gate.e_score_correction_bias"),
]
LAYER = [*(rule for slot in LETTERS.values() for rule in modules(slot, norm="norm")), *under("mixer.", MIXER)]
PREDICTION = [*under("{block}.", (*JOINING, *LAYER)), *modules("predictor", norm="{last_block}.final_layernorm")]
BACKBONE = [
    *modules("embedding", tokens="embeddings"),
    *modules("embedding", tokens="embedding"),
    *under("layers.{layer}.", LAYER),
    *modules("head", norm="norm_f"),
]
FAMILY = Family(
    "nemotron_h",
    "Nemotron-H",
    ("NemotronHForCausalLM",),
    NemotronHConfig,
    describe,
    {
        TEXT: [*under("backbone.", BACKBONE), *under("model.", BACKBONE), *modules("head", tokens="lm_head")],
        PREDICTOR: under("mtp.layers.", PREDICTION),
    },
    fixed={"mlp_hidden_act": ("relu2",), "mamba_hidden_act": ("silu", "swish")}
    | dict.fromkeys(("use_conv_bias", "mamba_conv_bias"), (True,))
    | dict.fromkeys(("use_bias", "mlp_bias", "attention_bias"), (False,))
    | dict.fromkeys(("time_step_limit", "mamba_dt_limit"), UNLIMITED),
    constants={},
    write_rest=_write_rest,
    megatron=Megatron(
        BridgeClasses("hybrid.model_config.BridgeHybridModelConfig", "hybrid.BridgeHybridModelBuilder"),
        own_classes="(Bridge)?Hybrid(Model)|MambaModel|Nemotron(H|Nano|3Nano)",
        is_hybrid=True,
    ),
    plainness=17,
    ships_code=True,
)
