"""Tensors that are cut at any byte, or at any value."""

import math

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from ckptflow.storage import File, Range
from ckptflow.tensors import DType, Stored, evaluate
from ckptflow.tensors.operations.scattered import from_ranges, stretch

CONTENT = b"\x81\xff" * 8 + np.random.default_rng(0).bytes(2000)  # it starts with NaNs, whose bits must survive
FILE = File("memory", len(CONTENT), "memory")
SHAPES = st.lists(st.integers(1, 4), max_size=3).map(tuple)


def bytes_of(tensors):
    def read(_file, offset, buffer):
        buffer[:] = CONTENT[offset : offset + len(buffer)]

    return b"".join(bytes(block.data) for (block,) in evaluate([[(None, item)] for item in tensors], read, 1 << 16))


@given(SHAPES, st.sampled_from([DType.BF16, DType.F32]), st.lists(st.integers(0, 256), max_size=6))
def test_ranges_join_wherever_they_are_cut(shape, dtype, cuts):
    size = math.prod(shape) * dtype.itemsize
    bounds = [0, *sorted(cut % size for cut in cuts), size]
    ranges = [Range(FILE, bounds[at] + 3 * at, bounds[at + 1] + 3 * at) for at in range(len(bounds) - 1)]
    tensor = from_ranges(dtype, shape, ranges)
    expected = b"".join(CONTENT[start:stop] for _, start, stop in ranges)
    assert (tensor.shape, bytes_of([tensor])) == (shape, expected)
    assert bytes_of([tensor.transpose()]) == np.frombuffer(expected, dtype.bits).reshape(shape).T.tobytes()


@given(SHAPES, st.integers(0, 64), st.integers(0, 64))
def test_a_stretch_is_a_slice_of_the_flat_tensor(shape, first, second):
    start, last = sorted(bound % math.prod(shape) for bound in (first, second))
    pieces = stretch(Stored.dense(DType.F16, shape, FILE, 0), start, last + 1)
    assert bytes_of(pieces) == CONTENT[2 * start : 2 * last + 2]
