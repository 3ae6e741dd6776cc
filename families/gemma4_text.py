"""Gemma 4's language model: two kinds of attention, and either inputs for each layer or experts beside the MLP."""

from dataclasses import replace
from typing import Annotated, Any, ClassVar

from pydantic import Field

from ..errors import BadInputError, some
from ..model import Config, Facts, Model, Rule
from ..model.blocks.attention import Attention
from ..model.blocks.base import Block, Part
from ..model.blocks.experts import Experts
from ..model.blocks.loose import Loose
from ..model.blocks.mlp import MLP, TANH_GELU
from ..model.partition import COPY, ROWS
from ..model.rope import FULL, SLIDING, RopeScaling
from ..model.rules import modules, plain
from ..model.structure import TEXT
from ..model.typed import REQUIRED, SETTINGS, Count, Number, Size, typed
from . import gemma2
from .common.decoder import (
    STACKED_EXPERTS,
    all_but_every,
    decoder,
    in_layers,
    layer_types,
    layers_of_kind,
)
from .common.family import OMITTED, Family
from .common.frameworks import BridgeClasses, Dialect, Fields, Megatron, OwnSettings, Symbol, Writing, without
from .common.settings import GroupedSettings, key
from .gpt2 import TANH_GELUS

PROPORTIONAL = RopeScaling("proportional", None)
# The facts that no block has, and Bridge's fields for them.
TRAITS = {
    "hidden_size_per_layer_input": "per_layer_embed_dim",
    "vocab_size_per_layer_input": "per_layer_embed_vocab_size",
    "num_kv_shared_layers": "num_kv_shared_layers",
    "use_double_wide_mlp": "use_double_wide_mlp",
    "attention_k_eq_v": "attention_k_eq_v",
}
SWITCHES = ("use_double_wide_mlp", "attention_k_eq_v")
IN_LAYER = [
    *gemma2.POST_NORMS,
    *modules(
        "experts", norm="pre_feedforward_layernorm_2", output_norm="post_feedforward_layernorm", router="router.proj"
    ),
    *STACKED_EXPERTS,
    *modules("experts", "mlp.", shared_gate="gate_proj", shared_up="up_proj", shared_down="down_proj"),
    *plain("loose", scalar="layer_scalar", router_scale="router.scale", expert_scale="router.per_expert_scale"),
    *modules("loose", shared_norm="pre_feedforward_layernorm"),
    *modules("loose", "post_feedforward_layernorm_", shared_output_norm="1", routed_output_norm="2"),
    *modules("loose", gate="per_layer_input_gate", projection="per_layer_projection", norm="post_per_layer_input_norm"),
]
INPUTS = modules(
    "loose",
    "model.",
    inputs="embed_tokens_per_layer",
    input_projection="per_layer_model_projection",
    input_norm="per_layer_projection_norm",
)
DENSE_IN_CORE = [
    *modules("attention", norm="input_layernorm", output_norm="post_self_attn_layernorm"),
    *modules("mlp", norm="pre_mlp_layernorm", output_norm="post_mlp_layernorm"),
]
IN_CORE = [
    *modules("experts", output_norm="post_ffn_layernorm"),
    *plain("loose", scalar="layer_scalar", router_scale="mlp.router.scale", expert_scale="mlp.router.per_expert_scale"),
    *modules("loose", shared_norm="pre_shared_expert_layernorm"),
    *modules("loose", "mlp.post_", shared_output_norm="shared_expert_layernorm", routed_output_norm="moe_layernorm"),
    *modules("loose", gate="per_layer_input_gate", projection="per_layer_projection", norm="post_per_layer_input_norm"),
    *modules("loose", "per_layer_", inputs="embedding", input_projection="model_proj", input_norm="proj_norm"),
]


