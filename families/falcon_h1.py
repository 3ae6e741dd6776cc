"""Falcon-H1: Mamba-2 and attention side by side after one norm, with a constant factor on nearly every path."""

import math
from typing import Annotated, Any, Literal

from pydantic import Field

from ..errors import BadInputError, some
from ..model import Config, Facts, Model
from ..model.blocks.attention import Attention
from ..model.blocks.mamba2 import Mamba2
from ..model.blocks.mlp import MLP
from ..model.rules import modules, under
from ..model.structure import TEXT
from ..model.typed import REQUIRED, SETTINGS, Number, Size, typed
from . import nemotron_h
from .common.decoder import decoder, in_layers
from .common.family import SILU, Family
from .common.frameworks import BridgeClasses, Dialect, Fields, Megatron, OwnSettings, Writing
from .common.settings import GroupedSettings, key

PATHS = ("embedding", "lm_head", "key", "attention_in", "attention_out", "ssm_in", "ssm_out")
FACTORS = tuple(f"{path}_multiplier" for path in PATHS)
LISTS = ("mlp_multipliers", "ssm_multipliers")
# A fact, and the field of Bridge's provider that has it.
SIZES = {"mamba_num_heads": "mamba_num_heads", "mamba_head_dim": "mamba_head_dim", "conv_kernel": "d_conv"}
SIZES |= {"n_groups": "mamba_num_groups", "ssm_state_size": "mamba_state_dim"}
NORM = {"mamba_rms_norm": "rmsnorm", "mamba_norm_before_gate": "norm_before_gate"}
ALWAYS = {"use_mamba": True, "use_attention": True, "use_mlp": True, "conv_bias": True, "falconh1_ratio": 1.0}
NAMES = [
    *modules("mamba", norm="input_layernorm"),
    *under("mamba.", (rule for rule in nemotron_h.MIXER if rule.block == "mamba")),
    *modules("mlp", norm="pre_ff_layernorm"),
    *modules("mlp", "feed_forward.", gate="gate_proj", up="up_proj", down="down_proj"),
]
IN_CORE = [*modules("mamba", norm="norm"), *modules("head", norm="decoder.final_norm")]


class FalconH1Config(GroupedSettings):
    intermediate_size: Size = 14336
    num_key_value_heads: Size | None = 8
    vocab_size: Size = 128000
    max_position_embeddings: Size = 8192
    rms_norm_eps: Number = 1e-5
    mamba_num_heads: Size = key(128, "mamba_n_heads")
    mamba_d_head: Size | Literal["auto"] = "auto"
    mamba_d_ssm: Size | None = 1024
    mamba_expand: Size = 2
    n_groups: Size = key(1, "mamba_n_groups")
    ssm_state_size: Size = key(256, "mamba_d_state")
    conv_kernel: Size = key(4, "mamba_d_conv")
    mamba_rms_norm: bool = False
    mamba_norm_before_gate: bool = True
    embedding_multiplier: Number = 1.0
    lm_head_multiplier: Number = 1.0
    key_multiplier: Number = 1.0
    attention_in_multiplier: Number = 1.0
    attention_out_multiplier: Number = 1.0
    ssm_in_multiplier: Number = 1.0
    ssm_out_multiplier: Number = 1.0
    mlp_multipliers: Annotated[list[Number], Field(min_length=2, max_length=2)] = [1.0] * 2
    ssm_multipliers: Annotated[list[Number], Field(min_length=5, max_length=5)] = [1.0] * 5

    @property
    def mamba_head_dim(self) -> int:
        width = self.mamba_d_ssm or self.mamba_expand * self.hidden_size
        return width // self.mamba_num_heads if self.mamba_d_head == "auto" else self.mamba_d_head


def describe(config: FalconH1Config) -> Model:
    layer = (Mamba2.of(config), Attention.of(config, pre_norms=False), MLP.of(config))
    traits = {name: getattr(config, name) for name in (*FACTORS, *LISTS)} | {"pre_norms": True}
    return Model({TEXT: decoder(config, [layer] * config.num_hidden_layers)}, traits)


def _write_rest(facts: Facts) -> Config:
    size = facts.mamba_head_dim
    return {"mamba_d_head": size, "mamba_d_ssm": size and size * facts.mamba_num_heads}


def _write(writing: Writing) -> Fields:
    fields, facts, _, _ = writing
    if facts.rope_scaling and facts.rope_scaling.kind != "linear":
        raise BadInputError(f"The config's rope_scaling is {facts.rope_scaling}; Bridge's Falcon-H1 has only linear.")
    own = {theirs: facts[ours] for ours, theirs in (SIZES | NORM).items()}
    own |= {name: facts[name] for name in (*FACTORS, *LISTS)}
    # The heads give the mixer its width, but Bridge still wants a head's size to divide expand * hidden_size.
    own["expand"] = math.lcm(2 * facts.hidden_size, facts.mamba_head_dim) // facts.hidden_size
    return fields | own | ALWAYS | {"bias_activation_fusion": False}


def _read(fields: Fields, _dialect: Dialect) -> OwnSettings:
    def stated(name: str, kind: Any) -> Any:
        return typed(fields, name, kind, REQUIRED, SETTINGS)

    usual = ALWAYS | {"D_has_hdim": False, "hybrid_override_pattern": None}
    if other := [f"{name} = {fields[name]!r:.40}" for name in usual if fields.get(name, usual[name]) != usual[name]]:
        raise BadInputError(f"The checkpoint's settings have {some(other)}, which Falcon-H1 in transformers cannot.")
    facts = {ours: stated(theirs, Size if ours in SIZES else bool) for ours, theirs in (SIZES | NORM).items()}
    facts |= {name: stated(name, float) for name in FACTORS}
    return OwnSettings(facts=facts | {name: [*stated(name, list[Number] | tuple[Number, ...])] for name in LISTS})


FAMILY = Family(
    "falcon_h1",
    "Falcon-H1",
    ("FalconH1ForCausalLM",),
    FalconH1Config,
    describe,
    {TEXT: [*modules("head", norm="model.final_layernorm"), *in_layers(*NAMES)[TEXT]]},
    fixed=SILU
    | dict.fromkeys(("attention_bias", "mlp_bias", "mamba_proj_bias", "projectors_bias"), (False,))
    | {"mamba_conv_bias": (True,), "mamba_use_mlp": (True,), "time_step_limit": nemotron_h.UNLIMITED},
    write_rest=_write_rest,
    rope_kinds=("linear",),
    megatron=Megatron(
        BridgeClasses("falcon_h1.falconh1_provider.FalconH1ModelProvider"),
        own_classes="FalconH1Model",
        rules=lambda _model: {TEXT: IN_CORE},
        renamed={"mixer": "mamba_mixer"},
        has_key_per_layer=lambda _facts: True,
        beyond_flags="its two mixers side by side",
        needs=(*SIZES, *FACTORS),
        write=_write,
        read=_read,
    ),
    layer_kinds=("hybrid",),
)
