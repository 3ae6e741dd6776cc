"""What MindFormers' Llama calls each tensor, and what the files beside a `.ckpt` are called."""

from ...model.rules import plain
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


RULES = [*plain("embedding", tokens=EMBEDDING), *LAYER_RULES, *plain("head", norm=FINAL_NORM, tokens=HEAD)]
NAMING = plain_llama.naming(TITLE, RULES)
