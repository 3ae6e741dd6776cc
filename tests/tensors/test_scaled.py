"""The arithmetic of dequantising, against torch."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ckptflow.errors import BadWeightsError
from ckptflow.tensors import DType, computed, evaluate
from ckptflow.tensors.floats import FP8_KINDS, byte_values, narrow
from ckptflow.tensors.operations.scaled import Scaled
from support.fp8 import spread
from support.lazy import lazy, loaded, read

TARGETS = [DType.BF16, DType.F16, DType.F32]


def same(actual, expected):
    """Bit for bit, but torch has several NaNs."""
    nan = expected.isnan()
    bits = {2: torch.int16, 4: torch.int32}[expected.element_size()]
    return torch.equal(actual.isnan(), nan) and torch.equal(actual[~nan].view(bits), expected[~nan].view(bits))


def scaled(weight, scale, blocks, dtype):
    return computed(Scaled(lazy(weight), lazy(scale), blocks, "w"), dtype, tuple(weight.shape))


@pytest.mark.parametrize("kind", [*FP8_KINDS, DType.F8_E8M0])
def test_every_byte_means_what_it_does_in_torch(kind):
    expected = torch.arange(256, dtype=torch.uint8).view(getattr(torch, kind.torch_name)).float()
    assert same(torch.from_numpy(byte_values(kind)), expected)


@pytest.mark.parametrize("dtype", TARGETS)
def test_ties_subnormals_and_nan_round_as_in_torch(dtype):
    upper, lower = np.arange(1 << 16, dtype=np.uint32) << 16, np.array([0, 1, 0x1000, 0x7FFF, 0x8000, 0x8001, 0xFFFF])
    values = (upper[:, None] | lower.astype(np.uint32)).view(np.float32)
    with np.errstate(all="ignore"):
        actual = torch.from_numpy(narrow(values, dtype)).view(getattr(torch, dtype.torch_name))
    assert same(actual, torch.from_numpy(values).to(actual.dtype))


@settings(max_examples=100)
@given(st.data())
def test_any_region_equals_torch_under_any_budget(data):
    shape = data.draw(st.sampled_from([(7, 5), (150, 700), (3, 70, 600), (40, 1500)]))
    block = data.draw(st.sampled_from([(128, 128), (1, 32), (1, shape[-1]), (1, 600), (shape[-2], 1), (33, 100)]))
    kind, dtype = data.draw(st.sampled_from(list(FP8_KINDS))), data.draw(st.sampled_from(TARGETS))
    torch.manual_seed(0)
    weight = torch.randint(256, shape, dtype=torch.uint8).view(getattr(torch, kind.torch_name))
    grid = (*shape[:-2], *(math.ceil(length / size) for length, size in zip(shape[-2:], block, strict=True)))
    scale = (torch.rand(grid) * 10.0 ** torch.randint(-42, 0, grid)).to(
        data.draw(st.sampled_from([torch.float32, torch.bfloat16]))
    )
    expected = (weight.float() * spread(scale.float(), block, shape)).to(getattr(torch, dtype.torch_name))
    tensor = scaled(weight, scale, (1,) * (len(shape) - 2) + block, dtype)
    for axis, length in enumerate(shape):
        start, step = data.draw(st.integers(0, length // 3)), data.draw(st.sampled_from([1, 1, 3]))
        stop = length - data.draw(st.integers(0, length // 3))
        tensor, expected = (
            tensor.slice(axis, start, stop, step),
            expected.index_select(axis, torch.arange(start, stop, step)),
        )
    if data.draw(st.booleans()):
        tensor, expected = tensor.index(0), expected[0]
    if data.draw(st.booleans()):
        tensor, expected = tensor.transpose(), expected.permute(*reversed(range(expected.dim())))
    assert same(loaded(tensor, data.draw(st.sampled_from([300_000, 1 << 27]))), expected)


@pytest.mark.parametrize("shape", [(4, 4), (64, 64)])
def test_only_a_value_that_is_there_overflows(shape):
    weight, scale = torch.ones(shape), torch.tensor(1000.0)
    assert loaded(scaled(weight.to(torch.float8_e4m3fn), scale, shape, DType.F16)).eq(1000).all()
    weight[3, 2] = -448
    with pytest.raises(BadWeightsError, match=r"w would hold the value -448000, .* float16"):
        loaded(scaled(weight.to(torch.float8_e4m3fn), scale, shape, DType.F16))


def test_column_cuts_share_one_read():
    sizes = []
    tensor = scaled(torch.ones(64, 64).to(torch.float8_e4m3fn), torch.ones(1, 1), (64, 64), DType.BF16)

    def counting(file, offset, buffer):
        sizes.append(len(buffer))
        read(file, offset, buffer)

    list(evaluate([list(enumerate(tensor.split(1, 4)))], counting, 1 << 27))
    assert sum(sizes) == 64 * 64 + 4
