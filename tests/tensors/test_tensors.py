"""Lazy expressions give what NumPy gives, however they are nested and however small the memory."""

import tracemalloc
from dataclasses import dataclass

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ckptflow.storage import File, Range, merge_ranges
from ckptflow.tensors import DType, Operation, Stored, Tensor, cast, computed, concatenate, evaluate, pad, within
from ckptflow.tensors.operations.generated import constant, uniform


class Source:
    """An array that stands for a file, and counts the reads."""

    def __init__(self, array, dtype=DType.F32):
        self.content, self.reads = array.tobytes(), []
        self.tensor = Stored.dense(dtype, array.shape, File("memory", len(self.content), "memory"), 0)

    def read(self, file, offset, buffer):
        self.reads.append(Range(file, offset, offset + len(buffer)))
        buffer[:] = memoryview(self.content)[offset : offset + len(buffer)]

    def evaluate(self, *tensors, memory=1 << 26):
        results = [b""] * len(tensors)
        for blocks in evaluate([list(enumerate(tensors))], self.read, memory):
            for block in blocks:
                results[block.tag] += block.data
        return results


def counting(*shape):
    return np.arange(np.prod(shape), dtype=np.float32).reshape(shape) / 7


@dataclass(frozen=True)
class ShareOfRow(Operation):
    """An operation that the evaluator has never heard of, and that needs more than the values it gives."""

    source: Tensor
    scratch = 4

    def inputs(self, region):
        return [within(self.source, region[:-1])]

    def values(self, region, inputs):
        return (inputs[0] / inputs[0].sum(-1, keepdims=True))[..., region[-1]]

    def describe(self):
        return ["share of row", self.source.describe()]


def share_of_row(tensor):
    return computed(ShareOfRow(tensor), tensor.dtype, tensor.shape)


def apply_some_operation(draw, tensor, array):
    if not array.ndim:
        return tensor, array
    axis = draw(st.integers(0, array.ndim - 1))
    length = array.shape[axis]
    match draw(st.sampled_from(["slice", "take", "permute", "concatenate", "pad", "transpose", "index", "cast"])):
        case "slice":
            start = draw(st.integers(0, length))
            bounds = start, draw(st.integers(start, length)), draw(st.integers(1, 4))
            return tensor.slice(axis, *bounds), array.take(range(*bounds), axis)
        case "take" if length:
            indices = draw(st.lists(st.integers(0, length - 1), max_size=40))
            return tensor.take(axis, indices), array.take(indices, axis)
        case "permute":
            indices = draw(st.permutations(range(length)))
            return tensor.take(axis, indices), array.take(indices, axis)
        case "concatenate":
            at = draw(st.integers(0, length))
            parts = [tensor.slice(axis, at, length), tensor]
            return concatenate(parts, axis), np.concatenate([array.take(range(at, length), axis), array], axis)
        case "pad":
            extra = draw(st.integers(0, 5))
            return pad(tensor, axis, length + extra), np.pad(
                array, [(0, extra * (a == axis)) for a in range(array.ndim)]
            )
        case "index" if len(array):
            position = draw(st.integers(0, len(array) - 1))
            return tensor.index(position), np.asarray(array[position])
        case "cast":
            dtype = draw(st.sampled_from([DType.F16, DType.BF16, DType.F32]))
            return cast(tensor, dtype, "t"), array.astype(np.float32).astype(dtype.numpy)
    return tensor.transpose(), array.T


@given(st.data(), st.sampled_from([(50,), (24, 30), (3, 20, 21)]), st.sampled_from([1, 20_000, 1 << 26]))
def test_any_expression_equals_numpy(data, shape, memory):
    array = counting(*shape)
    source = Source(array)
    tensor = source.tensor
    match data.draw(st.sampled_from(["stored", "stored", "arithmetic", "noise"])):
        case "arithmetic":
            tensor, array = share_of_row(tensor), array / array.sum(-1, keepdims=True)
        case "noise":
            tensor = uniform("seed", 0, 1, DType.F32, shape)
            array = np.frombuffer(source.evaluate(tensor)[0], np.float32).reshape(shape)
    for _ in range(data.draw(st.integers(1, 6))):
        tensor, array = apply_some_operation(data.draw, tensor, array)
    assert tensor.shape == array.shape
    assert source.evaluate(tensor, memory=memory) == [array.tobytes()]
    declared = merge_ranges(tensor.ranges())
    assert merge_ranges([*declared, *source.reads]) == declared


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("memory", [1, 50_000, 1 << 26])
def test_long_permutations_survive_further_slicing(axis, memory):
    array, order = counting(64, 64), np.random.default_rng(0).permutation(64).tolist()
    source = Source(array)
    tensor = source.tensor.take(axis, order).slice(0, 3, 60, 2).slice(1, 1, 64).transpose()
    assert source.evaluate(tensor, memory=memory) == [array.take(order, axis)[3:60:2, 1:].T.tobytes()]


