"""Tied weights, which a .bin file stores under each of their names and a safetensors file under one."""

import re
from contextlib import suppress
from dataclasses import replace

from ..errors import BadInputError
from ..families.common.hugging_face import HUGGING_FACE
from ..families.common.registry import follows_family, leaves_tie_open, model_of
from ..model import EMBEDDING, HEAD
from ..model.checkpoint import TIED_RULE, Checkpoint, Copy, Dropped
from ..storage import Storage
from ..tensors import Tensor
from ..tensors.workspace import Workspace

SAMPLE = 1 << 18
ANY_HEAD = re.compile(r"(^|\.)(lm_head|embed_out|proj_out)\.weight$")


def without_tied_head(checkpoint: Checkpoint) -> Checkpoint:
    """Leave out a head that is the very bytes of another tensor, if the config says that it is tied."""
    if checkpoint.config.get("tie_word_embeddings") is not True:
        return checkpoint
    heads = {
        name: tensor for name, tensor in checkpoint.tensors.items() if ANY_HEAD.search(name) and any(tensor.ranges())
    }
    others = {name: tensor for name, tensor in checkpoint.tensors.items() if name not in heads}
    if len(heads) != 1 or next(iter(heads.values())) not in others.values():
        return checkpoint
    dropped = (Dropped(name, TIED_RULE) for name in heads)
    return replace(checkpoint, tensors=others, dropped=(*checkpoint.dropped, *dropped))


def settle_stored_head(checkpoint: Checkpoint, storage: Storage, *, may_keep_both: bool) -> Checkpoint:
    """For a Hugging Face checkpoint that stores a tied head with bytes of its own.

    Samples tell a copy from a head that was trained apart. A copy is dropped, and validation compares all of it.
    """
    if checkpoint.naming != HUGGING_FACE or not (names := _tied_pair(checkpoint)):
        return checkpoint
    embedding, head = names
    kept, other = checkpoint.tensors[embedding], checkpoint.tensors[head]
    samples = [_samples(tensor, storage) for tensor in (kept, other)] if _are_alike(kept, other) else []
    if not (samples and all(samples)):
        return checkpoint
    if samples[0] == samples[1]:
        copies = (*checkpoint.copies, Copy(embedding, f"{head}, which tie_word_embeddings ties to it", kept, other))
        return replace(checkpoint, copies=copies).without([head], TIED_RULE)
    found = f"The source's {embedding} is not equal to {head}, which tie_word_embeddings ties to it."
    if may_keep_both:
        untied = replace(checkpoint, config=checkpoint.config | {"tie_word_embeddings": False})
        return untied.warn(f"{found} Both are kept, as transformers 5 uses both, and the field is now false.")
    raise BadInputError(
        f"{found} transformers 5 uses both, while a loader that trusts the config uses only one. If the head is not "
        "really tied, set tie_word_embeddings to false in the config. If it is, remove the head."
    )


def _tied_pair(checkpoint: Checkpoint) -> tuple[str, str] | None:
    with suppress(BadInputError):
        if follows_family(checkpoint.config) and (model := model_of(checkpoint.config)).facts.tie_word_embeddings:
            if leaves_tie_open(checkpoint.config):  # a stored head then shows that it is not tied
                return None
            embedding, head = (HUGGING_FACE.name_of(role, model) for role in (EMBEDDING, HEAD))
            return (embedding, head) if {embedding, head} <= checkpoint.tensors.keys() else None
    return None


def _are_alike(first: Tensor, second: Tensor) -> bool:
    return first != second and (first.dtype, first.shape) == (second.dtype, second.shape) and first.dtype.is_plain_float


def _samples(tensor: Tensor, storage: Storage) -> list[bytes]:
    """The first rows, some in the middle, and the last, where added tokens are. None if there are no values."""
    if not (tensor.shape and any(tensor.ranges())):
        return []
    rows = tensor.shape[0]
    count = min(rows, SAMPLE * rows // tensor.nbytes or 1)
    parts = [tensor.slice(0, start, start + count) for start in sorted({0, (rows - count) // 2, rows - count})]
    return [bits.tobytes() for bits in Workspace(4 * SAMPLE, storage.read_into).compute(parts)]
