"""What MindFormers' Llama calls each tensor, and what the files beside a `.ckpt` are called."""

from dataclasses import replace

from ...model import Architecture, Checkpoint, Naming, Rule
from ...tensors import Tensor
from .. import plain_llama
from ..files.carried import CARRIED

TITLE = "MindFormers' Llama"
YAML, COMPANIONS = "{}.yaml", "{}." + CARRIED  # beside a file, and named after it
HAS_CRC = "mindspore_crc"  # a setting

EMBEDDING, FINAL_NORM, HEAD = "model.tok_embeddings.embedding_weight", "model.norm_out.weight", "lm_head.weight"
LAYERS = "model.layers."
LAYER_RULES = plain_llama.layer_rules("model.")

Tensors = dict[str, Tensor]


def _rules(architecture: Architecture) -> list[Rule]:
    plain_llama.refuse_misfits(architecture, plain_llama.misfits(architecture, plain_llama.NAMEABLE), TITLE)
    return [Rule(EMBEDDING, ("embedding",)), *LAYER_RULES, Rule(FINAL_NORM, ("final_norm",)), Rule(HEAD, ("head",))]


NAMING = Naming("MindFormers", _rules)


def with_crc(checkpoint: Checkpoint) -> Checkpoint:
    """The same checkpoint, to be written with a CRC trailer."""
    return replace(checkpoint, settings=checkpoint.settings | {HAS_CRC: True})
