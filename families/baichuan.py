"""Baichuan2 7B, which scales each row of its head to unit length. Its code is in its repository."""

from typing import ClassVar

from ..model import Config
from ..model.rules import fused
from ..model.typed import Size
from .chatglm import PLAIN_ROPE
from .common.decoder import dense, in_layers
from .common.family import SILU, Family
from .common.frameworks import Megatron, Nemo2
from .common.settings import DecoderSettings

NEMO2_DEFAULTS = """
baichuan.Baichuan2Config: {parent: base.GPTConfig, attention_dropout: 0.0, layernorm_epsilon: 1.0e-06,
  add_bias_linear: false, gated_linear_unit: true, activation_func: silu, normalization: RMSNorm,
  share_embeddings_and_output_weights: false, seq_length: 4096}
baichuan.Baichuan2Config7B: {parent: baichuan.Baichuan2Config, num_layers: 32, hidden_size: 4096,
  num_attention_heads: 32, num_query_groups: 32, ffn_hidden_size: 11008, position_embedding_type: rope}
"""


class BaichuanConfig(DecoderSettings):
    intermediate_size: Size = 11008
    vocab_size: Size = 125696
    normalized_head: ClassVar = True


def _impostor(config: Config) -> str | None:
    if "BaiChuanForCausalLM" in (config.get("architectures") or ()):
        return "the architectures of the first Baichuan, whose head is not normalised"
    is_13b = "max_position_embeddings" not in config or config.get("hidden_size") == 5120
    return "the hidden_size or the absent max_position_embeddings of Baichuan 13B, which uses ALiBi" if is_13b else None


FAMILY = Family(
    "baichuan",
    "Baichuan2 7B",
    ("BaichuanForCausalLM",),
    BaichuanConfig,
    dense,
    in_layers(fused("attention", "self_attn.W_pack", "query", "key", "value")),
    fixed={**SILU, **PLAIN_ROPE, "tie_word_embeddings": (False,)},
    constants={"hidden_act": "silu", "tie_word_embeddings": False},
    rope_kinds=(),
    megatron=Megatron(nemo2=Nemo2("baichuan", "Baichuan2Model", "Baichuan2Config7B", NEMO2_DEFAULTS)),
    float32="",
    plainness=15,
    aliases=("baichuan2",),
    ships_code=True,
    needs_code=True,
    impostor=_impostor,
)
