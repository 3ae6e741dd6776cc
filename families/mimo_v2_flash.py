"""MiMo-V2-Flash: values narrower than keys. Its sliding layers have sinks, their own rope and twice the key heads."""

from dataclasses import replace
from typing import Any

from ..errors import BadInputError
from ..model import Config, Facts, Model
from ..model.blocks.attention import Attention
from ..model.blocks.experts import Experts
from ..model.blocks.mlp import MLP
from ..model.rope import FULL, NEW, SHARE, SLIDING
from ..model.rules import modules, plain, under
from ..model.structure import PREDICTOR, TEXT
from ..model.typed import REQUIRED, SETTINGS, Count, Number, Size, typed
from .common.decoder import ATTENTION, DENSE, in_layers, layer_types, sparse
from .common.family import SILU, Family
from .common.frameworks import BridgeClasses, Dialect, Fields, Megatron, OwnSettings, Writing, whole, with_spec
from .common.predictors import JOINING, predicting
from .common.settings import BiasedRouting, GroupedSettings, key
from .gemma3_text import LOCAL_BASE

SCALE = "attention_value_scale"
WINDOW = "local_window"  # the prediction layers have it even where no other layer slides
SINKS = [rule for name in ("attention_sink_bias", "sinks") for rule in plain("attention", "self_attn.", sinks=name)]
PREDICTION = [*JOINING, *modules("predictor", norm="final_layernorm"), *modules("mlp", norm="pre_mlp_layernorm")]
WITH_SPEC = with_spec("mimo_v2_flash.modeling_mimo_v2_flash.mimo_v2_flash_layer_spec", "window_attn_skip_freq")


class MiMoV2FlashConfig(GroupedSettings, BiasedRouting):
    """transformers and the release's own code each have a spelling of their own for much of it."""

    num_hidden_layers: Size = 48
    intermediate_size: Size = 16384
    num_attention_heads: Size = 64
    num_key_value_heads: Size | None = 4
    head_dim: Size | None = 192
    v_head_dim: Size = 128
    vocab_size: Size = 152576
    max_position_embeddings: Size = 131072
    rms_norm_eps: Number = key(1e-5, "rms_norm_eps", "layernorm_epsilon")
    rope_theta: Number = 5e6
    local_rope_theta: Number = key(1e4, LOCAL_BASE, "swa_rope_theta")
    partial_rotary_factor: Number = 0.334
    attention_value_scale: Number | None = 0.707
    sliding_window: Size | None = 129
    sliding_window_size: Count | None = None  # without the token itself
    attention_chunk_size: Count | None = None  # the release states its window here too, to no effect
    layer_types: list[str] | None = None
    hybrid_layer_pattern: list[int] | None = None
    mlp_layer_types: list[str] | None = None
    moe_layer_freq: list[int] | None = None
    num_experts: Size = key(256, "n_routed_experts", "num_local_experts")
    routed_scaling_factor: Number = 1.0
    num_nextn_predict_layers: Count = 3  # the release has as many, and does not say so


def _listed(config: MiMoV2FlashConfig, kinds: str, kind: str, marks: str, usual: list[int]) -> list[int]:
    """The layers of a kind, by either of two lists."""
    lists = ([own == kind for own in getattr(config, kinds) or ()], getattr(config, marks))
    found = [[at for at, mark in enumerate(own[: config.num_hidden_layers]) if mark] for own in lists if own]
    if found[1:] and found[0] != found[1]:
        raise BadInputError(f"The config's {kinds} and {marks} differ, but they are the same setting.")
    return found[0] if found else usual


def describe(config: MiMoV2FlashConfig) -> Model:
    later = range(1, config.num_hidden_layers)
    sliding = _listed(config, "layer_types", SLIDING, "hybrid_layer_pattern", [at for at in later if (at + 1) % 6])
    window = config.sliding_window if config.sliding_window_size is None else config.sliding_window_size + 1
    full = Attention.of(config, sliding_window=None)
    own = {"num_key_value_heads": 2 * full.num_key_value_heads, "rope_theta": config.local_rope_theta}
    local = Attention.of(config, sliding_window=window, sinks=True, variant="local_", **own)
    mixers = [local if layer in sliding else full for layer in range(config.num_hidden_layers)]
    experts, mlp = Experts.of(config, shared_intermediate_size=0), MLP.of(config)
    model = sparse(config, mixers, experts, _listed(config, "mlp_layer_types", "sparse", "moe_layer_freq", [*later]))
    components = {TEXT: replace(model.text, spare=(full, local, mlp, experts))}
    scale = 1.0 if config.attention_value_scale is None else config.attention_value_scale
    return predicting(Model(components, {SCALE: scale, WINDOW: window}), config.num_nextn_predict_layers, local, mlp)