def test_a_slice_mentions_only_its_own_bytes():
    tensor = Source(counting(100, 10)).tensor
    rows = concatenate([tensor.slice(0, 50, 60), tensor.slice(0, 0, 10)]).slice(0, 12, 15)
    assert [(start, stop) for _, start, stop in rows.ranges()] == [(80, 200)]


@pytest.mark.parametrize("axis", [0, 1])
def test_neighbouring_slices_merge_back_into_one_range(axis):
    tensor = Source(counting(12, 8)).tensor
    assert concatenate(tensor.split(axis, 4), axis) == tensor


def test_small_neighbouring_tensors_come_from_one_read():
    source = Source(counting(100, 10))
    assert len(list(evaluate([[(0, row)] for row in source.tensor.split(0, 100)], source.read, 1 << 26))) == 100
    assert len(source.reads) == 1


def test_column_slices_for_several_ranks_read_each_byte_once():
    array = counting(512, 256)
    source = Source(array)
    shards = source.evaluate(*source.tensor.split(1, 4), memory=1 << 18)
    assert shards == [part.tobytes() for part in np.split(array, 4, 1)]
    assert sum(read.size for read in source.reads) == array.nbytes


@pytest.mark.parametrize(
    "expression",
    [
        lambda tensor: tensor,
        lambda tensor: tensor.transpose().slice(0, 0, 256),
        lambda tensor: tensor.slice(1, 0, 2048, 64),
        lambda tensor: tensor.take(0, range(4095, -1, -3)),
        lambda tensor: cast(tensor, DType.F16, "t"),
        share_of_row,
        lambda tensor: share_of_row(tensor).slice(1, 0, 16),
        lambda tensor: uniform("seed", 0, 1, DType.BF16, tensor.shape),
        lambda tensor: constant(0.5, DType.BF16, tensor.shape),
    ],
)
def test_buffers_stay_within_the_budget(expression):
    source = Source(np.ones((4096, 2048), np.float32))
    tensor, budget = expression(source.tensor), 4 << 20
    source.evaluate(tensor.slice(0, 0, 1))  # imports are not buffers
    tracemalloc.start()
    size = sum(len(block.data) for (block,) in evaluate([[(0, tensor)]], source.read, budget))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert size == tensor.nbytes
    assert peak < budget * 1.25 < len(source.content) / 4


def test_slices_outside_a_tensor_and_unequal_parts_are_errors():
    tensor = Source(counting(4, 4)).tensor
    with pytest.raises(IndexError):
        tensor.slice(0, 2, 5)
    with pytest.raises(IndexError):
        tensor.take(0, [-1])
    with pytest.raises(ValueError, match="cannot join"):
        concatenate([tensor, tensor.slice(1, 0, 3)])


def test_rows_of_a_computed_tensor_need_only_their_own_inputs():
    rows = share_of_row(Source(counting(100, 10)).tensor).slice(0, 2, 5).slice(1, 3, 4)
    assert [(start, stop) for _, start, stop in rows.ranges()] == [(80, 200)]


def test_noise_is_even_and_unrelated_between_rows_columns_and_seeds():
    tensors = [uniform(seed, 1, 0.5, DType.F32, (512, 512)) for seed in "ab"]
    first, second = (
        np.frombuffer(data, np.float32).reshape(512, 512) for data in Source(counting(1)).evaluate(*tensors)
    )
    assert np.histogram(first, 8, (0.5, 1.5))[0] == pytest.approx([512 * 64] * 8, rel=0.02)
    for one, other in [(first, second), (first[1:], first[:-1]), (first[:, 1:], first[:, :-1])]:
        assert abs(np.corrcoef(one.ravel(), other.ravel())[0, 1]) < 0.01
    assert np.linalg.norm(first - 1, 2) < 1.05 * 2 * first.std() * 512**0.5  # as for independent values


def test_computed_tensors_that_differ_are_described_differently():
    noise = uniform("a", 0, 1, DType.F32, (4, 4))
    others = [uniform("b", 0, 1, DType.F32, (4, 4)), uniform("a", 0, 2, DType.F32, (4, 4)), noise.transpose()]
    tensors = [noise, *others, *noise.split(0, 2), *(constant(value, DType.F32, (4, 4)) for value in (1, 2))]
    assert len({repr(tensor.describe()) for tensor in tensors}) == len(tensors)


def test_scalars_can_be_generated():
    half, noise = Source(counting(1)).evaluate(constant(0.5, DType.F16, ()), uniform("a", 3, 1, DType.F32, ()))
    assert half == np.float16(0.5).tobytes()
    assert 2 < np.frombuffer(noise, np.float32).item() < 4
