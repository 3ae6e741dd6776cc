"""Casts among float32, float16 and bfloat16 by integer arithmetic, which NumPy vectorises and its own casts do not."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .dtypes import DType
from .floats import narrow, widen

AT_ONCE = 1 << 18  # values; the passes over them stay in the processor's cache
FEWEST_AT_ONCE = 1 << 10
MOST_UNUSUAL = 0.1


class _Float(NamedTuple):
    width: int
    fraction: int  # bits
    bias: int


FLOATS = {DType.F16: _Float(16, 10, 15), DType.BF16: _Float(16, 7, 127), DType.F32: _Float(32, 23, 127)}
SMALLEST_EXPONENT, EXPONENTS = -14, 29  # of float16's normal numbers, but for the last, where rounding can overflow


def cast_into(out: NDArray[Any], target: DType, bits: NDArray[Any], source: DType) -> None:
    """Both arrays hold bits, as unsigned integers. Values round to nearest even."""
    convert = _with_float16 if DType.F16 in (source, target) else _plainly
    at_once = min(AT_ONCE, max(FEWEST_AT_ONCE, bits.size // 4))  # so that temporaries stay smaller than the block
    flags: Any = ["external_loop", "buffered", "zerosize_ok"]
    stretches = np.nditer([bits, out], flags, [["readonly"], ["writeonly"]], buffersize=at_once)
    with stretches, np.errstate(all="ignore"):
        for given, result in stretches:
            convert(result, target, given, source)


def _plainly(out: NDArray[Any], target: DType, bits: NDArray[Any], source: DType) -> None:
    values = bits.view(np.float32) if source == DType.F32 else widen(bits, source)
    out[...] = values.view(np.uint32) if target == DType.F32 else narrow(values, target)


def _with_float16(out: NDArray[Any], target: DType, bits: NDArray[Any], source: DType) -> None:
    """Zeros, subnormal and huge values, infinity and NaN are few among weights, and are cast plainly."""
    old, new = FLOATS[source], FLOATS[target]
    wide = bits.astype(target.bits) if new.width > old.width else bits
    magnitude = wide & ((1 << old.width - 1) - 1)
    magnitude -= (old.bias + SMALLEST_EXPONENT) << old.fraction  # smaller values wrap around
    is_unusual = magnitude >= EXPONENTS << old.fraction
    if np.count_nonzero(is_unusual) > MOST_UNUSUAL * len(bits):
        _plainly(out, target, bits, source)
        return

    spare = np.empty_like(magnitude)
    if (lost := old.fraction - new.fraction) > 0:
        magnitude += np.bitwise_and(np.right_shift(magnitude, lost, out=spare), 1, out=spare)
        magnitude += (1 << lost - 1) - 1
        magnitude >>= lost
    else:
        magnitude *= 1 << -lost
    magnitude += (new.bias + SMALLEST_EXPONENT) << new.fraction
    sign = np.bitwise_and(wide, 1 << old.width - 1, out=spare)
    if new.width != old.width:
        (np.left_shift if new.width > old.width else np.right_shift)(sign, 16, out=sign)
    np.bitwise_or(magnitude, sign, out=out, casting="unsafe")

    unusual = np.flatnonzero(is_unusual)
    _plainly(patch := np.empty(len(unusual), out.dtype), target, bits[unusual], source)
    out[unusual] = patch
