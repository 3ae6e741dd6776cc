"""Qwen4-Exp's language model: Qwen3.5's layers on several gated residual streams, with indexers and n-gram tables."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count, islice
from typing import Annotated, Any, Literal

from pydantic import Field

from ..errors import BadInputError
from ..model import Component, Model, Rule
from ..model.blocks.base import Block, Part, Stream
from ..model.blocks.ends import Embedding, Head
from ..model.blocks.experts import Experts
from ..model.blocks.loose import Integers, Loose
from ..model.partition import COPY, ROWS, Partition
from ..model.rope import FULL
from ..model.rules import modules, plain
from ..model.structure import TEXT, Layer
from ..model.typed import SETTINGS, Count, Number, Size, refusing
from . import qwen3_5_moe_text as qwen35
from .common.decoder import in_layers
from .common.family import Family
from .common.frameworks import NO_PATTERN, BridgeClasses, Dialect, Fields, Megatron, OwnSettings, Writing

# The config's fields, and Bridge's names for them.
STREAMS = {
    "hc_count": "mhc_num_residual_streams",
    "hc_lowrank": "mhc_gated_residual_rank",
    "output_gate_type": "linear_attention_output_gate_activation",
}
INDEXER = {f"indexer_{n}": f"qsa_indexer_{n}" for n in ("n_heads", "kv_heads", "head_dim", "budget", "compress_ratio")}
NGRAMS = {
    **{name: name for name in ("ple_layer_ids", "ple_embed_dim", "ple_conv_kernel_size")},
    **{name: f"ple_{name}" for name in ("ngram_size", "heads_per_ngram", "ngram_vocab_size_base", "eos_token_id")},
    "make_ngram_vocab_size_divisible_by": "ple_ngram_vocab_divisible_by",
    "seed": "ple_seed",
}
MIXING = ("hc_norm", "input_mix_weight_down", "input_mix_weight_up", "block_inject_weight")
INDEXING = ("index_qk_proj", "q_layernorm", "k_layernorm")
LOOKING_UP = ("key_proj", "value_proj", "norm_key", "norm_query", "norm_conv", "conv1d")
HASHING = ("layer_multipliers", "ngram_heads_vocab_sizes", "ngram_heads_offsets")
SHARDS = tuple(f"shard_{number}" for number in range(512))
TABLE = "ple_embedding.ngram_embedding."
CLASSES = "qwen.modeling_qwen4_exp"
BRIDGE = BridgeClasses(
    f"{CLASSES}.model_config.Qwen4ExpModelConfig",
    f"{CLASSES}.Qwen4ExpModelBuilder",
    f"{CLASSES}.model_config.Qwen4ExpTransformerConfig",
)
Few = Annotated[int, Field(ge=1, le=64)]  # each head of the table costs a search for a prime


class Qwen4ExpTextConfig(qwen35.Qwen35MoeTextConfig):
    num_experts: Size = 512
    num_experts_per_tok: Size = 10
    norm_topk_prob: bool = True
    partial_rotary_factor: Number = 1.0
    hc_count: Size = 4
    hc_lowrank: Size = 320
    output_gate_type: Literal["silu", "sigmoid"] = "silu"
    indexer_n_heads: Size | None = None
    indexer_kv_heads: Literal[1] = 1
    indexer_head_dim: Size | None = None
    indexer_budget: Size | None = None
    indexer_compress_ratio: Size | None = None
    ple_layer_ids: Annotated[list[Size], Field(max_length=64)] | None = None  # counted from 1
    ple_embed_dim: Size | None = None
    ple_conv_kernel_size: Size = 4
    ngram_size: Annotated[int, Field(ge=2, le=8)] = 3
    heads_per_ngram: Few = 8
    ngram_vocab_size_base: Annotated[int, Field(ge=2, lt=2**30)] = 20_000_000
    make_ngram_vocab_size_divisible_by: Size = 128
    split_ngram_parts: Annotated[int, Field(ge=1, le=len(SHARDS))] = len(SHARDS)
    seed: Count = 1234
    eos_token_id: Count | list[Count] | None = None  # n-grams do not reach across the first


class Streams(Stream):
    """The mixing of the streams takes the place of the norm before each block and before the head."""

    def norm(self, name: str, size: int | None = None, partition: Partition = COPY) -> Iterator[Part]:
        return iter(()) if name == "norm" else super().norm(name, size, partition)


@dataclass(frozen=True)
class Shards(Loose):
    """The rows of an n-gram table, as transformers saves them. Megatron holds and cuts them as one."""

    slot = "shards"

    def tp_obstacle(self, tp: int) -> str | None:
        rows = sum(part.shape[0] for part in self.declared)
        return f"does not divide the {rows} rows of an n-gram table" if rows % tp else None


def _copies(names: tuple[str, ...], *shapes: tuple[int, ...], prefix: str = "") -> tuple[Part, ...]:
    return tuple(Part(prefix + name, shape, COPY) for name, shape in zip(names, shapes, strict=False))


def _mixing(config: Qwen4ExpTextConfig, prefix: str) -> tuple[Part, ...]:
    wide, rank = config.hc_count * config.hidden_size, config.hc_lowrank
    return _copies(MIXING, (wide,), (rank, wide), (wide, rank), (config.hc_count, wide), prefix=prefix)


def _ngrams(config: Qwen4ExpTextConfig, primes: Iterator[int]) -> tuple[tuple[Part, ...], Layer]:
    """Each head of each table has the next prime as its count of rows."""
    heads, hidden = (config.ngram_size - 1) * config.heads_per_ngram, config.hidden_size
    size, wide, step = (
        config.ple_embed_dim or hidden,
        config.hc_count * hidden,
        config.make_ngram_vocab_size_divisible_by,
    )
    rows = -(-sum(islice(primes, heads)) // step) * step
    each = -(-rows // config.split_ngram_parts)
    starts = zip(SHARDS, range(0, rows, each), strict=False)
    table = Shards(tuple(Part(name, (min(each, rows - start), size // heads), ROWS) for name, start in starts))
    shapes = ((wide, size), (hidden, size), *[(wide,)] * 3, (wide, 1, config.ple_conv_kernel_size))
    return _copies(LOOKING_UP, *shapes), (Integers(_copies(HASHING, (config.ngram_size,), (heads,), (heads,))), table)


def _traits(config: Qwen4ExpTextConfig) -> dict[str, Any]:
    names = [*STREAMS, *(INDEXER if config.indexer_n_heads else ())]
    if not config.ple_layer_ids:
        return {name: getattr(config, name) for name in names}
    eos = next(iter(config.eos_token_id), None) if isinstance(config.eos_token_id, list) else config.eos_token_id
    if eos is None:
        raise BadInputError("The config has ple_layer_ids, but not the eos_token_id that their n-grams need.")
    settled = {"ple_layer_ids": sorted(set(config.ple_layer_ids)), "eos_token_id": eos}
    settled |= {"ple_embed_dim": config.ple_embed_dim or config.hidden_size}
    return {name: getattr(config, name) for name in (*names, *NGRAMS)} | settled


def describe(config: Qwen4ExpTextConfig, **rope: Any) -> Model:
    """Bridge has no place for the prediction layer."""
    (mixers, attention, delta), experts = qwen35.mixers(config, **rope), Experts.of(config)
    size, heads = config.indexer_head_dim or 0, config.indexer_n_heads
    indexer = _copies(INDEXING, ((heads + 1) * size, config.hidden_size), (size,), (size,)) if heads else ()
    primes = (n for n in count(config.ngram_vocab_size_base) if all(n % by for by in range(2, math.isqrt(n) + 1)))
    mixing = (*_mixing(config, "attention_"), *_mixing(config, "mlp_"))
    layers: list[tuple[Block, ...]] = []
    for number, mixer in enumerate(mixers, 1):
        own, tables = _ngrams(config, primes) if number in (config.ple_layer_ids or ()) else ((), ())
        layers.append((*tables, Loose((*own, *mixing, *(indexer if mixer is attention else ()))), mixer, experts))
    ends = (Loose(_mixing(config, "last_")[:-1]), Head.of(config))
    text = Component(Streams.of(config), (Embedding.of(config),), tuple(layers), ends, (attention, delta))
    return Model({TEXT: text}, _traits(config))


def _named(module: str, names: tuple[str, ...], prefix: str = "") -> list[Rule]:
    return modules("loose", f"{module}.", **{prefix + name: name for name in names})


def _own_names(attention: str, mixing: str, ngrams: str) -> list[Rule]:
    return [
        *_named(f"{mixing}_hyper_connection", MIXING, "attention_"),
        *_named("mlp_hyper_connection", MIXING, "mlp_"),
        *_named(f"{attention}.indexer", INDEXING),
        *_named(ngrams, LOOKING_UP),
        *plain(Integers.slot, f"{ngrams}.ple_embedding.", **{name: name for name in HASHING}),
        Rule(Shards.slot, f"{ngrams}.{TABLE}weight", SHARDS, by=1),
    ]


def _write(writing: Writing) -> Fields:
    """To Core it is a hybrid, whose layers each have their experts."""
    fields, facts, _, _ = writing
    if facts.rope_scaling and facts.rope_scaling.kind != "linear":
        raise BadInputError(f"The config's rope_scaling is {facts.rope_scaling}, which Bridge's Qwen4-Exp lacks.")
    own = {theirs: facts[name] for name, theirs in (STREAMS | INDEXER | NGRAMS).items() if name in facts}
    own |= {"ple_unigram_vocab_size": facts.vocab_size} if "ple_layer_ids" in facts else {}
    linear = [int(layer in facts.linear_layers) for layer in range(facts.num_hidden_layers)]
    stack = {"hybrid_layer_pattern": "".join("*G"[mark] for mark in linear), "linear_attention_freq": linear}
    return fields | own | stack | {"position_embedding_type": "rope", "moe_grouped_gemm": True}


def _read(fields: Fields, _dialect: Dialect) -> OwnSettings:
    names = STREAMS | INDEXER | NGRAMS | {"hidden_size": "hidden_size"}
    with refusing(SETTINGS):
        config = Qwen4ExpTextConfig.model_validate({name: fields.get(theirs) for name, theirs in names.items()})
    return OwnSettings(NO_PATTERN, _traits(config))


IN_LAYERS = [
    *modules(Shards.slot, f"ple.{TABLE}", **{name: name for name in SHARDS}),
    *_own_names("self_attn", "attn", "ple"),
    *qwen35.MIXERS,
    *qwen35.SHARED_EXPERT,
]
IN_CORE = [
    *_own_names("self_attention", "self_attention", "per_layer_embedding"),
    *_named("decoder.final_norm", MIXING, "last_"),
]
FAMILY = Family(
    "qwen4_exp_text",
    "Qwen4-Exp text",
    ("Qwen4ExpForCausalLM",),
    Qwen4ExpTextConfig,
    describe,
    {TEXT: [*in_layers(*IN_LAYERS)[TEXT], *_named("model.hyper_connection_mixer", MIXING, "last_")]},
    write_rest=qwen35.write_rest,
    layer_kinds=(qwen35.LINEAR, FULL, "indexed_attention", "qwen_sparse_attention"),
    megatron=Megatron(
        BRIDGE,
        own_classes="Qwen4ExpModel",
        rules=lambda _model: {TEXT: IN_CORE},
        renamed={"core_attention": "core_attention.dense_core_attention"},
        has_key_per_layer=lambda _facts: True,
        in_first_stage=lambda model: len(model.text.layers),
        beyond_flags="its gated residual streams",
        write=_write,
        read=_read,
    ),
)
