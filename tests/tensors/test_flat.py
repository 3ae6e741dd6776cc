"""A tensor's values on one axis, and back."""

import pytest
import torch

from ckptflow.tensors import concatenate
from ckptflow.tensors.operations.flat import flattened, unflattened
from support.lazy import lazy, loaded

VALUES = torch.arange(105.0).reshape(3, 5, 7)


@pytest.mark.parametrize("axis", range(3))
def test_any_stretch_of_a_flattened_tensor_is_in_row_order(axis):
    flat = flattened(concatenate([lazy(part) for part in VALUES.chunk(2, axis)], axis))
    for start, stop, step in [(0, 105, 1), (1, 3, 1), (5, 9, 1), (7, 35, 1), (33, 104, 1), (2, 90, 4)]:
        assert torch.equal(loaded(flat.slice(0, start, stop, step), memory=1), VALUES.flatten()[start:stop:step])


@pytest.mark.parametrize("cuts", [[], [35], [3], [1, 2, 40], [14, 69, 71]])
def test_pieces_may_end_anywhere_in_a_row(cuts):
    flat = concatenate([lazy(part) for part in VALUES.flatten().tensor_split(cuts)])
    assert torch.equal(loaded(unflattened(flat, (3, 5, 7))), VALUES)
