"""What quantising operations share: they take whole rows of a matrix, and the largest magnitude in each block."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from ...errors import BadWeightsError
from ..computed import Operation, Region, computed
from ..dtypes import DType
from ..expressions import Shape, Tensor
from ..floats import Array, widen
from ..rounding import cast_into

CHUNK = 1 << 17  # values per call: few enough for the processor's cache, and enough to make the GIL cheap
WIDEST_FOLDED = 64  # NumPy reduces short rows slowly


@dataclass(frozen=True)
class Banded(Operation):
    """Each row of blocks of `source` gives `band` rows of the result, or fewer at the end. `name` is for messages."""

    source: Tensor
    block: tuple[int, int]
    name: str = field(compare=False)

    is_elementwise = True

    @property
    def band(self) -> int:
        return 1

    @property
    @abstractmethod
    def columns(self) -> int: ...

    @abstractmethod
    def write_bands(self, inputs: Sequence[Array], out: Array) -> None:
        """`out` is contiguous, and has all that these rows give."""

    def result(self, dtype: DType) -> Tensor:
        return computed(self, dtype, self._shape(self.source.shape[0]))

    def inputs(self, region: Region) -> Sequence[Tensor]:
        return [self.rows_of(self.source, region)]

    def rows_of(self, matrix: Tensor, region: Region) -> Tensor:
        first, last = region[0][0] // self.band, region[0][-1] // self.band
        return matrix.slice(0, first * self.block[0], min((last + 1) * self.block[0], matrix.shape[0]))

    def write(self, region: Region, inputs: Sequence[Array], dtype: DType, out: Array) -> None:
        (rows, columns), shape = region, self._shape(len(inputs[0]))
        whole = out if out.shape == shape and out.flags.c_contiguous else np.empty(shape, out.dtype)
        with np.errstate(all="ignore"):
            self.write_bands(inputs, whole)
        if whole is not out:
            out[...] = whole[rows.start % self.band :: rows.step][: len(rows)].take(columns, 1)

    def _shape(self, rows: int) -> Shape:
        return -(-rows * self.band // self.block[0]), self.columns

    def chunks(self, bits: Array) -> Iterator[tuple[slice, Array, Array]]:
        """Some rows, the bits of their magnitudes, and the largest in each block that they touch."""
        (height, width), step = self.block, max(1, CHUNK // bits.shape[1])
        stretch = step if height == 1 else height
        for start in range(0, len(bits), stretch):
            magnitudes = bits[start : start + stretch] & (1 << 8 * bits.itemsize - 1) - 1
            largest = self.widened(maxima(magnitudes if height == 1 else magnitudes.max(0, keepdims=True), width))
            if not np.isfinite(largest.max()):
                raise BadWeightsError(f"{self.name} holds NaN or infinity, and so cannot be quantised.")
            for at in range(0, len(magnitudes), step):
                own = magnitudes[at : at + step]
                yield slice(start + at, start + at + len(own)), own, largest

    def widened(self, bits: Array) -> Array:
        """Bits of the source's dtype, as a new array of float32."""
        if self.source.dtype != DType.F16:
            return widen(bits, self.source.dtype)
        cast_into(wide := np.empty(bits.shape, np.uint32), DType.F32, bits, DType.F16)
        return wide.view(np.float32)

    def spread(self, values: Array) -> Array:
        """From one for each block of a row to what broadcasts to the row."""
        return values if values.shape[1] == 1 else values.repeat(self.block[1], 1)[:, : self.source.shape[1]]


def maxima(values: Array, width: int) -> Array:
    """Of each run of `width` integers in a row."""
    if width > WIDEST_FOLDED or width.bit_count() > 1 or values.shape[1] % width:
        return np.maximum.reduceat(values, np.arange(0, values.shape[1], width), 1)
    flat, reach = values.reshape(-1), 1
    while reach < width:
        flat, reach = np.maximum(flat[:-reach], flat[reach:]), 2 * reach
    return np.ascontiguousarray(flat[::width]).reshape(len(values), -1)
