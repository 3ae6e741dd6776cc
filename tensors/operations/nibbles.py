"""Weights of four bits, two in a byte with the low half first, times their scales."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any, Literal

import numpy as np

from ..computed import Operation, Region, within
from ..dtypes import DType
from ..expressions import Tensor
from ..finite import all_finite
from ..floats import Array, byte_values, is_infinite, narrow, overflow, widen

Code = Literal["e2m1", "int4"]

E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
CODES: dict[Code, Sequence[float]] = {"e2m1": (*E2M1, *(-value for value in E2M1)), "int4": range(-8, 8)}
CHUNK = 1 << 17  # values per call, as for FP8


@dataclass(frozen=True, slots=True)
class Nibbles(Operation):
    """`CODES[code][nibble j of a row] * scale[..., j // group]` in float32.

    `packed` has the axes of `scale`, and perhaps one more. `name` is for the message if a value overflows.
    """

    packed: Tensor
    scale: Tensor
    group: int
    code: Code
    name: str = field(compare=False)

    is_elementwise = True

    @property
    def per_entry(self) -> int:
        """The weights at each position of the axis that `packed` has in place of the columns."""
        within_entry = self.packed.shape[len(self.scale.shape) :] or (1,)
        return 2 * self.packed.dtype.itemsize * within_entry[0]

    def inputs(self, region: Region) -> Sequence[Tensor]:
        *rows, columns = region
        return [
            within(tensor, (*rows, range(columns[0] // size, columns[-1] // size + 1)))
            for tensor, size in ((self.packed, self.per_entry), (self.scale, self.group))
        ]

    def describe(self) -> list[Any]:
        return ["nibbles", self.code, self.group, self.packed.describe(), self.scale.describe()]

    def write(self, region: Region, inputs: Sequence[Array], dtype: DType, out: Array) -> None:
        packed, scale = inputs
        pairs, columns = packed.view(np.uint8).reshape(*scale.shape[:-1], -1), region[-1]
        first = columns[0] - columns[0] % self.per_entry
        wanted = slice(columns[0] - first, columns[-1] + 1 - first, columns.step)
        # Whole entries are decoded. Their weights outside the region take the nearest scale that was read.
        groups = np.arange(first, first + 2 * pairs.shape[-1]) // self.group - columns[0] // self.group
        counts = np.bincount(groups.clip(0, scale.shape[-1] - 1))
        step = max(1, min(CHUNK, out.size // 2) // len(groups))
        with np.errstate(all="ignore"):
            for at in np.ndindex(scale.shape[:-2]):
                for start in range(0, scale.shape[-2], step):
                    rows = (*at, slice(start, start + step))
                    bits = self._decoded(pairs[rows], scale[rows], counts, dtype)[:, wanted]
                    if not all_finite(bits, dtype):
                        self._refuse_overflow(bits, pairs[rows], scale[rows], counts, wanted, dtype)
                    out[rows] = bits

    def _decoded(self, pairs: Array, scale: Array, counts: Array, dtype: DType) -> Array:
        """`counts` says for how many weights of a row each scale is."""
        if self.scale.dtype.itemsize == 1:  # exponents, whose groups are whole bytes
            index = (scale.astype(np.uint16) << 8).repeat(counts // 2, 1)
            index |= pairs
            return _products(self.code, self.scale.dtype, dtype).take(index, mode="wrap").view(dtype.bits)
        values = _values(self.code).take(pairs, mode="wrap").view(np.float32)
        values *= widen(scale, self.scale.dtype).repeat(counts, 1)
        return narrow(values, dtype)

    def _refuse_overflow(
        self, bits: Array, pairs: Array, scale: Array, counts: Array, wanted: slice, dtype: DType
    ) -> None:
        values = _values(self.code).take(pairs).view(np.float32).astype(np.float64)
        products = (values * widen(scale, self.scale.dtype).repeat(counts, 1))[:, wanted][is_infinite(bits, dtype)]
        if (finite := products[np.isfinite(products)]).size:
            raise overflow(self.name, float(finite[0]), dtype)


@cache
def _values(code: Code) -> Array:
    """For each byte, its two float32 values as one number."""
    high, low = divmod(np.arange(256), 16)
    return np.array(CODES[code], np.float32)[np.stack([low, high], 1)].reshape(-1).view(np.uint64)


@cache
def _products(code: Code, scale: DType, dtype: DType) -> Array:
    """For each byte of a scale and each of weights, the two rounded products as one number."""
    products = byte_values(scale)[:, None] * _values(code).view(np.float32)
    return narrow(products, dtype).reshape(-1).view(f"<u{2 * dtype.itemsize}")
