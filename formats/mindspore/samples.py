"""Samples of weights, from which the order of their rows is told."""

from contextlib import closing

import numpy as np

from ...storage import Storage
from ...tensors import Tensor, evaluate, floats
from ...tensors.floats import Array

SAMPLE_MEMORY = 16_000_000


def directions(rows: Tensor, storage: Storage) -> Array:
    """Each row at length one. A row that is zero or not finite becomes zero."""
    with closing(evaluate([[(None, rows)]], storage.read_into, SAMPLE_MEMORY)) as blocks, np.errstate(all="ignore"):
        values = np.concatenate([floats.widen(block.bits, rows.dtype).ravel() for (block,) in blocks])
        values = values.reshape(rows.shape)
        directions: Array = values / np.linalg.norm(values, axis=1, keepdims=True)
        return np.nan_to_num(directions, posinf=0, neginf=0)
