"""The quantising operations give the bytes of torch and of the `gguf` package, however they are cut."""

import gguf
import numpy as np
import pytest
import torch

from ckptflow import BadInputError
from ckptflow.tensors import DType, evaluate
from ckptflow.tensors.operations.generated import given
from ckptflow.transforms.encodings import fp8_output, ggml
from support.fp8 import to_fp8

DTYPES = [DType.BF16, DType.F16, DType.F32]


def lazy(values):
    dtype = next(each for each in DTYPES if f"torch.{each}" == str(values.dtype))
    return given(values.view(torch.uint8).numpy().tobytes(), dtype, tuple(values.shape))


def content(tensor, memory=1 << 26):
    return b"".join(bytes(block.data) for (block,) in evaluate([[(None, tensor)]], None, memory))


def awkward(dtype, rows, columns):
    """Blocks of zeros, tiny ones, ties of every kind, and every 16-bit value that float16 can scale."""
    generator = torch.Generator().manual_seed(3)
    values = torch.randn(rows, columns, generator=generator)
    values[:40] *= torch.logspace(-44, 3, 40)[:, None]
    values[40], values[41] = 0.0, -0.0
    values[42:60] = torch.randint(-4, 5, (18, columns), generator=generator) / 2
    values[60:80] = torch.randint(-254, 255, (20, columns), generator=generator) / 2
    values[60:70, ::32], values[70:80, ::32] = 127, -448
    values[80], values[81] = values[80].abs(), -values[81].abs()
    values[82, 0], values[82, 1:32] = 127, np.nextafter(np.float32(0.5), np.float32(0)).item()
    return values.to(getattr(torch, dtype.torch_name))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("quantiser", ggml.QUANTISERS, ids=lambda each: each.name)
def test_ggml_blocks(quantiser, dtype):
    values = awkward(dtype, 300, 544)
    with np.errstate(all="ignore"):
        theirs = gguf.quantize(values.float().numpy(), gguf.GGMLQuantizationType[quantiser.name.upper()])
    ours = quantiser.encode("w", lazy(values))["w"]
    assert content(ours) == content(ours, memory=40_000) == theirs.tobytes()
    assert content(ours.slice(0, 3, 200, 7).slice(1, 5, 90).transpose()) == theirs[3:200:7, 5:90].T.tobytes()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("shape", [(300, 1100), (128, 64)], ids=str)
@pytest.mark.parametrize("quantiser", fp8_output.QUANTISERS, ids=lambda each: each.name)
def test_fp8(quantiser, shape, dtype):
    values = awkward(dtype, *shape)
    values[:8] = 0  # their scales would be subnormal
    ours = quantiser.encode("w", lazy(values)).values()
    for own, theirs in zip(ours, to_fp8(values, quantiser.block(lazy(values))), strict=True):
        assert content(own) == content(own, memory=40_000) == theirs.view(torch.uint8).numpy().tobytes()
        assert content(own.slice(0, 0, own.shape[0], 2)) == theirs[::2].contiguous().view(torch.uint8).numpy().tobytes()


def test_every_float16_up_to_448_rounds_as_in_torch():
    values = torch.arange(0x5F01, dtype=torch.int16).view(torch.float16)[None]
    codes, _ = fp8_output.QUANTISERS[1].encode("w", lazy(values)).values()
    assert content(codes) == values.float().to(torch.float8_e4m3fn).view(torch.uint8).numpy().tobytes()


@pytest.mark.parametrize("quantiser", [*ggml.QUANTISERS, *fp8_output.QUANTISERS], ids=lambda each: each.name)
@pytest.mark.parametrize("value", [float("nan"), -float("inf")])
def test_what_is_no_number_is_refused(quantiser, value):
    (values := torch.ones(4, 64))[2, 40] = value
    with pytest.raises(BadInputError, match="w holds NaN or infinity"):
        content(quantiser.encode("w", lazy(values))["w"])


@pytest.mark.parametrize("quantiser", ggml.QUANTISERS, ids=lambda each: each.name)
def test_a_step_beyond_float16_is_refused(quantiser):
    with pytest.raises(BadInputError, match="too large"):
        content(quantiser.encode("w", lazy(torch.full((1, 32), 1e7)))["w"])