class Gemma4TextConfig(GroupedSettings):
    num_hidden_layers: Size = 30
    hidden_size: Size = 2304
    intermediate_size: Size = 9216
    num_attention_heads: Size = 8
    vocab_size: Size = 262144
    max_position_embeddings: Size = 131072
    tie_word_embeddings: bool = True
    final_logit_softcapping: Number | None = None
    layer_types: list[str] | None = None
    sliding_window: Size = 512
    num_key_value_heads: Size | None = 4  # these three are the sliding layers'
    head_dim: Size | None = 256
    local_rope_theta: Number = key(1e4, "rope_local_base_freq")
    rope_theta: Number = 1e6
    rope_scaling: RopeScaling | None = PROPORTIONAL
    partial_rotary_factor: Number = 0.25
    per_layer_config: dict[str, dict[str, Size]] | None = None
    global_head_dim: Size = 512
    num_global_key_value_heads: Size | None = None
    attention_k_eq_v: bool = False
    num_kv_shared_layers: Count = 0
    use_double_wide_mlp: bool = False
    vocab_size_per_layer_input: Count = 262144
    hidden_size_per_layer_input: Count = 256
    enable_moe_block: bool = False
    num_experts: Count | None = None
    num_experts_per_tok: Count | None = key(None, "top_k_experts")
    moe_intermediate_size: Count | None = None
    hidden_act: ClassVar = TANH_GELU
    scaled_embedding: ClassVar = True
    post_norms: ClassVar = True
    qk_norm: ClassVar = True
    query_pre_attn_scalar: ClassVar = 1.0


def describe(config: Gemma4TextConfig) -> Model:
    count = config.num_hidden_layers
    sliding = set(layers_of_kind(config.layer_types, SLIDING, all_but_every(6, count))) - {count - 1}
    own_rope = {"rope_theta": config.local_rope_theta, "rope_scaling": None, "partial_rotary_factor": 1.0}
    local, full = Attention.of(config, **own_rope, variant="local_"), _full_attention(config, sliding)
    layers = []
    for layer in range(count):
        attention, is_shared = local if layer in sliding else full, layer >= count - config.num_kv_shared_layers
        attention = replace(attention, key_value_source="earlier") if is_shared else attention
        layers.append((attention, *_after_attention(config, 1 + (is_shared and config.use_double_wide_mlp))))
    text = decoder(config, layers, spare=(local, MLP.of(config)))
    if size := config.hidden_size_per_layer_input:
        table = Part("inputs", (config.vocab_size_per_layer_input, count * size), ROWS)
        projection = Part("input_projection", (count * size, config.hidden_size), ROWS)
        text = replace(text, inputs=(*text.inputs, Loose((table, projection, Part("input_norm", (size,), COPY)))))
    traits = {name: getattr(config, name) for name in TRAITS} | {"intermediate_size": config.intermediate_size}
    return Model({TEXT: text}, traits if size else without(traits, "vocab_size_per_layer_input"))


def _full_attention(config: Gemma4TextConfig, sliding: set[int]) -> Attention:
    groups = config.num_global_key_value_heads if config.attention_k_eq_v else None
    sizes = {"head_dim": config.global_head_dim} | ({"num_key_value_heads": groups} if groups else {})
    if config.per_layer_config is not None:
        listed = {layer.lstrip("0") or "0": own for layer, own in config.per_layer_config.items() if own}
        sizes = next(iter(listed.values()), {})
        full = {str(layer): sizes for layer in range(config.num_hidden_layers) if layer not in sliding and sizes}
        if listed != full or sizes.keys() - {"head_dim", "num_key_value_heads"}:
            raise BadInputError("The config's per_layer_config does more than give all full layers one size of head.")
    source = "keys" if config.attention_k_eq_v else "own"
    return Attention.of(config, **sizes, sliding_window=None, key_value_source=source)


