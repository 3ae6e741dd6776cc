"""OLMoE: one norm over all query heads and one over all key heads, and experts in every layer."""

from typing import ClassVar

from ..errors import BadInputError
from ..model.typed import Number, Size
from . import mixtral
from .common.decoder import in_layers
from .common.family import SILU, Family
from .common.frameworks import GPT_CONFIG, Fields, Megatron, Writing, with_spec
from .common.settings import GroupedSettings, key


class OlmoeConfig(GroupedSettings):
    num_hidden_layers: Size = 16
    hidden_size: Size = 2048
    intermediate_size: Size = 2048
    num_attention_heads: Size = 16
    vocab_size: Size = 50304
    rms_norm_eps: Number = 1e-5
    attention_bias: bool = False
    num_experts: Size = key(64, "num_experts", "num_local_experts")
    num_experts_per_tok: Size = 8
    norm_topk_prob: bool = False
    qk_norm: ClassVar = True
    qk_norm_span: ClassVar = "copied"


def _write(writing: Writing) -> Fields:
    if writing.facts.num_key_value_heads != writing.facts.num_attention_heads:
        raise BadInputError("The config's num_key_value_heads is below its heads, which Bridge's OLMoE cannot have.")
    return with_spec("olmoe.olmoe_provider.olmoe_layer_spec")(writing)


FAMILY = Family(
    "olmoe",
    "OLMoE",
    ("OlmoeForCausalLM",),
    OlmoeConfig,
    mixtral.describe,
    in_layers(),
    fixed=SILU | {"clip_qkv": ()},
    write_rest=mixtral.FAMILY.write_rest,
    megatron=Megatron(
        GPT_CONFIG,
        own_classes="OlMoEModel",
        specs=("olmoe_layer_spec",),
        beyond_flags="its norms over all heads",
        write=_write,
    ),
)
