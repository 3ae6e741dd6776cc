"""Latent attention with an indexer, which Core calls DSA."""

from collections.abc import Mapping
from itertools import product
from typing import Any

from ....errors import BadInputError, some
from ....families.common.frameworks import Fields
from ....model import Facts
from ....model.blocks.sparse_attention import SparseAttention
from ....model.rules import modules
from . import CoreBlock, Table, latent_attention, read_same, stated, write_same

VARIANT, PERIOD, OFFSET = "dsa", "dsa_indexer_topk_freq", "dsa_indexer_skip_topk_offset"
SAME: Table = {
    "index_topk": ("dsa_indexer_topk", int),
    "index_n_heads": ("dsa_indexer_n_heads", int),
    "index_head_dim": ("dsa_indexer_head_dim", int),
}
# Core's default, and the value with which it picks the tokens that transformers does.
ARITHMETIC = {
    "dsa_indexer_rope_interleaved": (False, True),
    "dsa_indexer_mode": ("standard", "standard"),
    "dsa_indexer_scoring_relu": (True, True),
    "dsa_indexer_kpool": (1, 1),
}
INDEXER = modules(
    "attention",
    "self_attention.core_attention.indexer.",
    index_query="linear_wq_b",
    index_key="linear_wk",
    index_norm="k_norm",
    index_weights="linear_weights_proj",
)


def _sharing(count: int, period: int, offset: int) -> tuple[int, ...]:
    return tuple(layer for layer in range(count) if max(layer + 1 - max(offset, 1), 0) % period)


def _write(facts: Facts) -> Fields:
    if not facts.index_topk:
        return {}
    count = facts.num_hidden_layers
    rules = product(range(1, count + 1), range(count + 1))
    if not (rule := next((rule for rule in rules if _sharing(count, *rule) == facts.index_sharing_layers), None)):
        raise BadInputError("The config's indexer_types have no period and offset, and Megatron needs those.")
    fields = write_same(facts, SAME) | {"experimental_attention_variant": VARIANT, PERIOD: rule[0], OFFSET: rule[1]}
    fields |= {name: needed for name, (default, needed) in ARITHMETIC.items() if needed != default}
    fields |= {"dsa_indexer_rotate_activation": False, "dsa_indexer_k_norm_epsilon": 1e-6}
    return fields | {"dsa_indexer_loss_coeff": 0.001, "dsa_indexer_use_sparse_loss": True}  # or it would not learn


def _read(fields: Fields, facts: Mapping[str, Any]) -> dict[str, Any]:
    if fields.get("experimental_attention_variant") != VARIANT:
        return {"index_topk": None}
    found = {name: fields.get(name, default) for name, (default, _) in ARITHMETIC.items()}
    if odd := [f"{name} = {value!r:.40}" for name, value in found.items() if value != ARITHMETIC[name][1]]:
        raise BadInputError(f"The checkpoint's settings have {some(odd)}, and no family has such an indexer.")
    period, offset = stated(fields, PERIOD, int) or 1, stated(fields, OFFSET, int) or 0
    return read_same(fields, SAME) | {
        "index_sharing_layers": _sharing(facts.get("num_hidden_layers", 0), period, offset)
    }


ENTRIES = [
    CoreBlock(
        SparseAttention,
        [*latent_attention.NORMS_APART, *latent_attention.RULES, *INDEXER],
        letter="D",
        variants=(VARIANT,),
        same=SAME,
        also_spelled={"index_sharing_layers": (PERIOD, OFFSET)},
        write=_write,
        read=_read,
    )
]
