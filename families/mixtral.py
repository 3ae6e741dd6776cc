"""Mixtral: a Mistral with experts in every layer."""

from dataclasses import replace
from typing import Any

from ..model import Model
from ..model.blocks.experts import Experts
from ..model.rules import modules
from ..model.typed import Number, Size
from . import llama
from .common.decoder import attentions, in_layers, sparse
from .common.family import Family
from .common.frameworks import Megatron, Nemo2
from .common.llama_cpp import EXPERTS
from .common.settings import GroupedSettings, key

NEMO2_DEFAULTS = """
mixtral.MixtralConfig: {parent: base.GPTConfig, num_layers: 32, hidden_size: 4096, num_attention_heads: 32,
  num_query_groups: 8, ffn_hidden_size: 14336, attention_dropout: 0.0, add_bias_linear: false, gated_linear_unit: true,
  activation_func: silu, num_moe_experts: 8, normalization: RMSNorm, bias_activation_fusion: true,
  share_embeddings_and_output_weights: false, position_embedding_type: rope, rotary_base: 1000000.0, seq_length: 4096,
  max_position_embeddings: 4096}
mixtral.MixtralConfig8x3B: {parent: mixtral.MixtralConfig, hidden_size: 2560, ffn_hidden_size: 8960}
mixtral.MixtralConfig8x7B: {parent: mixtral.MixtralConfig}
mixtral.MixtralConfig8x22B: {parent: mixtral.MixtralConfig, num_layers: 56, hidden_size: 6144, num_attention_heads: 48,
  ffn_hidden_size: 16384}
"""
NAMES = [
    *modules("experts", router="block_sparse_moe.gate"),
    *modules("experts", "block_sparse_moe.experts.{expert}.", gate="w1", up="w3", down="w2"),
]


class MixtralConfig(GroupedSettings):
    intermediate_size: Size = 14336
    max_position_embeddings: Size = 131072
    num_key_value_heads: Size | None = 8
    rms_norm_eps: Number = 1e-5
    rope_theta: Number = 1e6
    sliding_window: Size | None = None
    num_experts: Size = key(8, "num_local_experts", "num_experts")
    num_experts_per_tok: Size = 2


def describe(config: Any) -> Model:
    return sparse(config, attentions(config), Experts.of(config, moe_intermediate_size=config.intermediate_size))


FAMILY = Family(
    "mixtral",
    "Mixtral",
    ("MixtralForCausalLM",),
    MixtralConfig,
    describe,
    in_layers(*NAMES),
    write_rest=lambda facts: {"intermediate_size": facts.moe_intermediate_size},
    megatron=Megatron(nemo2=Nemo2("mixtral", "MixtralModel", "MixtralConfig8x7B", NEMO2_DEFAULTS)),
    gguf=replace(llama.GGUF, holds=EXPERTS),
    float32="",
    plainness=11,
)
