"""Which rows of wq and wk are rotated together. A file does not say, but trained weights show it."""

from itertools import groupby

import numpy as np

from ...model import Checkpoint, Role
from ...model.structure import TEXT
from ...storage import Storage
from ...tensors import Tensor
from ...tensors.floats import Array
from .samples import directions

SAMPLED_LAYERS, SAMPLED_GROUPS, SAMPLED_HEADS, HEADS_PER_GROUP = 8, 5, 15, 4
SURE = 5  # standard deviations above chance; two trained layers reach it
OLD_LAYOUT = "mindspore_old_rotary_layout"  # a setting: the rows have been brought from the old order to the new


def check_order(checkpoint: Checkpoint[Role], storage: Storage) -> Checkpoint[Role]:
    if checkpoint.obstacle or checkpoint.known_model.facts.head_dim < 8:
        return checkpoint
    coupling = _coupling(checkpoint, storage)
    size = coupling.shape[-1]
    pairs, halves = np.arange(2, size - 2, 2), np.arange(1, size // 2 - 1)
    adjacent, apart = _evidence(coupling, pairs, pairs + 1, 2), _evidence(coupling, halves, halves + size // 2, 1)
    if checkpoint.settings.get(OLD_LAYOUT):
        stored = coupling[:, (order := np.arange(size).reshape(2, -1).T.ravel())][:, :, order]
        if _evidence(stored, halves, halves + size // 2, 1) > max(SURE, apart):
            cause = "The weights show that wq and wk are in the new rotary order. Leave out --old-rotary-layout."
            return checkpoint.risk("config-mismatch", cause)
    elif adjacent > max(SURE, apart):
        cause = "The weights show that wq and wk are in the old rotary order. Give --old-rotary-layout."
        return checkpoint.risk("config-mismatch", cause)
    return checkpoint


def _coupling(checkpoint: Checkpoint[Role], storage: Storage) -> Array:
    """By head, how far rows i and j act as one complex number: then q_i . k_j is close to -q_j . k_i."""
    model = checkpoint.known_model.facts
    size, share = model.head_dim, model.num_attention_heads // model.num_key_value_heads
    groups = range(min(SAMPLED_GROUPS, model.num_key_value_heads))
    heads = [group * share + at for group in groups for at in range(min(share, HEADS_PER_GROUP))][:SAMPLED_HEADS]
    samples: list[tuple[Tensor, list[Tensor]]] = []
    for layer in sorted({round(at) for at in np.linspace(0, model.num_hidden_layers - 1, SAMPLED_LAYERS)}):
        queries, keys = (checkpoint.tensors[Role(TEXT, layer, "attention", part)] for part in ("query", "key"))
        for group, own in groupby(heads, lambda head: head // share):
            rows = [queries.slice(0, head * size, (head + 1) * size) for head in own]
            samples.append((keys.slice(0, group * size, (group + 1) * size), rows))
    storage.fetch(span for key, rows in samples for tensor in (key, *rows) for span in tensor.ranges())
    found = []
    for key, rows in samples:
        across = directions(key, storage).T
        for query in rows:
            cosines = directions(query, storage) @ across
            found.append(-cosines * cosines.T)
    return np.stack(found)


def _evidence(coupling: Array, rows: Array, partners: Array, step: int) -> float:
    """In standard deviations, how much closer a row is to its partner than to the partners of its neighbours."""
    own = coupling[:, rows, partners]
    leads = own - np.mean([coupling[:, rows, partners + shift] for shift in (-step, step)], axis=0)
    leads = np.sign(leads) * np.abs(leads) ** 0.25  # so that a few heads cannot outweigh the rest
    return float(leads.sum() / max(np.linalg.norm(leads), 1e-30))