def _marks(layers: tuple[int, ...], facts: Facts) -> list[int]:
    return [int(layer in layers) for layer in range(facts.num_hidden_layers)]


def _write_rest(facts: Facts) -> Config:
    sparse_marks, window = _marks(facts.moe_layers, facts), facts.get(WINDOW, 1)
    return layer_types(facts) | {
        "sliding_window": window,
        "sliding_window_size": window - 1,
        "hybrid_layer_pattern": _marks(facts.sliding_layers, facts),
        "mlp_layer_types": ["sparse" if mark else "dense" for mark in sparse_marks],
        "moe_layer_freq": sparse_marks,
        "layernorm_epsilon": facts.rms_norm_eps,
        "swa_rope_theta": facts.get("local_rope_theta"),
        "swa_num_key_value_heads": 2 * facts.num_key_value_heads,
    }


def _impostor(config: Config) -> str | None:
    ropes = [typed(typed(config, NEW, dict, {}), kind, dict) for kind in (FULL, SLIDING)]
    if len({rope.get(SHARE) for rope in ropes if rope}) > 1:
        return f"a {SHARE} for each kind of layer"
    same = ("num_attention_heads", "head_dim", "v_head_dim")
    other = [name for name in same if name in config and config.get(f"swa_{name}") not in (None, config[name])]
    return f"another {other[0]} for its sliding layers" if other else None


def _write(writing: Writing) -> Fields:
    facts, groups = writing.facts, writing.facts.num_key_value_heads
    if facts.rope_scaling:
        raise BadInputError(f"The config's rope_parameters are {facts.rope_scaling}, which Bridge's MiMo ignores.")
    return WITH_SPEC(writing) | {
        "rotary_base": (whole(facts.local_rope_theta), whole(facts.rope_theta)),
        "window_size": facts[WINDOW],
        "hybrid_attention_pattern": _marks(facts.sliding_layers, facts),
        "moe_layer_freq": _marks(facts.moe_layers, facts),
        "full_attn_num_query_groups": groups,
        "swa_num_query_groups": 2 * groups,
        "v_head_dim": facts.v_head_dim,
        SCALE: facts[SCALE],
    }


def _read(fields: Fields, _dialect: Dialect) -> OwnSettings:
    def stated(name: str, kind: Any) -> Any:
        value = fields.get(name)
        return typed({name: tuple(value) if isinstance(value, list) else value}, name, kind, REQUIRED, SETTINGS)

    (local, full), window = stated("rotary_base", tuple[Number, Number]), stated("window_size", Size)
    plain_core = {
        "rotary_base": full,
        "window_size": (window - 1, 0),
        "window_attn_skip_freq": stated("hybrid_attention_pattern", tuple[int, ...]),
        "num_query_groups": stated("full_attn_num_query_groups", Size),
    }
    scale = typed(fields, SCALE, float, 1.0, SETTINGS)
    facts = {"local_rope_theta": local, "v_head_dim": stated("v_head_dim", Size), SCALE: scale, WINDOW: window}
    facts["local_num_key_value_heads"] = stated("swa_num_query_groups", Size)
    # Bridge's importer takes sliding_window_size for the whole window, and transformers for the tokens before.
    return OwnSettings(plain_core, facts, dict.fromkeys(("sliding_window", WINDOW), window + 1))


FAMILY = Family(
    "mimo_v2_flash",
    "MiMo-V2-Flash",
    ("MiMoV2FlashForCausalLM",),
    MiMoV2FlashConfig,
    describe,
    in_layers(*SINKS) | {PREDICTOR: under("model.mtp.layers.{layer}.", (*PREDICTION, *SINKS, *ATTENTION, *DENSE))},
    fixed=SILU
    | {"scoring_func": ("sigmoid",), "add_swa_attention_sink_bias": (True,), "n_shared_experts": (0,)}
    | dict.fromkeys(("attention_bias", "add_full_attention_sink_bias"), (False,)),
    constants={"hidden_act": "silu", "scoring_func": "sigmoid", "topk_method": "noaux_tc"},
    write_rest=_write_rest,
    rope_kinds=(),
    megatron=Megatron(
        BridgeClasses("mimo_v2_flash.mimo_v2_flash_provider.MiMoV2FlashModelProvider"),
        own_classes="MiMoV2FlashModel",
        specs=("mimo_v2_flash_layer_spec",),
        has_key_per_layer=lambda _facts: True,
        beyond_flags="its two kinds of attention",
        own_predictor=True,
        needs=("local_rope_theta", SCALE),
        write=_write,
        read=_read,
    ),
    ships_code=True,
    impostor=_impostor,
)
