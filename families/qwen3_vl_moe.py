"""Qwen3-VL with experts."""

from dataclasses import replace

from pydantic import Field

from ..errors import BadInputError
from ..model import Checkpoint, Model
from ..model.blocks.experts import Experts
from ..model.rules import under
from ..model.typed import Size
from . import qwen3_moe, qwen3_vl
from .common.decoder import STACKED_EXPERTS, attentions, in_layers, sparse
from .common.family import Family
from .common.frameworks import Fields, Megatron, Writing
from .common.settings import Settings, key
from .common.towers import with_sections

STACKS = (".experts.gate_up_proj", ".experts.down_proj")


class Qwen3VLMoeTextConfig(qwen3_vl.Qwen3VLSettings):
    num_hidden_layers: Size = 24
    hidden_size: Size = 2048
    intermediate_size: Size = 5632
    num_attention_heads: Size = 16
    num_key_value_heads: Size | None = 16
    num_experts: Size = key(60, "num_experts", "num_local_experts")
    num_experts_per_tok: Size = 4
    moe_intermediate_size: Size = 1408
    decoder_sparse_step: Size = 1
    mlp_only_layers: list[int] | None = None


class Qwen3VLMoeConfig(Settings):
    text_config: Qwen3VLMoeTextConfig = Field(default_factory=Qwen3VLMoeTextConfig)
    vision_config: qwen3_vl.DeepTowerConfig = Field(default_factory=qwen3_vl.DeepTowerConfig)
    tie_word_embeddings: bool = False


def describe(config: Qwen3VLMoeTextConfig) -> Model:
    return sparse(config, attentions(config), Experts.of(config), qwen3_moe.moe_layers(config))


def _settle(checkpoint: Checkpoint, model: Model) -> Checkpoint:
    """transformers 4 stored experts as [in, out]. At most one of the two stacks is square, so the other tells."""
    hidden, width = model.facts.hidden_size, model.facts.moe_intermediate_size
    usual = dict(zip(STACKS, ((2 * width, hidden), (hidden, width)), strict=True))
    stacks = {name: own for name, own in checkpoint.tensors.items() if name.endswith(STACKS) and len(own.shape) == 3}
    shapes = {(own.shape[1:], usual[name[name.rindex(".experts.") :]]) for name, own in stacks.items()}
    if all(stored == wanted[::-1] for stored, wanted in shapes) and any(stored != wanted for stored, wanted in shapes):
        turned = {name: own.permute((0, 2, 1)) for name, own in stacks.items()}
        checkpoint = replace(checkpoint, tensors=checkpoint.tensors | turned)
    return qwen3_vl.without_idle_mergers(checkpoint, model)


def _write(writing: Writing) -> Fields:
    if len(writing.facts.moe_layers) < writing.facts.num_hidden_layers:
        raise BadInputError(
            "The config's mlp_only_layers or decoder_sparse_step leave layers without experts, "
            "and Bridge's Qwen3-VL has experts in all."
        )
    return writing.fields | {"head_dim": writing.facts.head_dim, "moe_grouped_gemm": True}


TEXT = Family(
    "qwen3_vl_moe_text",
    "Qwen3-VL-MoE text",
    ("Qwen3VLMoeTextModel",),
    Qwen3VLMoeTextConfig,
    describe,
    in_layers(*under("mlp.", STACKED_EXPERTS)),
    fixed={"hidden_act": ("silu", "swish"), "norm_topk_prob": (True,)},
    write_rest=lambda facts: qwen3_moe.write_layers(facts) | with_sections(facts, mrope_interleaved=True),
    megatron=Megatron(has_grouped_experts=True, write=_write),
)
FAMILY = qwen3_vl.with_tower(
    "qwen3_vl_moe", "Qwen3-VL-MoE", "Qwen3VLMoe", Qwen3VLMoeConfig, TEXT, "Qwen3VLMoEModelProvider", _settle
)
