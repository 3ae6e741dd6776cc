"""Casts between float types, which round to nearest even, as torch does."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..errors import BadWeightsError
from .expressions import Cast
from .finite import all_finite
from .rounding import FLOATS, cast_into


def convert(node: Cast, source_bits: NDArray[Any], out_bits: NDArray[Any]) -> None:
    """Write the cast values into `out_bits`. A finite value that would become infinite is an error."""
    if node.dtype in FLOATS and node.source.dtype in FLOATS:
        cast_into(out_bits, node.dtype, source_bits, node.source.dtype)
        if all_finite(out_bits, node.dtype):
            return
    # Rare enough to go the slow way, which also settles the bits of a NaN.
    source, out = source_bits.view(node.source.dtype.numpy), out_bits.view(node.dtype.numpy)
    with np.errstate(all="ignore"):
        np.copyto(out, source, casting="unsafe")
        overflowed = np.isinf(out) & np.isfinite(source)
    if overflowed.any():
        value = float(source[overflowed].flat[0])
        largest = float((np.array([np.inf], out.dtype).view(out_bits.dtype) - 1).view(out.dtype)[0])
        raise BadWeightsError(
            f"{node.name} holds the value {value:g}, which would overflow to infinity in {node.dtype} "
            f"(its largest is {largest:g}). Choose a wider --dtype, or leave the option out."
        )
