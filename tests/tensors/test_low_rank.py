"""The merge's arithmetic: as close as float32 allows, and the same bits in any region."""

import pytest
import torch

from ckptflow.tensors import DType, computed, evaluate
from ckptflow.tensors.operations.low_rank import Merged
from support.lazy import lazy, loaded, read


def merged(base, left, right):
    return computed(Merged(lazy(base), lazy(left), lazy(right), 0.7, "w"), DType.F32, tuple(base.shape))


@pytest.mark.parametrize("rank", [1, 16, 300])
def test_any_region_has_the_bits_of_the_whole(rank):
    torch.manual_seed(0)
    left, right = (torch.randn(shape) * 10.0 ** torch.randint(-6, 1, shape) for shape in ((70, rank), (rank, 500)))
    base, left[3] = -torch.zeros(70, 500), 0
    tensor, exact = merged(base, left, right), 0.7 * left.double() @ right.double()
    whole = loaded(tensor)
    bound = left.abs().amax(1, keepdim=True) * right.abs().amax(0) * rank**0.5
    assert ((whole - exact).abs() <= 1e-6 * bound).all()
    for rows, columns in (((3, 4, 1), (0, 500, 1)), ((0, 70, 3), (7, 8, 1)), ((2, 65, 1), (11, 400, 2))):
        part = loaded(tensor.slice(0, *rows).slice(1, *columns).transpose(), memory=50_000)
        assert torch.equal(part.view(torch.int32), whole[slice(*rows), slice(*columns)].T.view(torch.int32))


def test_a_factor_larger_than_a_block_does_not_shrink_the_blocks():
    tensor = merged(torch.ones(64, 1000), torch.ones(64, 256), torch.ones(256, 1000))
    assert len(list(evaluate([[(None, tensor)]], read, 2_000_000))) < 8
