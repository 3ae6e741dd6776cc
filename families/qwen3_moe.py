"""Qwen3 with experts, in all layers or in some."""

from typing import Any, ClassVar

from ..model import Config, Facts, Model
from ..model.blocks.experts import Experts
from ..model.typed import Size
from .common.decoder import (
    attentions,
    in_layers,
    sparse,
)
from .common.family import Family
from .common.frameworks import Megatron, Nemo2
from .common.llama_cpp import EXPERTS, Gguf
from .common.settings import GroupedSettings, key


class Qwen3MoeConfig(GroupedSettings):
    num_hidden_layers: Size = 24
    hidden_size: Size = 2048
    intermediate_size: Size = 6144
    vocab_size: Size = 151936
    max_position_embeddings: Size = 32768
    num_key_value_heads: Size | None = 4
    attention_bias: bool = False
    sliding_window: Size | None = 4096
    use_sliding_window: bool = False
    num_experts: Size = key(128, "num_experts", "num_local_experts")
    num_experts_per_tok: Size = 8
    moe_intermediate_size: Size = 768
    norm_topk_prob: bool = False
    decoder_sparse_step: Size = 1
    mlp_only_layers: list[int] | None = None
    qk_norm: ClassVar = True


def moe_layers(config: Any) -> list[int]:
    every = range(config.decoder_sparse_step - 1, config.num_hidden_layers, config.decoder_sparse_step)
    return [layer for layer in every if layer not in (config.mlp_only_layers or ())]


def describe(config: Qwen3MoeConfig) -> Model:
    mixers = attentions(config, None if config.use_sliding_window else ())
    return sparse(config, mixers, Experts.of(config), moe_layers(config))


def write_layers(facts: Facts) -> Config:
    dense_layers = [layer for layer in range(facts.num_hidden_layers) if layer not in facts.moe_layers]
    return {"decoder_sparse_step": 1, "mlp_only_layers": dense_layers}


def _beyond_llama_cpp(facts: Facts) -> dict[str, bool]:
    return {
        "dense layers (see mlp_only_layers and decoder_sparse_step)": len(facts.moe_layers) < facts.num_hidden_layers
    }


FAMILY = Family(
    "qwen3_moe",
    "Qwen3-MoE",
    ("Qwen3MoeForCausalLM",),
    Qwen3MoeConfig,
    describe,
    in_layers(),
    write_rest=lambda facts: write_layers(facts) | {"use_sliding_window": bool(facts.sliding_window)},
    megatron=Megatron(plain_classes="Qwen3MoEModel", nemo2=Nemo2("qwen3", "Qwen3Model", "Qwen3MoEConfig")),
    gguf=Gguf("qwen3moe", holds=f"qk_norm|{EXPERTS}", obstacles=_beyond_llama_cpp),
    float32="",
    plainness=12,
)
