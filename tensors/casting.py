"""Casts between float types, which round to nearest even, as torch does."""

from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..errors import BadWeightsError
from .dtypes import DType
from .expressions import Cast


def convert(node: Cast, source_bits: NDArray[Any], out_bits: NDArray[Any]) -> None:
    """Write the cast values into `out_bits`. A finite value that would become infinite is an error."""
    source, out = source_bits.view(node.source.dtype.numpy), out_bits.view(node.dtype.numpy)
    with np.errstate(all="ignore"):
        np.copyto(out, source, casting="unsafe")
        if _largest(node.dtype) >= _largest(node.source.dtype) or _all_finite(out_bits, node.dtype):
            return
        overflowed = np.isinf(out) & np.isfinite(source)
    if overflowed.any():
        value = float(source[overflowed].flat[0])
        raise BadWeightsError(
            f"{node.name} holds the value {value:g}, which would overflow to infinity in {node.dtype} "
            f"(its largest is {_largest(node.dtype):g}). Choose a wider --dtype, or leave the option out."
        )


@cache
def _largest(dtype: DType) -> float:
    """The bits of infinity, less one."""
    return float((np.array([np.inf], dtype.numpy).view(dtype.bits) - 1).view(dtype.numpy)[0])


def _all_finite(bits: NDArray[Any], dtype: DType) -> bool:
    """Two integer maxima, which are much faster than `isfinite` on 16-bit floats and need no buffer."""
    infinity, minus_infinity = np.array([np.inf, -np.inf], dtype.numpy).view(dtype.bits).tolist()
    signed = bits.view(f"<i{dtype.itemsize}")
    return bool(signed.max() < infinity and bits.max() < minus_infinity)
