"""Between the bits of narrow floats and float32, in plain NumPy: ml_dtypes is slow to import, and slower to cast."""

from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..errors import BadWeightsError
from .dtypes import DType

Array = NDArray[Any]

# Bits of mantissa, bias of the exponent, and the bytes that mean NaN.
FP8_KINDS = {
    DType.F8_E4M3: (3, 7, (0x7F, 0xFF)),
    DType.F8_E5M2: (2, 15, (0x7D, 0x7E, 0x7F, 0xFD, 0xFE, 0xFF)),
    DType.F8_E4M3FNUZ: (3, 8, (0x80,)),
    DType.F8_E5M2FNUZ: (2, 16, (0x80,)),
}
EXPONENT_KINDS = (DType.F8_E8M0, DType.U8)  # the byte b means 2^(b-127)
INFINITY = {DType.BF16: 0x7F80, DType.F16: 0x7C00, DType.F32: 0x7F800000}
NAN = {DType.BF16: 0x7FC0, DType.F16: 0x7E00, DType.F32: 0x7FC00000}


@cache
def byte_values(dtype: DType) -> Array:
    """What each of the 256 bytes means, as float32."""
    byte = np.arange(256)
    if dtype in EXPONENT_KINDS:
        return np.where(byte == 0xFF, np.nan, 2.0 ** (byte - 127)).astype(np.float32)
    width, bias, nans = FP8_KINDS[dtype]
    exponent, mantissa = divmod(byte & 0x7F, 1 << width)
    values = (mantissa / (1 << width) + (exponent > 0)) * 2.0 ** (np.maximum(exponent, 1) - bias)
    if dtype == DType.F8_E5M2:
        values[[0x7C, 0xFC]] = np.inf
    values[0x80:] *= -1
    values[list(nans)] = np.nan
    return np.asarray(values, np.float32)


def widen(bits: Array, dtype: DType) -> Array:
    """A new array of float32."""
    if dtype.itemsize == 1:
        return np.asarray(byte_values(dtype).take(bits, mode="wrap"))
    if dtype == DType.BF16:
        wide = bits.astype(np.uint32)
        wide <<= 16
        return wide.view(np.float32)
    return bits.view(dtype.torch_name).astype(np.float32)


def narrow(values: Array, dtype: DType) -> Array:
    """The bits of float32 values, rounded to nearest even. Every NaN gets the same bits."""
    if dtype == DType.BF16:
        wide = values.view(np.uint32)
        rounded = wide >> 16
        rounded &= 1
        rounded += 0x7FFF
        rounded += wide
        rounded >>= 16
        bits = rounded.astype(np.uint16)
    else:
        bits = values.astype(dtype.torch_name).view(dtype.bits)
    if values.size and np.isnan(values.max()):
        np.copyto(bits, NAN[dtype], where=np.isnan(values))
    return bits


def is_infinite(bits: Array, dtype: DType) -> Array:
    found: Array = bits << 1 == INFINITY[dtype] << 1
    return found


def overflow(name: str, value: float, dtype: DType) -> BadWeightsError:
    return BadWeightsError(
        f"{name} would hold the value {value:g}, which would overflow to infinity in {dtype}. Choose a wider --dtype."
    )