def _after_attention(config: Gemma4TextConfig, widths: int) -> tuple[Block, Loose]:
    hidden, size, width = config.hidden_size, config.hidden_size_per_layer_input, widths * config.intermediate_size
    shapes = {"scalar": (1,)} | (
        {"gate": (size, hidden), "projection": (hidden, size), "norm": (hidden,)} if size else {}
    )
    feed_forward: Block = MLP.of(config, intermediate_size=width)
    if config.enable_moe_block:
        if not (config.num_experts and config.num_experts_per_tok and config.moe_intermediate_size):
            raise BadInputError("The config has enable_moe_block, but not the number and size of the experts.")
        feed_forward = Experts.of(config, shared_intermediate_size=width)
        shapes |= dict.fromkeys(("router_scale", "shared_norm", "shared_output_norm", "routed_output_norm"), (hidden,))
        shapes["expert_scale"] = (config.num_experts,)
    return feed_forward, Loose(tuple(Part(name, shape, COPY) for name, shape in shapes.items()))


def _write_rest(facts: Facts) -> Config:
    sizes = {name: facts[name] for name in ("head_dim", "num_key_value_heads")}
    full = {
        "rope_type": "proportional",
        "rope_theta": facts.rope_theta,
        "partial_rotary_factor": facts.partial_rotary_factor,
    }
    config = layer_types(facts) | {name: facts.get(f"local_{name}", size) for name, size in sizes.items()}
    config["per_layer_config"] = {str(at): sizes for at, kind in enumerate(config["layer_types"]) if kind == FULL}
    local = {"rope_type": "default", "rope_theta": facts.get("local_rope_theta", 1e4)}
    config |= {"rope_parameters": {FULL: full, SLIDING: local}, "enable_moe_block": bool(facts.num_experts)}
    return config | dict.fromkeys(("rope_theta", "rope_local_base_freq", "partial_rotary_factor"), OMITTED)


def write_fields(writing: Writing) -> Fields:
    facts, kinds = writing.facts, layer_types(writing.facts)["layer_types"]
    if facts.num_experts and (odd := [name for name in TRAITS if facts.get(name) and name != "attention_k_eq_v"]):
        raise BadInputError(f"The config has experts and {some(odd)}, and Bridge's Gemma 4 has only one or the other.")
    if facts.rope_scaling != PROPORTIONAL:
        raise BadInputError(
            f"The config's rope_scaling is {facts.rope_scaling}, and Bridge's Gemma 4 has only {PROPORTIONAL}."
        )
    fields = writing.fields | {theirs: facts[name] for name, theirs in TRAITS.items() if name in facts}
    fields |= {"kv_channels": facts.local_head_dim, "num_query_groups": facts.local_num_key_value_heads}
    fields |= {"rotary_percent": 1.0, "apply_rope_fusion": False, "bias_dropout_fusion": False}
    window = facts.sliding_window or facts.max_position_embeddings
    own = dict(
        zip(
            _own_fields(facts.num_experts),
            (facts.head_dim, facts.num_key_value_heads, facts.partial_rotary_factor),
            strict=True,
        )
    )
    if facts.num_experts:
        spec = Symbol("megatron.bridge.models.gemma.gemma4_builder.gemma4_moe_layer_spec")
        own |= {"rotary_base": [facts.local_rope_theta, facts.rope_theta], "transformer_layer_spec": spec}
        own |= {"window_size": window, "interleaved_attn_pattern": kinds, "moe_router_pre_softmax": True}
        return without(fields, "window_attn_skip_freq") | own
    own |= {"sliding_window_rope_base": facts.local_rope_theta, "full_attention_rope_base": facts.rope_theta}
    own |= {"window_size": (window - 1, 0), "window_attn_skip_freq": [kind == SLIDING for kind in kinds]}
    return without(fields, "softmax_scale", "qk_layernorm") | own | {"scale_embeddings_by_hidden_size": True}


def _own_fields(has_experts: object) -> tuple[str, str, str]:
    """Bridge's two models differ in what they call the full layers' head size, groups and share of rope."""
    if has_experts:
        return "global_head_dim", "num_global_key_value_heads", "global_rotary_percent"
    return "global_kv_channels", "num_global_query_groups", "full_attention_rope_partial_factor"


