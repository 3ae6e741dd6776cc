"""GPT-OSS: attention sinks, biases throughout, and stacked experts whose gate and up alternate."""

from typing import ClassVar

from ..model import Config, Facts, Model, Rule
from ..model.blocks.experts import Experts
from ..model.rope import SLIDING, RopeScaling
from ..model.rules import TRANSPOSED, Alternating, modules, plain
from ..model.typed import Number, Size
from .common.decoder import all_but_every, attentions, in_layers, layer_types, layers_of_kind, sparse
from .common.family import Family
from .common.frameworks import GPT_CONFIG, Megatron
from .common.llama_cpp import EXPERTS, Gguf
from .common.settings import GroupedSettings, key


class GptOssConfig(GroupedSettings):
    num_hidden_layers: Size = 36
    hidden_size: Size = 2880
    intermediate_size: Size = 2880
    num_attention_heads: Size = 64
    num_key_value_heads: Size | None = 8
    head_dim: Size | None = 64
    vocab_size: Size = 201088
    max_position_embeddings: Size = 131072
    rms_norm_eps: Number = 1e-5
    rope_theta: Number = 150000.0
    rope_scaling: RopeScaling | None = RopeScaling("yarn", 32.0, None, None, 4096, 32.0, 1.0, 1.0, 0.0, False)
    attention_bias: bool = True
    sliding_window: Size | None = 128
    layer_types: list[str] | None = None
    num_experts: Size = key(128, "num_local_experts", "num_experts")
    num_experts_per_tok: Size = 4
    swiglu_limit: Number = 7.0
    sinks: ClassVar = True
    hidden_act: ClassVar = "quick_gelu"
    swiglu_offset: ClassVar = 1.0
    mlp_bias: ClassVar = True


def describe(config: GptOssConfig) -> Model:
    sliding = layers_of_kind(config.layer_types, SLIDING, all_but_every(2, config.num_hidden_layers))
    experts = Experts.of(config, moe_intermediate_size=config.intermediate_size)
    return sparse(config, attentions(config, sliding), experts)


def _write_rest(facts: Facts) -> Config:
    plain_rope = {} if facts.rope_scaling else {"rope_scaling": {"rope_type": "default"}}  # or it would be YaRN
    return layer_types(facts) | {"intermediate_size": facts.moe_intermediate_size} | plain_rope


def _beyond_llama_cpp(facts: Facts) -> dict[str, bool]:
    assumed = {"swiglu_limit": 7.0, "attention_bias": True, "tie_word_embeddings": False}
    found = {facts.quote(name): facts[name] != value for name, value in assumed.items()}
    return found | {"layer_types, of which none is sliding_attention": not facts.sliding_layers}


FAMILY = Family(
    "gpt_oss",
    "GPT-OSS",
    ("GptOssForCausalLM",),
    GptOssConfig,
    describe,
    in_layers(
        *plain("attention", sinks="self_attn.sinks"),
        *modules("experts", router="mlp.router"),
        Rule(
            "experts",
            "mlp.experts.gate_up_proj{suffix}",
            ("gate", "up"),
            stacked=True,
            steps=(Alternating(), TRANSPOSED),
        ),
        Rule("experts", "mlp.experts.down_proj{suffix}", ("down",), stacked=True, steps=(TRANSPOSED,)),
    ),
    fixed={"swiglu_alpha": (1.702,)},
    write_rest=_write_rest,
    megatron=Megatron(
        GPT_CONFIG,
        plain_classes="GPTOSS",
    ),
    gguf=Gguf(
        "gpt-oss",
        [Rule("experts", "ATTN_POST_NORM", ("norm",))],
        f"{EXPERTS}|sinks|attention_bias|mlp_bias|hidden_act|swiglu_(limit|offset)|sliding_.*",
        obstacles=_beyond_llama_cpp,
    ),
    float32="",
    float32_in_fp16=r"norm\.weight$",
    plainness=16,
)
