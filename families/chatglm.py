"""ChatGLM2, whose code is in its repository and not in transformers."""

from typing import ClassVar

from ..model import HEAD, Config
from ..model.naming import Repeat
from ..model.rules import fused, modules, under
from ..model.structure import TEXT
from ..model.typed import Number, Size
from .common.decoder import dense
from .common.family import SILU, Family
from .common.frameworks import Megatron, Nemo2
from .common.settings import DecoderSettings, key

NEMO2_DEFAULTS = """
chatglm.ChatGLMConfig: {parent: base.GPTConfig, num_layers: 28, hidden_size: 4096, num_attention_heads: 32,
  num_query_groups: 2, ffn_hidden_size: 13696, attention_dropout: 0.0, add_bias_linear: false, add_qkv_bias: true,
  gated_linear_unit: true, activation_func: silu, rotary_interleaved: true, normalization: RMSNorm,
  share_embeddings_and_output_weights: false, make_vocab_size_divisible_by: 65024, position_embedding_type: rope,
  rotary_percent: 0.5}
chatglm.ChatGLM2Config6B: {parent: chatglm.ChatGLMConfig, seq_length: 32768}
chatglm.ChatGLM3Config6B: {parent: chatglm.ChatGLMConfig, seq_length: 8192}
"""
PLAIN_ROPE = {"rope_theta": (10000,), "rope_scaling": ()}


class ChatGLMConfig(DecoderSettings):
    num_hidden_layers: Size = key(28, "num_layers")
    intermediate_size: Size = key(13696, "ffn_hidden_size")
    num_key_value_heads: Size = key(1, "multi_query_group_num")
    head_dim: Size = key(128, "kv_channels")
    vocab_size: Size = key(65024, "padded_vocab_size")
    max_position_embeddings: Size = key(2048, "seq_length")
    rms_norm_eps: Number = key(1e-5, "layernorm_epsilon")
    qkv_bias: bool = key(False, "add_qkv_bias")
    attention_dropout: Number = 0.0
    partial_rotary_factor: ClassVar = 0.5
    rope_interleaved: ClassVar = True


def _impostor(config: Config) -> str | None:
    if "position_encoding_2d" in config:
        return "position_encoding_2d, as the first ChatGLM has"
    return None if config.get("multi_query_attention") else "no multi_query_attention, and so another order of QKV rows"


IN_LAYER = [
    *modules("attention", norm="input_layernorm", output="self_attention.dense"),
    fused("attention", "self_attention.query_key_value", "query", "key", "value"),
    *modules("mlp", norm="post_attention_layernorm", down="mlp.dense_4h_to_h"),
    fused("mlp", "mlp.dense_h_to_4h", "gate", "up"),
]
FAMILY = Family(
    "chatglm",
    "ChatGLM2",
    ("ChatGLMModel", "ChatGLMForConditionalGeneration"),
    ChatGLMConfig,
    dense,
    {
        TEXT: [
            *modules("embedding", tokens="transformer.embedding.word_embeddings"),
            *under("transformer.encoder.layers.{layer}.", IN_LAYER),
            *modules("head", "transformer.", norm="encoder.final_layernorm", tokens="output_layer"),
        ]
    },
    fixed=SILU
    | PLAIN_ROPE
    | {"partial_rotary_factor": (0.5,), "rope_interleaved": (True,), "rmsnorm": (True,), "post_layer_norm": (True,)}
    | {"apply_residual_connection_post_layernorm": (False,), "add_bias_linear": (False,), "pre_seq_len": ()}
    # rope_ratio divides the positions in some releases' code, and multiplies the base in others.
    | {"rope_ratio": (1,), "quantization_bit": (0,)},
    constants={"multi_query_attention": True, "rmsnorm": True, "original_rope": True, "tie_word_embeddings": False},
    rope_kinds=(),
    repeats=lambda _model: [Repeat("lm_head.weight", HEAD, "copy of the head")],
    megatron=Megatron(nemo2=Nemo2("chatglm", "ChatGLMModel", "ChatGLM2Config6B", NEMO2_DEFAULTS)),
    float32="",
    plainness=14,
    aliases=("chatglm2",),
    ships_code=True,
    needs_code=True,
    impostor=_impostor,
)
