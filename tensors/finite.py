"""Whether a block holds NaN or infinity, told from its bits."""

from .dtypes import DType
from .floats import Array

# Without its sign bit, a value at or above this is NaN or infinite.
FIRST_NON_FINITE = {
    DType.F16: 0x7C00,
    DType.BF16: 0x7F80,
    DType.F32: 0x7F80_0000,
    DType.F64: 0x7FF0 << 48,
    DType.F8_E5M2: 0x7C,
    DType.F8_E4M3: 0x7F,
}
ONLY_NAN = {DType.F8_E4M3FNUZ: 0x80, DType.F8_E5M2FNUZ: 0x80, DType.F8_E8M0: 0xFF}


def all_finite(bits: Array, dtype: DType) -> bool:
    """Two integer maxima are much faster than `isfinite` on narrow floats, and need no buffer."""
    if dtype in ONLY_NAN:
        return not (bits == ONLY_NAN[dtype]).any()
    if dtype not in FIRST_NON_FINITE or not bits.size:
        return True
    limit, sign = FIRST_NON_FINITE[dtype], 1 << (8 * dtype.itemsize - 1)
    return int(bits.view(f"<i{dtype.itemsize}").max()) < limit and int(bits.max()) < sign + limit
