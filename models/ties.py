"""Tied weights, which a .bin file stores under each of their names and a safetensors file under one."""

import re
from dataclasses import replace

from .checkpoint import Checkpoint, Dropped

HEAD = re.compile(r"(^|\.)(lm_head|embed_out|proj_out)\.weight$")


def without_tied_head(checkpoint: Checkpoint) -> Checkpoint:
    """Leave out a head that is the very bytes of another tensor, if the config says that it is tied."""
    if checkpoint.config.get("tie_word_embeddings") is not True:
        return checkpoint
    heads = {name: tensor for name, tensor in checkpoint.tensors.items() if HEAD.search(name) and any(tensor.ranges())}
    others = {name: tensor for name, tensor in checkpoint.tensors.items() if name not in heads}
    if len(heads) != 1 or next(iter(heads.values())) not in others.values():
        return checkpoint
    dropped = (Dropped(name, "copy of the tied embedding") for name in heads)
    return replace(checkpoint, tensors=others, dropped=(*checkpoint.dropped, *dropped))
