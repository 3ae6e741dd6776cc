"""What MindFormers' Llama calls each tensor, and what the files beside a `.ckpt` are called."""

import re
from collections.abc import Mapping
from dataclasses import replace

from ...models import Architecture, Checkpoint, Naming, Rule
from ...tensors import Tensor
from .. import plain_llama
from ..carried import CARRIED

TITLE = "MindFormers' Llama"
YAML, COMPANIONS = "{}.yaml", "{}." + CARRIED  # beside a file, and named after it
HAS_CRC = "mindspore_crc"  # a setting

EMBEDDING, FINAL_NORM, HEAD = "model.tok_embeddings.embedding_weight", "model.norm_out.weight", "lm_head.weight"
LAYERS = "model.layers."
LAYER_RULES = plain_llama.layer_rules("model.")
FUSED_QKV = re.compile(r"(.*\.attention\.)w_qkv(\.weight|\.bias)")
FUSED_MLP = re.compile(r"(.*\.feed_forward\.)w_gate_hidden(\.weight)")

Tensors = dict[str, Tensor]


def _rules(architecture: Architecture) -> list[Rule]:
    plain_llama.refuse_misfits(architecture, plain_llama.misfits(architecture, plain_llama.NAMEABLE), TITLE)
    return [Rule(EMBEDDING, ("embedding",)), *LAYER_RULES, Rule(FINAL_NORM, ("final_norm",)), Rule(HEAD, ("head",))]


def _separated(tensors: Mapping[str, Tensor], architecture: Architecture) -> Tensors:
    """Take apart what `qkv_concat` fused: queries, keys and values by key/value head, and the MLP row by row."""
    groups = architecture.num_key_value_heads
    rows = [heads * architecture.head_dim for heads in (architecture.num_attention_heads, groups, groups)]
    separate = dict(tensors)
    for name, fused in tensors.items():
        if (match := FUSED_QKV.fullmatch(name)) and fused.shape[:1] == (sum(rows),):
            parts = dict(zip(("wq", "wk", "wv"), Rule(name, (), groups).separate(fused, rows), strict=True))
        elif (match := FUSED_MLP.fullmatch(name)) and fused.shape[:1] == (2 * architecture.intermediate_size,):
            parts = {"w1": fused.slice(0, 0, fused.shape[0], 2), "w3": fused.slice(0, 1, fused.shape[0], 2)}
        else:
            continue
        named = {match[1] + module + match[2]: part for module, part in parts.items()}
        if not named.keys() & tensors.keys():  # else the fused one stays, and is refused
            del separate[name]
            separate |= named
    return separate


NAMING = Naming("MindFormers", _rules, _separated)


def with_crc(checkpoint: Checkpoint) -> Checkpoint:
    """The same checkpoint, to be written with a CRC trailer."""
    return replace(checkpoint, settings=checkpoint.settings | {HAS_CRC: True})
