"""GLM-5: latent attention to the tokens that an indexer picks."""

from dataclasses import replace

from ..errors import BadInputError
from ..model import Config, Facts, Model
from ..model.blocks.experts import Experts
from ..model.blocks.sparse_attention import SparseAttention
from ..model.rules import modules
from ..model.typed import Count, Number, Size
from . import deepseek_v3, glm4_moe_lite
from .common.decoder import expert_layers, in_layers, sparse
from .common.frameworks import BridgeClasses, Megatron
from .common.predictors import after_the_layers, predicting
from .common.settings import key

NAMES = [
    *deepseek_v3.LATENT,
    *modules("attention", "self_attn.indexer.", index_query="wq_b", index_key="wk", index_norm="k_norm"),
    *modules("attention", index_weights="self_attn.indexer.weights_proj"),
]
SHARES = {"full": False, "F": False, "shared": True, "S": True}


class GlmMoeDsaConfig(glm4_moe_lite.Glm4MoeLiteConfig):
    num_hidden_layers: Size = 78
    hidden_size: Size = 6144
    intermediate_size: Size = 12288
    num_attention_heads: Size = 64
    q_lora_rank: Size | None = 2048
    first_k_dense_replace: Count = 3
    num_experts: Size = key(256, "n_routed_experts", "num_local_experts", "num_experts")
    num_experts_per_tok: Size = 8
    moe_intermediate_size: Size = 2048
    routed_scaling_factor: Number = 2.5
    index_topk: Size = 2048
    index_n_heads: Size = 32
    index_head_dim: Size = 128
    indexer_types: list[str] | None = None
    index_topk_pattern: list[str] | str | None = None
    index_topk_freq: Count = 1
    index_skip_topk_offset: Count = 2


def _sharing(config: GlmMoeDsaConfig) -> list[bool]:
    count, period = config.num_hidden_layers, config.index_topk_freq or 1
    by_rule = ["S" if max(at - config.index_skip_topk_offset + 1, 0) % period else "F" for at in range(count)]
    kinds = list(config.indexer_types or config.index_topk_pattern or by_rule)[:count]
    if len(kinds) < count or set(kinds) - SHARES.keys() or SHARES[kinds[0]]:
        raise BadInputError(f"The config's indexer_types must be full or shared for {count} layers, and start full.")
    return [SHARES[kind] for kind in kinds]


def describe(config: GlmMoeDsaConfig) -> Model:
    if not config.q_lora_rank:
        raise BadInputError("The config has no q_lora_rank, and the indexer works on that latent state.")
    attention, experts = SparseAttention.of(config), Experts.of(config)
    mixers = [replace(attention, shares_index=shares) for shares in _sharing(config)]
    model = sparse(config, mixers, experts, expert_layers(config))
    return predicting(model, config.num_nextn_predict_layers, attention, experts)


def _write_rest(facts: Facts) -> Config:
    kinds = ["shared" if layer in facts.index_sharing_layers else "full" for layer in range(facts.num_hidden_layers)]
    return deepseek_v3.write_rest(facts, is_listed=True) | {"indexer_types": kinds}


FAMILY = replace(
    glm4_moe_lite.FAMILY,
    model_type="glm_moe_dsa",
    title="GLM-5",
    classes=("GlmMoeDsaForCausalLM",),
    settings=GlmMoeDsaConfig,
    describe=describe,
    names=in_layers(*NAMES) | after_the_layers(*NAMES),
    fixed={**deepseek_v3.FAMILY.fixed, "indexer_rope_interleave": (True,), "mlp_bias": (False,)},
    constants={**deepseek_v3.FAMILY.constants, "indexer_rope_interleave": True},
    write_rest=_write_rest,
    megatron=Megatron(
        BridgeClasses(
            "glm_moe_dsa.glm5_config.GLM5ModelConfig",
            "glm_moe_dsa.glm5_config.GLM5ModelBuilder",
            "transformer_config.MLATransformerConfig",
        ),
        own_classes="GLM5Model",
        is_hybrid=True,
        beyond_flags="its stack of layers",
    ),
    plainness=None,
    layer_kinds=("indexed_attention", "deepseek_sparse_attention"),
)
