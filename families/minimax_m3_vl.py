"""MiniMax-M3: experts with a clamped gate, a tower, and indexers that Bridge stores but does not run."""

from dataclasses import replace
from typing import Any, ClassVar

from pydantic import Field, model_validator

from ..hazards import Hazard
from ..model import Component, Config, Facts, Model
from ..model.blocks.base import Part
from ..model.blocks.experts import Experts
from ..model.blocks.loose import Loose
from ..model.facts import WRAPPER
from ..model.partition import COPY
from ..model.rope import FULL
from ..model.rules import modules, plain
from ..model.structure import VISION
from ..model.typed import REQUIRED, SETTINGS, Count, Number, Size, refusing, typed
from . import mixtral
from .common.decoder import LAYER, attentions, in_layers, sparse
from .common.family import OMITTED, TEXT_CONFIG, Family
from .common.frameworks import BridgeClasses, Dialect, Fields, Megatron, OwnSettings, Writing, with_spec
from .common.settings import GroupedSettings, Settings, key
from .common.towers import (
    AS_LLAVA,
    OPAQUE,
    Around,
    bare,
    beside,
    kept,
    language_model,
    nested,
    outer_part,
    vision_language,
)

INDEXER, INDEXED = "indexer", "indexed_layers"
INDEXED_KINDS = ("minimax_m3_sparse", "indexed_attention")
# The indexer's settings, and what the release's sparse_attention_config calls them.
SPARSE = {
    "index_n_heads": "sparse_num_index_heads",
    "index_head_dim": "sparse_index_dim",
    "index_block_size": "sparse_block_size",
    "index_topk_blocks": "sparse_topk_blocks",
    "index_local_blocks": "sparse_local_block",
}
INDEXER_PARTS = {"query": "q_proj", "key": "k_proj", "query_norm": "q_norm", "key_norm": "k_norm"}
TOWER = kept(tower="vision_tower", projector="multi_modal_projector", merger="patch_merge_mlp")
SHARED = {"shared_gate": "gate_proj", "shared_up": "up_proj", "shared_down": "down_proj"}
NAMES = in_layers(
    *mixtral.NAMES,
    *plain("experts", router_bias="block_sparse_moe.e_score_correction_bias"),
    *modules("experts", "block_sparse_moe.shared_experts.", **SHARED),
) | {INDEXER: modules("loose", f"{LAYER}self_attn.index_", **INDEXER_PARTS)}
OUTER = {
    "image_token_index": "image_token_id",
    "video_token_index": "video_token_id",
    "projector_hidden_size": "projector_hidden_size",
}
CLASSES = "minimax_m3.minimax_m3_config.MiniMaxM3VL"


class MiniMaxM3TextConfig(GroupedSettings):
    num_hidden_layers: Size = 60
    hidden_size: Size = 6144
    num_attention_heads: Size = 64
    num_key_value_heads: Size | None = 4
    head_dim: Size | None = 128
    vocab_size: Size = 200064
    max_position_embeddings: Size = 524288
    rope_theta: Number = 5e6
    partial_rotary_factor: Number = 1.0  # transformers does not read rotary_dim
    intermediate_size: Size = key(12288, "dense_intermediate_size")
    moe_intermediate_size: Size = key(3072, "intermediate_size")
    shared_intermediate_size: Size = 3072
    num_experts: Size = key(128, "num_local_experts", "num_experts")
    num_experts_per_tok: Size = 4
    routed_scaling_factor: Number = 2.0
    swiglu_limit: Number = 7.0
    layer_types: list[str] | None = None
    mlp_layer_types: list[str] | None = None
    moe_layer_freq: list[int] | None = None
    sparse_attention_freq: list[int] | None = None
    index_n_heads: Size = 4
    index_head_dim: Size = 128
    index_block_size: Size = 128
    index_topk_blocks: Size = 16
    index_local_blocks: Count = 1
    hidden_act: ClassVar = "quick_gelu"
    swiglu_offset: ClassVar = 1.0
    zero_centered_norm: ClassVar = True
    qk_norm: ClassVar = True
    scoring_func: ClassVar = "sigmoid"
    router_bias: ClassVar = True

    @model_validator(mode="before")
    @classmethod
    def _as_released(cls, config: Config) -> Config:
        own = typed(config, "sparse_attention_config", dict, {}) if isinstance(config, dict) else {}
        return config | own | {name: own[old] for name, old in SPARSE.items() if old in own} if own else config


class MiniMaxM3Config(Settings):
    text_config: MiniMaxM3TextConfig = Field(default_factory=MiniMaxM3TextConfig)
    tie_word_embeddings: bool = False


def _marked(count: int, marks: list[Any]) -> tuple[int, ...]:
    return tuple(layer for layer, mark in enumerate(marks[:count]) if mark)