def read_fields(fields: Fields, _dialect: Dialect) -> OwnSettings:
    def stated(name: str, kind: Any, default: Any = REQUIRED) -> Any:
        return typed(fields, name, kind, default, SETTINGS)

    size, groups, share = _own_fields(fields.get("num_moe_experts"))
    core = {
        "kv_channels": stated(size, int),
        "num_query_groups": stated(groups, int),
        "rotary_percent": stated(share, float),
    }
    core |= {"softmax_scale": 1.0, "qk_layernorm": True}
    facts = {
        name: stated(theirs, *((bool, False) if name in SWITCHES else (int, 0))) for name, theirs in TRAITS.items()
    } | {"rope_scaling": PROPORTIONAL}
    facts = facts if facts["hidden_size_per_layer_input"] else without(facts, "vocab_size_per_layer_input")
    facts |= {
        "local_head_dim": stated("kv_channels", int),
        "local_num_key_value_heads": stated("num_query_groups", int),
    }
    if not fields.get("num_moe_experts"):
        core["rotary_base"] = stated("full_attention_rope_base", float)
        marks = fields.get("window_attn_skip_freq")
        core["window_attn_skip_freq"] = (
            [int(mark in (1, SLIDING)) for mark in marks] if isinstance(marks, list) else marks
        )
        return OwnSettings(core, facts | {"local_rope_theta": stated("sliding_window_rope_base", float)})
    local, core["rotary_base"] = stated("rotary_base", Annotated[list[Number], Field(min_length=2, max_length=2)])
    pattern = stated("interleaved_attn_pattern", list[str] | list[Size])
    cycle = (
        pattern if isinstance(pattern[0], str) else [SLIDING] * min(pattern[0], 4096) + [FULL] * min(pattern[-1], 4096)
    )
    marks = [int(cycle[layer % len(cycle)] == SLIDING) for layer in range(stated("num_layers", int))]
    core |= {"window_size": (stated("window_size", Size) - 1, 0), "window_attn_skip_freq": marks}
    core |= {"moe_router_pre_softmax": False, "ffn_hidden_size": fields.get("moe_shared_expert_intermediate_size")}
    return OwnSettings(core, facts | {"local_rope_theta": local})


def classes(facts: Facts) -> BridgeClasses:
    kind = "" if facts.num_experts else "Dense"
    config = f"gemma.gemma4_config.Gemma4{kind}"
    return BridgeClasses(
        f"{config}ModelConfig", f"gemma.gemma4_builder.Gemma4{kind}ModelBuilder", f"{config}TransformerConfig"
    )


def core_rules(model: Model) -> dict[str, list[Rule]]:
    return {TEXT: IN_CORE if model.facts.num_experts else DENSE_IN_CORE + IN_CORE}


FAMILY = Family(
    "gemma4_text",
    "Gemma 4 text",
    ("Gemma4ForCausalLM",),
    Gemma4TextConfig,
    describe,
    {TEXT: INPUTS + in_layers(*IN_LAYER)[TEXT]},
    fixed={
        "hidden_activation": TANH_GELUS,
        "attention_bias": (False,),
        "use_bidirectional_attention": (False, "vision"),
    },
    constants={"hidden_activation": TANH_GELU},
    write_rest=_write_rest,
    rope_kinds=(),
    megatron=Megatron(
        classes,
        own_classes="Gemma4(Dense)?Model",
        specs=("gemma4_moe_layer_spec",),
        fixes_post_eps=lambda facts: bool(facts.moe_layers),
        rules=core_rules,
        stacked_apart=lambda block: (
            ("_sliding" if block.variant else "_global") if isinstance(block, Attention) else ""
        ),
        has_key_per_layer=lambda facts: facts.use_double_wide_mlp,
        in_first_stage=lambda model: 1 if model.facts.num_experts else len(model.text.layers),
        beyond_flags="its two kinds of attention",
        own_rope=True,
        write=write_fields,
        read=read_fields,
    ),
)
