"""Phi-3: fused QKV and a fused MLP."""

from ..model.rules import Rule, fused
from ..model.typed import Number, Size
from .common.decoder import FUSED_MLP, dense, in_layers
from .common.family import Family
from .common.frameworks import Megatron, Nemo2
from .common.llama_cpp import Gguf, full_heads
from .common.settings import GroupedSettings

NEMO2_DEFAULTS = """
phi3mini.Phi3Config: {parent: base.GPTConfig, attention_dropout: 0.0, add_bias_linear: false, gated_linear_unit: true,
  activation_func: silu, normalization: RMSNorm, share_embeddings_and_output_weights: false,
  position_embedding_type: rope, seq_length: 4096}
phi3mini.Phi3ConfigMini: {parent: phi3mini.Phi3Config, num_layers: 32, hidden_size: 3072, num_attention_heads: 32,
  num_query_groups: 32, ffn_hidden_size: 8192, vocab_size: 32064}
"""


class Phi3Config(GroupedSettings):
    hidden_size: Size = 3072
    intermediate_size: Size = 8192
    vocab_size: Size = 32064
    rms_norm_eps: Number = 1e-5
    sliding_window: Size | None = None
    partial_rotary_factor: Number = 1.0


FAMILY = Family(
    "phi3",
    "Phi-3",
    ("Phi3ForCausalLM",),
    Phi3Config,
    dense,
    in_layers(fused("attention", "self_attn.qkv_proj", "query", "key", "value"), FUSED_MLP),
    constants={"hidden_act": "silu", "pad_token_id": None},  # the default may lie beyond the vocabulary
    rope_kinds=(),
    megatron=Megatron(nemo2=Nemo2("phi3mini", "Phi3Model", "Phi3ConfigMini", NEMO2_DEFAULTS)),
    gguf=Gguf(
        "phi3",
        [Rule("attention", "ATTN_QKV", ("query", "key", "value")), Rule("mlp", "FFN_UP", ("gate", "up"))],
        "partial_rotary_factor",
        ("longrope",),
        full_heads,
        stripping_name="phi3",
    ),
    float32="",
    plainness=5,
    ships_code=True,
)
