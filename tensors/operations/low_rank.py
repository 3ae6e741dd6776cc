"""The arithmetic of merging LoRA: float32 in peft's order, but with a product that no block size or BLAS can change.

Each row of the left factor and each column of the right one is rounded to about 24 bits below its largest value. Their
product is then exact in float64, so the order of its sums does not matter. That rounding is no coarser than float32's.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ..computed import Operation, Region, within
from ..dtypes import DType
from ..expressions import Tensor
from ..finite import all_finite
from ..floats import NAN, Array, is_infinite, narrow, overflow, widen
from ..rounding import cast_into

TILE = 1 << 17  # values of the result at once
HEIGHT = 64
UNTHREADED = 1 << 18  # multiplications; above this OpenBLAS starts threads, which spin against the evaluator's
LEAST_EXPONENT = -100  # a row of smaller values is as good as zero, and scaling it up would overflow


@dataclass(frozen=True)
class Merged(Operation):
    """`base + scale * (left @ right)`, of shapes [m, n], [m, r] and [r, n]. `name` is for the message on overflow."""

    base: Tensor
    left: Tensor
    right: Tensor
    scale: float
    name: str = field(compare=False)

    is_elementwise = True
    rows_share_inputs = True

    def inputs(self, region: Region) -> Sequence[Tensor]:
        every_rank = range(self.left.shape[1])
        return within(self.base, region), within(self.left, region[:1]), within(self.right, (every_rank, region[1]))

    def describe(self) -> list[Any]:
        return ["merged", self.scale, self.base.describe(), self.left.describe(), self.right.describe()]

    def write(self, region: Region, inputs: Sequence[Array], dtype: DType, out: Array) -> None:
        base, left_bits, right_bits = inputs
        (rows, columns), rank = base.shape, len(right_bits)
        height = math.ceil(rows / math.ceil(rows / HEIGHT))
        strip = max(1, min(columns, UNTHREADED // (height * rank)))
        width = strip * max(1, min(TILE // height, 4 * TILE // rank) // strip)
        bits = (53 - (rank - 1).bit_length()) // 2
        with np.errstate(all="ignore"):
            left = _on_grid(widen(left_bits, self.left.dtype), 1, bits)
            for column in range(0, columns, width):
                across = slice(column, column + width)
                right = _on_grid(widen(right_bits[:, across], self.right.dtype), 0, bits)
                for row in range(0, rows, height):
                    down = slice(row, row + height)
                    values = _product(left[down], right, strip).astype(np.float32)
                    values *= np.float32(self.scale)
                    values += np.float32(0)  # the sign of a sum of zeros does depend on BLAS
                    values += widen(base[down, across], self.base.dtype)
                    _round_into(out[down, across], dtype, values, self.name)


@dataclass(frozen=True)
class Shifted(Operation):
    """`base + scale * shift`, for a bias."""

    base: Tensor
    shift: Tensor
    scale: float
    name: str = field(compare=False)

    scratch = 16
    is_elementwise = True

    def inputs(self, region: Region) -> Sequence[Tensor]:
        return within(self.base, region), within(self.shift, region)

    def describe(self) -> list[Any]:
        return ["shifted", self.scale, self.base.describe(), self.shift.describe()]

    def write(self, region: Region, inputs: Sequence[Array], dtype: DType, out: Array) -> None:
        base, shift = widen(inputs[0], self.base.dtype), widen(inputs[1], self.shift.dtype)
        with np.errstate(all="ignore"):
            _round_into(out, dtype, base + shift * np.float32(self.scale), self.name)


@dataclass(frozen=True)
class RowLengths(Operation):
    """The Euclidean length of each row of a float32 matrix."""

    matrix: Tensor

    scratch = 2

    def inputs(self, region: Region) -> Sequence[Tensor]:
        return [within(self.matrix, region)]

    def describe(self) -> list[Any]:
        return ["row lengths", self.matrix.describe()]

    def write(self, region: Region, inputs: Sequence[Array], dtype: DType, out: Array) -> None:
        rows, lengths = inputs[0].view(np.float32), out.view(np.float32)
        height = max(1, TILE // rows.shape[1])
        with np.errstate(all="ignore"):
            for row in range(0, len(rows), height):
                squares = np.square(rows[row : row + height], dtype=np.float64, order="C")
                lengths[row : row + height] = np.sqrt(squares.sum(1))


@dataclass(frozen=True)
class Rescaled(Operation):
    """DoRA: `matrix[i] * (magnitudes[i] / lengths[i])`, for a float32 matrix and its `RowLengths`."""

    matrix: Tensor
    magnitudes: Tensor
    lengths: Tensor
    name: str = field(compare=False)

    scratch = 2
    is_elementwise = True
    rows_share_inputs = True

    def inputs(self, region: Region) -> Sequence[Tensor]:
        return within(self.matrix, region), within(self.magnitudes, region[:1]), within(self.lengths, region[:1])

    def describe(self) -> list[Any]:
        return ["rescaled", self.matrix.describe(), self.magnitudes.describe()]

    def write(self, region: Region, inputs: Sequence[Array], dtype: DType, out: Array) -> None:
        matrix, magnitudes, lengths = inputs
        with np.errstate(all="ignore"):
            factors = widen(magnitudes, self.magnitudes.dtype) / lengths.view(np.float32)
            _round_into(out, dtype, matrix.view(np.float32) * factors[:, None], self.name)


def _on_grid(values: Array, axis: int, bits: int) -> Array:
    """As float64, with each line along the axis rounded to `bits` bits below the power of two above its largest."""
    exponents = np.frexp(np.abs(values).max(axis, keepdims=True))[1]
    step = np.ldexp(np.float32(1), np.maximum(exponents, LEAST_EXPONENT) - bits)
    values /= step
    np.rint(values, out=values)
    values *= step
    return values.astype(np.float64, order="C")


def _product(left: Array, right: Array, strip: int) -> Array:
    """`left @ right` as many small products, each of `strip` columns, in one call."""
    result = np.empty((len(left), right.shape[1]))
    whole = right.shape[1] // strip * strip
    strips, outs = (
        side[:, :whole].reshape(len(side), whole // strip, strip).swapaxes(0, 1) for side in (right, result)
    )
    np.matmul(left, strips, out=outs)
    np.matmul(left, right[:, whole:], out=result[:, whole:])
    return result


def _round_into(out: Array, dtype: DType, values: Array, name: str) -> None:
    if dtype == DType.F16:
        cast_into(bits := np.empty_like(out), dtype, values.view(np.uint32), DType.F32)
    else:  # `cast_into` would cut the tile into smaller calls
        bits = values.view(np.uint32) if dtype == DType.F32 else narrow(values, dtype)
    out[...] = bits
    if not all_finite(bits, dtype):  # which, unlike `out`, is contiguous
        out[np.isnan(values)] = NAN[dtype]
        if (overflowed := values[is_infinite(out, dtype) & np.isfinite(values)]).size:
            raise overflow(name, float(overflowed[0]), dtype)
