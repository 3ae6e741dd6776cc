"""Nemotron and Minitron: LayerNorm, and an MLP of squared ReLU without a gate."""

from typing import ClassVar

from ..model.typed import Number, Size
from .common.decoder import dense, in_layers
from .common.family import Family
from .common.frameworks import Megatron, Nemo2
from .common.settings import GroupedSettings, key

NEMO2_DEFAULTS = """
nemotron.NemotronConfig: {parent: base.GPTConfig, num_layers: 32, hidden_size: 3072, num_attention_heads: 24,
  num_query_groups: 8, ffn_hidden_size: 9216, kv_channels: 128, attention_dropout: 0.0,
  layernorm_zero_centered_gamma: true, add_bias_linear: false, activation_func: squared_relu,
  share_embeddings_and_output_weights: false, position_embedding_type: rope, rotary_percent: 0.5, seq_length: 4096}
nemotron.Nemotron3Config4B: {parent: nemotron.NemotronConfig}
nemotron.Nemotron3Config8B: {parent: nemotron.NemotronConfig, hidden_size: 4096, num_attention_heads: 32,
  num_query_groups: null, ffn_hidden_size: 16384, kv_channels: null}
nemotron.Nemotron3Config22B: {parent: nemotron.NemotronConfig, num_layers: 40, hidden_size: 6144,
  num_attention_heads: 48, num_query_groups: null, ffn_hidden_size: 24576, kv_channels: null}
nemotron.Nemotron4Config15B: {parent: nemotron.NemotronConfig, hidden_size: 6144, num_attention_heads: 48,
  ffn_hidden_size: 24576, kv_channels: null}
nemotron.Nemotron4Config340B: {parent: nemotron.NemotronConfig, num_layers: 96, hidden_size: 18432,
  num_attention_heads: 96, ffn_hidden_size: 73728, kv_channels: null}
"""


class NemotronConfig(GroupedSettings):
    hidden_size: Size = 6144
    intermediate_size: Size = 24576
    num_attention_heads: Size = 48
    vocab_size: Size = 256000
    rms_norm_eps: Number = key(1e-5, "norm_eps")
    partial_rotary_factor: Number = 0.5
    attention_bias: bool = False
    mlp_bias: bool = False
    normalization: ClassVar = "LayerNorm"
    zero_centered_norm: ClassVar = True
    hidden_act: ClassVar = "relu2"
    gated_mlp: ClassVar = False


FAMILY = Family(
    "nemotron",
    "Nemotron, Minitron",
    ("NemotronForCausalLM",),
    NemotronConfig,
    dense,
    in_layers(),
    fixed={"hidden_act": ("relu2",)},
    constants={"hidden_act": "relu2"},
    megatron=Megatron(
        plain_classes="Nemotron[34]?Model",
        release="any Bridge, but export it with ckptflow: Bridge 0.7 removed Nemotron-4, and builds it as a plain GPT",
        nemo2=Nemo2("nemotron", "NemotronModel", "Nemotron3Config4B", NEMO2_DEFAULTS),
    ),
    float32="",
    plainness=6,
    aliases=("minitron",),
)