def describe_text(config: MiniMaxM3TextConfig) -> Model:
    count, size, hidden = config.num_hidden_layers, config.index_head_dim, config.hidden_size
    moe = [kind == "sparse" for kind in config.mlp_layer_types or ()] or config.moe_layer_freq or [1] * count
    model = sparse(config, attentions(config), Experts.of(config), _marked(count, moe))
    marks = [kind in INDEXED_KINDS for kind in config.layer_types or ()] or config.sparse_attention_freq or []
    if not (indexed := _marked(count, marks)):
        return model
    shapes = ((config.index_n_heads * size, hidden), (size, hidden), (size,), (size,))
    indexer = Loose(tuple(Part(name, shape, COPY) for name, shape in zip(INDEXER_PARTS, shapes, strict=True)))
    layers = tuple((indexer,) * (layer in indexed) for layer in range(count))
    traits = {INDEXED: indexed} | {name: getattr(config, name) for name in SPARSE}
    return beside(replace(model, traits=traits), indexer=Component(model.text.stream, layers=layers))


def describe(config: MiniMaxM3Config) -> Model:
    return beside(language_model(config, LANGUAGE), vision=OPAQUE)


def _write_text(facts: Facts) -> Config:
    layers = range(facts.num_hidden_layers)
    return {
        "layer_types": [INDEXED_KINDS[0] if layer in facts.get(INDEXED, ()) else FULL for layer in layers],
        "mlp_layer_types": ["sparse" if layer in facts.moe_layers else "dense" for layer in layers],
        "rotary_dim": int(facts.head_dim * facts.partial_rotary_factor),
        **dict.fromkeys(("moe_layer_freq", *(name for name in SPARSE if name not in facts)), OMITTED),
    }


def _write(writing: Writing) -> Fields:
    fields, facts, config, _ = writing
    vision = config.get("vision_config") or {}
    return fields | {
        **{name: facts[name] for name in ("index_n_heads", "index_head_dim") if name in facts},
        **{name: vision[name] for name in ("spatial_merge_size", "temporal_patch_size") if name in vision},
        "lightning_indexer_layers": [*facts.get(INDEXED, ())],
        "moe_layer_freq": [int(layer in facts.moe_layers) for layer in range(facts.num_hidden_layers)],
        "hf_config_dict": bare(config),
    }


def _read(fields: Fields, _dialect: Dialect) -> OwnSettings:
    """Bridge's importer sets seq_length to 4096, so the saved config gives the context."""
    whole = typed(fields, "hf_config_dict", dict, REQUIRED, SETTINGS)
    with refusing(SETTINGS):
        saved = MiniMaxM3TextConfig.model_validate(whole.get(TEXT_CONFIG) or {})
    facts = {WRAPPER: outer_part(fields, "hf_config_dict"), "max_position_embeddings": saved.max_position_embeddings}
    if indexed := typed(fields, "lightning_indexer_layers", list[Count], (), SETTINGS):
        facts |= {name: typed(fields, name, int, getattr(saved, name), SETTINGS) for name in SPARSE}
        facts[INDEXED] = tuple(indexed)
    return OwnSettings(facts=facts)


def _hazards(facts: Facts, _dialect: Dialect) -> list[Hazard]:
    if (
        INDEXED not in facts
        or (reach := facts.index_topk_blocks * facts.index_block_size) >= facts.max_position_embeddings
    ):
        return []
    cause = (
        "Bridge stores MiniMax-M3's indexers, but attends to every token. It agrees with transformers only on inputs "
        f"of up to {reach} tokens (index_topk_blocks times index_block_size)."
    )
    return [Hazard("different-arithmetic", cause)]


LANGUAGE = Family(
    "minimax_m3_vl_text",
    "MiniMax-M3 text",
    ("MiniMaxM3VLTextModel",),
    MiniMaxM3TextConfig,
    describe_text,
    NAMES,
    fixed={"swiglu_alpha": (1.702,)},
    constants={},
    write_rest=_write_text,
    layer_kinds=(FULL, *INDEXED_KINDS),
    megatron=Megatron(write=with_spec("minimax_m3.minimax_m3_bridge.minimax_m3_block_spec")),
)
FAMILY = vision_language(
    Family(
        "minimax_m3_vl",
        "MiniMax-M3",
        ("MiniMaxM3SparseForConditionalGeneration",),
        MiniMaxM3Config,
        describe,
        nested(LANGUAGE, AS_LLAVA, vision=TOWER),
        text=LANGUAGE,
        fixed={"vision_config.hidden_act": ("gelu",)},
        megatron=Megatron(
            BridgeClasses(
                f"{CLASSES}ModelConfig",
                "minimax_m3.minimax_m3_builder.MiniMaxM3VLModelBuilder",
                f"{CLASSES}TransformerConfig",
                ("hf_config_dict", "temporal_patch_size"),
            ),
            own_classes="MiniMaxM3VLModel",
            specs=("minimax_m3_block_spec",),
            beside_layers={INDEXER: "lightning_indexers."},
            rules=lambda _model: {VISION: TOWER, INDEXER: modules("loose", **INDEXER_PARTS)},
            has_key_per_layer=lambda _facts: True,
            write=_write,
            read=_read,
            hazards=_hazards,
        ),
    ),
    Around({"vision_config": "minimax_m3_vl.MiniMaxM3VLVisionConfig"}, OUTER),
)
