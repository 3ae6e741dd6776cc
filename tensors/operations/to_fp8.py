"""Rounding a matrix to E4M3, with a float32 scale for each block."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..floats import Array
from .banded import Banded

LARGEST, SMALLEST_NORMAL = np.float32(448), np.float32(2**-6)
# For a float32 exponent e, the bits `e * STEP + START` are those of a number whose last place is E4M3's at that
# exponent, and whose low byte counts the codes below it. Adding that number rounds to nearest even, and gives the code.
STEP, START = (1 << 23) + 8, (20 << 23) - 8 * (127 - 6)


def scales_for(largest: Array) -> Array:
    """A subnormal scale would be too coarse to keep the quotients within range."""
    return np.where(largest > 0, np.maximum(largest / LARGEST, np.finfo(np.float32).tiny), np.float32(1))


class Fp8Scales(Banded):
    @property
    def columns(self) -> int:
        return -(-self.source.shape[1] // self.block[1])

    def describe(self) -> list[Any]:
        return ["fp8 scales", self.block, self.source.describe()]

    def write_bands(self, inputs: Sequence[Array], out: Array) -> None:
        for rows, _, largest in self.chunks(inputs[0]):
            if not rows.start % self.block[0]:
                out[rows.start // self.block[0] :][: len(largest)] = scales_for(largest).view(np.uint32)


class Fp8Codes(Banded):
    @property
    def band(self) -> int:
        return self.block[0]

    @property
    def columns(self) -> int:
        return self.source.shape[1]

    def describe(self) -> list[Any]:
        return ["fp8 codes", self.block, self.source.describe()]

    def write_bands(self, inputs: Sequence[Array], out: Array) -> None:
        (bits,) = inputs
        for rows, magnitudes, largest in self.chunks(bits):
            if not rows.start % self.block[0]:
                scales = self.spread(scales_for(largest))
            values = self.widened(magnitudes)
            values /= scales
            rounder = values.clip(SMALLEST_NORMAL, LARGEST).view(np.uint32)
            rounder >>= 23
            rounder *= STEP
            rounder += START
            values += rounder.view(np.float32)
            signs = (bits[rows] >> 8 * (bits.itemsize - 1)).astype(np.uint8)
            signs &= 0x80
            np.bitwise_or(values.view(np.uint32).astype(np.uint8), signs, out=out[rows])
