"""Casts round exactly as torch does."""

import numpy as np
import pytest
import torch

from ckptflow import BadInputError
from ckptflow.storage import File
from ckptflow.tensors import DType, Stored, cast, evaluate

FLOATS = [DType.F16, DType.BF16, DType.F32, DType.F64]


def torch_dtype(dtype):
    return getattr(torch, dtype.torch_name)


def our_cast(values, source, target):
    content = values.view(torch.uint8).numpy().tobytes()

    def read(_file, offset, buffer):
        buffer[:] = content[offset : offset + len(buffer)]

    tensor = cast(Stored.dense(source, (len(values),), File("f", len(content), "f"), 0), target, "the.weight")
    result = bytearray().join(bytes(block.data) for (block,) in evaluate([[(0, tensor)]], read, 1 << 22))
    return torch.frombuffer(result, dtype=torch_dtype(target))


def awkward_values(dtype):
    """Every 16-bit value; for wider types, also the ties between them, their neighbours, and random bits."""
    patterns = torch.arange(-(2**15), 2**15, dtype=torch.int16)
    if dtype.itemsize == 2:
        return patterns.view(torch_dtype(dtype))
    grids = [patterns.view(narrow).double() for narrow in (torch.float16, torch.bfloat16)]
    ties = torch.cat([(grid[1:] + grid[:-1]) / 2 for grid in grids]).to(torch_dtype(dtype))
    noise = torch.from_numpy(np.random.default_rng(0).integers(0, 256, 1 << 20, np.uint8)).view(ties.dtype)
    return torch.cat([ties, ties.nextafter(ties * 2), ties.nextafter(ties * 0), noise, torch.cat(grids).to(ties.dtype)])


@pytest.mark.parametrize("source", FLOATS, ids=str)
@pytest.mark.parametrize("target", FLOATS[:3], ids=str)
def test_rounding_is_that_of_torch(source, target):
    values = awkward_values(source)
    values = values[~(values.isfinite() & values.to(torch_dtype(target)).isinf())]
    ours, theirs = our_cast(values, source, target), values.to(torch_dtype(target))
    assert torch.equal(ours.isnan(), theirs.isnan())  # torch's own NaN bits depend on the processor
    assert torch.equal(ours[~ours.isnan()].view(torch.uint8), theirs[~theirs.isnan()].view(torch.uint8))


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize(
    ("source", "target", "value"),
    [
        (DType.F32, DType.F16, 65520.0),
        (DType.BF16, DType.F16, 65536.0),
        (DType.F32, DType.BF16, 3.4e38),
        (DType.F64, DType.F32, 1e39),
        (DType.F64, DType.BF16, 1e39),
    ],
)
def test_overflow_is_an_error_that_names_the_tensor(source, target, value, sign):
    values = torch.tensor([1.0, float("nan"), sign * value], dtype=torch_dtype(source))
    with pytest.raises(BadInputError, match=r"the\.weight .* overflow"):
        our_cast(values, source, target)


def test_a_value_that_rounds_down_to_the_largest_is_no_overflow():
    values = torch.tensor([65519.0, -65519.0, float("inf")])
    assert our_cast(values, DType.F32, DType.F16).tolist() == [65504.0, -65504.0, float("inf")]
