"""FP8 weights times their scales.

A scale and a byte decide a value. So the 256 products of each scale are worked out and rounded once, and the weights
are looked up among them, which is twice as fast as multiplying and rounding each.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ..computed import Operation, Region, within
from ..dtypes import DType
from ..expressions import Shape, Tensor
from ..finite import all_finite
from ..floats import Array, byte_values, is_infinite, narrow, overflow, widen

CHUNK = 1 << 17  # values per call: few enough for the processor's cache, and enough to make the GIL cheap
TABLE = 256


@dataclass(frozen=True, slots=True)
class Scaled(Operation):
    """`weight[i, j] * scale[i // blocks[0], j // blocks[1]]` in float32, and likewise with more axes.

    The scale may lack the last axes. `name` is for the message if a value overflows.
    """

    weight: Tensor
    scale: Tensor
    blocks: Shape
    name: str = field(compare=False)

    is_elementwise = True

    def inputs(self, region: Region) -> Sequence[Tensor]:
        weight = within(self.weight, region)
        if weight is self.weight:
            return weight, self.scale
        scale = self.scale
        for axis in range(len(scale.shape)):
            positions, block = region[axis], self.blocks[axis]
            scale = scale.slice(axis, positions[0] // block, positions[-1] // block + 1)
        return weight, scale

    def describe(self) -> list[Any]:
        return ["scaled", self.blocks, self.weight.describe(), self.scale.describe()]

    def write(self, region: Region, inputs: Sequence[Array], dtype: DType, out: Array) -> None:
        weight, scale = inputs
        scale = widen(scale.reshape(scale.shape + (1,) * (len(region) - scale.ndim)), self.scale.dtype)
        *outer, rows, columns = (
            np.arange(positions.start, positions.stop, positions.step) // block - positions.start // block
            for positions, block in zip(region, self.blocks, strict=True)
        )
        with np.errstate(all="ignore"):
            for at in np.ndindex(weight.shape[:-2]):
                grid = scale[tuple(blocks[position] for blocks, position in zip(outer, at, strict=True))]
                self._write_matrix(weight[at], grid, rows, columns, dtype, out[at])

    def _write_matrix(self, weight: Array, grid: Array, rows: Array, columns: Array, dtype: DType, out: Array) -> None:
        """`rows` and `columns` say where in the grid each one's scale is."""
        step = max(1, min(CHUNK, weight.size // 2) // len(columns))
        if 4 * TABLE * grid.size <= weight.size and grid.shape[1] <= TABLE:
            tables = narrow(grid[..., None] * byte_values(self.weight.dtype), dtype)
            _look_up(tables, weight, rows, columns, step, out)
            may_overflow = bool(is_infinite(tables, dtype).any())
        else:
            for chunk in _chunks(0, len(rows), step):
                values = widen(weight[chunk], self.weight.dtype)
                values *= grid[rows[chunk]].take(columns, 1)
                out[chunk] = narrow(values, dtype)
            may_overflow = True
        if may_overflow and not all_finite(out, dtype):
            self._refuse_overflow(weight, grid, rows, columns, dtype, out)

    def _refuse_overflow(
        self, weight: Array, grid: Array, rows: Array, columns: Array, dtype: DType, out: Array
    ) -> None:
        row, column = np.nonzero(is_infinite(out, dtype))
        products = widen(weight[row, column], self.weight.dtype).astype(np.float64) * grid[rows[row], columns[column]]
        if (finite := products[np.isfinite(products)]).size:
            raise overflow(self.name, float(finite[0]), dtype)


def _look_up(tables: Array, weight: Array, rows: Array, columns: Array, step: int, out: Array) -> None:
    """An index has 16 bits: the low byte is the weight's, and the high one chooses among the next 256 tables."""
    across = tables.shape[1]
    if len(tables) == len(rows) and rows[-1] == len(rows) - 1:  # a row of scales for each row
        step = min(step, TABLE // across)
        high = (np.arange(step, dtype=np.uint16)[:, None] * across + columns.astype(np.uint16)) * TABLE
        starts = [0]
    else:
        high = (columns * TABLE).astype(np.uint16)[None]
        starts = np.flatnonzero(np.diff(rows, prepend=-1)).tolist()
    index = np.empty((step, len(columns)), np.uint16)
    for start, stop in zip(starts, [*starts[1:], len(rows)], strict=True):
        for chunk in _chunks(start, stop, step):
            count = chunk.stop - chunk.start
            np.add(weight[chunk], high[:count], out=index[:count])
            tables[rows[chunk.start] :].take(index[:count], out=out[chunk], mode="wrap")


def _chunks(start: int, stop: int, step: int) -> Iterator[slice]:
    return (slice(at, min(at + step, stop)) for at in range(start, stop, step))
