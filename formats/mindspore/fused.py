"""The matrices that `qkv_concat` fuses. MindFormers changed the order of their rows, and kept their names."""

from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from ...errors import BadInputError
from ...model import Checkpoint, Facts
from ...model.rules import Alternating, fused
from ...storage import Storage
from ...tensors import Tensor
from .. import plain_llama
from .names import LAYERS, RULES, TITLE
from .samples import directions

FusedOrder = Literal["interleaved", "stacked"]
QKV, MLP = LAYERS + "{layer}.attention.w_qkv", LAYERS + "{layer}.feed_forward.w_gate_hidden"
FUSION = "mindspore_fusion"  # a setting
UNCONFIRMED = (
    "w_qkv and w_gate_hidden are read as interleaved, the order of MindFormers 1.6 and later. Releases up to 1.3 stack "
    "their rows under the same names. For a file from those, the output is wrong: give --fused-order stacked."
)
SAMPLED_NEURONS = 128
NEIGHBOURS = [step for step in range(-16, 17, 2) if step]
SURE = 6  # standard deviations above chance
MOST_RANKS = 16


@dataclass(frozen=True)
class Fusion:
    """`mlps` are the fused matrices of some layers, as stored."""

    stated: FusedOrder | None
    mlps: tuple[Tensor, ...]
    key_value_heads: int


def with_fused_names(checkpoint: Checkpoint, facts: Facts, stated: FusedOrder | None) -> Checkpoint:
    """Interleaved, queries, keys and values take turns by key/value head, and the MLP's two matrices row by row."""
    if not any(".w_qkv." in name or ".w_gate_hidden." in name for name in checkpoint.tensors):
        return checkpoint
    heads, is_stacked = facts.num_key_value_heads, stated == "stacked"
    qkv = fused("attention", QKV, "query", "key", "value", by=None if is_stacked else heads)
    mlp = replace(fused("mlp", MLP, "gate", "up"), steps=() if is_stacked else (Alternating(),))
    names = (f"{MLP.format(layer=layer)}.weight" for layer in range(facts.num_hidden_layers))
    mlps = [checkpoint.tensors[name] for name in names if name in checkpoint.tensors]
    sampled = tuple(mlps[at] for at in sorted({0, len(mlps) // 2, len(mlps) - 1})) if mlps else ()
    settings = checkpoint.settings | {FUSION: Fusion(stated, sampled, heads)}
    return replace(checkpoint, naming=plain_llama.naming(TITLE, [*RULES, qkv, mlp]), settings=settings).warn(
        *(() if stated else (UNCONFIRMED,))
    )


def check_order(checkpoint: Checkpoint[Any], storage: Storage) -> Checkpoint[Any]:
    """Training aligns the two rows of each neuron, which shows how they are paired. Random weights show nothing."""
    fusion: Fusion | None = checkpoint.settings.get(FUSION)
    if checkpoint.obstacle or not (fusion and fusion.mlps and all(mlp.dtype.is_plain_float for mlp in fusion.mlps)):
        return checkpoint
    width = fusion.mlps[0].shape[0] // 2
    distances = {"interleaved": 1, "stacked": width}
    for ranks in range(2, MOST_RANKS + 1):
        if fusion.key_value_heads % ranks == width % ranks == 0:
            distances[f"stacked rank by rank, for {ranks} ranks"] = width // ranks
    read_as = fusion.stated or "interleaved"
    if _are_partners(fusion.mlps, distances.pop(read_as), storage):
        return replace(checkpoint, warnings=tuple(text for text in checkpoint.warnings if text != UNCONFIRMED))
    shown = (order for order, distance in distances.items() if _are_partners(fusion.mlps, distance, storage))
    if not (found := next(shown, None)):
        return checkpoint
    doubt = f"The weights show that the rows of w_gate_hidden are {found}, not {read_as}."
    advice = "ckptflow cannot read that order: convert a checkpoint that was saved without qkv_concat."
    advice = f"Give --fused-order {found}." if found in ("interleaved", "stacked") else advice
    if fusion.stated:
        return checkpoint.risk("config-mismatch", f"{doubt} {advice}")
    raise BadInputError(f"{doubt} {advice}")


def _are_partners(mlps: tuple[Tensor, ...], distance: int, storage: Storage) -> bool:
    """Is a row more nearly parallel to the row `distance` below it than to the rows below its neighbours?

    The rows of one matrix resemble each other, so only neighbours that every order puts in the same matrix count.
    """
    places = []
    for mlp in mlps:
        count = min(SAMPLED_NEURONS, mlp.shape[0] // 2 if distance == 1 else distance)
        if distance == 1:
            both = directions(mlp.slice(0, 0, 2 * count), storage)
            gates, ups = both[::2], both[1::2]
        else:
            gates, ups = (directions(mlp.slice(0, start, start + count), storage) for start in (0, distance))
        cosines = np.abs(gates @ ups.T)
        for row in range(count):
            others = cosines[row, [row + step for step in NEIGHBOURS if 0 <= row + step < count]]
            places.append(np.sign(cosines[row, row] - others).sum() / max(1, len(others)))
    # By chance, places are spread evenly from -1 to 1.
    return bool(np.mean(places) > SURE / np.sqrt(3 * len(places)))
